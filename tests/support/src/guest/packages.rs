//! Debian 12's packages, unpacked into the test cache. Nothing is installed on the host, whose own
//! distribution and package lists play no part.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::cache::{cached, create_dir, run, tool};

pub const SUITE: &str = "bookworm";
pub const MIRROR: &str = "http://deb.debian.org/debian";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The kernels that a guest can boot.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Kernel {
    /// 6.1, the oldest that tracyd supports.
    Oldest,
    /// The newest that Debian 12 offered when the cache was filled.
    Newest,
}

impl Kernel {
    /// Cloud kernels need no module to boot, or to mount an NVMe disk. The directory has `vmlinuz`
    /// and `modules`, numbered in the order of loading. Some kernels have some of them built in.
    pub(super) fn files(self) -> PathBuf {
        const MODULES: [&str; 10] = [
            // A real host would load these for sockets and containers.
            "inet_diag",
            "tcp_diag",
            "overlay",
            // These are needed to mount the host's files.
            "virtio_ring",
            "virtio",
            "virtio_pci_legacy_dev",
            "virtio_pci_modern_dev",
            "virtio_pci",
            "fuse",
            "virtiofs",
        ];
        cached("guest-kernel", (self, MODULES), |dir| {
            let apt = Apt::updated();
            let series = match self {
                Self::Oldest => "linux-image-6.1.0-",
                Self::Newest => "linux-image-",
            };
            let names = run(apt.command("apt-cache").args(["pkgnames", series]));
            let version = |name: &&str| -> Vec<u32> {
                let parts = name.split(|it: char| !it.is_ascii_digit());
                parts.filter_map(|part| part.parse().ok()).collect()
            };
            let name = (str::from_utf8(&names).unwrap().lines())
                .filter(|name| name.ends_with("-cloud-amd64") && name.matches('.').count() == 2)
                .max_by_key(version)
                .expect("Debian offers a cloud kernel");
            run(apt.command("apt-get").args(["download", name]));
            let files = apt.0.path().join("files");
            apt.unpack(&files);
            let image = name.replace("linux-image", "boot/vmlinuz");
            fs::copy(files.join(image), dir.join("vmlinuz")).unwrap();
            create_dir(&dir.join("modules"));
            for (index, module) in MODULES.iter().enumerate() {
                run(tool("find")
                    .arg(&files)
                    .args(["-name", &format!("{module}.ko*"), "-exec", "cp", "{}"])
                    .arg(dir.join(format!("modules/{index:02}-{module}")))
                    .arg(";"));
            }
        })
    }
}

/// Programs for the host and the guest, with all that they depend on.
pub struct Tools(PathBuf);

impl Tools {
    pub fn fetch() -> Self {
        const PACKAGES: [&str; 4] = [
            "busybox-static",
            "debootstrap",
            "qemu-system-x86",
            "systemd-container",
        ];
        Self(cached("guest-tools", PACKAGES, |dir| {
            let apt = Apt::updated();
            let download = ["install", "--download-only", "--no-install-recommends"];
            run(apt.command("apt-get").args(download).args(PACKAGES));
            apt.unpack(dir);
        }))
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.join(path)
    }

    /// The words that start one of the programs with its own loader and libraries.
    pub fn words(&self, program: &str) -> [OsString; 4] {
        let libraries = [
            "lib/x86_64-linux-gnu",
            "usr/lib/x86_64-linux-gnu",
            "usr/lib/x86_64-linux-gnu/systemd",
        ];
        [
            self.path("lib/x86_64-linux-gnu/ld-linux-x86-64.so.2")
                .into(),
            "--library-path".into(),
            std::env::join_paths(libraries.map(|it| self.path(it))).unwrap(),
            self.path(program).into(),
        ]
    }
}

/// An apt that takes nothing for installed, and keeps its state and downloads in one directory.
pub(crate) struct Apt(TempDir);

impl Apt {
    pub fn updated() -> Self {
        let apt = Self(TempDir::with_prefix("tracyd-apt-").unwrap());
        let dir = apt.0.path();
        create_dir(dir);
        let write = |name: &str, text: String| fs::write(dir.join(name), text).unwrap();
        let source = format!("deb [arch=amd64 signed-by={KEYRING}] {MIRROR}");
        write(
            "sources.list",
            format!("{source} {SUITE} main\n{source}-security {SUITE}-security main\n"),
        );
        write("status", String::new());
        let settings = [
            ("State::status", "status"),
            ("State::lists", "lists"),
            ("State::extended_states", "extended_states"),
            ("Cache", ""),
            ("Cache::archives", ""),
            ("Etc::sourcelist", "sources.list"),
            ("Etc::sourceparts", "none"),
            ("Etc::preferences", "none"),
            ("Etc::preferencesparts", "none"),
        ];
        let settings = settings.map(|(key, name)| format!("Dir::{key} {:?};\n", dir.join(name)));
        // The host's hooks would act on the host's own state.
        let hooks = "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n";
        write(
            "apt.conf",
            settings.concat() + hooks + "APT::Get::Assume-Yes true;\nDebug::NoLocking true;\n",
        );
        run(tool("mkdir")
            .args(["-p", "lists/partial", "partial"])
            .current_dir(dir));
        run(apt.command("apt-get").args(["update", "--error-on=any"]));
        apt
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = tool(program);
        command
            .current_dir(&self.0)
            .arg("-c")
            .arg(self.0.path().join("apt.conf"));
        command
    }

    pub fn unpack(&self, into: &Path) {
        for entry in fs::read_dir(&self.0).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|it| it == "deb") {
                run(tool("dpkg").arg("-x").arg(path).arg(into));
            }
        }
    }
}
