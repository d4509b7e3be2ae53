//! Every thread's stack when a program dies.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::Value;
use tracyd_test_support::{Output, Program, Sandbox, StockClient, StrictViewer, few_samples};

use crate::helpers::crashes::{assert_whole, functions, threads};
use crate::helpers::profile::{Profile, optimized, start, text, tracyd};

struct Outcome {
    output: Output,
    profile: Profile,
}

impl Outcome {
    fn of(sandbox: &Sandbox, program: &Path, args: &[&str]) -> Self {
        let tracyd = tracyd(sandbox);
        let session = tracyd.run(&[], program, args);
        Self {
            output: session.wait(),
            profile: Profile::read(&tracyd, session.recording.clone()),
        }
    }

    fn crashes(&self) -> &[Value] {
        self.profile.report["crashes"].as_array().unwrap()
    }

    /// The only crash has this signal, and its crashed thread passes through these functions.
    #[track_caller]
    fn assert_crash(&self, signal: &str, innermost_first: &[&str]) -> &Value {
        let [crash] = self.crashes() else {
            panic!("{:#?}", self.output)
        };
        assert_eq!(crash["signal"], signal, "{}", self.output.stderr);
        let crashed: Vec<_> = threads(crash)
            .iter()
            .filter(|thread| thread["crashed"] == true)
            .collect();
        assert_eq!(crashed.len(), 1);
        let mut functions = functions(crashed[0]).into_iter();
        let has_all = innermost_first
            .iter()
            .all(|part| functions.any(|function| function.contains(part)));
        assert!(has_all, "{}", self.output.stderr);
        crash
    }

    #[track_caller]
    fn assert_printed(&self, words: &[&str]) {
        let printed = self.output.stderr.to_lowercase();
        assert!(
            words
                .iter()
                .all(|word| printed.contains(&word.to_lowercase())),
            "{}",
            self.output.stderr
        );
    }
}

#[test]
fn each_kind_of_fault_has_its_cause_and_all_two_hundred_stacks() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    for (mode, signal, function, words) in [
        ("null", Signal::SIGSEGV, "write_to_null", "null pointer"),
        ("null-call", Signal::SIGSEGV, "call_null", "null"),
        ("abort", Signal::SIGABRT, "give_up", "abort"),
        ("overflow", Signal::SIGSEGV, "recurse", "stack overflow"),
        ("divide", Signal::SIGFPE, "divide", "SIGFPE"),
        ("bus", Signal::SIGBUS, "read_past_file", "SIGBUS"),
    ] {
        let outcome = Outcome::of(&sandbox, &program, &[mode, "200", "0.1"]);
        let crash = outcome.assert_crash(signal.as_str(), &[function]);
        assert_whole(crash, 200);
        assert_eq!(
            threads(crash)[0]["stack_end"] == "truncated",
            mode == "overflow"
        );
        outcome.assert_printed(&[words, function, "crash.c:", "bystander"]);
        assert!(
            outcome.output.stderr.lines().count() < 120,
            "{}",
            outcome.output.stderr
        );
        assert_eq!(outcome.output.status.code(), Some(128 + signal as i32));
        assert!(outcome.profile.count(|stack| stack.has("warm_up")) > few_samples(30));
    }
}

#[test]
fn a_kill_names_its_sender_and_leaves_the_status_alone() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGABRT] {
        let victim = start(&sandbox, &program, &["wait", "200"]);
        let session = tracyd.attach(&[], &[victim.pid()]);
        victim.signal(signal);
        assert_eq!(victim.wait().status.signal(), Some(signal as i32));
        let crash = &tracyd.report(&session.finish())["crashes"][0];
        assert_eq!(
            (&crash["signal"], &crash["pid"]),
            (&signal.as_str().into(), &victim.pid().into())
        );
        assert_whole(crash, 200);
        assert!(
            session.stderr().contains(&std::process::id().to_string()),
            "{}",
            session.stderr()
        );
    }
}

#[test]
fn ordinary_ends_are_no_crashes() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    for (mode, status) in [("exit", 0), ("exec", 0), ("routine", 3), ("recover", 3)] {
        let outcome = Outcome::of(&sandbox, &program, &[mode, "20"]);
        assert!(
            outcome.crashes().is_empty(),
            "{mode}: {}",
            outcome.output.stderr
        );
        assert_eq!(outcome.output.status.code(), Some(status));
    }
}

#[test]
fn the_true_fault_shows_through_the_programs_handler() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    for (mode, status) in [
        ("handler-abort", 134),
        ("handler-raise", 139),
        ("handler-exit", 3),
        ("routine-then-handler", 134),
    ] {
        let outcome = Outcome::of(&sandbox, &program, &[mode, "5"]);
        let crash = outcome.assert_crash("SIGSEGV", &["write_to_null", "main", "_start"]);
        assert_whole(crash, 5);
        assert_eq!(functions(&threads(crash)[0])[0], "write_to_null");
        outcome.assert_printed(&["null pointer"]);
        assert_eq!(outcome.output.status.code(), Some(status));
    }
}

#[test]
fn a_fault_counts_also_if_its_thread_is_slow_to_exit() {
    assert_all_whole(
        r#"for n in $(seq 10); do "$0" handler-exit-last 50; done; true"#,
        10,
    );
}

#[test]
fn a_signal_that_was_handled_long_ago_takes_no_blame() {
    let program = optimized("crash.c").build();
    Outcome::of(&Sandbox::enter(), &program, &["abort-after-pipe"])
        .assert_crash("SIGABRT", &["give_up"]);
}

#[test]
fn the_true_fault_shows_through_a_sanitizer() {
    let program = Program::new("crash.c")
        .flags(&["-O1", "-fsanitize=address"])
        .build();
    let sandbox = Sandbox::enter();
    let outcome = Outcome::of(&sandbox, &program, &["null", "3"]);
    assert_whole(
        outcome.assert_crash("SIGSEGV", &["write_to_null", "main"]),
        3,
    );
    assert_eq!(outcome.output.status.code(), Some(1));
}

#[test]
fn an_uncaught_exception_shows_its_thrower() {
    let program = optimized("crash_throw.cpp").build();
    let outcome = Outcome::of(&Sandbox::enter(), &program, &[]);
    let crash = outcome.assert_crash(
        "SIGABRT",
        &[
            "abort",
            "std::terminate",
            "__cxa_throw",
            "level::load",
            "main",
        ],
    );
    assert_eq!(threads(crash).len(), 2);
}

#[test]
fn rust_panics_and_overflows() {
    let program = Program::new("crash_rust.rs")
        .flags(&["-O", "-Cpanic=abort"])
        .build();
    let sandbox = Sandbox::enter();
    Outcome::of(&sandbox, &program, &[]).assert_crash(
        "SIGABRT",
        &["panic", "crash_rust::give_up", "crash_rust::main"],
    );
    let overflow = Outcome::of(&sandbox, &program, &["overflow"]);
    let crash = overflow.assert_crash("SIGSEGV", &["crash_rust::recurse"; 100]);
    assert_eq!(threads(crash)[0]["name"], "deep");
    overflow.assert_printed(&["stack overflow", "SIGABRT"]);
}

#[test]
fn a_crash_right_after_exec_or_dlopen_has_names() {
    let program = optimized("crash.c").build();
    let library = optimized("crash_library.c")
        .flags(&["-shared", "-fPIC"])
        .build();
    let sandbox = Sandbox::enter();
    Outcome::of(&sandbox, &program, &["null"]).assert_crash("SIGSEGV", &["write_to_null", "main"]);
    let outcome = Outcome::of(&sandbox, &program, &["library", "1", "0", text(&library)]);
    outcome.assert_crash("SIGSEGV", &["fault_in_library", "main"]);
}

fn assert_all_whole(script: &str, crashes: usize) {
    let program = optimized("crash.c").build();
    let outcome = Outcome::of(
        &Sandbox::enter(),
        "sh".as_ref(),
        &["-c", script, text(&program)],
    );
    assert_eq!(outcome.crashes().len(), crashes);
    outcome
        .crashes()
        .iter()
        .for_each(|crash| assert_whole(crash, 50));
}

#[test]
fn ten_programs_that_crash_at_once_are_each_whole() {
    assert_all_whole(
        r#"for n in $(seq 10); do "$0" wait 50 >$n & all="$all $!"; done
        until [ $(cat $(seq 10) | wc -l) = 10 ]; do sleep 0.05; done; kill -SEGV $all; wait"#,
        10,
    );
}

#[test]
fn five_hundred_crashes_lose_no_thread() {
    assert_all_whole(
        r#"ulimit -c 0; for n in $(seq 250); do "$0" null 50; "$0" abort 50; done 2>/dev/null"#,
        500,
    );
}

#[test]
fn the_true_fault_shows_through_tracys_handler() {
    let program = Program::new("crash_client.cpp")
        .client(StockClient::latest())
        .build();
    let outcome = Outcome::of(&Sandbox::enter(), &program, &[]);
    let crash = outcome.assert_crash("SIGSEGV", &["write_to_null", "main"]);
    assert!(
        threads(crash)
            .iter()
            .all(|thread| !functions(thread).is_empty())
    );
    assert_eq!(
        outcome.output.status.code(),
        Some(128 + Signal::SIGSEGV as i32)
    );
}

#[test]
fn a_client_that_hangs_in_its_handler_is_reported() {
    let program = Program::new("crash_client.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], program, &["misuse"]);
    let model = StrictViewer::new(83).connect(session.address).finish();
    assert!(model.crash.is_some());
    let outcome = Outcome {
        output: session.wait(),
        profile: Profile::read(&tracyd, session.recording.clone()),
    };
    let crash = outcome.assert_crash("SIGSEGV", &["tracy::Profiler::Worker"]);
    assert!(
        threads(crash)
            .iter()
            .any(|thread| functions(thread).contains(&"misuse()")),
        "{crash}"
    );
    outcome.assert_printed(&["hung", "kill -KILL"]);
}
