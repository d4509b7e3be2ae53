//! A backlog on several CPUs is unwound on several threads.

use std::fs;

use nix::sys::signal::Signal;
use tracyd_test_support::{Sandbox, few_samples, wait_for};

use crate::helpers::profile::{Profile, optimized, passes_through, start, text, tracyd};

#[test]
fn stacks_from_before_and_after_an_exec_in_one_backlog_are_all_right() {
    let [first, second] = ["backlog.c", "deep.c"].map(|it| optimized(it).build());
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    // Enough for two threads, and little enough for the smallest rings.
    let programs = ["0", "1"].map(|cpu| start(&sandbox, &first, &[cpu, text(&second), "6", "0.1"]));
    let session = tracyd.attach(&[], &programs.each_ref().map(|it| it.pid()));
    session.signal(Signal::SIGSTOP);
    let status = format!("/proc/{}/status", session.pid());
    wait_for("the stop", || {
        fs::read_to_string(&status)
            .unwrap()
            .contains("(stopped)")
            .then_some(())
    });
    programs.iter().for_each(|it| it.send_line(""));
    programs.iter().for_each(|it| _ = it.success());
    session.signal(Signal::SIGCONT);

    let profile = Profile::read(&tracyd, session.finish());
    profile.assert_complete(100, 0.97);
    let before = profile.count(|it| passes_through(it, &["main", "before_exec"]));
    let after = profile.count(|it| passes_through(it, &["main", "descend", "bottom"]));
    assert!(
        before.min(after) >= few_samples(40),
        "{:#?}",
        profile.stacks
    );
}
