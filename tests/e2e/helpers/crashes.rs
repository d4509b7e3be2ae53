//! Reads the crashes in a JSON report.

use serde_json::Value;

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
