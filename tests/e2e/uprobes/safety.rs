//! Probes cost a program little, stay in the session's processes, and leave nothing behind.

use nix::sys::signal::Signal;
use tracyd_test_support::{Process, Sandbox, wait_for};

use crate::helpers::profile::{Profile, passes_through, start, tracyd};
use crate::helpers::timed::{ROUNDS, assert_whole, figure, timed_calls, zone, zone_at};

/// Has the program call its function, and returns whether that has a breakpoint.
fn is_probed(server: &Process) -> bool {
    let line = server.stdout().lines().count();
    server.send_line("");
    server.wait_for_stdout(&format!("line {line} probed ")) == "1"
}

#[test]
fn only_the_sessions_process_is_probed_and_a_killed_tracyd_leaves_nothing() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let [chosen, other] = [(); 2].map(|()| start(&sandbox, &program, &["serve"]));
    let tracyd = tracyd(&sandbox);
    let session = tracyd.attach(&zone_at(&["leaf"]), &[chosen.pid()]);
    assert_eq!([&chosen, &other].map(is_probed), [true, false]);
    session.interrupt();
    assert_whole(&tracyd.report(&session.finish()), &[("leaf", ROUNDS)]);
    assert!(!is_probed(&chosen));

    let session = tracyd.attach(&zone_at(&["leaf"]), &[chosen.pid()]);
    session.signal(Signal::SIGSTOP);
    assert!(is_probed(&chosen));
    session.signal(Signal::SIGKILL);
    wait_for("the probes to go", || (!is_probed(&chosen)).then_some(()));
}

#[test]
fn two_sessions_each_see_every_call_once() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let server = start(&sandbox, &program, &["serve"]);
    let tracyd = tracyd(&sandbox);
    let sessions = [(); 2].map(|()| tracyd.attach(&zone_at(&["leaf"]), &[server.pid()]));
    for (session, lines) in sessions.iter().zip(1..) {
        assert!(is_probed(&server));
        session.interrupt();
        assert_whole(
            &tracyd.report(&session.finish()),
            &[("leaf", lines * ROUNDS)],
        );
    }
}

#[test]
fn a_hot_function_is_let_go_by_name_and_its_samples_are_whole() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let options = [zone_at(&["leaf", "recurse"]), vec!["-F", "10000"]].concat();
    let session = tracyd.run(&options, program, &["hot"]);
    let profile = Profile::read(&tracyd, session.finish());
    assert!(
        session.stderr().contains("let go of leaf:"),
        "{}",
        session.stderr()
    );
    assert_eq!(session.wait_for_stdout("still probed "), "0");
    let leaf = zone(&profile.report, "leaf");
    assert!(
        leaf["calls_missing"] == true && figure(leaf, "partial") > 0,
        "{leaf}"
    );
    assert_whole(&profile.report, &[("recurse", ROUNDS)]);
    // The thread is nearly always in a probe until then, at a trap or at a stepped instruction.
    profile.assert_complete(1000, 0.999);
    let in_leaf = profile.count(|it| it.has("leaf"));
    assert_eq!(
        in_leaf,
        profile.count(|it| passes_through(it, &["_start", "main", "leaf"]))
    );
    let stacks = profile.stacks.iter();
    let stepped = Vec::from_iter(
        stacks.filter(|it| it.frames.iter().any(|it| it.starts_with("[anonymous]"))),
    );
    assert!(stepped.is_empty(), "{stepped:?}");
}
