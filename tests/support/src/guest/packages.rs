//! Debian's packages, unpacked into the test cache. Nothing is installed on the host, whose own
//! distribution and package lists play no part.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::cache::{cached, create_dir, run, tool};

pub const DEBIAN_12: &str = "bookworm";
pub const DEBIAN_13: &str = "trixie";
pub const MIRROR: &str = "http://deb.debian.org/debian";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The kernels that a guest can boot.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Kernel {
    /// 5.10, whose eBPF is too old for the probes.
    WithoutProbes,
    /// 6.1, the oldest of Debian's that takes the probes.
    Oldest,
    /// The newest that Debian 13's backports offered when the cache was filled.
    Newest,
    /// The same, with pages of 16 KiB. Only arm64 has it.
    LargePages,
}

impl Kernel {
    /// Cloud kernels need no module to boot, or to mount an NVMe disk. The directory has `vmlinuz`
    /// and `modules`, numbered in the order of loading. Some kernels have some of them built in.
    pub(super) fn files(self, arch: &'static str) -> PathBuf {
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
        let (suite, series) = match self {
            Self::WithoutProbes => ("bullseye", "linux-image-5.10."),
            Self::Oldest => (DEBIAN_12, "linux-image-6.1.0-"),
            Self::Newest | Self::LargePages => ("trixie-backports", "linux-image-"),
        };
        let flavour = match self {
            Self::LargePages => format!("-{arch}-16k"),
            _ => format!("-cloud-{arch}"),
        };
        cached("guest-kernel", (suite, &flavour, MODULES), |dir| {
            let apt = Apt::updated(suite, arch);
            let names = run(apt.command("apt-cache").args(["pkgnames", series]));
            let version = |name: &&str| -> Vec<u32> {
                let parts = name.split(|it: char| !it.is_ascii_digit());
                parts.filter_map(|part| part.parse().ok()).collect()
            };
            let name = (str::from_utf8(&names).unwrap().lines())
                .filter(|name| name.ends_with(&flavour) && name.matches('.').count() == 2)
                .max_by_key(version)
                .expect("Debian offers a cloud kernel");
            // Newer kernels come in two packages, which the first only names.
            let release = name.strip_prefix("linux-image-").unwrap();
            let mut parts =
                Vec::from(["image", "binary", "modules"].map(|it| format!("linux-{it}-{release}")));
            parts.retain(|it| !run(apt.command("apt-cache").args(["pkgnames", it])).is_empty());
            run(apt.command("apt-get").arg("download").args(parts));
            let files = apt.0.path().join("files");
            apt.unpack(&files);
            let copy = |name: &str, to: PathBuf| {
                let mut find = tool("find");
                find.arg(&files)
                    .args(["-type", "f", "-name", name, "-exec", "cp", "{}"]);
                run(find.arg(to).arg(";"));
            };
            copy("vmlinuz*", dir.join("vmlinuz"));
            create_dir(&dir.join("modules"));
            for (index, module) in MODULES.iter().enumerate() {
                copy(
                    &format!("{module}.ko*"),
                    dir.join(format!("modules/{index:02}-{module}")),
                );
            }
        })
    }
}

/// Programs for the host and the guest, with all that they depend on.
pub struct Tools(PathBuf);

impl Tools {
    pub fn fetch() -> Self {
        const PACKAGES: [&str; 5] = [
            "busybox-static",
            "debootstrap",
            "qemu-system-arm",
            "qemu-system-x86",
            "systemd-container",
        ];
        Self(cached("guest-tools", PACKAGES, |dir| {
            Apt::updated(DEBIAN_12, "amd64").install(&PACKAGES, dir);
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
    pub fn updated(suite: &str, arch: &str) -> Self {
        let apt = Self(TempDir::with_prefix("tracyd-apt-").unwrap());
        let dir = apt.0.path();
        create_dir(dir);
        let write = |name: &str, text: String| fs::write(dir.join(name), text).unwrap();
        let source = format!("deb [arch={arch} signed-by={KEYRING}] {MIRROR}");
        let mut sources = format!("{source} {suite} main\n");
        if suite == DEBIAN_12 {
            sources += &format!("{source}-security {suite}-security main\n");
        }
        write("sources.list", sources);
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
            format!(
                "{}{hooks}APT::Get::Assume-Yes true;\nDebug::NoLocking true;\nAPT::Architecture {arch};\n#clear APT::Architectures;\n",
                settings.concat()
            ),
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

    /// Unpacks these packages and all that they depend on. None of their scripts runs.
    pub fn install(&self, packages: &[&str], into: &Path) {
        let download = ["install", "--download-only", "--no-install-recommends"];
        run(self.command("apt-get").args(download).args(packages));
        self.unpack(into);
    }

    pub fn unpack(&self, into: &Path) {
        const UNPACK: &str = r#"mkdir -p "$0"
            for it in *.deb; do dpkg --fsys-tarfile "$it" | tar -x --keep-directory-symlink -C "$0"; done"#;
        run(tool("sh")
            .args(["-ec", UNPACK])
            .arg(into)
            .current_dir(&self.0));
    }
}
