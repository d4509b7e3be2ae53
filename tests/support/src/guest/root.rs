//! What a guest finds on its disks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::packages::{KEYRING, MIRROR, Tools};
use crate::cache::{cached, run};

const DEBIAN_PACKAGES: &str = "dbus,iproute2,libstdc++6,procps,sudo,systemd,systemd-sysv,udev";
const DISK_SIZE: &str = "2G";

/// A minimal Debian with systemd. It is kept as two plain files, which any user can delete.
pub struct Debian(PathBuf);

impl Debian {
    /// Returns the cached root, which takes minutes to build the first time.
    pub fn build(tools: &Tools, suite: &str) -> Self {
        Self(cached(
            "guest-debian",
            (suite, DEBIAN_PACKAGES, DISK_SIZE),
            |dir| {
                let tree = TempDir::new_in(dir).unwrap();
                let root = tree.path().join("root");
                run(Command::new("nice")
                    .arg(tools.path("usr/sbin/debootstrap"))
                    .env("DEBOOTSTRAP_DIR", tools.path("usr/share/debootstrap"))
                    .args(["--variant=minbase", "--arch=amd64"])
                    .arg(format!("--keyring={KEYRING}"))
                    .arg(format!("--include={DEBIAN_PACKAGES}"))
                    .arg(suite)
                    .arg(&root)
                    .arg(MIRROR));
                fs::remove_dir_all(root.join("var/cache/apt/archives")).unwrap();
                fs::write(root.join("etc/hostname"), "guest\n").unwrap();
                run(Command::new("tar")
                    .arg("-cf")
                    .arg(dir.join("root.tar"))
                    .arg("-C")
                    .arg(&root)
                    .arg("."));
                run(Command::new("/sbin/mke2fs")
                    .args(["-t", "ext4", "-d"])
                    .arg(root)
                    .arg(dir.join("disk"))
                    .arg(DISK_SIZE));
            },
        ))
    }

    pub fn disk(&self) -> PathBuf {
        self.0.join("disk")
    }

    pub fn unpack(&self, root: &Path) {
        run(Command::new("tar")
            .arg("-xf")
            .arg(self.0.join("root.tar"))
            .arg("-C")
            .arg(root));
    }
}

/// A directory that becomes a guest's root.
pub struct Tree(pub PathBuf);

impl Tree {
    pub fn create(root: PathBuf) -> Self {
        fs::create_dir(&root).unwrap();
        Self(root)
    }

    /// Adds `/work` with these files in it, and the agent with the unit that starts it.
    pub fn add_work(&self, files: &[PathBuf]) {
        self.write("guest/agent", include_str!("agent.sh"), 0o755);
        self.write(
            "etc/systemd/system/agent.service",
            include_str!("agent.service"),
            0o644,
        );
        let wanted = self.place("etc/systemd/system/multi-user.target.wants/agent.service");
        symlink("../agent.service", wanted).unwrap();
        let work = self.0.join("work");
        fs::create_dir(&work).unwrap();
        fs::set_permissions(&work, Permissions::from_mode(0o1777)).unwrap();
        for file in files {
            copy(file, &work);
        }
    }

    /// Adds the host's libraries that a file needs, if it is a program.
    pub fn add_libraries(&self, file: &Path) {
        let listing = Command::new("ldd").arg(file).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        for library in listing
            .split_whitespace()
            .filter_map(|word| word.strip_prefix('/'))
        {
            copy(&Path::new("/").join(library), &self.place(library));
        }
    }

    /// Lists the host's directories that `/init` mounts.
    pub fn add_shares(&self, directories: &[PathBuf]) {
        let lines = directories.iter().map(|it| format!("{}\n", it.display()));
        self.write("guest/shares", &String::from_iter(lines), 0o644);
    }

    pub fn add_modules(&self, directory: &Path) {
        copy(directory, &self.0.join("modules"));
    }

    /// Adds a shell and `/init`, and packs it all.
    pub fn into_initramfs(self, tools: &Tools, busybox: &Path) -> PathBuf {
        copy(busybox, &self.place("bin/busybox"));
        self.write("init", include_str!("init.sh"), 0o755);
        let archive = self.0.with_extension("cpio");
        run(Command::new("sh")
            .args(["-c", r#"find . | "$0" cpio -o -H newc -R 0:0"#])
            .arg(tools.path("bin/busybox"))
            .current_dir(&self.0)
            .stdout(File::create(&archive).unwrap()));
        archive
    }

    fn write(&self, path: &str, text: &str, mode: u32) {
        let path = self.place(path);
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    fn place(&self, path: &str) -> PathBuf {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

/// Copies in another process, for the reason that [`crate::Sandbox::copy`] gives.
fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").arg("-RL").arg(from).arg(to));
}
