//! Real programs and callers go past the limits of the service, whose workers' memory is capped.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tracyd_protocol::{HandshakeStatus, Version, Welcome};
use tracyd_recording::{Event, Next, Recording};
use tracyd_test_support::{Process, Program, Sandbox, Service, Session, last_sample_in, wait_for};

use crate::helpers::clients::flooding;
use crate::helpers::fuse::serve_mount;
use crate::helpers::profile::{BINARY, optimized, tracyd};
use crate::helpers::refusals::assert_fails_with;
use crate::helpers::rlimits::{FEW_DESCRIPTORS, MEMORY_CAP};
use crate::helpers::users::FIRST_USER;

const CAPPED_SERVICE: &str = "[limits]\nmemory = '1GiB'\n";

/// Counts matching notes in the file so far. A report lists only the first thousand.
fn count_notes(session: &Session, words: &str) -> usize {
    let recording = Recording::open(File::open(&session.recording).unwrap()).unwrap();
    let (mut cursor, mut count) = (recording.cursor(), 0);
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        let tells = |it: &&Event| matches!(it, Event::Note { text, .. } if text.contains(words));
        count += batch.events.iter().filter(tells).count();
    }
    count
}

/// The command that starts this many clients, which greet and then say nothing.
fn silent_clients(sandbox: &Sandbox, count: usize) -> String {
    sandbox.copy(&Program::new("client_homemade.c").build());
    let mut greeting = vec![HandshakeStatus::Welcome as u8];
    Welcome::default().encode(Version::LATEST, &mut greeting);
    fs::write(sandbox.path("greeting"), greeting).unwrap();
    let protocol = Version::LATEST.number();
    format!("./client_homemade {protocol} greeting {count}")
}

#[test]
fn crashes_that_go_without_history_are_counted_in_the_log() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let rule = "[[rule]]\nname = 'looper'\nprofile = true\ncrashes = true";
    let service = Service::start(BINARY, &sandbox, &format!("{CAPPED_SERVICE}{rule}"));
    service.shell("cp /bin/sh looper");
    let script = "ulimit -c 0; read line; while :; do ./crash null; ./crash null; sleep 0.3; done";
    let (looper, _) = service.spawn(0, "./looper", &["-c", script]);
    wait_for("the rule's session", || service.sessions(0).pop());
    looper.send_line("");
    service.process.wait_for_stderr("are kept without history");
}

#[test]
fn a_worker_that_ran_out_of_descriptors_names_later_programs() {
    let program = optimized("exec_to.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, CAPPED_SERVICE);
    let script = "read _; sleep 0.3; read _; ./exec_to";
    let session = service.record(FIRST_USER, "run", "out", &["sh", "-c", script]);
    let worker = format!("--pid={}", service.sessions(0)[0]["worker_pid"]);
    for (most, awaited) in [(8, "Too many open files"), (1000, "saved out")] {
        let mut limit = service.command(FIRST_USER, "prlimit");
        Process::spawn(limit.args([&worker, &format!("--nofile={most}:")])).success();
        session.send_line("");
        session.wait_for_stderr(awaited);
    }
    assert!(last_sample_in(&session.finish(), "after_exec").is_some());
}

#[test]
#[ignore = "long: a thousand processes"]
fn too_many_processes_for_a_call_or_for_the_descriptors_are_refused() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, CAPPED_SERVICE);
    let script = "for n in $(seq 1100); do sleep 1000 & done; echo ready; wait";
    let (crowd, _) = service.spawn(0, "sh", &["-c", script]);
    crowd.wait_for_stdout("ready");
    for (limit, words) in [
        ("--nofile=2000", "1000 processes in one call"),
        (FEW_DESCRIPTORS, "ulimit -Hn"),
    ] {
        let mut command = service.command(0, "prlimit");
        command.args([MEMORY_CAP, limit]).arg(&service.binary);
        command.args(["attach", "--background", "--name", "sleep"]);
        assert_fails_with(&Process::spawn(&mut command).wait(), words);
    }
}

#[test]
#[ignore = "long: a thousand clients"]
fn clients_past_those_that_are_kept_or_served_are_named() {
    let sandbox = Sandbox::enter();
    let clients = silent_clients(&sandbox, 1030);
    let service = Service::start(BINARY, &sandbox, "");
    let args = Vec::from_iter(["--client", "on"].into_iter().chain(clients.split(' ')));
    let session = service.record(FIRST_USER, "run", "crowd", &args);
    session.wait_for_stderr("further notices about Tracy clients are only in the recording");
    wait_for("a note on each client past the limits", || {
        let counts = ["serves 1024 clients", "64 of one user"].map(|it| count_notes(&session, it));
        (counts == [1030 - 1024, 1024 - 64]).then_some(())
    });
    assert_eq!(session.stderr().matches("client_homemade (").count(), 20);
    assert_eq!(service.sessions(0).len(), 1);
}

#[test]
#[ignore = "long: hundreds of workers"]
fn clients_of_many_users_past_those_that_are_kept_are_named() {
    let sandbox = Sandbox::enter();
    let clients = silent_clients(&sandbox, 60);
    let service = Service::start(BINARY, &sandbox, "");
    let script = format!(
        r#"for id in $(seq {FIRST_USER} {}); do
            unshare --net sh -c "ip link set lo up
                exec setpriv --reuid $id --regid $id --clear-groups {clients}" &
        done; wait"#,
        FIRST_USER + 4
    );
    let session = service.record(0, "run", "crowd", &["--client", "on", "sh", "-c", &script]);
    wait_for("a note on each client past the limit", || {
        (count_notes(&session, "keeps 256 clients") == 5 * 60 - 256).then_some(())
    });
    assert_eq!(service.shell("pgrep -cf 'tracyd worke[r]'").trim(), "257");
}

#[test]
#[ignore = "long: waits out the timeout for symbols"]
fn a_crash_whose_names_never_come_is_stored_without_them() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let rule = "[[rule]]\ncrashes = true";
    let service = Service::start(BINARY, &sandbox, &format!("{CAPPED_SERVICE}{rule}"));
    wait_for("the crash monitor", || {
        (service.json(0, &["status"])["watching"] == true).then_some(())
    });
    let server = serve_mount(&service, "debug");
    service.shell("mount --bind debug /usr/lib/debug");
    service.shell(&format!("kill -STOP {}; ./crash null 1 || :", server.1));
    assert!(
        service.crashes(0, 1)[0]
            .to_string()
            .contains("write_to_null")
    );
    service
        .process
        .wait_for_stderr("lacks names or variables that came too late");
}

#[test]
#[ignore = "long: 150 generations"]
fn an_attach_reaches_descendants_past_its_last_pass() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, CAPPED_SERVICE);
    // Each child has a lower id than its parent, so a pass meets it too early.
    let script = r#"echo $((1000 + $1 * 10)) >/proc/sys/kernel/ns_last_pid
        if [ $1 = 0 ]; then echo ready; exec sleep 1000; fi
        sh -c "$0" "$0" $(($1 - 1)); :"#;
    let (family, pid) = service.spawn(0, "sh", &["-c", script, script, "150"]);
    family.wait_for_stdout("ready");
    let recording = service
        .record(0, "attach", "family", &["-d", "5", &pid])
        .finish();
    let report = tracyd(&sandbox).report(&recording);
    assert_eq!(report["threads"].as_array().unwrap().len(), 151);
}

#[test]
fn a_caller_that_stalls_holds_up_nobody_and_is_dropped() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let stalled = (0..40).map(|_| UnixStream::connect(sandbox.path("control.sock")).unwrap());
    let stalled: Vec<_> = stalled
        .inspect(|mut socket| _ = socket.write_all(b"{\"method\":"))
        .collect();
    assert!(service.sessions(FIRST_USER).is_empty());
    for mut socket in stalled {
        let mut reply = String::new();
        socket
            .set_read_timeout(Some(tracyd_test_support::DEADLINE))
            .unwrap();
        let _ = socket.read_to_string(&mut reply);
        assert!(
            reply.contains("timed out") || reply.contains("the limit"),
            "{reply}"
        );
    }
    assert!(service.sessions(0).is_empty());
}

#[test]
fn each_user_has_limits() {
    let sandbox = Sandbox::enter();
    let service = Service::start(
        BINARY,
        &sandbox,
        "[limits]\nsessions = 1\nrate = 2000\nmemory = '1GiB'",
    );
    let (_sleeper, pid) = service.spawn(FIRST_USER, "sleep", &["1000"]);
    let attach = |options: &[&str]| {
        service.tracyd(
            FIRST_USER,
            &[&["attach", "--background", &pid], options].concat(),
        )
    };
    assert_fails_with(&attach(&["-F", "2001"]), "limits.rate");
    assert_fails_with(&attach(&["--buffer", "600M"]), "limits.memory");
    assert!(attach(&[]).status.success());
    assert_fails_with(&attach(&[]), "limits.sessions");
}

#[test]
#[ignore = "long: floods until memory runs out"]
fn a_worker_that_passes_its_limit_on_memory_is_logged_and_its_recording_opens() {
    let program = flooding();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "");
    let session = service.record(FIRST_USER, "run", "out", &["./client_cases", "flood", "20"]);
    session.wait_for_stdout("sent 2 million");
    let worker = &service.sessions(0)[0]["worker_pid"];
    let mut lower = service.command(FIRST_USER, "prlimit");
    Process::spawn(lower.args([&format!("--pid={worker}"), "--data=1048576"])).success();
    service.process.wait_for_stderr("raise `limits.memory`");
    session.wait_for_stdout("sent 20 million");
    assert!(service.sessions(0).is_empty());
    assert!(tracyd(&sandbox).report(&session.recording)["session"]["zones"].as_u64() > Some(0));
}
