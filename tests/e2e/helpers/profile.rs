//! Starts tracyd and test programs, and reads the profile that results.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_test_support::{FoldedStack, Process, Program, Sandbox, Tracyd, few_samples};

pub const BINARY: &str = env!("CARGO_BIN_EXE_tracyd");
pub const LOADER: &str = match cfg!(target_arch = "aarch64") {
    true => "/lib/ld-linux-aarch64.so.1",
    false => "/lib64/ld-linux-x86-64.so.2",
};

pub fn tracyd(sandbox: &Sandbox) -> Tracyd<'_> {
    Tracyd::new(BINARY, sandbox)
}

/// A program that is built as programs are shipped: optimized, and without frame pointers.
pub fn optimized(source: &str) -> Program {
    Program::new(source).flags(&["-O2", "-fomit-frame-pointer"])
}

/// Starts a program that prints "ready".
pub fn start(sandbox: &Sandbox, program: &Path, args: &[&str]) -> Process {
    let process = sandbox.spawn(program, args);
    process.wait_for_stdout("ready");
    process
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// A recording's JSON report and its folded stacks.
pub struct Profile {
    pub report: Value,
    pub stacks: Vec<FoldedStack>,
}

impl Profile {
    pub fn read(tracyd: &Tracyd, recording: PathBuf) -> Self {
        Self {
            report: tracyd.report(&recording),
            stacks: tracyd.folded(&recording),
        }
    }

    pub fn samples(&self, key: &str) -> u64 {
        self.report["samples"][key].as_u64().unwrap()
    }

    pub fn count(&self, matches: impl Fn(&FoldedStack) -> bool) -> u64 {
        self.stacks
            .iter()
            .filter(|stack| matches(stack))
            .map(|stack| stack.count)
            .sum()
    }

    pub fn share(&self, matches: impl Fn(&FoldedStack) -> bool) -> f64 {
        self.count(matches) as f64 / self.count(|_| true) as f64
    }

    #[track_caller]
    pub fn assert_complete(&self, at_least_samples: u64, share: f64) {
        let (total, complete) = (self.samples("total"), self.samples("complete"));
        let cut: Vec<_> = self
            .stacks
            .iter()
            .filter(|it| it.frames.first().is_none_or(|root| root.starts_with('[')))
            .collect();
        assert!(
            total >= few_samples(at_least_samples),
            "only {total} samples"
        );
        assert!(
            complete as f64 >= share * total as f64,
            "{complete} of {total} are complete: {cut:#?}"
        );
    }
}

/// Whether the stack has these functions in this order, whatever lies between them.
pub fn passes_through(stack: &FoldedStack, functions: &[&str]) -> bool {
    let mut frames = stack.frames.iter();
    functions
        .iter()
        .all(|function| frames.any(|frame| frame == function))
}
