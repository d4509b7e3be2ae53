//! Frames from the present calls of real graphics libraries.

use serde_json::Value;
use tracyd_test_support::{Program, Sandbox, Session, StockClient, StrictViewer};

use crate::helpers::display::{run_on, x_server};
use crate::helpers::profile::{start, tracyd};
use crate::helpers::timed::{assert_whole, figure, zone};

const FRAMES: u64 = 50;

fn presenter() -> Program {
    Program::new("present.cpp").flags(&["-O1"])
}

fn frames_of(session: &Session, sandbox: &Sandbox) -> Value {
    tracyd(sandbox).report(&session.finish())["counts"]["frames"].clone()
}

#[test]
fn egl_gives_frames_unasked_under_run_and_attach() {
    let (program, sandbox) = (presenter().build(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    for (options, expected) in [(&[][..], FRAMES), (&["--frame-at", "None"], 0)] {
        let session = tracyd.run(&[options, &["-v"]].concat(), &program, &[]);
        session.wait_for_stdout("ready");
        if expected > 0 {
            session.wait_for_stderr("set the uprobes");
        }
        session.send_line("");
        assert_eq!(frames_of(&session, &sandbox), expected);
    }
    let process = start(&sandbox, &program, &[]);
    let session = tracyd.attach(&["-v"], &[process.pid()]);
    session.wait_for_stderr("set the uprobes");
    process.send_line("");
    assert_eq!(frames_of(&session, &sandbox), FRAMES);
}

#[test]
fn a_clients_frames_win_and_its_zones_nest_with_probed_ones() {
    let program = presenter().client(StockClient::latest()).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for marks_frames in [&["marks"][..], &[]] {
        let session = tracyd.run(&["--zone-at", "draw"], &program, marks_frames);
        let viewer = StrictViewer::new(83)
            .connect(session.address)
            .finish_in_background();
        session.wait_for_stdout("ready");
        session.send_line("");
        let report = tracyd.report(&session.finish());
        assert_eq!(report["counts"]["frames"], FRAMES);
        assert_eq!(report["frames"].as_array().unwrap().len(), 1);
        assert_whole(
            &report,
            &[("outside", FRAMES), ("draw", FRAMES), ("inside", FRAMES)],
        );
        let [outside, draw] = ["outside", "draw"].map(|name| zone(&report, name));
        for outer in [outside, draw] {
            assert!(
                figure(outer, "self_ns") < figure(outer, "total_ns") - FRAMES * 900_000,
                "{outer}"
            );
        }
        let model = viewer.join().unwrap();
        for (name, depth) in [("outside", 0), ("draw", 1), ("inside", 2)] {
            let depths = Vec::from_iter(model.zones_named(name).iter().map(|it| it.depth));
            assert_eq!(depths, [depth; FRAMES as usize], "{name}");
        }
    }
}

fn frames_of_vkcube(drawn: u64) -> u64 {
    let sandbox = Sandbox::enter();
    let (_server, display) = x_server(&sandbox);
    let drawn = drawn.to_string();
    let command = ["vkcube", "--c", &drawn, "--width", "200", "--height", "200"];
    let session = run_on(&display, &sandbox, &command);
    frames_of(&session, &sandbox).as_u64().unwrap()
}

#[test]
fn vkcube_gives_each_of_its_frames_at_most_once() {
    // The first frames race with the search for the driver's function, beside other tests.
    let frames = frames_of_vkcube(500);
    assert!((251..=500).contains(&frames), "{frames}");
}

#[test]
#[ignore = "long: it needs many frames and an idle machine"]
fn vkcube_gives_the_frames_that_it_was_told_to_draw() {
    let frames = frames_of_vkcube(5000);
    assert!((4950..=5000).contains(&frames), "{frames}");
}

#[test]
#[ignore = "long: both programs count their frames over five seconds, at full speed"]
fn the_gears_give_the_frames_that_they_count() {
    let sandbox = Sandbox::enter();
    let (_server, display) = x_server(&sandbox);
    for gears in ["glxgears", "es2gears_x11"] {
        // The program dies as it prints its first count.
        let session = run_on(
            &display,
            &sandbox,
            &[
                "sh",
                "-c",
                "stdbuf -oL $0 | { grep -m1 frames; pkill -P $$ -x $0; }",
                gears,
            ],
        );
        let frames = frames_of(&session, &sandbox).as_f64().unwrap();
        let own: f64 = session.stdout().split(' ').next().unwrap().parse().unwrap();
        assert!(
            (frames / own - 1.0).abs() < 0.01,
            "{gears}: {frames} for {own}"
        );
    }
}
