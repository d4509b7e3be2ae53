//! The viewer's flame graph, statistics, wait stacks and CPU data have the recording's numbers.

use std::collections::BTreeMap;

use tracyd_recording::*;
use tracyd_test_simulation::scene::*;
use tracyd_test_support::PROTOCOLS;
use tracyd_test_support::model::Model;

const MS: u64 = 1_000_000;

fn sample(time: Time, thread: ThreadId, stack: StackId) -> Event<'static> {
    Event::cpu_sample(time, thread, stack, None)
}

/// Takes the thread off CPU 0.
fn wait(time: Time, thread: ThreadId, stack: StackId, weight: u32) -> [Event<'static>; 2] {
    [
        switch(time, 0, Some(thread), None),
        Event::WaitStack {
            time,
            thread,
            stack,
            weight,
        },
    ]
}

/// Milliseconds by path, in which semicolons part the functions.
fn flame_graph(model: &Model) -> Vec<(String, i64)> {
    let paths = model.flame_graph().into_iter().map(|(path, ns)| {
        let names = Vec::from_iter(path.into_iter().map(|it| it.name));
        (names.join(";"), ns / MS as i64)
    });
    paths.collect()
}

#[test]
fn no_version_draws_wait_stacks_as_cpu_time() {
    let scene = Scene::new();
    let (mut kernel, (_, child)) = (scene.kernel(), scene.child(200, "child"));
    let working = scene.stack(&mut kernel, &[0x110, 0x310], StackEnd::Complete);
    let waiting = scene.stack(&mut kernel, &[0x211, 0x310], StackEnd::Truncated);
    for (time, thread) in [(START + MS, scene.main), (START + 2 * MS, child)] {
        push(
            &mut kernel,
            &[
                switch(time, 0, None, Some(thread)),
                sample(time + 10, thread, working),
            ],
        );
        push(&mut kernel, &wait(time + 20, thread, waiting, 1));
    }
    scene.finish([kernel]);
    for protocol in PROTOCOLS {
        let model = scene.view(protocol);
        let expected = [("child (200);f3;f1".into(), 1), ("f3;f1".into(), 1)];
        assert_eq!(flame_graph(&model), expected, "{protocol}");
        if model.draws_waits_as_samples() {
            assert_eq!(told(&model, "wait stacks"), Some(2));
            continue;
        }
        let functions = model.thread("child (200)").wait_stacks[0].stack.functions();
        assert_eq!(
            functions,
            ["helper", "f2", "f3", "[truncated]", "child (200)"]
        );
    }
}

#[test]
fn a_sample_is_repeated_over_the_time_that_it_stands_for() {
    let scene = Scene::new();
    let (mut kernel, thread) = (scene.kernel(), scene.main);
    let mut time = START + MS;
    push(&mut kernel, &[switch(time, 0, None, Some(thread))]);
    for (offset, period_ns) in [(0x110, MS), (0x210, 5 * MS / 2), (0x310, MS / 4)] {
        let stack = scene.stack(&mut kernel, &[offset], StackEnd::Complete);
        push(&mut kernel, &[Event::SamplingPeriod { time, period_ns }]);
        for _ in 0..100 * MS / period_ns {
            time += period_ns;
            push(&mut kernel, &[sample(time, thread, stack)]);
        }
    }
    let (period_ns, unknown) = (8 * MS, kernel.intern_stack(&[], StackEnd::Unknown));
    push(
        &mut kernel,
        &[
            switch(time + 1, 0, Some(thread), None),
            Event::SamplingPeriod {
                time: time + 1,
                period_ns,
            },
            switch(time + 50 * MS, 0, None, Some(thread)),
            sample(time + 52 * MS, thread, unknown),
        ],
    );
    scene.finish([kernel]);

    let model = scene.view(83);
    let expected = [("[unknown]", 8), ("f1", 100), ("f2", 100), ("f3", 100)];
    assert_eq!(
        flame_graph(&model),
        expected.map(|(name, ms)| (name.into(), ms))
    );
    assert!(model.messages.is_empty());
    let (runs, samples) = (&model.schedules[&100].runs, &model.thread("main").samples);
    assert!(
        samples
            .iter()
            .all(|it| runs.iter().any(|run| run.time.contains(it.time)))
    );
    let gaps = samples[..300].windows(2).map(|it| it[1].time - it[0].time);
    assert!(gaps.clone().min() >= Some(MS as i64 / 4) && gaps.max() <= Some(2 * MS as i64));
}

#[test]
fn thinned_wait_stacks_keep_their_weight_and_pass_for_no_other_wait() {
    let scene = Scene::new();
    let (mut kernel, thread) = (scene.kernel(), scene.main);
    let stack = scene.stack(&mut kernel, &[0x110], StackEnd::Complete);
    for round in 0..=64 {
        let time = START + 1 + round * 20;
        push(&mut kernel, &[switch(time, 0, None, Some(thread))]);
        let events = wait(time + 10, thread, stack, 8);
        push(&mut kernel, &events[..1 + usize::from(round % 8 == 3)]);
    }
    scene.finish([kernel]);

    let model = scene.view(83);
    assert_eq!(model.counts.wait_stacks, 64);
    let shown = model.schedules[&100].runs.windows(2);
    let shown = shown.map(|it| model.thread("main").stack_of_wait(&it[0], &it[1]).is_some());
    assert!(shown.eq((0..64).map(|round| round % 8 == 3)));
}

#[test]
fn a_files_claims_neither_flood_the_viewer_nor_pile_up() {
    let scene = Scene::new();
    let (mut kernel, thread) = (scene.kernel(), scene.main);
    let stack = scene.stack(&mut kernel, &[0x110], StackEnd::Complete);
    let (time, period_ns) = (START, u64::MAX);
    push(&mut kernel, &[Event::SamplingPeriod { time, period_ns }]);
    for time in (1..=300).map(|second| START + second * SECOND) {
        push(&mut kernel, &[sample(time, thread, stack)]);
        push(
            &mut kernel,
            &wait(time + SECOND / 2, thread, stack, u32::MAX),
        );
    }
    scene.finish([kernel]);
    let mut stream = scene.watch(83).stream;
    stream.advance(START).unwrap();
    assert!(stream.output().len() < 1 << 20);
    let model = scene.view(83);
    assert!(model.counts.samples == 300 * 1024 && model.counts.wait_stacks < 6000);
    assert!(told(&model, "waits missing").is_some());
}

#[test]
fn processes_have_their_own_roots_rows_and_thread_names() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let stack = scene.stack(&mut kernel, &[0x110, 0x210], StackEnd::Complete);
    let children = Vec::from_iter((200..3200).map(|pid| scene.child(pid, "game").1));
    let process = scene.recording.thread(children[0]).unwrap().process;
    let (tid, name, kind) = (5000, "saver".into(), ThreadKind::Profiled);
    let saver = scene.recording.add_thread(Thread {
        process,
        tid,
        name,
        kind,
    });
    for (time, &thread) in (START + 1..).zip(children.iter().chain(&[saver, scene.main])) {
        push(&mut kernel, &[sample(time, thread, stack)]);
    }
    scene.finish([kernel]);

    let model = scene.view(83);
    let paths = BTreeMap::from_iter(flame_graph(&model));
    let shown = ["f2;f1", "game (200);f2;f1", "game (3199);f2;f1"].map(|path| paths[path]);
    assert_eq!((shown, paths.len()), ([1, 2, 1], 3001));
    let rows = model.statistics().into_iter();
    let rows = BTreeMap::from_iter(rows.map(|(it, ns)| (it.image, ns / MS as i64)));
    let images = [
        "/bin/game",
        "/bin/game (200)",
        "/bin/game (other processes)",
    ];
    assert_eq!((images.map(|it| rows[it]), rows.len()), ([1, 2, 2984], 18));
    let ids = ["main", "game (200)", "saver (game 200)"].map(|name| model.thread(name).id);
    assert_eq!(ids, [100, 200, 5000]);
}

#[test]
#[rustfmt::skip]
fn a_thread_that_was_found_running_has_had_its_cpu_for_as_long_as_it_can() {
    let scene = Scene::new();
    let (mut kernel, main) = (scene.kernel(), Some(scene.main));
    let hog = Some(scene.thread(7, "hog", ThreadKind::Foreign));
    let at = |time, cpu, from, to| switch(START + time, cpu, from, to);
    let found = |time, cpu, thread, since| Event::FoundRunning { time: START + time, cpu, thread, since: START + since };
    push(&mut kernel, &[
        found(50, 0, hog, 10), at(50, 0, None, hog), at(60, 0, hog, main), at(70, 0, main, None),
        // It was on another CPU until 60.
        found(80, 1, hog, 20), at(80, 1, None, hog), at(90, 1, hog, None),
        // Another thread had the CPU until 100.
        at(95, 0, None, main), at(100, 0, main, None),
        found(120, 0, hog, 92), at(120, 0, None, hog), at(130, 0, hog, None),
        // Nobody knows when this run ended.
        at(140, 0, None, hog), found(190, 0, None, 140), at(190, 0, hog, main),
    ]);
    scene.finish([kernel]);

    let model = scene.view(83);
    let runs = model.schedules[&7].runs.iter().map(|run| (run.cpu, run.time.start, run.time.duration()));
    assert_eq!(Vec::from_iter(runs), [(0, 10, 50), (1, 60, 30), (0, 100, 30), (0, 140, 0)]);
    assert_eq!(model.schedules[&100].runs[2].time.start, 190);
}
