//! Recordings for the tests of exports.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_test_support::{Everything, Process, Sandbox, StockClient};

use super::profile::{optimized, text, tracyd};

/// A thread's name is the first 15 bytes.
pub const ODD_NAME: &[u8] = b"# \xff\x1b[2J;\n'\"<&]]><script>alert(1)</script>\xef\xbf\xbf 12";

pub const SHOWN: &str = "# \u{fffd}\\u{1b}[2J;\\n'\"<&]]><script>alert(1)</script>\u{ffff} 12";

/// A finished run with its JSON report.
pub struct Recorded<'a> {
    pub sandbox: &'a Sandbox,
    pub file: PathBuf,
    pub report: Value,
}

impl<'a> Recorded<'a> {
    pub fn of(sandbox: &'a Sandbox, program: &Path, args: &[&OsStr]) -> Self {
        let (tracyd, file) = (tracyd(sandbox), sandbox.path("it.tracyd"));
        let mut run = tracyd.command(&["run", "-o", text(&file), "--", text(program)]);
        Process::spawn(run.args(args)).success();
        Self {
            sandbox,
            report: tracyd.report(&file),
            file,
        }
    }

    /// A function, a thread, a zone, a plot and a message have [`ODD_NAME`].
    pub fn with_odd_names(sandbox: &'a Sandbox) -> Self {
        let built = optimized("exported.cpp")
            .client(StockClient::latest())
            .build();
        let rename = [b"--redefine-sym=to_be_renamed=", ODD_NAME].concat();
        let mut objcopy = sandbox.command("objcopy");
        objcopy.arg("--strip-debug").arg(OsStr::from_bytes(&rename));
        Process::spawn(objcopy.arg(built).arg("game")).success();
        Self::of(
            sandbox,
            &sandbox.path("game"),
            &[OsStr::from_bytes(ODD_NAME)],
        )
    }

    pub fn of_everything(sandbox: &'a Sandbox) -> Self {
        let everything = Everything {
            protocol: 83,
            fibers: true,
        };
        Self::of(sandbox, &everything.program().build(), &[])
    }

    pub fn export(&self, options: &[&str]) -> String {
        let mut command = tracyd(self.sandbox).command(&["export", text(&self.file)]);
        let output = Process::spawn(command.args(options)).success();
        assert_eq!(output.stderr, "");
        output.stdout
    }

    pub fn folded_total(&self, options: &[&str]) -> u64 {
        let weight = |line: &str| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
        self.export(options).lines().map(weight).sum()
    }

    /// The CPU time in sampling periods, which is what exports count. A thinned sample stands for several.
    pub fn periods(&self) -> u64 {
        self.periods_in(&self.report["samples"]["total_ns"])
    }

    pub fn periods_in(&self, ns: &Value) -> u64 {
        ns.as_u64().unwrap()
            / self.report["session"]["sampling_period_ns"]
                .as_u64()
                .unwrap()
    }

    pub fn sum(&self, list: &str, key: &str) -> u64 {
        let items = self.report[list].as_array().unwrap().iter();
        items.map(|item| item[key].as_u64().unwrap()).sum()
    }
}
