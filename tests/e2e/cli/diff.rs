//! `diff` and its gate on real programs.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_test_support::{Output, Sandbox, Tracyd};

use crate::helpers::perf_only::run_as_user;
use crate::helpers::profile::{optimized, text, tracyd};

fn gate(tracyd: &Tracyd, before: &Path, after: &Path, options: &[&str]) -> Output {
    let pair = ["diff", text(before), text(after), "--fail-over", "10"];
    tracyd.output(&[&pair, options].concat())
}

#[track_caller]
fn assert_fails(output: &Output, words: &str) {
    assert_eq!(output.status.code(), Some(1), "{}", output.stdout);
    assert!(output.stderr.contains(words), "{}", output.stderr);
}

#[test]
fn a_new_wait_fails_the_gate_and_is_named() {
    let program = optimized("added_wait.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let [before, after] = ["0", "100000"].map(|it| tracyd.run(&[], &program, &[it]).finish());
    for options in [&[][..], &["--off-cpu"]] {
        let failed = gate(&tracyd, &before, &after, options);
        assert_fails(&failed, "fsync_log");
        assert!(failed.stdout.contains("fsync_log"), "{}", failed.stdout);
        let passed = gate(&tracyd, &after, &before, options);
        assert!(passed.status.success(), "{}", passed.stdout);
    }
}

#[test]
fn a_run_that_crashed_or_was_killed_fails_the_gate_and_a_closed_pipe_does_not() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let record = |script| {
        let session = tracyd.run(&[], "sh", &["-c", script]);
        session.wait();
        session.recording
    };
    let whole = record("sleep 0.5");
    for (script, reason) in [
        ("kill -KILL $$", "SIGKILL"),
        ("sh -c 'kill -SEGV $$'; true", "SIGSEGV"),
        ("exit 3", "sh exited with status 3"),
    ] {
        let failed = gate(&tracyd, &whole, &record(script), &[]);
        assert_fails(&failed, reason);
        assert!(failed.stdout.contains(reason) && !failed.stdout.contains("Faster"));
    }
    // The two programs differ, and only their ends are to count.
    let passed = gate(
        &tracyd,
        &whole,
        &record("yes | head -1"),
        &["--noise", "1000"],
    );
    assert!(passed.status.success(), "{}", passed.stderr);
}

#[test]
fn a_crash_fails_the_gate_without_probes_too() {
    let sandbox = Sandbox::enter();
    let scripts = [("whole", "sleep 0.2"), ("crashed", "kill -SEGV $$")];
    let [whole, crashed] = scripts.map(|(name, script)| {
        let session = run_as_user(&sandbox, Path::new("/bin/dash"), &["-c", script]);
        session.wait();
        std::fs::rename(session.recording, sandbox.path(name)).unwrap();
        sandbox.path(name)
    });
    assert_fails(&gate(&tracyd(&sandbox), &whole, &crashed, &[]), "signal 11");
}

#[test]
fn several_recordings_a_side_name_the_function_that_got_slower() {
    let program = optimized("three_jobs.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let record = |percent| tracyd.run(&[], &program, &["80", percent]).finish();
    let pairs = [(); 5].map(|()| ["100", "300"].map(record));
    let side = |side: usize| Vec::from_iter(pairs.iter().map(|it: &[PathBuf; 2]| text(&it[side])));
    let gate = |before, after, percent| {
        let options = vec!["diff", "--json", "--fail-over", percent, "--before"];
        tracyd.output(&[options, side(before), vec!["--after"], side(after)].concat())
    };

    let failed = gate(0, 1, "100");
    assert_fails(&failed, "tracyd: render is ");
    let json: Value = serde_json::from_str(&failed.stdout).unwrap();
    assert_eq!(json["before"]["count"], 5);
    for (before, after, percent) in [(0, 1, "1000%"), (1, 0, "100")] {
        let passed = gate(before, after, percent);
        assert!(passed.status.success(), "{}", passed.stderr);
    }

    let file = side(0)[0];
    for wrong in [
        &[file][..],
        &["--before", file],
        &[file, "--before", file, "--after", file],
    ] {
        let output = tracyd.output(&[&["diff"], wrong].concat());
        assert_eq!(output.status.code(), Some(2), "{wrong:?}");
    }
}
