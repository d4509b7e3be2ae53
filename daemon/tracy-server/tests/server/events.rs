//! What a viewer shows of a recording.

use tracyd_recording::*;
use tracyd_test_simulation::scene::*;
use tracyd_test_support::PROTOCOLS;
use tracyd_test_support::model::{Model, Span};

fn span(start: i64, end: i64) -> Span {
    Span {
        start,
        end: Some(end),
    }
}

#[test]
fn every_kind_of_event_reaches_every_version() {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    every_kind(
        &scene,
        &mut kernel,
        &mut client,
        scene.thread(0, "fiber", ThreadKind::Fiber),
        START,
        true,
    );
    scene.finish([kernel, client]);

    for protocol in PROTOCOLS {
        let model = scene.view(protocol);
        check_kernel_events(&model, protocol);
        check_client_events(&model);

        let group = model.thread("main").group;
        let notes = model.gpu_context("graphics").notes.len();
        let shown = [group == 5, notes == 1, model.sections.len() == 1];
        assert_eq!(shown, [69, 76, 82].map(|since| protocol >= since));
        let missing = [
            ("GPU clock", 66, 1),
            ("thread groups", 69, 1),
            ("GPU annotations", 76, 2),
            ("section events", 82, 3),
        ];
        for (what, since, count) in missing {
            assert_eq!(
                told(&model, what),
                (protocol < since).then_some(count),
                "{what} in {protocol}"
            );
        }
        assert_eq!(model.messages.len() == 1, protocol >= 82);
    }
}

fn check_kernel_events(model: &Model, protocol: u32) {
    let (thread, schedule) = (model.thread("main"), &model.schedules[&100]);
    assert_eq!(
        (thread.id, schedule.pid, &*schedule.process_name),
        (100, Some(100), "game")
    );
    assert_eq!(
        (schedule.runs[0].time, schedule.runs[0].state),
        (span(1, 900), Some(104))
    );
    assert_eq!(schedule.wakeups[0].cpu, u8::from(protocol >= 74));
    let wait = thread.wait_stacks.first().map(|it| it.time);
    assert_eq!(
        (thread.samples[0].time, wait),
        (50, (!model.draws_waits_as_samples()).then_some(900))
    );
    assert_eq!(thread.samples[0].stack.functions(), ["helper", "f1", "f2"]);
    assert_eq!(model.sources[SOURCE_FILE].as_deref(), Some(SOURCE_TEXT));
    assert_eq!(model.cpus.len(), 256);
}

fn check_client_events(model: &Model) {
    let zone = &model.thread("main").zones[0];
    assert_eq!(
        (zone.time, zone.name(), zone.color),
        (span(10, 950), "renamed", Some(0x778899))
    );
    assert_eq!((&*zone.texts[0], zone.values[0]), ("text", 42));
    assert_eq!(
        (
            zone.location.name(),
            zone.location.line(),
            zone.location.color()
        ),
        ("work", 7, 0x112233)
    );
    assert_eq!(zone.stack.as_ref().unwrap().functions(), ["f3"]);
    assert_eq!(model.thread("fiber").zones[0].time, span(41, 51));
    assert_eq!(model.thread("fiber").fiber_runs, [(span(40, 80), 100)]);
    assert_eq!(
        (model.frame_marks()[0].start, model.images[0].frame),
        (13, 2)
    );
    assert_eq!(model.frame_set("audio").frames, [span(12, 96)]);
    assert_eq!(model.message("hello").color, Some(0xff0000));
    assert_eq!(model.app_info, ["build 7"]);
    assert_eq!(model.plot("load").points, [(16, 0.5)]);
    assert_eq!(model.plot("load").config.unwrap().format, 2);
    assert_eq!(
        (&*model.parameters[0].name, model.parameters[0].value),
        ("speed", 11)
    );
    assert_eq!(model.lock("world").events.len(), 6);
    assert_eq!(model.pool("").allocations[0].lifetime, span(20, 94));
    assert_eq!(model.pool("arena").allocations[0].lifetime, span(21, 95));
    // The end's time came first.
    assert_eq!(
        model.gpu_context("graphics").zones[0].gpu_time,
        Some(span(100, 200))
    );
}

#[test]
fn processes_keep_their_own_names_on_one_timeline() {
    let scene = Scene::new();
    let lanes = [
        (201, "server"),
        (202, "client"),
        (202, "client"),
        (202, "client"),
    ]
    .map(|(pid, name)| {
        let (mut lane, thread) = scene.child(pid, name);
        let (location, name) = (location(&mut lane, "mutex"), lane.intern_name("queue"));
        // Each process is earlier than the one before.
        let time = START + 1000 - u64::from(lane.id().0);
        let alloc = MemoryEvent::Alloc {
            address: 0x1000,
            size: pid.into(),
        };
        push(
            &mut lane,
            &[
                Event::Frame {
                    time,
                    set: None,
                    mark: FrameMark::Boundary,
                },
                Event::Frame {
                    time,
                    set: Some(name),
                    mark: FrameMark::Boundary,
                },
                Event::Plot {
                    time,
                    plot: name,
                    value: pid.into(),
                },
                Event::Memory {
                    time,
                    thread,
                    pool: None,
                    event: alloc,
                    stack: None,
                },
                Event::Lock {
                    lock: 1,
                    event: LockEvent::Announce {
                        time,
                        location,
                        shared: false,
                    },
                },
                Event::SectionEnter {
                    time,
                    section: 1,
                    category: 0,
                    text: "loading",
                },
                gpu_context(0),
            ],
        );
        zone(&mut lane, time, thread, "tick");
        lane
    });
    scene.finish(lanes);

    let model = scene.view(83);
    assert_eq!(model.plot("queue").points[0].1, 201.0);
    assert_eq!(model.plot("queue (client 202)").points[0].1, 202.0);
    assert_eq!(
        model.pool("Default allocator (client 202)").allocations[0].size,
        202
    );
    assert_eq!(
        (
            model.frame_marks().len(),
            model.frame_set("Frame (client 202)").frames.len()
        ),
        (1, 1)
    );
    let counts = [
        model.plots.len(),
        model.pools.len(),
        model.locks.len(),
        model.gpu_contexts.len(),
        model.sections.len(),
        model.threads.len(),
    ];
    assert_eq!((counts, model.frame_sets.len()), ([4; 6], 8));
    assert_eq!(model.schedules[&201].pid, Some(201));
}

#[test]
fn a_missing_switch_ends_a_run_where_the_thread_was_last_seen() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let (main, other) = (
        Some(scene.main),
        Some(scene.thread(7, "other", ThreadKind::Foreign)),
    );
    let stack = scene.stack(&mut kernel, &[0x110], StackEnd::Complete);
    push(
        &mut kernel,
        &[
            switch(START + 10, 0, other, main),
            Event::cpu_sample(START + 20, scene.main, stack, None),
            switch(START + 30, 1, None, main),
            switch(START + 40, 1, main, other),
            switch(START + 90, 1, None, main),
        ],
    );
    scene.finish([kernel]);

    let model = scene.view(83);
    let runs = |tid| {
        Vec::from_iter(
            model.schedules[&tid]
                .runs
                .iter()
                .map(|run| (run.cpu, run.time)),
        )
    };
    assert_eq!(runs(100)[..2], [(0, span(10, 20)), (1, span(30, 40))]);
    assert_eq!(runs(7), [(1, span(40, 40))]);
}

#[test]
fn losses_faults_and_notes_are_messages() {
    let scene = Scene::new();
    let mut client = scene.client();
    let (rule, location) = (
        client.intern_name("a zone ended twice"),
        Some(location(&mut client, "")),
    );
    push(
        &mut client,
        &[
            Event::Loss {
                time: START,
                cause: Loss::ClientEvents,
                count: 12,
            },
            Event::Fault {
                time: START,
                rule,
                location,
                count: 3,
            },
            Event::Note {
                time: START,
                text: "look here",
            },
        ],
    );
    scene.finish([client]);

    let model = scene.view(83);
    assert_eq!(told(&model, "could not"), Some(12));
    model.message("tracyd: game 100: a zone ended twice, in run at /src/game.cpp:7 (3 times)");
    model.message("tracyd: game 100: look here");
    assert_eq!((model.counts.zones, model.frame_marks().len()), (0, 0));
}

#[test]
fn a_late_viewer_and_a_slow_one_get_valid_streams() {
    for protocol in PROTOCOLS {
        let scene = Scene::with(START, 64 << 10);
        let (mut kernel, mut client) = (scene.kernel(), scene.client());
        let fiber = scene.thread(0, "fiber", ThreadKind::Fiber);
        let mut slow = scene.watch(protocol);
        begin(&mut client, START, scene.main, "main loop");
        for round in 0..3000 {
            every_kind(
                &scene,
                &mut kernel,
                &mut client,
                fiber,
                START + round * 1000,
                round == 0,
            );
            if round % 1000 == 10 {
                client.flush();
                slow.settle();
            }
        }
        scene.finish([kernel, client]);

        for (model, is_late) in [(scene.view(protocol), true), (slow.finish(), false)] {
            assert!(told(&model, "left the history").is_some());
            let loops = model.zones_named("main loop").len();
            assert!(
                if is_late { loops == 1 } else { loops > 1 },
                "{loops} loops"
            );
            assert_eq!(
                model.zones_named("renamed").last().unwrap().time,
                span(2_999_010, 2_999_950)
            );
            assert_eq!(
                (
                    model.locks.len(),
                    model.app_info.len(),
                    model.parameters.len()
                ),
                (1, 1, 1)
            );
            assert!(!model.gpu_context("graphics").zones.is_empty());
        }
    }
}

#[test]
fn the_timeline_starts_before_the_session_only_for_events_there() {
    let origin = START - 600 * SECOND;
    for (first_zone, shown_at) in [(START + 5, 5), (origin + 7, 7)] {
        let scene = Scene::with(origin, 1 << 20);
        let mut client = scene.client();
        zone(&mut client, first_zone, scene.main, "first");
        scene.finish([client]);
        assert_eq!(scene.view(83).zones_named("first")[0].time.start, shown_at);
    }
}

#[test]
fn no_frame_is_at_the_very_start_of_the_timeline() {
    let scene = Scene::new();
    let mut client = scene.client();
    push(
        &mut client,
        &[Event::Frame {
            time: START,
            set: None,
            mark: FrameMark::Boundary,
        }],
    );
    scene.finish([client]);

    let model = scene.view(83);
    assert_eq!(model.frame_marks()[0].start, 1);
}

#[test]
fn an_idle_program_is_valid_at_once_and_its_replay_opens_on_the_whole_timeline() {
    let scene = Scene::new();
    let start_up = |model: &Model| model.welcome.init_end - model.welcome.init_begin;
    for protocol in PROTOCOLS {
        assert_eq!(start_up(scene.watch(protocol).settle()), 1);
    }
    scene.recording.advance_to(START + SECOND);
    scene.finish([]);
    assert_eq!(start_up(&scene.view(83)), SECOND as i64);
}

#[test]
#[rustfmt::skip]
fn a_message_within_a_fiber_belongs_to_the_fiber_and_does_not_end_its_turn() {
    let scene = Scene::new();
    let (mut client, thread) = (scene.client(), scene.main);
    let fiber = scene.thread(0, "fiber", ThreadKind::Fiber);
    push(&mut client, &[
        Event::FiberEnter { time: START + 10, thread, fiber, group: 0 },
        Event::Message { time: START + 20, thread, text: "hello", color: None, severity: Severity::Info, stack: None },
    ]);
    zone(&mut client, START + 30, fiber, "job");
    push(&mut client, &[Event::FiberLeave { time: START + 50, thread }]);
    scene.finish([client]);

    let model = scene.view(83);
    let fiber = model.thread("fiber");
    assert_eq!(model.message("hello").thread, fiber.id);
    assert_eq!(fiber.fiber_runs, [(span(10, 50), 100)]);
}

#[test]
#[rustfmt::skip]
fn a_viewer_that_missed_calibrations_gets_the_gpus_true_rate() {
    const CALIBRATIONS: i64 = 50_000;
    let scene = Scene::with(START, 16 << 10);
    let mut client = scene.client();
    push(&mut client, &[gpu_context(0)]);
    // This GPU's clock runs at half speed.
    for ns in (1..=CALIBRATIONS).map(|step| step * 1000) {
        let event = GpuEvent::Calibration { time: START + ns as u64, gpu_time: ns / 2, cpu_delta_ns: 1000 };
        push(&mut client, &[Event::Gpu { context: 0, event }]);
    }
    let (now, ticks) = (START + 1000 * CALIBRATIONS as u64, 500 * CALIBRATIONS);
    for time in now..now + 50_000 {
        push(&mut client, &[Event::Note { time, text: "" }]);
    }
    gpu_zone(&mut client, 0, now + 50_000, scene.main, 0);
    push(&mut client, &[gpu_time(0, 0, ticks + 30_000), gpu_time(0, 1, ticks + 31_000)]);
    scene.finish([client]);

    let model = scene.view(83);
    assert!(told(&model, "left the history").unwrap() > CALIBRATIONS as u64);
    let durations = model.gpu_zones().map(|zone| zone.gpu_time.unwrap().duration());
    assert_eq!(Vec::from_iter(durations), [2000]);
}
