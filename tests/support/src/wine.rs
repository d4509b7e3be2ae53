//! Runs Windows programs under Wine, which is installed when it is first needed.

use std::process::Command;

use crate::readers::install_program;
use crate::{Process, Program, Sandbox};

/// The sandbox gets a script `wine`, which runs a program in this prefix.
const START: &str = r#"
x86_64-w64-mingw32-gcc -O2 -g "$0" -o "$(basename "$0" .c).exe"
echo '#!/bin/sh
WINEPREFIX=$PWD/prefix WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= exec wine "$@"' >wine
chmod +x wine
mkdir prefix
exec >/dev/null 2>&1
WINEPREFIX=$PWD/prefix wineserver --persistent
./wine wineboot --init"#;

/// A prefix in a sandbox, whose server and services run until this is dropped.
pub struct Wine {
    stop: Command,
}

impl Wine {
    /// Also builds a C file of `tests/programs` into an `.exe` file in the sandbox.
    pub fn start(sandbox: &Sandbox, source: &str) -> Self {
        install_program("/usr/lib/wine/wine64", "wine64");
        install_program("wine", "wine");
        let mut stop = sandbox.command("wineserver");
        stop.arg("--kill").env("WINEPREFIX", sandbox.path("prefix"));
        let wine = Self { stop };
        let mut shell = sandbox.command("sh");
        Process::spawn(
            shell
                .args(["-ec", START])
                .arg(Program::new(source).source()),
        )
        .success();
        wine
    }
}

impl Drop for Wine {
    fn drop(&mut self) {
        let _ = self.stop.status();
    }
}
