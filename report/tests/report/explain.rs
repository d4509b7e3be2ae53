//! Filters, thinned waits, and the explanations of zones and frames.

use tracyd_report::{Diff, Explanation, Filter, Part, Scope, Weight};

use super::*;

pub fn on(time: Time, thread: ThreadId) -> Event<'static> {
    let (cpu, state) = (thread.0 as u16, TaskState::Ready);
    Event::Switch {
        time,
        cpu,
        from: None,
        to: Some(thread),
        state,
    }
}

/// A weight of 0 leaves the wait without a stack.
#[rustfmt::skip]
pub fn wait(thread: ThreadId, [time, end]: [Time; 2], stack: StackId, weight: u32, waker: Option<ThreadId>) -> Vec<Event<'static>> {
    let cpu = thread.0 as u16;
    let mut events = vec![Event::Switch { time, cpu, from: Some(thread), to: None, state: TaskState::Sleeping }];
    events.extend((weight > 0).then_some(Event::WaitStack { time, thread, stack, weight }));
    events.extend([Event::Wakeup { time: end, cpu, thread, waker }, on(end, thread)]);
    events
}

/// 20 frames that draw for 4 ms and sleep for 6. In the eighth, drawing first waits 50 ms for a
/// loader that never leaves its CPU. Every name ends in `suffix`.
#[rustfmt::skip]
fn game(suffix: &str) -> Recording {
    let session = Session::new(1 << 20);
    let name = |name: &str| name.to_owned() + suffix;
    let [loader, main] = [(7, "loader"), (8, "render")].map(|(tid, it)| session.thread(tid, &name(it), ThreadKind::Profiled));
    let (mut kernel, mut client) = (session.recording.lane(Source::Kernel), session.client());
    let [lock, sleep, shade, unpack] = [(1, "lock"), (2, "sleep"), (3, "shade"), (4, "unpack")].map(|(offset, it)| {
        session.stack(&mut kernel, &[(offset, &[&name(it)]), (9, &[&name("main")])], StackEnd::Complete)
    });
    let draw = place(&mut client, &name("draw"), 1);
    let mark = |time| Event::Frame { time, set: None, mark: FrameMark::Boundary };
    let (mut time, mut events) = (0, vec![on(0, loader), on(0, main)]);
    push_all(&mut client, [mark(0)]);
    for frame in 1..=20 {
        push_all(&mut client, [begin(time, main, draw)]);
        if frame == 8 {
            events.extend(wait(main, [time, time + 50 * MS], lock, 1, Some(loader)));
            events.extend((0..50).map(|ms| Event::cpu_sample(time + ms * MS, loader, unpack, None)));
            time += 50 * MS;
        }
        events.extend((0..4).map(|ms| Event::cpu_sample(time + ms * MS, main, shade, None)));
        events.extend(wait(main, [time + 4 * MS, time + 10 * MS], sleep, 1, None));
        push_all(&mut client, [Event::ZoneEnd { time: time + 4 * MS, thread: main }, mark(time + 10 * MS)]);
        time += 10 * MS;
    }
    events.sort_by_key(Event::time);
    push_all(&mut kernel, events);
    session.recording.finish().unwrap();
    session.recording
}

pub fn filter(change: impl FnOnce(&mut Filter)) -> Filter {
    let mut filter = Filter::default();
    change(&mut filter);
    filter
}

#[test]
fn a_slow_frame_is_traced_to_its_wait_and_to_what_the_waker_did() {
    let recording = game("");
    let frames = Explanation::of_frames(&Scope::whole(&recording), None, 1).unwrap();
    assert_eq!(
        (frames.all.count, frames.typical.count, frames.slow.count),
        (20, 19, 1)
    );
    let [frame] = &frames.slowest[..] else {
        panic!("{frames:?}")
    };
    assert_eq!(
        (frame.number, frame.start_ns as u64, &*frame.thread),
        (9, 70 * MS, "render")
    );
    let time = &frame.time;
    assert_eq!(
        [time.running_ns, time.blocked_ns, time.unknown_ns],
        [4 * MS, 56 * MS, 0]
    );
    let excess = time
        .excess
        .iter()
        .map(|it| (it.part, &*it.name, it.mean_ns, it.typical_ns));
    assert_eq!(
        Vec::from_iter(excess),
        [
            (Part::Blocked, "loader", 50 * MS, 0),
            (Part::Zone, "draw", 54 * MS, 4 * MS)
        ]
    );
    assert_eq!(&*time.waits[0].stack.frames[0].function, "lock");
    let loader = &frame.waited_for.as_ref().unwrap().time.running[0];
    assert_eq!((&*loader.name, loader.total_ns), ("unpack", 50 * MS));
}

#[test]
fn every_filter_gives_the_same_totals_in_the_report_and_in_stacks() {
    let recording = game("");
    for (mut filter, samples, blocked_ms) in [
        (Filter::default(), 130, 170),
        (filter(|it| it.processes = vec!["game".into()]), 130, 170),
        (filter(|it| it.threads = vec!["loader".into()]), 50, 0),
        (filter(|it| it.threads = vec!["8".into()]), 80, 170),
        (
            filter(|it| (it.from_ns, it.to_ns) = (Some(7 * MS), Some(12 * MS))),
            2,
            3,
        ),
        (filter(|it| it.zone = Some("draw".into())), 80, 50),
    ] {
        let report = Report::within(&Scope::new(&recording, &filter).unwrap());
        let blocked: u64 = report.threads.iter().map(|it| it.blocked_ns).sum();
        assert_eq!(
            (report.samples.total, blocked),
            (samples, blocked_ms * MS),
            "{filter:?}"
        );
        for (weight, expected) in [(Weight::Cpu, samples * MS), (Weight::OffCpu, blocked)] {
            filter.weight = weight;
            let mut total = 0;
            Scope::new(&recording, &filter)
                .unwrap()
                .visit_stacks(|it| total += it.weight);
            assert_eq!(total, expected, "{filter:?}");
        }
    }
}

#[test]
fn a_filter_that_matches_nothing_tells_what_there_is() {
    let recording = game("");
    for (filter, expected) in [
        (
            filter(|it| it.threads = vec!["Render".into()]),
            "there are: render (8), loader (7)",
        ),
        (
            filter(|it| it.processes = vec!["9".into()]),
            "there are: game (7)",
        ),
        (
            filter(|it| it.zone = Some("Draw".into())),
            "there are: draw",
        ),
        (
            filter(|it| it.from_ns = Some(900 * MS)),
            "after the recording's 0.250 s",
        ),
    ] {
        let error = Scope::new(&recording, &filter).err().unwrap().to_string();
        assert!(error.ends_with(expected), "{error}");
    }
}

#[test]
#[rustfmt::skip]
fn a_zone_in_a_fiber_gets_the_time_of_the_threads_that_ran_it() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "worker", ThreadKind::Profiled);
    let fiber = session.thread(0, "job", ThreadKind::Fiber);
    let (mut kernel, mut client) = (session.recording.lane(Source::Kernel), session.client());
    let (job, group) = (place(&mut client, "job", 1), 0);
    push_all(&mut kernel, [on(0, thread)]);
    push_all(&mut client, [
        Event::FiberEnter { time: 10, thread, fiber, group }, begin(20, fiber, job), Event::FiberLeave { time: 30, thread },
        Event::FiberEnter { time: 70, thread, fiber, group }, begin(71, fiber, job), Event::ZoneEnd { time: 72, thread: fiber },
        Event::ZoneEnd { time: 75, thread: fiber }, Event::FiberLeave { time: 80, thread },
    ]);
    let scope = Scope::new(&session.recording, &filter(|it| it.zone = Some("job".into()))).unwrap();
    let all = Explanation::of_zone(&scope).unwrap().all;
    assert_eq!([all.count, all.total_ns, all.running_ns, all.unknown_ns], [1, 55, 15, 40]);
}

#[test]
fn thinned_waits_keep_their_sum_and_their_shares() {
    let session = Session::new(16 << 20);
    let thread = session.thread(8, "server", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let [short, long] = [(1, "short"), (2, "long")]
        .map(|(offset, name)| session.stack(&mut lane, &[(offset, &[name])], StackEnd::Complete));
    let (mut random, mut time, mut since_stack) = (fastrand::Rng::with_seed(1), 0, 0);
    let (mut events, mut truth) = (vec![on(0, thread)], [0, 0]);
    for _ in 0..40_000 {
        let (side, stack, ns) = if random.u8(..4) == 0 {
            (1, long, 30_000)
        } else {
            (0, short, 5_000)
        };
        since_stack += 1;
        let weight = if random.u8(..10) == 0 {
            std::mem::take(&mut since_stack)
        } else {
            0
        };
        events.extend(wait(thread, [time, time + ns], stack, weight, None));
        (time, truth[side]) = (time + ns + 100, truth[side] + ns);
    }
    // So long a wait is like none of those that have a stack.
    events.extend(wait(thread, [time, time + 900 * MS], short, 0, None));
    push_all(&mut lane, events);

    let report = Report::of(&session.recording);
    let [bare, long, short] = &report.waits[..] else {
        panic!("{:?}", report.waits)
    };
    assert_eq!((bare.total_ns, bare.stack.frames.len()), (900 * MS, 0));
    assert_eq!(long.total_ns + short.total_ns, truth[0] + truth[1]);
    assert_eq!(long.count + short.count, 40_000);
    assert!(
        long.total_ns.abs_diff(truth[1]) < truth[1] / 20,
        "{long:?} for {truth:?}"
    );
    assert_eq!(
        report.threads[0].estimated_ns,
        long.estimated_ns + short.estimated_ns
    );
    assert!(report.text(false).contains("% estimated)"));
}

#[test]
fn names_stay_text_on_every_page() {
    let suffix = "\"'<b>;\n\r\x1b[2J\u{9b}\u{202e}\u{fffd}";
    let recording = game(suffix);
    let whole = Scope::whole(&recording);
    let zone = filter(|it| it.zone = Some(format!("draw{suffix}")));
    let reports = [
        Report::of(&recording),
        Report::within(&Scope::new(&recording, &zone).unwrap()),
        Report {
            slowest_frames: Explanation::of_frames(&whole, None, 2).ok(),
            ..Report::of(&recording)
        },
    ];
    let diff = Diff::between(&whole, &whole, 15.0);
    let pages = |colour| {
        [
            &reports.each_ref().map(|it| it.text(colour))[..],
            &[diff.text(colour)],
        ]
        .concat()
    };
    for (plain, coloured) in pages(false).into_iter().zip(pages(true)) {
        let escaped = "\"'<b>;\\n\\r\\u{1b}[2J\\u{9b}\\u{202e}\u{fffd}";
        assert!(plain.contains(&format!("draw{escaped}")), "{plain}");
        assert_eq!(plain.matches("<b>").count(), plain.matches(escaped).count());
        let codes = ["\x1b[0m", "\x1b[1m", "\x1b[2m"];
        assert_ne!(plain, coloured);
        assert_eq!(
            plain,
            codes
                .iter()
                .fold(coloured, |text, code| text.replace(code, ""))
        );
    }
    let json = serde_json::to_value(&reports[2]).unwrap();
    let waker = &json["slowest_frames"]["slowest"][0]["waits"][0]["waker"];
    assert_eq!(*waker, format!("loader{suffix}"));
}
