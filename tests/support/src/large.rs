//! Large programs with their debug information, as their makers ship them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::Sandbox;
use crate::cache::{cached, run};
use crate::guest::{Apt, DEBIAN_12};
use crate::readers::python_packages;

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
const OWN_LIBRARIES: &str = "usr/lib/x86_64-linux-gnu/ceph";

/// Debian's Ceph. Its C++ library has 240 MB of DWARF from gcc, compressed to 100 MB.
pub struct Ceph(PathBuf);

impl Ceph {
    pub fn fetch() -> Self {
        const PACKAGES: [&str; 10] = [
            "ceph-base",
            "libboost-iostreams1.74.0",
            "libboost-thread1.74.0",
            "libfmt9",
            "libibverbs1",
            "libnl-3-200",
            "libnl-route-3-200",
            "librados2",
            "librados2-dbg",
            "librdmacm1",
        ];
        Self(cached("ceph", PACKAGES, |dir| {
            let apt = Apt::updated(DEBIAN_12, "amd64");
            run(apt.command("apt-get").arg("download").args(PACKAGES));
            apt.unpack(dir);
            // Beside the library, every profiler finds them by the debug link.
            let script = format!("mv usr/lib/debug/.build-id/*/*.debug {OWN_LIBRARIES}");
            run(Command::new("sh").args(["-c", &script]).current_dir(dir));
        }))
    }

    pub fn largest_debug_file(&self) -> PathBuf {
        let files = fs::read_dir(self.0.join(OWN_LIBRARIES)).unwrap();
        let files = files.map(Result::unwrap);
        let largest = files.max_by_key(|it| it.metadata().unwrap().len());
        largest.unwrap().path()
    }

    pub fn command(&self, sandbox: &Sandbox, program: &str) -> Command {
        let libraries = [LIBRARIES, OWN_LIBRARIES, "lib/x86_64-linux-gnu"];
        let libraries = std::env::join_paths(libraries.map(|it| self.0.join(it))).unwrap();
        let mut command = sandbox.command(self.0.join("usr/bin").join(program));
        command.env("LD_LIBRARY_PATH", libraries);
        command
    }
}

/// The engine of the Pants build system: 200 MB of Rust, most of it DWARF.
pub fn pants_engine() -> PathBuf {
    let wheel = [
        "--only-binary=:all:",
        "--python-version=3.9",
        "--ignore-requires-python",
        "pantsbuild.pants==2.17.1",
    ];
    python_packages("pants", &wheel).join("pants/engine/internals/native_engine.so")
}
