//! Assertions on commands that must fail.

use tracyd_test_support::Output;

/// Asserts that a command failed with a single line, which has all these words.
#[track_caller]
pub fn assert_refused(output: &Output, words: &[&str]) {
    assert!(!output.status.success(), "{output:?}");
    assert_eq!(output.stderr.lines().count(), 1, "{output:?}");
    assert!(
        words.iter().all(|word| output.stderr.contains(word)),
        "{output:?}"
    );
}

/// Asserts that a command failed, and printed these words among any others.
#[track_caller]
pub fn assert_fails_with(output: &Output, words: &str) {
    assert!(
        !output.status.success() && output.stderr.contains(words),
        "{output:?}"
    );
}
