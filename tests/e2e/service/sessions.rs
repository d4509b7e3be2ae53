//! Starting, listing, saving and ending sessions through the service.

use std::fs::{self};
use std::os::unix::fs::MetadataExt;

use tracyd_test_support::{
    Program, Sandbox, Service, StockClient, StrictViewer, few_samples, wait_for,
};

use crate::helpers::processes::{probes_of, wait_until_detached};
use crate::helpers::profile::{BINARY, Profile, optimized, tracyd};
use crate::helpers::users::{FIRST_USER, as_user};

#[test]
fn a_user_runs_a_program_without_root_and_views_it_on_8086() {
    let program = Program::new("zones.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let (program, service) = (sandbox.copy(&program), Service::start(BINARY, &sandbox, ""));
    let script = format!(
        "grep PPid /proc/$$/status; cat /proc/$PPID/cmdline; {} 50 wait; exit 7",
        program.display()
    );
    let mut session = service.record(FIRST_USER, "run", "own", &["sh", "-c", &script]);
    assert!(session.address.port() > 8105);
    session.wait_for_stdout("done");
    assert!(
        session.stdout().contains("run\0-o\0own"),
        "the command is the program's parent"
    );

    let worker = &service.sessions(FIRST_USER)[0]["worker_pid"];
    let status = service.shell(&format!(
        "cat /proc/{worker}/status /proc/{worker}/limits; stat -c owner=%u /proc/{worker}/mem"
    ));
    for line in [
        "Uid:\t60001\t60001\t60001",
        "CapPrm:\t0000000000000000",
        "NoNewPrivs:\t1",
        "2147483648",
        "owner=0",
    ] {
        assert!(status.contains(line), "{line} in {status}");
    }
    let viewer = as_user(FIRST_USER, || {
        StrictViewer::new(83).connect("127.0.0.1:8086".parse().unwrap())
    })
    .finish_in_background();
    wait_for("the viewer", || {
        (service.sessions(FIRST_USER)[0]["viewers"] == 1).then_some(())
    });
    session.close_stdin();
    assert_eq!(session.wait().status.code(), Some(7));
    assert_eq!(viewer.join().unwrap().counts.zones, 150);
    assert_eq!(fs::metadata(&session.recording).unwrap().uid(), FIRST_USER);
    Profile::read(&tracyd(&sandbox), session.recording.clone()).assert_complete(10, 0.9);
}

#[test]
fn a_background_session_is_listed_saved_and_detached() {
    let program = optimized("shares.c").build();
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (busy, pid) = service.spawn(FIRST_USER, sandbox.copy(&program), &[]);
    busy.wait_for_stdout("ready");
    let id = service
        .tracyd(FIRST_USER, &["attach", "--background", &pid])
        .stdout;
    wait_for("samples", || {
        (service.sessions(FIRST_USER)[0]["samples"].as_u64() > Some(200)).then_some(())
    });
    assert!(
        service
            .tracyd(FIRST_USER, &["status"])
            .stdout
            .contains("shares")
    );
    assert!(
        service
            .tracyd(FIRST_USER, &["save", id.trim(), "-o", "saved"])
            .status
            .success()
    );
    assert!(
        Profile::read(&tracyd(&sandbox), sandbox.path("saved")).share(|stack| stack.has("descend"))
            > 0.9
    );
    assert_eq!(
        service.json(FIRST_USER, &["stacks", &pid])["threads"][0]["name"],
        "shares"
    );
    assert!(
        service
            .tracyd(FIRST_USER, &["detach", id.trim()])
            .status
            .success()
    );
    assert!(service.sessions(0).is_empty() && busy.is_running());
    assert!(!sandbox.path("shares.tracyd").exists());
}

#[test]
fn sigterm_closes_every_recording() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (sleeper, pid) = service.spawn(FIRST_USER, "sleep", &["1000"]);
    let session = service.record(FIRST_USER, "attach", "front", &[&pid]);
    assert!(
        service
            .tracyd(0, &["attach", "--background", "-o", "back", &pid])
            .status
            .success()
    );
    let run = service.record(FIRST_USER, "run", "run", &["sh", "-c", "read line; exit 7"]);
    service.signal("TERM");
    run.wait_for_stderr("ended before the program");
    run.send_line("go on");
    assert_eq!(run.wait().status.code(), Some(7));
    assert_eq!(service.process.wait_for_stdout("status "), "0");
    session.finish();
    for file in ["front", "back"] {
        let report = tracyd(&sandbox).output(&["report", "--json", file]);
        assert!(
            report.stderr.is_empty() && report.stdout.contains("sleep"),
            "{report:?}"
        );
    }
    assert!(sleeper.is_running());
}

#[test]
fn a_later_session_has_the_same_programs_and_nothing_else_of_an_earlier_one() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&optimized("shares.c").build());
    sandbox.copy(&optimized("exec_to.c").build());
    let service = Service::start_with(BINARY, &sandbox, "", &["-v"]);
    let (_earlier, pid) = service.spawn(FIRST_USER, "./shares", &[]);
    let first = service.record(FIRST_USER, "attach", "first", &["-d", "200ms", &pid]);
    assert!(Profile::read(&tracyd(&sandbox), first.finish()).count(|it| it.has("descend")) > 0);
    service.process.wait_for_stderr("keeping probes");
    wait_until_detached(service.pid());
    let programs = probes_of(service.pid());

    let second = service.record(0, "run", "second", &["./exec_to"]);
    let profile = Profile::read(&tracyd(&sandbox), second.finish());
    assert!(profile.count(|it| it.has("after_exec")) > few_samples(100));
    assert_eq!(profile.count(|it| it.thread == "shares"), 0);
    assert!(profile.report["losses"]["samples"].is_null());
    // Only root's session runs the probe that names kernel frames.
    let now = probes_of(service.pid());
    assert!(programs.len() > 10 && programs.is_subset(&now) && now.len() <= programs.len() + 1);
}
