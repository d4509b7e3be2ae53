//! A worker that dies or hangs costs only its own session.

use tracyd_test_support::{Process, Sandbox, Service, Session, last_sample_in, wait_for};

use crate::helpers::ledger::{checked_rounds, ledger};
use crate::helpers::profile::{BINARY, optimized, text, tracyd};
use crate::helpers::refusals::assert_fails_with;
use crate::helpers::users::{FIRST_USER, SECOND_USER};

/// Two users profile a program each. `harm` gets the first one's session id and worker.
fn only_one_session_ends(harm: impl FnOnce(&Service, &Session, &str, &str), words: &str) {
    let sandbox = Sandbox::enter();
    let program = sandbox.copy(&ledger(None));
    let service = Service::start(BINARY, &sandbox, "");
    let profile = |user: u32| -> (Process, Session) {
        let (process, pid) = service.spawn(user, &program, &[]);
        let session = service.record(user, "attach", &user.to_string(), &[&pid]);
        (process, session)
    };
    let [(harmed_program, harmed), (healthy_program, healthy)] =
        [FIRST_USER, SECOND_USER].map(profile);
    wait_for("names", || last_sample_in(&harmed.recording, "add_up"));
    let status = &service.sessions(FIRST_USER)[0];
    let (id, worker) = (status["id"].to_string(), status["worker_pid"].to_string());
    harm(&service, &harmed, &id, &worker);

    let ended = harmed.wait();
    assert!(
        !ended.status.success() && ended.stderr.contains(words),
        "{ended:?}"
    );
    service
        .process
        .wait_for_stderr(&format!("session {id}: its worker ended"));
    wait_for("the session's end", || {
        (service.sessions(0).len() == 1).then_some(())
    });
    let tracyd = tracyd(&sandbox);
    assert!(
        tracyd
            .folded(&harmed.recording)
            .iter()
            .any(|it| it.has("add_up"))
    );

    let other = service.sessions(SECOND_USER)[0]["id"].to_string();
    let since = tracyd_sys::now();
    wait_for("more samples", || {
        last_sample_in(&healthy.recording, "add_up").filter(|&it| it > since)
    });
    assert!(
        service
            .tracyd(SECOND_USER, &["detach", &other])
            .status
            .success()
    );
    assert_eq!(
        tracyd.report(&healthy.finish())["warnings"],
        serde_json::json!([])
    );
    for program in [harmed_program, healthy_program] {
        program.send_line("");
        checked_rounds(&program);
    }
}

#[test]
fn a_stopped_service_holds_up_no_session() {
    let sandbox = Sandbox::enter();
    let program = ledger(None);
    let service = Service::start(BINARY, &sandbox, "");
    let session = service.record(0, "run", "out", &[text(&program)]);
    let last_sample = || last_sample_in(&session.recording, "add_up");
    wait_for("names", last_sample);
    service.signal("STOP");
    let later = tracyd_sys::now() + 1_500_000_000;
    wait_for("more samples", || last_sample().filter(|&it| it > later));
    service.signal("CONT");
    session.send_line("");
    session.finish();
}

#[test]
fn a_dead_worker_ends_only_its_session() {
    let kill = |service: &Service, _: &Session, _: &str, worker: &str| {
        service.shell(&format!("kill -KILL {worker}"));
    };
    only_one_session_ends(kill, "ended abruptly");
}

#[test]
#[ignore = "long: waits out the timeout of `detach`"]
fn a_hung_worker_is_listed_and_can_be_detached() {
    let hang = |service: &Service, _: &Session, id: &str, worker: &str| {
        service.shell(&format!("kill -STOP {worker}"));
        let detach = Process::spawn(
            service
                .command(FIRST_USER, &service.binary)
                .args(["detach", id]),
        );
        assert_eq!(service.sessions(0).len(), 2);
        assert!(detach.wait().stderr.contains("was killed"));
    };
    only_one_session_ends(hang, "ended abruptly");
}

#[test]
#[ignore = "long: waits out the two minutes that a worker may be silent"]
fn a_hung_worker_lets_its_command_go_and_is_killed_unasked() {
    let hang = |service: &Service, session: &Session, _: &str, worker: &str| {
        service.shell(&format!("kill -STOP {worker}"));
        let command = service.shell("pgrep -f 'attach -o 6000[1]' | tail -n 1");
        wait_for("the command to give up", || {
            let _ = service
                .command(0, "kill")
                .args(["-INT", command.trim()])
                .output();
            (!session.is_running()).then_some(())
        });
        std::thread::sleep(std::time::Duration::from_secs(30));
        service.process.wait_for_stderr("has been silent");
    };
    only_one_session_ends(hang, "stopped waiting");
}

#[test]
#[ignore = "long: waits out the two minutes that a worker may be silent"]
fn a_hung_monitor_is_replaced() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&optimized("crash.c").build());
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true");
    wait_for("the crash monitor", || {
        (service.json(0, &["status"])["watching"] == true).then_some(())
    });
    service.shell("kill -STOP $(pgrep -f 'tracyd worke[r]')");
    std::thread::sleep(std::time::Duration::from_secs(100));
    service.process.wait_for_stderr("has been silent");
    wait_for("a crash to be kept", || {
        service.shell("ulimit -c 0; ./crash null || :");
        service.json(0, &["crashes"]).get(0).cloned()
    });
}

#[test]
#[ignore = "long: thousands of programs"]
fn a_rules_stopped_worker_is_replaced_by_one_session() {
    let sandbox = Sandbox::enter();
    let rule = "[[rule]]\nname = 'brief'\nprofile = true";
    let service = Service::start(BINARY, &sandbox, rule);
    service.shell("cp /bin/sleep brief");
    let _lasting = service.spawn(FIRST_USER, "./brief", &["1000"]);
    let first = wait_for("the rule's session", || service.sessions(0).pop());
    service.shell(&format!("kill -STOP {}", first["worker_pid"]));
    let script = "while :; do ./brief 0.2 & sleep 0.005; done";
    let _churn = service.spawn(FIRST_USER, "sh", &["-c", script]);
    service
        .process
        .wait_for_stderr("session 1: its worker ended");
    service
        .process
        .wait_for_stderr("session 2: a rule profiles");
    std::thread::sleep(std::time::Duration::from_secs(3));
    let log = service.process.stderr();
    assert!(
        !log.contains("session 3") && !log.contains("has been silent"),
        "{log}"
    );
}

#[test]
fn capture_goes_on_while_the_service_is_stopped_and_a_program_starts() {
    let sandbox = Sandbox::enter();
    let program = optimized("listed.c").build();
    let service = Service::start(BINARY, &sandbox, "");
    let script = r#"mkfifo input; "$0" <input & exec 3>input; read line; head -n 1"#;
    let session = service.record(0, "run", "out", &["sh", "-c", script, text(&program)]);
    wait_for("names", || last_sample_in(&session.recording, "hot"));
    service.signal("STOP");
    session.send_line("");
    session.wait_for_stderr("slow to open");
    let since = tracyd_sys::now();
    wait_for("a later sample", || {
        last_sample_in(&session.recording, "hot").filter(|&time| time > since)
    });
    service.signal("CONT");
    session.send_line("");
    session.success();
}

#[test]
#[ignore = "long: waits out the timeout of `stacks`, and of the service's stop"]
fn a_hung_worker_holds_up_neither_stacks_nor_the_stop_for_ever() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (_sleeper, pid) = service.spawn(0, "sleep", &["1000"]);
    // A worker waits for its probes long enough to be caught.
    let hang = "until worker=$(pgrep -f 'tracyd worke[r]'); do :; done; kill -STOP $worker";
    let _hanger = service.spawn(0, "sh", &["-c", hang]);
    assert_fails_with(&service.tracyd(0, &["stacks", &pid]), "took over 60 s");

    let _session = service.record(0, "attach", "out", &[&pid]);
    service.shell(hang);
    service.signal("TERM");
    assert_eq!(service.process.wait_for_stdout("status "), "0");
}
