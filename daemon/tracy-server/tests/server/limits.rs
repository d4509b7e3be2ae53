//! Past each limit of the viewer or of a crash report, the stream says so and goes on.

use tracyd_recording::*;
use tracyd_report::{CrashReport, ThreadsReport};
use tracyd_test_simulation::scene::*;
use tracyd_test_support::model::LockAction;

#[test]
fn zones_past_the_last_location_keep_their_names() {
    let scene = Scene::new();
    let lanes = [201, 202].map(|pid| {
        let (mut lane, thread) = scene.child(pid, "child");
        for index in 0..35_000 {
            zone(
                &mut lane,
                START + index * 20,
                thread,
                &format!("{pid} {index}"),
            );
        }
        lane
    });
    scene.finish(lanes);

    let model = scene.view(64);
    for pid in [201, 202] {
        let names = model.threads[&pid].zones.iter().map(|zone| zone.name());
        assert!(names.eq((0..35_000).map(|index| format!("{pid} {index}"))));
    }
    let shared = model
        .zones()
        .filter(|zone| zone.custom_name.is_some())
        .count();
    assert!((4000..5000).contains(&shared));
    assert_eq!(
        told(&model, "share one source location"),
        Some(shared as u64)
    );
}

#[test]
fn threads_past_the_limit_share_tracks() {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    for index in 0..70_000 {
        // Linux gives each id out again.
        let thread = scene.thread(
            1000 + index % 30_000,
            &format!("t{index}"),
            ThreadKind::Profiled,
        );
        let other = Some(scene.thread(100_000 + index, "other", ThreadKind::Foreign));
        let time = START + u64::from(index) * 100;
        push(
            &mut kernel,
            &[
                switch(time, 0, None, Some(thread)),
                switch(time + 50, 0, Some(thread), other),
            ],
        );
        zone(&mut client, time + 10, thread, "work");
    }
    scene.finish([kernel, client]);

    let model = scene.view(83);
    assert_eq!(model.counts.zones, 70_000);
    assert_eq!(model.thread("t59999").zones.len(), 1);
    assert_eq!(told(&model, "threads share tracks"), Some(10_000));
    assert!(told(&model, "without their names").is_some());
    let runs = model.schedules.values().flat_map(|it| &it.runs);
    assert_eq!(runs.count(), 2 * 70_000);
}

#[test]
fn a_locks_later_users_share_a_stand_in() {
    let scene = Scene::new();
    let mut client = scene.client();
    let location = location(&mut client, "mutex");
    let lock = |event| Event::Lock { lock: 1, event };
    push(
        &mut client,
        &[lock(LockEvent::Announce {
            time: START,
            location,
            shared: false,
        })],
    );
    for index in 0..100 {
        let thread = scene.thread(1000 + index, "user", ThreadKind::Profiled);
        let events = lock_use(START + u64::from(index), thread, false);
        push(&mut client, &events.map(lock));
    }
    scene.finish([client]);

    let model = scene.view(83);
    let holds = model
        .lock("mutex")
        .events
        .iter()
        .filter(|event| event.action == LockAction::Obtain);
    let stand_in = model.thread("[other users of locks]").id;
    let (anonymous, named): (Vec<_>, Vec<_>) = holds.partition(|event| event.thread == stand_in);
    assert_eq!((named.len(), anonymous.len()), (63, 37));
    assert_eq!(told(&model, "64 threads for each lock"), Some(37));
}

#[test]
fn gpu_contexts_and_cpus_past_256_are_counted() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let main = Some(scene.main);
    for cpu in [299, 255] {
        push(
            &mut kernel,
            &[
                switch(START, cpu, None, main),
                switch(START, cpu, main, None),
            ],
        );
    }
    let lanes = [201, 202].map(|pid| {
        let (mut lane, _) = scene.child(pid, "child");
        push(&mut lane, &Vec::from_iter((0..130).map(gpu_context)));
        lane
    });
    scene.finish(lanes.into_iter().chain([kernel]));

    let model = scene.view(83);
    assert_eq!(
        (model.gpu_contexts.len(), told(&model, "256 contexts")),
        (256, Some(4))
    );
    assert_eq!(
        (model.counts.switches, told(&model, "256 CPUs")),
        (2, Some(2))
    );
}

#[test]
fn an_impossible_gpu_time_spoils_only_its_zone() {
    let scene = Scene::new();
    let mut client = scene.client();
    push(&mut client, &[gpu_context(0)]);
    for (begin, end) in [(100, 1 << 60), (300, 400)] {
        gpu_zone(&mut client, 0, START, scene.main, 0);
        push(&mut client, &[gpu_time(0, 0, begin), gpu_time(0, 1, end)]);
    }
    scene.finish([client]);

    let model = scene.view(83);
    assert!(
        model
            .gpu_zones()
            .map(|zone| zone.gpu_time.unwrap().duration())
            .eq([0, 100])
    );
    assert_eq!(told(&model, "impossible GPU times"), Some(1));
}

#[test]
fn after_39_hours_a_new_viewer_sees_the_latest() {
    const HOUR: u64 = 3600 * SECOND;
    let scene = Scene::new();
    let mut client = scene.client();
    let early = scene.watch(83);
    begin(&mut client, START, scene.main, "main loop");
    for hour in [1, 38, 40, 50] {
        zone(
            &mut client,
            START + hour * HOUR,
            scene.main,
            &format!("hour {hour}"),
        );
    }
    scene.finish([client]);

    let early = early.finish();
    assert!(
        early
            .zones()
            .map(|zone| zone.name())
            .eq(["main loop", "hour 1", "hour 38"])
    );
    assert!(told(&early, "ends after 39 hours").is_some());

    let late = scene.view(83);
    assert_eq!(late.zones_named("hour 50")[0].time.duration(), 10);
    assert_eq!(late.zones_named("hour 1")[0].time.duration(), 0);
    assert_eq!(told(&late, "precede the timeline"), Some(3));
}

#[test]
fn a_crash_lists_the_innermost_zones() {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    for depth in 0..70 {
        begin(&mut client, START + depth, scene.main, &format!("z{depth}"));
    }
    let crash = fault(&scene, &mut kernel, scene.main, &[0x100]);
    scene.finish([kernel, client]);
    let report = CrashReport::of(&scene.recording, &crash);
    let zones = &report.threads[0].zones;
    assert_eq!(
        (&*zones[0], &*zones[63], &zones[64..]),
        ("z69", "z6", &["[6 more]".into()][..])
    );
}

#[test]
fn frames_whose_names_come_too_late_are_counted() {
    let scene = Scene::new();
    let (mut kernel, mut watcher) = (scene.kernel(), scene.watch(83));
    let (time, thread) = (START + 1, scene.main);
    let stack = scene.stack(&mut kernel, &[0x100, 0x200], StackEnd::Complete);
    push(&mut kernel, &[Event::cpu_sample(time, thread, stack, None)]);
    kernel.flush();
    for (seconds, is_told) in [(2, false), (100, false), (125, true)] {
        watcher.now = START + seconds * SECOND;
        watcher.settle();
        watcher.now += SECOND;
        assert_eq!(told(watcher.settle(), "came too late").is_some(), is_told);
    }
    scene.finish([kernel]);
    assert_eq!(told(&watcher.finish(), "came too late"), Some(2));
}

#[test]
#[ignore = "long: millions of frames"]
fn the_stacks_of_a_huge_crash_are_counted_or_cut() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let mut crash = fault(&scene, &mut kernel, scene.main, &vec![0x100; 60_000]);
    for function in 2..=36 {
        let thread = scene.thread(100 + function as u32, "deep", ThreadKind::Profiled);
        let stack = scene.stack(
            &mut kernel,
            &vec![function << 8; 60_000],
            StackEnd::Complete,
        );
        crash.threads.push(at_stack(thread, Ok(stack)));
    }
    kernel.push_crash(crash.clone());
    scene.finish([kernel]);
    assert_eq!(told(&scene.view(83), "very large crash"), Some(18));
    let report = ThreadsReport::of(&scene.recording, &crash.threads);
    let last = &report.threads[35];
    assert!(last.frames.len() == 64 && last.stack_end != "complete");
}

#[test]
#[ignore = "long: millions of addresses"]
fn stacks_past_the_last_address_are_counted() {
    const DEPTH: u64 = 8000;
    let scene = Scene::with(START, 1 << 30);
    let mut kernel = scene.kernel();
    for number in 0..270 {
        let offsets = Vec::from_iter((number * DEPTH..(number + 1) * DEPTH).map(|it| it * 2));
        let stack = scene.stack(&mut kernel, &offsets, StackEnd::Complete);
        let (time, thread) = (START + 1 + number, scene.main);
        let sample = Event::cpu_sample(time, thread, stack, None);
        push(&mut kernel, &[sample]);
    }
    scene.finish([kernel]);
    let mut watcher = scene.watch(83).without_queries();
    let (model, shown) = (watcher.settle(), (1u64 << 21).div_ceil(DEPTH));
    assert_eq!(model.samples().count(), 270);
    assert_eq!(told(model, "replaced by a marker"), Some(270 - shown));
}

#[test]
#[rustfmt::skip]
fn long_texts_and_deep_stacks_are_cut() {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    let (time, thread, text) = (START + 1, scene.main, &*"x".repeat(70_000));
    let stack = scene.stack(&mut kernel, &vec![0x100; 9000], StackEnd::Complete);
    push(&mut kernel, &[Event::cpu_sample(time, thread, stack, None)]);
    let plot = client.intern_name(text);
    push(&mut client, &[
        Event::Message { time, thread, text, color: None, severity: Severity::Info, stack: None },
        Event::Plot { time, plot, value: 1.0 },
    ]);
    scene.finish([kernel, client]);

    let model = scene.view(83);
    assert!(model.messages.iter().any(|it| it.text.len() == 65_535));
    assert!(model.plots.values().any(|it| it.name.len() == 20_000));
    let functions = model.samples().next().unwrap().stack.functions();
    assert_eq!((functions.len(), functions[8190]), (8191, "[truncated]"));
}

#[test]
fn the_plots_of_ever_new_clients_are_counted_past_the_last_title() {
    let (scene, name) = (Scene::new(), "x".repeat(19_000));
    for pid in 201..221 {
        let (mut lane, _) = scene.child(pid, "child");
        for number in 0..200 {
            let plot = lane.intern_name(&format!("{number} {name}"));
            let (time, value) = (START + 1, 1.0);
            push(&mut lane, &[Event::Plot { time, plot, value }]);
        }
    }
    scene.finish([]);
    let model = scene.view(83);
    let shown = model.plots.values().filter(|it| it.name.contains("xxx"));
    let left_out = told(&model, "too many plots").unwrap();
    assert_eq!(shown.count() as u64 + left_out, 4000);
}
