//! Compares a program under tracyd with the same program alone.

use std::collections::BTreeSet;

use tracyd_test_support::Sandbox;

/// The lines that the program prints alone, and those under `run`.
pub fn alone_and_profiled(
    sandbox: &Sandbox,
    script: impl Fn(&str) -> String,
    run: &str,
) -> [BTreeSet<String>; 2] {
    ["", run].map(|prefix| {
        let printed = sandbox.spawn("sh", &["-ec", &script(prefix)]).success();
        printed.stdout.lines().map(String::from).collect()
    })
}
