//! Reads the stacks of a recording by a weight other than CPU time.

use std::path::{Path, PathBuf};

use tracyd_test_support::{FoldedStack, Process, Program, Tracyd};

/// What each `leak_` function of `memory.c` keeps.
pub const LEAK_BYTES: u64 = 32 << 20;
pub const LEAKS: [&str; 6] = [
    "leak_small",
    "leak_relatives",
    "leak_resized",
    "leak_mapped",
    "leak_huge",
    "leak_populated",
];
pub const CHURNS: [&str; 4] = [
    "churn_small",
    "churn_mapped",
    "churn_advised",
    "churn_moved",
];

pub fn memory_program() -> Program {
    Program::new("memory.c").flags(&["-O1", "-fno-builtin"])
}

pub fn plain_memory_program() -> PathBuf {
    memory_program().build()
}

/// Folded stacks with any weight.
#[derive(Debug)]
pub struct Weighed(pub Vec<FoldedStack>);

impl Weighed {
    #[track_caller]
    pub fn by(tracyd: &Tracyd, recording: &Path, options: &[&str]) -> Self {
        Self::parse(
            &Process::spawn(tracyd.command(&["export"]).args(options).arg(recording))
                .success()
                .stdout,
        )
    }

    pub fn parse(folded: &str) -> Self {
        Self(folded.lines().map(FoldedStack::parse).collect())
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|it| it.count).sum()
    }

    pub fn of(&self, function: &str) -> u64 {
        self.0
            .iter()
            .filter(|it| it.has(function))
            .map(|it| it.count)
            .sum()
    }

    /// Each leak is found within 10%, and no churn is blamed.
    #[track_caller]
    pub fn assert_only_leaks(&self, leaks: &[&str]) {
        leaks
            .iter()
            .for_each(|leak| assert_near(self.of(leak), LEAK_BYTES, leak));
        for churn in CHURNS {
            assert!(
                self.of(churn) < LEAK_BYTES / 20,
                "{churn} has {}",
                self.of(churn)
            );
        }
    }
}

#[track_caller]
pub fn assert_near(found: u64, truth: u64, what: &str) {
    assert!(
        found.abs_diff(truth) <= truth / 10,
        "{what}: {found} for {truth}"
    );
}
