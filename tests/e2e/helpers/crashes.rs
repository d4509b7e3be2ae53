//! Reads the crashes in a JSON report.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_report::CrashReport;
use tracyd_test_support::Sandbox;

use super::profile::{text, tracyd};

/// Runs a program to its crash, and returns tracyd's report and the core file of that one death.
pub fn crash_with_core(sandbox: &Sandbox, binary: &Path, args: &[&str]) -> (CrashReport, PathBuf) {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    assert!(
        !pattern.contains(['|', '/', '@']) && !pattern.trim().is_empty(),
        "this test needs core files in the working directory, but kernel.core_pattern is {pattern:?}"
    );
    let tracyd = tracyd(sandbox);
    let script = r#"mkdir cores && cd cores && ulimit -c unlimited && exec "$0" "$@""#;
    let session = tracyd.run(&[], "sh", &[&["-c", script, text(binary)], args].concat());
    let output = session.wait();
    let core = fs::read_dir(sandbox.path("cores")).unwrap().next();
    let core = core
        .unwrap_or_else(|| panic!("no core file: {output:?}"))
        .unwrap()
        .path();
    let crash = tracyd.report(&session.recording)["crashes"][0].take();
    (serde_json::from_value(crash).unwrap(), core)
}

pub fn threads(crash: &Value) -> &[Value] {
    crash["threads"].as_array().unwrap()
}

pub fn functions(thread: &Value) -> Vec<&str> {
    thread["frames"]
        .as_array()
        .unwrap()
        .iter()
        .map(|frame| frame["function"].as_str().unwrap())
        .collect()
}

/// Asserts that every thread of a crash of `crash.c` is listed with its stack.
#[track_caller]
pub fn assert_whole(crash: &Value, thread_count: usize) {
    let count = |function| {
        threads(crash)
            .iter()
            .filter(|thread| functions(thread).contains(&function))
            .count()
    };
    assert_eq!(
        (threads(crash).len(), count("bystander")),
        (thread_count, thread_count - 1),
        "{crash}"
    );
    assert!(
        threads(crash)
            .iter()
            .all(|thread| !functions(thread).is_empty()),
        "{crash}"
    );
}
