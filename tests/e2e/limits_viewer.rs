//! Crashes, texts and titles that are larger than a viewer or a report takes.

use tracyd_recording::*;
use tracyd_report::{CrashReport, ThreadsReport};

use crate::crash_stream::{at_stack, fault};
use crate::viewer_scene::*;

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
    let (mut kernel, mut monitor) = (scene.kernel(), scene.watch(83));
    let (time, thread) = (START + 1, scene.main);
    let stack = scene.stack(&mut kernel, &[0x100, 0x200], StackEnd::Complete);
    push(
        &mut kernel,
        &[Event::Sample {
            time,
            thread,
            stack,
        }],
    );
    kernel.flush();
    for (seconds, is_told) in [(2, false), (100, false), (125, true)] {
        monitor.now = START + seconds * SECOND;
        monitor.settle();
        monitor.now += SECOND;
        assert_eq!(told(monitor.settle(), "came too late").is_some(), is_told);
    }
    scene.finish([kernel]);
    assert_eq!(told(&monitor.finish(), "came too late"), Some(2));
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
        let sample = Event::Sample {
            time,
            thread,
            stack,
        };
        push(&mut kernel, &[sample]);
    }
    scene.finish([kernel]);
    let mut monitor = scene.watch(83).without_queries();
    let (model, shown) = (monitor.settle(), (1u64 << 21).div_ceil(DEPTH));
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
    push(&mut kernel, &[Event::Sample { time, thread, stack }]);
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
