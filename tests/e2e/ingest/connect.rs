//! Whether and when tracyd connects to a program's client, and how it lets go.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use nix::sys::signal::Signal;
use tracyd_protocol::{FrameWriter, HandshakeStatus, Item, Version, Welcome, WelcomeFlags};
use tracyd_test_support::{
    PROTOCOLS, Program, Sandbox, Session, StockClient, StrictViewer, wait_for,
};

use crate::helpers::clients::{
    cases, count, faults, flooding, lean, on_demand, plain, replay, wait_for_exit_status,
    without_loader,
};
use crate::helpers::processes::{resident_kib, status};
use crate::helpers::profile::{start, text, tracyd};

/// Returns once a zone has come all the way through.
fn wait_for_zones(session: &Session) {
    let mut viewer = StrictViewer::new(83).counting().connect(session.address);
    viewer.read_until(|model| model.counts.zones > 0);
}

#[test]
fn attach_leaves_a_program_alone_that_ignores_sigpipe() {
    let sandbox = Sandbox::enter();
    let (tracyd, program) = (tracyd(&sandbox), start(&sandbox, &plain(), &["pipe"]));
    let session = tracyd.attach(&[], &[program.pid()]);
    let why = session.wait_for_stderr("without its zones");
    assert!(why.contains("SIGPIPE") && why.contains("--client on"));
    program.send_line("");
    program.success();

    let report = tracyd.report(&session.finish());
    assert_eq!(count(&report, "zones", "tick"), 0);
}

#[test]
fn attach_leaves_a_program_alone_that_handles_every_signal() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &plain(), &["handlers"]);
    let session = tracyd(&sandbox).attach(&[], &[program.pid()]);
    assert!(
        session
            .wait_for_stderr("without its zones")
            .contains("SIGSEGV")
    );
}

#[test]
fn attach_connects_where_that_changes_no_signal_that_the_program_set() {
    let installed_already = cases(StockClient::new(64)).build();
    for (binary, scene) in [
        (plain(), "wait"),
        (lean(), "pipe"),
        (installed_already, "wait"),
    ] {
        let sandbox = Sandbox::enter();
        let program = start(&sandbox, &binary, &[scene]);
        let session = tracyd(&sandbox).attach(&[], &[program.pid()]);
        wait_for_zones(&session);
        program.send_line("");
        program.success();
        let stderr = session.success().stderr;
        assert!(stderr.contains("uses it up") && !stderr.contains("SIGPIPE"));
    }
}

#[test]
fn attach_leaves_a_client_alone_whose_sampling_thread_would_hang_a_crash() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &plain(), &["sampler"]);
    let session = tracyd(&sandbox).attach(&[], &[program.pid()]);
    let why = session.wait_for_stderr("without its zones");
    assert!(why.contains("a crash would hang"), "{why}");
}

#[test]
fn a_forced_connection_warns_and_gives_the_signal_back() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &plain(), &["pipe"]);
    let ignored = status(program.pid(), "SigIgn");
    let session = tracyd(&sandbox).attach(&["--client", "on"], &[program.pid()]);
    session.wait_for_stderr("takes over SIGPIPE");
    session.interrupt();
    session.success();

    let is_back = || status(program.pid(), "SigIgn") == ignored;
    wait_for("SIGPIPE to be ignored again", || is_back().then_some(()));
    program.send_line("");
    program.success();
}

#[test]
fn an_on_demand_client_serves_one_attach_after_another() {
    let sandbox = Sandbox::enter();
    let (tracyd, program) = (tracyd(&sandbox), start(&sandbox, &on_demand(), &["wait"]));
    for _ in 0..2 {
        let session = tracyd.attach(&[], &[program.pid()]);
        wait_for_zones(&session);
        session.interrupt();
        assert!(!session.success().stderr.contains("uses it up"));
        assert_eq!(faults(&tracyd.report(&session.recording)), [""; 0]);
    }
    program.send_line("");
    program.success();
}

#[test]
fn the_first_viewer_gets_the_zones_that_an_old_client_has_kept() {
    let program = Program::new("client_rounds.cpp").client(StockClient::latest());
    let (program, sandbox) = (program.build(), Sandbox::enter());
    let program = sandbox.spawn(program, &[]);
    program.send_line("3");
    program.wait_for_stdout("ran 3.");
    let ran = tracyd_sys::now();
    // A younger program is always shown from its start.
    std::thread::sleep(Duration::from_millis(5100));
    let session = tracyd(&sandbox).attach(&["--client", "on"], &[program.pid()]);
    let mut viewer = StrictViewer::new(83).counting().connect(session.address);
    let mut first = 0;
    viewer.read_until(|model| {
        first = model.welcome.init_begin;
        model.counts.zones >= 3
    });
    assert!(
        (first as u64) < ran,
        "the timeline starts at {first}, after {ran}"
    );
}

#[test]
fn a_program_does_not_grow_after_attach_has_ended() {
    let sandbox = Sandbox::enter();
    let (tracyd, program) = (
        tracyd(&sandbox),
        start(&sandbox, &flooding(), &["flood", "1000"]),
    );
    let session = tracyd.attach(&[], &[program.pid()]);
    wait_for_zones(&session);
    session.interrupt();
    session.success();

    // Each million queued zones would take 64 MB. A client that waits long for a CPU has some too.
    let mut millions = program.stdout().matches("million").count();
    let mut after_more = |more| {
        millions += more;
        program.wait_for_stdout(&format!("sent {millions} million"));
        resident_kib(program.pid())
    };
    let before = after_more(1);
    let is_level = |(before, after)| after < before + 48_000;
    let first = after_more(1);
    assert!(is_level((before, first)) || is_level((first, after_more(1))));
    let again = tracyd.attach(&[], &[program.pid()]);
    again.wait_for_stderr("has served its one connection");
    program.send_line("");
    program.success();
}

#[test]
fn a_servers_own_port_is_never_spoken_to() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd.run(&[], plain(), &["serve"]).finish();
    assert_eq!(count(&tracyd.report(&recording), "zones", "tick"), 1);
}

#[test]
fn a_client_on_a_port_of_its_own_is_found() {
    let sandbox = Sandbox::enter();
    let (tracyd, program) = (tracyd(&sandbox), plain());
    let args = ["TRACY_PORT=9999", program.to_str().unwrap(), "ticks", "3"];
    let recording = tracyd.run(&[], "env", &args).finish();
    assert_eq!(count(&tracyd.report(&recording), "zones", "tick"), 3);
}

#[test]
fn a_client_that_is_given_tracyds_port_takes_another() {
    let sandbox = Sandbox::enter();
    let (tracyd, [dynamic, fixed]) = (tracyd(&sandbox), [plain(), without_loader()]);
    let by_script = tracyd.run(
        &[],
        "env",
        &["TRACY_PORT=8086", text(&dynamic), "ticks", "3"],
    );
    let mut by_user = tracyd.command(&["run", "-o", "out", text(&fixed), "ticks", "3"]);
    by_script.wait();
    let by_user = Session::start(by_user.env("TRACY_PORT", "8086"), sandbox.path("out"));
    for session in [by_script, by_user] {
        assert_eq!(count(&tracyd.report(&session.finish()), "zones", "tick"), 3);
    }
}

#[test]
fn a_short_program_with_delayed_initialization_loses_no_zone() {
    let program = cases(StockClient::latest().define("TRACY_DELAYED_INIT")).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for _ in 0..3 {
        let recording = tracyd.run(&[], &program, &["ticks", "3"]).finish();
        assert_eq!(count(&tracyd.report(&recording), "zones", "tick"), 3);
    }
}

#[test]
fn an_on_demand_client_that_exits_as_it_loses_tracyd_does_exit() {
    let (program, sandbox) = (on_demand(), Sandbox::enter());
    let args = ["-c", r#""$0" connected; echo status $?"#, text(&program)];
    let session = tracyd(&sandbox).run(&[], "sh", &args);
    wait_for_zones(&session);
    session.signal(Signal::SIGTERM);
    wait_for_exit_status(&session);
}

#[test]
fn a_client_that_got_no_port_is_reported() {
    let sandbox = Sandbox::enter();
    let take = |port| TcpListener::bind(("127.0.0.1", port)).unwrap();
    let _taken = Vec::from_iter((8087..=8105).map(take));
    let session = tracyd(&sandbox).run(&[], plain(), &["wait"]);
    session.wait_for_stderr("it got no port");
    session.send_line("");
    session.success();
}

fn run_briefly(times: u64) {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for _ in 0..times {
        let recording = tracyd.run(&[], plain(), &["ticks", "30"]).finish();
        assert_eq!(replay(&tracyd, &recording).zone_counts()["tick"], 30);
    }
}

#[test]
fn a_short_program_loses_no_zone() {
    run_briefly(3);
}

#[test]
#[ignore = "long: a hundred sessions"]
fn a_short_program_never_loses_a_zone() {
    run_briefly(100);
}

#[test]
fn a_client_without_sources_or_call_stacks_exits_while_a_viewer_asks() {
    let elsewhere = "-ffile-prefix-map=/=/absent/";
    let without_sources = cases(StockClient::latest()).flags(&[elsewhere]).build();
    for program in [without_sources, lean()] {
        let sandbox = Sandbox::enter();
        let session = tracyd(&sandbox).run(&[], program, &["wait"]);
        let mut viewer = StrictViewer::new(83).connect(session.address);
        viewer.read_until(|model| model.counts.zones > 0);
        let viewer = viewer.finish_in_background();
        session.send_line("");
        session.wait_for_stdout("done");
        assert!(
            session
                .wait_within(Duration::from_secs(20))
                .status
                .success()
        );
        assert!(viewer.join().unwrap().zone_counts()["tick"] > 0);
    }
}

#[test]
fn a_crashing_client_is_drained_and_let_go() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], plain(), &["crash"]);
    wait_for_zones(&session);
    session.send_line("");
    assert_eq!(
        session.wait().status.code(),
        Some(128 + Signal::SIGSEGV as i32)
    );

    let model = replay(&tracyd, &session.recording);
    assert!(model.zones_named("doomed")[0].time.end.is_some());
    let mut messages = model.messages.iter();
    let report = messages.find(|message| message.text.contains("Invalid memory reference"));
    assert!(report.unwrap().stack.as_ref().unwrap().mentions("main"));
}

#[test]
fn a_client_of_an_unsupported_version_is_sampled_and_released() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    fs::write(sandbox.path("stream"), [HandshakeStatus::Welcome as u8]).unwrap();
    let program = Program::new("client_homemade.c").build();
    let session = tracyd.run(&[], program, &["72", "stream", "stock"]);
    let supported = session.wait_for_stderr("Supported:");
    assert!(
        PROTOCOLS
            .iter()
            .all(|it| supported.contains(&it.to_string()))
    );
    let report = tracyd.report(&session.finish());
    assert!(report["samples"]["total"].as_u64().unwrap() > 0);
}

#[test]
fn a_home_made_client_that_omits_a_string_is_named_and_goes_on() {
    let mut handshake = vec![HandshakeStatus::Welcome as u8];
    let welcome = Welcome {
        timer_mul: 1.0,
        flags: WelcomeFlags::IGNORE_MEMORY_FAULTS,
        ..Welcome::default()
    };
    welcome.encode(Version::V76, &mut handshake);
    let mut writer = FrameWriter::after(handshake, Version::V76);
    let items = [
        Item::AppInfo { time: 1 },
        Item::SingleString(b"build 7"),
        Item::AppInfo { time: 2 },
        // The client's welcome has a flag that asks the server to ignore this.
        Item::MemFree {
            time: 3,
            thread: 1,
            address: 8,
            named: false,
            callstack: false,
        },
        Item::Terminate,
    ];
    items.iter().for_each(|item| writer.push(item).unwrap());
    writer.flush();

    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    fs::write(sandbox.path("stream"), writer.output()).unwrap();
    let program = Program::new("client_homemade.c").build();
    let recording = (tracyd.run(&["--client", "on"], program, &["76", "stream"])).finish();

    let rule = "app info without the string that must precede it";
    let report = tracyd.report(&recording);
    assert!(matches!(faults(&report)[..], [only] if only.contains(rule)));
    let model = replay(&tracyd, &recording);
    assert!(model.messages.iter().any(|it| it.text.contains(rule)));
    assert!(model.app_info.iter().any(|info| info.contains("build 7")));
}

#[test]
fn a_client_that_listens_right_after_an_exec_belongs_to_its_own_program() {
    let mut stream = vec![HandshakeStatus::Welcome as u8];
    Welcome::default().encode(Version::V76, &mut stream);
    let mut writer = FrameWriter::after(stream, Version::V76);
    writer.push(&Item::Terminate).unwrap();
    writer.flush();
    let sandbox = Sandbox::enter();
    fs::write(sandbox.path("stream"), writer.output()).unwrap();
    sandbox.copy(&Program::new("client_homemade.c").build());
    // Each shell lives long enough to be searched for a client itself.
    let script = "for n in $(seq 15); do (sleep 0.015; exec ./client_homemade 76 stream 1); done";
    let session = tracyd(&sandbox).run(&["--client", "on"], "sh", &["-c", script]);
    let said = session.success().stderr;
    assert_eq!(said.matches("client_homemade (").count(), 15, "{said}");
    assert!(!said.contains("sh ("), "{said}");
}

#[test]
fn with_the_client_off_nothing_connects_and_nothing_waits() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = (tracyd.run(&["--client", "off"], plain(), &["ticks", "30"])).finish();
    assert_eq!(count(&tracyd.report(&recording), "zones", "tick"), 0);
}
