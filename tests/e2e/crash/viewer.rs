//! A crashing program with a stock client, as viewers see it.

use std::path::PathBuf;

use tracyd_test_support::model::Model;
use tracyd_test_support::{CaptureTool, PROTOCOLS, Program, Sandbox, StockClient, StrictViewer};

use crate::helpers::profile::{text, tracyd};

fn with_client(source: &str, protocol: u32) -> PathBuf {
    Program::new(source)
        .client(StockClient::new(protocol))
        .build()
}

#[track_caller]
fn assert_shows_crash(model: &Model) {
    let crash = model.crash.as_ref().unwrap();
    assert!(crash.text.contains("null pointer"), "{crash:?}");
    assert_eq!(
        crash.stack.as_ref().unwrap().functions()[..2],
        ["write_to_null()", "main"]
    );
    let zones = &model.threads[&crash.thread].zones;
    assert!(
        zones
            .iter()
            .any(|zone| zone.name() == "doomed" && zone.time.contains(crash.time)),
        "{zones:?} {crash:?}"
    );
    let others = model
        .messages
        .iter()
        .filter(|it| it.time == crash.time && it.thread != crash.thread);
    // The client's worker is let go, and exits just as the handler aborts.
    let others = others.filter(|it| !it.text.ends_with("already exiting"));
    let stacks = Vec::from_iter(others.map(|message| message.stack.as_ref().expect(&message.text)));
    assert!(
        stacks.iter().any(|stack| stack.mentions("std::thread")),
        "{stacks:?}"
    );
    assert!(
        stacks
            .iter()
            .any(|stack| stack.mentions("tracy::Profiler::CompressWorker")),
        "{stacks:?}"
    );
}

#[test]
fn a_crashing_client_is_drained_let_go_and_shown() {
    for protocol in PROTOCOLS {
        let program = with_client("crash_client.cpp", protocol);
        let sandbox = Sandbox::enter();
        let tracyd = tracyd(&sandbox);
        let session = tracyd.run(
            &[],
            "sh",
            &["-c", r#"read line; exec "$0""#, text(&program)],
        );
        let viewer = StrictViewer::new(protocol).connect(session.address);
        session.send_line("");
        let model = viewer.finish();
        assert_shows_crash(&model);
        // Tracy 0.10 installs its handler, which aborts, also without a server. On a starved
        // machine that handler takes so long that it counts as hung.
        let (has_handler, cause) = (protocol == 64, &model.crash.as_ref().unwrap().text);
        let tells_of_handler = cause.contains("aborted") || cause.contains("hung");
        assert_eq!(tells_of_handler, has_handler, "{protocol}: {cause:?}");
        let output = session.wait();
        let status = if has_handler { 134 } else { 139 };
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert!(
            output.stderr.contains("last known zones: doomed"),
            "{output:?}"
        );
    }
}

#[test]
fn when_one_of_two_processes_dies_the_other_goes_on() {
    let [victim, survivor] = ["crash_client.cpp", "survivor.cpp"].map(|it| with_client(it, 83));
    let tools = CaptureTool::PROTOCOLS.map(CaptureTool::new);
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let script = r#"read line; ("$0"; echo) | "$1""#;
    let session = tracyd.run(&[], "sh", &["-c", script, text(&victim), text(&survivor)]);
    let captures = tools.map(|tool| tool.start(&sandbox, session.address));
    let viewer = StrictViewer::new(76).connect(session.address);
    session.send_line("");
    let live = viewer.finish();
    assert_eq!(captures.map(|capture| capture.finish().zones), [102; 2]);

    let replay = tracyd.replay(&session.finish());
    for model in [live, StrictViewer::new(64).connect(replay.address).finish()] {
        assert_shows_crash(&model);
        let (zones, crash) = (
            model.zones_named("afterwards"),
            model.crash.as_ref().unwrap(),
        );
        assert_eq!(
            zones
                .iter()
                .filter(|zone| zone.time.start > crash.time)
                .count(),
            100
        );
    }
}
