//! A backlog on several CPUs is unwound on several threads.

use std::thread;

use nix::sys::signal::Signal;
use tracyd_test_support::{Sandbox, few_samples};

use crate::helpers::processes::stop;
use crate::helpers::profile::{Profile, optimized, passes_through, start, text, tracyd};

/// Lets a backlog build up on two CPUs, across an exec, and checks the stacks in the recording.
/// Returns how many of them the log says were unwound in parallel.
fn unwind_a_backlog() -> u64 {
    let [first, second] = ["backlog.c", "deep.c"].map(|it| optimized(it).build());
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    // Enough for two threads, and little enough for the smallest rings.
    let programs = ["0", "1"].map(|cpu| start(&sandbox, &first, &[cpu, text(&second), "6", "0.1"]));
    let session = tracyd.attach(&["-v"], &programs.each_ref().map(|it| it.pid()));
    stop(session.pid());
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
    let stacks = |line: &str| -> Option<u64> {
        let fields = line.split_once("unwound in parallel")?.1;
        fields.split_once("stacks=")?.1.trim().parse().ok()
    };
    session.stderr().lines().filter_map(stacks).sum()
}

#[test]
fn stacks_from_before_and_after_an_exec_in_one_backlog_are_all_right() {
    if thread::available_parallelism().unwrap().get() == 1 {
        assert_eq!(unwind_a_backlog(), 0, "one CPU needs no second thread");
        return;
    }
    // On a busy host, tracyd may be stopped before it knows the programs. It then unwinds alone.
    let is_parallel = (0..3).any(|_| unwind_a_backlog() >= few_samples(100));
    assert!(is_parallel, "the backlog was not unwound in parallel");
}
