//! The heap of real programs, beside heaptrack's account of it.

use std::collections::BTreeSet;
use std::fs;

use tracyd_test_support::Sandbox;
use tracyd_test_support::readers::install_program;
use tracyd_test_support::workloads::{PERL_HASHES, SQLITE_INDEX};

use crate::helpers::memory::{Weighed, assert_near};
use crate::helpers::profile::tracyd;

#[test]
#[ignore = "long: installs heaptrack, which slows the programs down"]
fn the_holders_at_the_peak_agree_with_heaptrack() {
    install_program("heaptrack", "heaptrack");
    install_program("sqlite3", "sqlite3");
    for words in [PERL_HASHES, SQLITE_INDEX] {
        let sandbox = Sandbox::enter();
        let tracyd = tracyd(&sandbox);
        let ours = Weighed::by(
            &tracyd,
            &tracyd.run(&["--heap"], words[0], &words[1..]).finish(),
            &["--heap=peak"],
        );
        let script = r#"heaptrack -o theirs "$@"; heaptrack_print --flamegraph-cost-type peak -F stacks theirs.*"#;
        sandbox
            .spawn("sh", &[&["-ec", script, "sh"], words].concat())
            .success();
        let theirs = fs::read_to_string(sandbox.path("stacks")).unwrap();
        let theirs = Weighed::parse(&theirs.replace("; ", " "));
        assert_near(ours.total(), theirs.total(), words[0]);
        // heaptrack has only addresses for the functions that a stripped file does not export.
        let functions = BTreeSet::from_iter(theirs.0.iter().flat_map(|it| &it.frames));
        let is_named = |name: &str| name.starts_with("Perl_") || name.starts_with("sqlite3");
        let large = Vec::from_iter(
            functions
                .into_iter()
                .filter(|it| is_named(it) && theirs.of(it) > theirs.total() / 10),
        );
        assert!(large.len() >= 4, "{large:?}");
        for function in large {
            println!(
                "{function}: {} and {}",
                ours.of(function),
                theirs.of(function)
            );
            assert!(
                ours.of(function).abs_diff(theirs.of(function)) < theirs.total() / 20,
                "{function}"
            );
        }
    }
}
