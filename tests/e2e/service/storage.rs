//! Full, read-only and vanishing file systems. Each is mounted in the service's own namespace.

use std::fs;

use tracyd_test_support::{Process, Sandbox, Service, last_sample_in, wait_for};

use crate::helpers::ledger::{checked_rounds, ledger};
use crate::helpers::profile::{BINARY, optimized, text, tracyd};
use crate::helpers::refusals::assert_refused;

const FILL: &str = "cat /dev/zero >disk/filler || true";

#[test]
fn a_full_or_read_only_disk_is_named_and_keeps_what_was_written() {
    let program = ledger(None);
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let service = Service::start(BINARY, &sandbox, "");
    service.shell("mkdir disk; mount -t tmpfs -o size=4M none disk");
    let session = service.record(0, "run", "disk/out", &["-F", "10000", text(&program)]);
    let copy = || service.shell("cp disk/out copy");
    wait_for("names", || {
        copy();
        last_sample_in(&sandbox.path("copy"), "add_up")
    });
    service.shell(FILL);
    session.wait_for_stderr("No space left on device (os error 28); the session goes on in memory");

    let id = service.sessions(0)[0]["id"].to_string();
    let save = |path| service.tracyd(0, &["save", &id, "-o", path]);
    assert_refused(&save("disk/saved"), &["No space left"]);
    assert!(save("saved").status.success());
    let late = service.tracyd(0, &["run", "-o", "disk/late", "echo", "ran"]);
    assert!(late.stdout == "ran\n" && !late.status.success(), "{late:?}");
    assert!(
        late.stderr.contains("No space left") && late.stderr.contains("-o"),
        "{late:?}"
    );
    let background = service.tracyd(0, &["run", "--background", "-o", "disk/left", "true"]);
    assert!(!background.status.success() && background.stderr.contains("No space left"));
    service.process.wait_for_stderr("No space left");

    session.send_line("");
    checked_rounds(&session);
    let ended = session.wait();
    assert!(!ended.status.success() && ended.stderr.contains("disk/out is incomplete"));
    copy();
    let report = tracyd.output(&["report", "copy"]);
    assert!(
        report.status.success() && report.stderr.contains("ran out of space"),
        "{report:?}"
    );
    assert!(report.stdout.contains("add_up"));

    service.shell("mount -o remount,ro disk");
    let refused = |args| assert_refused(&service.tracyd(0, args), &["disk", "Read-only"]);
    refused(&["run", "-o", "disk/new", "true"]);
    refused(&["export", "saved", "--format", "folded", "-o", "disk/new"]);
    refused(&[
        "serve",
        "--config",
        "tracyd.toml",
        "--socket",
        "other",
        "--state-dir",
        "disk",
    ]);
}

#[test]
fn a_recording_that_is_removed_is_not_called_saved() {
    let sandbox = Sandbox::enter();
    let session = tracyd(&sandbox).run(&[], "sh", &["-c", "read _"]);
    fs::remove_file(&session.recording).unwrap();
    session.send_line("");
    let ended = session.wait();
    assert!(ended.stderr.contains("was removed") && !ended.stderr.contains("saved"));
    assert!(!ended.status.success());
}

#[test]
fn the_service_outlasts_a_state_directory_that_is_full_read_only_or_gone() {
    let sandbox = Sandbox::enter();
    let program = sandbox.copy(&optimized("crash.c").build());
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true");
    let crash = |logged: &str| {
        Process::spawn(service.command(0, &program).arg("null")).wait();
        service.process.wait_for_stderr(logged)
    };
    service.shell("ln -s state disk; mount -t tmpfs -o size=1M none state");
    let id = crash("run: tracyd crashes ");

    service.shell(FILL);
    assert!(crash("No space left").contains("make room"));
    service.shell("rm state/filler; mount -o remount,ro state");
    assert!(crash("Read-only").contains("make it writable"));
    assert!(
        service
            .tracyd(0, &["crashes", &id])
            .stdout
            .contains("write_to_null")
    );
    let stored = service.crashes(0, 1);
    service.json(0, &["report", stored[0]["recording"].as_str().unwrap()]);
    assert_eq!(service.shell("ls -A state/crashes"), id.clone() + "\n");

    service.shell("umount state; rm -r state");
    assert_refused(
        &service.tracyd(0, &["crashes", &id]),
        &["there is no crash"],
    );
    crash("something else has removed 1 recording from");
    assert_ne!(service.crashes(0, 1)[0]["id"], id);
}
