//! A program's zones, with tracyd's samples and switches, on one timeline in a viewer.

use std::fs;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use tracyd_test_support::model::{Model, Schedule, Zone};
use tracyd_test_support::{
    CaptureTool, Captured, Program, Sandbox, StockClient, StrictViewer, few_samples,
};

use crate::helpers::profile::tracyd;

const FRAMES: usize = 400;

const CAPTURED: Captured = Captured {
    zones: 3 * FRAMES as u64,
    frame_marks: FRAMES as u64,
};

const SLEEPING: u8 = 104;

fn zones() -> Program {
    Program::new("zones.cpp").client(StockClient::latest())
}

#[test]
fn viewers_that_come_late_get_the_whole_run() {
    let (program, tool) = (zones().build(), CaptureTool::new(83));
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let mut session = tracyd.run(&[], program, &[&FRAMES.to_string(), "wait"]);
    assert_eq!(session.address, SocketAddr::from(([127, 0, 0, 1], 8086)));

    sleep(Duration::from_secs(1));
    let capture = tool.start(&sandbox, session.address);
    let mut viewer = StrictViewer::new(83).connect(session.address);
    // The view is live: the program cannot end before this.
    viewer.read_until(|model| model.frame_marks().len() == FRAMES && model.counts.samples > 0);
    session.close_stdin();

    let model = viewer.finish();
    assert_eq!(capture.finish(), CAPTURED);
    session.finish();
    check_timeline(&model);

    let source = zones().source().to_owned();
    let shown = &model.sources[source.to_str().unwrap()];
    assert_eq!(*shown, Some(fs::read_to_string(source).unwrap()));
}

#[test]
fn a_replay_needs_no_binary() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let program = sandbox.copy(&zones().build());
    let recording = tracyd.run(&[], &program, &[&FRAMES.to_string()]).finish();
    fs::remove_file(program).unwrap();

    let replay = tracyd.replay(&recording);
    let capture = CaptureTool::new(83).start(&sandbox, replay.address);
    assert_eq!(capture.finish(), CAPTURED);
    check_timeline(&StrictViewer::new(83).connect(replay.address).finish());
}

#[test]
fn rust_program_gives_spans_and_stacks_under_run() {
    let program = Program::new("tracing_game").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let mut session = tracyd.run(&[], program, &[]);
    session.close_stdin();
    let replay = tracyd.replay(&session.finish());
    check_rust_game(&StrictViewer::new(83).connect(replay.address).finish());
}

#[test]
fn rust_program_gives_spans_and_stacks_under_attach() {
    let program = Program::new("tracing_game").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let mut game = sandbox.spawn(program, &[]);
    game.wait_for_stdout("ready");

    // Rust ignores SIGPIPE, which connecting would change, so tracyd has to be told.
    let session = tracyd.attach(&["--client", "on"], &[game.pid()]);
    let mut viewer = StrictViewer::new(83).connect(session.address);
    game.send_line("go");
    viewer.read_until(|model| model.messages.iter().any(|m| m.text.contains("game over")));
    game.close_stdin();

    check_rust_game(&viewer.finish());
    game.success();
    session.finish();
}

fn check_timeline(model: &Model) {
    let expected = ["frame", "work", "nap"].map(|name| (name, FRAMES as u64));
    assert_eq!(model.zone_counts(), expected.into());
    assert_eq!(model.frame_marks().len(), FRAMES);
    let numbers = model.zones().flat_map(|zone| &zone.values).copied();
    assert!(numbers.eq(0..FRAMES as u64));

    let mut threads = model.threads.values();
    let thread = threads.find(|thread| !thread.zones.is_empty()).unwrap();
    let work = model.zones_named("work");
    let mut spinning = 0;
    for sample in &thread.samples {
        let mut frames = sample.stack.frames();
        let Some(spin) = frames.find(|frame| frame.function.starts_with("game::spin")) else {
            continue;
        };
        spinning += 1;
        assert!(
            spin.file.ends_with("zones.cpp") && spin.line > 0,
            "{spin:?}"
        );
        let callers: Vec<_> = frames.map(|frame| &*frame.function).collect();
        assert!(callers[0].starts_with("game::frame"), "{callers:?}");
        assert_eq!((callers[1], callers[callers.len() - 1]), ("main", "_start"));
    }
    assert!(
        spinning as u64 >= few_samples(50),
        "only {spinning} samples are in game::spin"
    );

    // Only a sample in the function's first or last microseconds can fall on the other side.
    let in_work = |time| work.iter().any(|zone| zone.time.contains(time));
    let spins = thread.samples.iter().filter(|s| s.stack.mentions("spin"));
    let misplaced = spins.filter(|sample| !in_work(sample.time)).count();
    assert!(misplaced * 50 <= spinning, "{misplaced} of {spinning}");

    // A virtual CPU that stalls for the whole nap never switches.
    let schedule = &model.schedules[&thread.id];
    let naps = model.zones_named("nap");
    let whole = naps.iter().filter(|nap| holds_a_sleep(nap, schedule));
    let whole = whole.count();
    assert!(whole * 100 >= FRAMES * 90, "{whole} naps hold their sleep");
}

/// Whether the thread fell asleep, was woken and ran again, in that order, inside the zone.
fn holds_a_sleep(zone: &Zone, schedule: &Schedule) -> bool {
    schedule.runs.windows(2).any(|runs| {
        let asleep = runs[0].time.end.unwrap()..=runs[1].time.start;
        runs[0].state == Some(SLEEPING)
            && zone.time.contains(*asleep.start())
            && zone.time.contains(*asleep.end())
            && schedule.wakeups.iter().any(|w| asleep.contains(&w.time))
    })
}

fn check_rust_game(model: &Model) {
    assert_eq!(model.zone_counts(), [("frame", 100), ("step", 100)].into());
    let mut stepping = 0;
    for sample in model.samples() {
        let functions = sample.stack.functions();
        let mangled = |name: &&str| name.starts_with("_ZN") || name.starts_with("_R");
        assert!(!functions.iter().any(mangled), "{functions:?}");
        let is_step = |name: &&str| name.contains("tracing_game::") && name.ends_with("::step");
        if let Some(step) = functions.iter().position(is_step) {
            stepping += 1;
            assert_eq!(functions[step + 1], "tracing_game::main", "{functions:?}");
            assert_eq!(functions.last(), Some(&"_start"), "{functions:?}");
        }
    }
    assert!(stepping >= 20, "only {stepping} samples are in step");
}
