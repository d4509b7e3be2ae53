//! One Tracy client, shared among the service's sessions.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use tracyd_protocol::{FrameWriter, HandshakeStatus, Item, Version, Welcome};
use tracyd_test_support::{Process, Program, Sandbox, Service, Session, StockClient, wait_for};

use crate::helpers::clients::{count, faults, replay};
use crate::helpers::profile::{BINARY, tracyd};
use crate::helpers::users::FIRST_USER;

/// A session that joins within a second gets the stream from its start.
const PAST_THE_PROLOGUE: Duration = Duration::from_millis(1500);

const RULE: &str = "[[rule]]\nname = 'client_rounds'\nprofile = true\nclient = 'on'";

fn build(client: StockClient) -> PathBuf {
    Program::new("client_rounds.cpp").client(client).build()
}

/// A service, and a user's `client_rounds` beside it.
struct Scene<'a> {
    sandbox: &'a Sandbox,
    service: Service<'a>,
    program: Process,
    pid: String,
    rounds: Cell<u64>,
}

impl<'a> Scene<'a> {
    fn start(sandbox: &'a Sandbox, program: &Path, config: &str) -> Self {
        let service = Service::start(BINARY, sandbox, config);
        let (program, pid) = service.spawn(FIRST_USER, sandbox.copy(program), &[]);
        program.wait_for_stdout("ran 0.");
        Self {
            sandbox,
            service,
            program,
            pid,
            rounds: Cell::new(0),
        }
    }

    fn run(&self, rounds: u64) {
        self.rounds.set(self.rounds.get() + rounds);
        self.program.send_line(&rounds.to_string());
        (self.program).wait_for_stdout(&format!("ran {}.", self.rounds.get()));
    }

    /// Returns once the newest session gets zones. These come without a round.
    fn await_zones(&self) {
        let zones = || self.service.sessions(0).last()?["zones"].as_u64();
        let before = wait_for("a session", zones);
        wait_for("zones", || {
            self.program.send_line("0");
            (zones()? > before).then_some(())
        });
    }

    fn attach(&self, user: u32, file: &str, mode: &str) -> Session {
        let args = ["--client", mode, &self.pid];
        let session = self.service.record(user, "attach", file, &args);
        self.await_zones();
        session
    }

    fn detach_newest(&self) {
        let id = self.service.sessions(0).last().unwrap()["id"].to_string();
        assert!(self.service.tracyd(0, &["detach", &id]).status.success());
    }

    /// The report of a session that ends, which must have no fault.
    #[track_caller]
    fn report(&self, session: &Session) -> Value {
        let report = tracyd(self.sandbox).report(&session.finish());
        assert_eq!(faults(&report), [""; 0]);
        assert!(!session.stderr().contains("uses it up"));
        report
    }

    /// The user's workers that run no session.
    fn relays(&self) -> Vec<String> {
        let script = format!(
            r#"for p in /proc/[0-9]*; do
                if grep -qs '^Uid:.{FIRST_USER}' $p/status && grep -qsx -z worker $p/cmdline
                then echo ${{p#/proc/}}; fi
            done"#
        );
        let sessions = self.service.sessions(0);
        let is_relay = |pid: &&str| {
            sessions
                .iter()
                .all(|it| it["worker_pid"].as_u64() != pid.parse().ok())
        };
        let workers = self.service.shell(&script);
        workers.lines().filter(is_relay).map(String::from).collect()
    }

    fn await_no_relay(&self) {
        wait_for("the relay's end", || self.relays().is_empty().then_some(()));
    }

    fn end_program(&self) {
        self.program.send_line("");
        self.program.success();
    }
}

fn attach_twice(protocol: u32) {
    let program = build(StockClient::new(protocol));
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, &program, "[limits]\nsessions = 1");
    scene.run(100);
    let first = scene.attach(FIRST_USER, "first", "on");
    scene.run(200);
    scene.detach_newest();
    assert_eq!(count(&scene.report(&first), "zones", "round"), 300);

    scene.run(50);
    thread::sleep(PAST_THE_PROLOGUE);
    let [relay] = &scene.relays()[..] else {
        panic!("{:?}", scene.relays());
    };
    let status = scene.service.shell(&format!("cat /proc/{relay}/status"));
    assert!(status.contains("CapPrm:\t0000000000000000"), "{status}");

    let second = scene.attach(FIRST_USER, "second", "auto");
    scene.run(70);
    scene.end_program();
    let report = scene.report(&second);
    assert_eq!(count(&report, "zones", "round"), 70);
    assert_eq!(count(&report, "gpu_zones", "draw"), 70);
    scene.await_no_relay();

    let model = replay(&tracyd(&sandbox), &second.recording);
    assert_eq!(model.zones_named("round").len(), 70);
    assert!(model.app_info.iter().any(|it| it.contains("build 42")));
    assert_eq!(model.gpu_context("graphics").zones.len(), 70);
    assert!(model.lock("front door").events.len() >= 3 * 70);
    assert_eq!(model.plot("level").config.unwrap().color, 0x12_3456);
}

#[test]
fn attaching_twice_gives_zones_both_times() {
    attach_twice(83);
}

#[test]
fn attaching_twice_works_with_the_oldest_client() {
    attach_twice(64);
}

#[test]
fn overlapping_sessions_share_an_on_demand_client_and_then_let_it_go() {
    let program = build(StockClient::latest().define("TRACY_ON_DEMAND"));
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, &program, "");
    let first = scene.attach(0, "first", "on");
    scene.run(30);
    thread::sleep(PAST_THE_PROLOGUE);
    let second = scene.attach(FIRST_USER, "second", "auto");
    scene.run(20);
    scene.detach_newest();
    scene.run(10);
    scene.detach_newest();
    assert_eq!(count(&scene.report(&first), "zones", "round"), 60);
    assert_eq!(count(&scene.report(&second), "zones", "round"), 20);
    scene.await_no_relay();

    let third = scene.attach(FIRST_USER, "third", "on");
    scene.run(5);
    scene.end_program();
    assert_eq!(count(&scene.report(&third), "zones", "round"), 5);
}

#[test]
#[ignore = "long: compiles a client of its own"]
fn an_on_demand_client_that_cannot_connect_twice_is_kept() {
    let client = StockClient::new(76).define("TRACY_ON_DEMAND");
    let program = build(client.define("TRACY_NO_CALLSTACK"));
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, &program, "");
    for file in ["first", "second"] {
        let session = scene.attach(FIRST_USER, file, "on");
        scene.run(5);
        scene.detach_newest();
        assert_eq!(count(&scene.report(&session), "zones", "round"), 5);
        thread::sleep(PAST_THE_PROLOGUE);
    }
    scene.end_program();
}

#[test]
fn a_stalled_session_holds_up_neither_another_nor_the_exit() {
    let program = build(StockClient::latest());
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, &program, RULE);
    scene.await_zones();
    let recorder = scene.service.sessions(0)[0]["worker_pid"].to_string();
    let session = scene.attach(FIRST_USER, "own", "auto");
    scene.service.shell(&format!("kill -STOP {recorder}"));
    scene.run(20_000);
    scene.end_program();
    assert_eq!(count(&scene.report(&session), "zones", "round"), 20_000);

    scene.service.shell(&format!("kill -CONT {recorder}"));
    wait_for("the recorder's zones", || {
        (scene.service.sessions(0)[0]["zones"].as_u64() > Some(20_000)).then_some(())
    });
}

#[test]
fn a_session_that_falls_far_behind_says_so_and_joins_again() {
    let program = build(StockClient::latest());
    let sandbox = Sandbox::enter();
    let scene = Scene::start(&sandbox, &program, "");
    let session = scene.attach(FIRST_USER, "own", "on");
    let worker = scene.service.sessions(0)[0]["worker_pid"].to_string();
    let relay = scene.relays().remove(0);
    let sockets = || {
        (scene.service)
            .shell(&format!("ls /proc/{relay}/fd"))
            .lines()
            .count()
    };
    let with_guest = sockets();
    scene.service.shell(&format!("kill -STOP {worker}"));
    scene.program.send_line("flood");
    wait_for("the cut", || (sockets() < with_guest).then_some(()));
    scene.service.shell(&format!("kill -CONT {worker}"));
    session.wait_for_stderr("has lost some events");
    scene.run(10);
    scene.end_program();
    assert_eq!(count(&scene.report(&session), "zones", "round"), 10);
}

#[test]
fn a_kept_program_ends_as_it_would_alone() {
    let program = build(StockClient::latest());
    for event in ["exit", "crash", "relay dies", "service stops"] {
        let sandbox = Sandbox::enter();
        let scene = Scene::start(&sandbox, &program, "");
        let session = scene.attach(FIRST_USER, "own", "on");
        match event {
            "relay dies" => {
                (scene.service).shell(&format!("kill -KILL {}", scene.relays()[0]));
                session.wait_for_stderr("no further zones");
            }
            "service stops" => {
                scene.service.signal("TERM");
                scene.service.process.wait_for_stdout("status 0");
            }
            _ => scene.detach_newest(),
        }
        scene.run(1000);
        scene
            .program
            .send_line(if event == "crash" { event } else { "" });
        assert_eq!(scene.program.wait().status.success(), event != "crash");
        if event != "service stops" {
            scene.await_no_relay();
        }
    }
}

#[test]
fn a_short_run_has_all_its_zones_although_a_rule_races_for_them() {
    let program = build(StockClient::latest());
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, RULE);
    let line = format!("echo 25 | {}", sandbox.copy(&program).display());
    for file in ["first", "second", "third"] {
        let session = service.record(FIRST_USER, "run", file, &["sh", "-c", &line]);
        let report = tracyd(&sandbox).report(&session.finish());
        assert_eq!(count(&report, "zones", "round"), 25, "{}", session.stderr());
        assert!(!report.to_string().contains("without a goodbye"));
    }
}

#[test]
fn the_gaps_at_an_on_demand_start_and_at_a_kill_are_noted() {
    let program = build(StockClient::latest().define("TRACY_ON_DEMAND"));
    for through_service in [false, true] {
        let sandbox = Sandbox::enter();
        let (tracyd, program) = (tracyd(&sandbox), sandbox.copy(&program));
        let service = through_service.then(|| Service::start(BINARY, &sandbox, ""));
        let session = match &service {
            Some(service) => service.record(0, "run", "own", &[program.to_str().unwrap()]),
            None => tracyd.run(&[], &program, &[]),
        };
        session.wait_for_stderr("the events before tracyd connected are missing");
        if let Some(service) = &service {
            wait_for("zones", || {
                session.send_line("1");
                (service.sessions(0).first()?["zones"].as_u64() > Some(0)).then_some(())
            });
        }
        session.send_line("kill");
        session.wait();
        let messages = replay(&tracyd, &session.recording).messages;
        assert!(
            messages
                .iter()
                .any(|it| it.text.contains("without a goodbye"))
        );
    }
}

#[test]
fn a_stream_that_breaks_behind_a_relay_is_a_fault_of_the_session() {
    let program = Program::new("client_homemade.c").build();
    let welcome = Welcome {
        timer_mul: 1.0,
        ..Welcome::default()
    };
    let cases: [(&str, &[u8], &[u8]); 2] = [
        ("item type 255", &[255], &[]),
        ("a frame claims", &[], &[255; 4]),
    ];
    for (fault, items, trailer) in cases {
        let sandbox = Sandbox::enter();
        let (program, service) = (sandbox.copy(&program), Service::start(BINARY, &sandbox, ""));
        let mut handshake = vec![HandshakeStatus::Welcome as u8];
        welcome.encode(Version::V76, &mut handshake);
        let mut writer = FrameWriter::after(handshake, Version::V76);
        writer.push(&Item::KeepAlive).unwrap();
        writer.push_frame(items);
        fs::write(sandbox.path("stream"), [writer.output(), trailer].concat()).unwrap();
        let args = ["--client", "on", program.to_str().unwrap(), "76", "stream"];
        let session = service.record(FIRST_USER, "run", "own", &args);
        let report = tracyd(&sandbox).report(&session.finish());
        assert!(
            matches!(faults(&report)[..], [only] if only.contains(fault)),
            "{report}"
        );
    }
}
