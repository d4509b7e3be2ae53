//! The longest busy stretches between waits.

use tracyd_report::{BusyStretch, Edge, Filter};

use super::explain::{filter, on, wait};
use super::*;

const US: u64 = 1000;

fn off(time: Time, thread: ThreadId, state: TaskState) -> Event<'static> {
    Event::Switch {
        time,
        cpu: thread.0 as u16,
        from: Some(thread),
        to: None,
        state,
    }
}

fn sleep(thread: ThreadId, span: [Time; 2]) -> Vec<Event<'static>> {
    wait(thread, span, StackId(0), 0, None)
}

/// A loop that is busy for 20 us of each millisecond, except from 100 to 228 ms. Of that time it
/// waits 28 ms for a CPU, and spends 80 ms in the zone `request`. Another thread never waits.
#[rustfmt::skip]
fn server(has_wakeups: bool) -> Recording {
    let session = Session::new(1 << 20);
    let [main, spinner] = [(7, "main"), (8, "spinner")].map(|(tid, it)| session.thread(tid, it, ThreadKind::Profiled));
    let (mut lane, mut client) = (session.recording.lane(Source::Kernel), session.client());
    let mut events = vec![on(0, spinner), Event::ThreadStart { time: 0, thread: main, state: TaskState::Sleeping }, on(MS, main)];
    for ms in (1..100).chain(229..300) {
        events.extend(sleep(main, [ms * MS + 20 * US, (ms + 1) * MS]));
    }
    events.extend([off(200 * MS, main, TaskState::Ready), on(228 * MS, main)]);
    events.extend(sleep(main, [228 * MS, 229 * MS]));
    let idle = session.stack(&mut lane, &[(1, &["poll"]), (2, &["serve"])], StackEnd::Complete);
    events.extend([99 * MS + 1, 229 * MS + 1].map(|time| Event::cpu_sample(time, main, idle, None)));
    for ms in 0..100 {
        let (leaf, caller) = (format!("leaf{}", ms % 10), if ms < 90 { "keys" } else { "reply" });
        let frames: [(u64, &[&str]); 3] = [(10 + ms % 10, &[&leaf]), (100 + ms, &[caller, "command"]), (2, &["serve"])];
        let stack = session.stack(&mut lane, &frames, StackEnd::Complete);
        events.push(Event::cpu_sample((100 + ms) * MS + 1, main, stack, None));
    }
    events.retain(|it| has_wakeups || !matches!(it, Event::Wakeup { .. }));
    events.sort_by_key(Event::time);
    push_all(&mut lane, events);
    let request = place(&mut client, "request", 1);
    push_all(&mut client, [begin(110 * MS, main, request), Event::ZoneEnd { time: 190 * MS, thread: main }]);
    session.recording.finish().unwrap();
    session.recording
}

fn outline(it: &BusyStretch) -> ([u64; 3], Edge, Edge) {
    (
        [it.start_ns, it.end_ns, it.total_ns].map(|ns| ns / MS),
        it.begins_at,
        it.ends_at,
    )
}

#[test]
fn a_stall_is_listed_with_its_time_and_the_path_that_its_samples_share() {
    for has_wakeups in [true, false] {
        let report = Report::of(&server(has_wakeups));
        let [main] = &report.busy_stretches[..] else {
            panic!("{:?}", report.busy_stretches)
        };
        assert_eq!((main.count, main.lengths.p50_ns), (171, 20 * US));
        let page = report.text(false);
        let expected = "
Longest busy stretches between waits
    128 ms  main (7), from 0.100 s to 0.228 s; busy 171 times, usually for 20.0 us
            running 100 ms, waiting for a CPU 28.0 ms, 100 samples
             90.0%  keys  game.cpp:5
            100.0%  command  game.cpp:5
            100.0%  serve  game.cpp:5

";
        assert!(page.contains(expected), "{page}");
    }
}

#[test]
#[rustfmt::skip]
fn a_filter_cuts_a_stretch_as_it_cuts_the_threads_times() {
    let recording = server(true);
    let range = |from: u64, to: u64| filter(|it| (it.from_ns, it.to_ns) = (Some(from * MS), Some(to * MS)));
    let report = |filter: &Filter| Report::within(&Scope::new(&recording, filter).unwrap());
    for (filter, expected, samples) in [
        (range(100, 228), ([100, 228, 128], Edge::Wait, Edge::Wait), 100),
        (range(150, 228), ([150, 228, 78], Edge::Filter, Edge::Wait), 50),
        (range(100, 200), ([100, 200, 100], Edge::Wait, Edge::Filter), 100),
        (range(210, 220), ([210, 220, 10], Edge::Filter, Edge::Filter), 0),
        (filter(|it| it.zone = Some("request".into())), ([110, 190, 80], Edge::Filter, Edge::Filter), 80),
    ] {
        let report = report(&filter);
        let (stretch, times) = (&report.busy_stretches[0].longest[0], &report.threads[0]);
        assert_eq!((outline(stretch), stretch.hot_path.samples), (expected, samples), "{filter:?}");
        assert_eq!((stretch.running_ns, stretch.ready_ns), (times.running_ns, times.ready_ns));
    }
    assert_eq!(report(&filter(|it| it.threads = vec!["spinner".into()])).busy_stretches, []);
}

#[test]
#[rustfmt::skip]
fn a_stretch_without_a_wait_at_each_end_is_partial() {
    for (last, edge) in [(Some(TaskState::Dead), Edge::Exit), (None, Edge::RecordingEnd)] {
        let session = Session::new(1 << 20);
        let thread = session.thread(7, "main", ThreadKind::Profiled);
        let mut lane = session.recording.lane(Source::Kernel);
        push_all(&mut lane, [on(0, thread)]);
        push_all(&mut lane, sleep(thread, [50 * MS, 60 * MS]));
        let gap = Event::SwitchGap { time: 100 * MS, cpu: thread.0 as u16 };
        push_all(&mut lane, [off(100 * MS, thread, TaskState::Ready), gap, on(500 * MS, thread)]);
        push_all(&mut lane, sleep(thread, [530 * MS, 540 * MS]));
        push_all(&mut lane, last.map(|state| off(560 * MS, thread, state)));
        push_all(&mut lane, [Event::Note { time: 560 * MS, text: "end" }]);
        session.recording.finish().unwrap();

        let report = Report::of(&session.recording);
        let main = &report.busy_stretches[0];
        assert_eq!(Vec::from_iter(main.longest.iter().map(outline)), [
            ([0, 50, 50], Edge::FirstSeen, Edge::Wait),
            ([60, 100, 40], Edge::Wait, Edge::Gap),
            ([500, 530, 30], Edge::Gap, Edge::Wait),
            ([540, 560, 20], Edge::Wait, edge),
        ]);
        assert_eq!((main.count, main.lengths.max_ns), (0, 0));
        assert_eq!(report.text(false).matches("partial: it ").count(), 4);
    }
}

#[test]
#[rustfmt::skip]
fn a_thread_that_was_woken_during_a_gap_is_not_busy_until_it_is_seen() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let (mut lane, cpu) = (session.recording.lane(Source::Kernel), thread.0 as u16);
    push_all(&mut lane, [
        Event::ThreadStart { time: 0, thread, state: TaskState::Sleeping },
        Event::SwitchGap { time: MS, cpu },
        Event::Wakeup { time: 2 * MS, cpu: cpu + 1, thread, waker: None },
        on(500 * MS, thread), off(503 * MS, thread, TaskState::Sleeping),
    ]);
    let report = Report::of(&session.recording);
    assert_eq!(outline(&report.busy_stretches[0].longest[0]), ([500, 503, 3], Edge::Gap, Edge::Wait));
}

#[test]
#[rustfmt::skip]
fn a_pool_of_threads_neither_floods_the_list_nor_hides_another_thread() {
    let session = Session::new(1 << 24);
    let mut lane = session.recording.lane(Source::Kernel);
    for index in 0..500 {
        let name = if index == 0 { "main".into() } else { format!("worker-{index}") };
        let thread = session.thread(7 + index as u32, &name, ThreadKind::Profiled);
        let (start, end) = (index * 1000 * MS, (index * 1001 + 10) * MS);
        push_all(&mut lane, [Event::ThreadStart { time: start, thread, state: TaskState::Sleeping }, on(start, thread)]);
        push_all(&mut lane, sleep(thread, [end, end + 1]));
        push_all(&mut lane, [off(end + 2, thread, TaskState::Dead)]);
    }
    let report = Report::of(&session.recording);
    let names = Vec::from_iter(report.busy_stretches.iter().map(|it| &*it.thread));
    assert_eq!((names.len(), report.busy_threads_omitted), (100, 400));
    assert_eq!([names[0], names[98], names[99]], ["worker-499", "worker-401", "main"]);
    let page = report.text(false);
    assert!(page.matches(", from ").count() == 5 && page.contains("10.0 ms  main (7), from"), "{page}");
}
