//! Assertions on what `tracyd stacks` says of the program `standstill.cpp`.

use serde_json::{Value, json};
use tracyd_test_support::{Process, Sandbox};

use super::profile::tracyd;

/// The output of `stacks --json`.
pub struct Stacks(pub Value);

impl Stacks {
    pub fn parse(json: &str) -> Self {
        Self(serde_json::from_str(json).unwrap())
    }

    pub fn of(sandbox: &Sandbox, pid: u32) -> Self {
        let mut command = tracyd(sandbox).command(&["stacks", &pid.to_string(), "--json"]);
        let output = Process::spawn(&mut command).success();
        assert_eq!(output.stderr, "");
        Self::parse(&output.stdout)
    }

    pub fn threads(&self) -> &[Value] {
        self.0["threads"].as_array().unwrap()
    }

    #[track_caller]
    pub fn thread(&self, name: &str) -> &Value {
        let found = self.threads().iter().find(|it| it["name"] == name);
        found.unwrap_or_else(|| panic!("no thread {name} in {:#}", self.0))
    }

    /// Asserts that the thread has a whole stack, which passes through `function`.
    #[track_caller]
    pub fn assert_in(&self, name: &str, function: &str) -> &Value {
        let thread = self.thread(name);
        let mut frames = thread["frames"].as_array().unwrap().iter();
        let frame = frames.find(|frame| frame["function"] == function);
        let frame = frame.unwrap_or_else(|| panic!("no {function} in {thread:#}"));
        assert!(frame["file"].as_str().unwrap().ends_with("standstill.cpp"));
        assert_eq!(thread["stack_end"], "complete", "{thread:#}");
        thread
    }

    #[track_caller]
    pub fn assert_deadlocked(&self) {
        let teller = self.assert_in("teller", "deposit");
        let auditor = self.assert_in("auditor", "audit");
        assert_eq!(teller["waits_for"]["owner"], auditor["tid"]);
        assert_eq!(auditor["waits_for"]["owner"], teller["tid"]);
        assert_eq!(
            self.0["deadlocks"],
            json!([[teller["tid"], auditor["tid"]]])
        );
    }

    /// Checks the threads that the program has in its `states` mode.
    #[track_caller]
    pub fn assert_all_states(&self) {
        assert_eq!(self.assert_in("cruncher", "crunch")["state"], "running");
        assert_eq!(self.assert_in("idler", "idle")["state"], "sleeping");
        let parent = self.assert_in("parent", "await_child");
        assert_eq!(parent["state"], "uninterruptible");
        self.assert_in("napper", "nap");
        self.assert_in("standstill", "main");
        assert_eq!(self.threads().len(), 5, "the child is another process");
    }
}
