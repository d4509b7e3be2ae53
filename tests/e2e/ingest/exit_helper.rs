//! The exit helper releases clients that wait for a viewer which will never come.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use nix::sys::signal::Signal;
use tracyd_test_support::{Sandbox, Session, StockClient, wait_for};

use crate::helpers::clients::{
    cases, count, lean, on_demand, plain, wait_for_exit_status, without_loader,
};
use crate::helpers::processes::{signal, status};
use crate::helpers::profile::tracyd;

/// Runs a shell line, in which "$0" is the program, and returns the exit helper's pid.
fn run_with_exit_helper(sandbox: &Sandbox, program: &Path, line: &str) -> (Session, u32) {
    let line = format!("echo helper $TRACYD_GUARDIAN; {line}");
    let args = ["-c", &line, program.to_str().unwrap()];
    let session = tracyd(sandbox).run(&[], "sh", &args);
    let exit_helper = session.wait_for_stdout("helper ").parse().unwrap();
    (session, exit_helper)
}

fn wait_until_gone(exit_helper: u32) {
    let is_gone = || {
        matches!(
            status(exit_helper, "State").chars().next(),
            None | Some('Z')
        )
    };
    wait_for("the exit helper to leave", || is_gone().then_some(()));
}

#[test]
fn the_exit_helper_releases_clients_after_tracyd_is_killed() {
    // The first is connected when tracyd dies, and the second starts afterwards.
    let line = r#""$0" outlive go && "$0" ticks 1; echo status $?"#;
    for program in [plain(), on_demand(), lean(), without_loader()] {
        let sandbox = Sandbox::enter();
        let (session, exit_helper) = run_with_exit_helper(&sandbox, &program, line);
        session.wait_for_stdout("ready");
        signal(exit_helper, Signal::SIGTERM);
        session.signal(Signal::SIGKILL);
        assert_eq!(session.wait().status.signal(), Some(Signal::SIGKILL as i32));
        fs::write(sandbox.path("go"), "").unwrap();
        wait_for_exit_status(&session);
        wait_until_gone(exit_helper);
    }
}

#[test]
fn the_exit_helper_releases_a_descendant_that_outlives_the_program() {
    let line = r#"(until [ -e go ]; do sleep 0.1; done; "$0" ticks 1; echo status $?) &"#;
    let sandbox = Sandbox::enter();
    let (session, exit_helper) = run_with_exit_helper(&sandbox, &without_loader(), line);
    session.success();
    fs::write(sandbox.path("go"), "").unwrap();
    wait_for_exit_status(&session);
    wait_until_gone(exit_helper);
}

#[test]
fn the_exit_helper_releases_two_clients_of_one_process_and_one_without_a_first_thread() {
    let private = ["-shared", "-fPIC", "-Wl,-Bsymbolic"];
    let library = cases(StockClient::latest()).flags(&private).build();
    let line = format!(
        r#"(until [ -e go ]; do sleep 0.1; done
        LD_PRELOAD={} "$0" ticks 1 && "$0" leaderless </dev/null; echo status $?) &"#,
        library.display()
    );
    let sandbox = Sandbox::enter();
    let (session, exit_helper) = run_with_exit_helper(&sandbox, &plain(), &line);
    session.success();
    fs::write(sandbox.path("go"), "").unwrap();
    wait_for_exit_status(&session);
    wait_until_gone(exit_helper);
}

#[test]
fn a_client_in_a_namespace_without_loopback_still_exits() {
    let sandbox = Sandbox::enter();
    let (session, exit_helper) =
        run_with_exit_helper(&sandbox, &plain(), r#"unshare -n "$0" ticks 3"#);
    let report = tracyd(&sandbox).report(&session.finish());
    assert_eq!(count(&report, "zones", "tick"), 3);
    wait_until_gone(exit_helper);
}
