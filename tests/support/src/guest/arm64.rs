//! Debian 12's programs for arm64, which an arm64 guest has in place of the host's.

use std::path::{Path, PathBuf};

use super::packages::{Apt, DEBIAN_12};
use crate::cache::{cached, run, tool};

const PACKAGES: &str = "base-files base-passwd bash binutils busybox-static coreutils dash debuginfod diffutils \
    e2fsprogs findutils gcc gdb golang-go grep gzip iproute2 libboost-context-dev libc-bin libc6-dev libcap2-bin \
    libjemalloc2 liblua5.4-dev libluajit-5.1-dev libmimalloc2.0 libopenblas-dev libpython3-dev libssl-dev \
    libstdc++6 lua5.1 lua5.2 lua5.3 lua5.4 luajit make mawk mount musl-dev ncurses-base nodejs openssl perl procps \
    python3 redis-server sed sqlite3 squashfs-tools squashfuse tar time tmux util-linux wget xz-utils";

const MERGE_USR: &str = "for it in bin lib sbin; do mkdir -p usr/$it; ln -s usr/$it $it; done";

/// Does what the packages' scripts would, and gives the host's compiler musl's files and two more linkers.
const CONFIGURE: &str = r#"ln -s mawk usr/bin/awk; ln -s gcc usr/bin/cc
    for it in passwd group; do cp usr/share/base-passwd/$it.master etc/$it; done
    cp usr/share/libc-bin/nsswitch.conf etc; echo '127.0.0.1 localhost' >etc/hosts
    ln -s openblas-pthread/libopenblas.so.0 usr/lib/aarch64-linux-gnu
    mkdir linkers; ln -s /usr/bin/ld.lld /usr/bin/ld.mold linkers
    sed "s|/usr/|$PWD/usr/|g" usr/lib/aarch64-linux-musl/musl-gcc.specs >musl.specs"#;

/// The unpacked files.
pub struct Arm64(PathBuf);

impl Arm64 {
    pub fn fetch() -> Self {
        Self(cached("guest-arm64", (PACKAGES, CONFIGURE), |dir| {
            let shell = |script| run(tool("sh").args(["-ec", script]).current_dir(dir));
            shell(MERGE_USR);
            Apt::updated(DEBIAN_12, "arm64")
                .install(&Vec::from_iter(PACKAGES.split_whitespace()), dir);
            shell(CONFIGURE);
        }))
    }

    /// Returns where the host has a file of the guest's `/usr` or `/etc`.
    pub fn path(&self, in_guest: impl AsRef<Path>) -> PathBuf {
        self.0.join(in_guest.as_ref().strip_prefix("/").unwrap())
    }

    /// Turns a compiler's command line into one with which the host builds for the guest.
    pub fn cross(&self, mut words: Vec<String>) -> Vec<String> {
        let root = self.0.display();
        let libraries = format!("{root}/usr/lib/aarch64-linux-gnu");
        let of_packages = format!(
            "-idirafter {root}/usr/include -idirafter {root}/usr/include/aarch64-linux-gnu \
             -idirafter {root}/usr/include/aarch64-linux-gnu/openblas-pthread \
             -L/usr/aarch64-linux-gnu/lib -L{libraries} -L{libraries}/openblas-pthread -Wl,-rpath-link={libraries}"
        );
        let start = match &*words.remove(0) {
            "rustc" => {
                "rustc --target=aarch64-unknown-linux-gnu -Clinker=aarch64-linux-gnu-gcc".into()
            }
            "python3" => "python3".into(),
            "musl-gcc" => format!("aarch64-linux-gnu-gcc -specs {root}/musl.specs"),
            clang @ ("clang" | "clang++") => {
                format!("{clang} --target=aarch64-linux-gnu {of_packages}")
            }
            gcc => format!("aarch64-linux-gnu-{gcc} -B{root}/linkers {of_packages}"),
        };
        start
            .split_whitespace()
            .map(String::from)
            .chain(words)
            .collect()
    }
}
