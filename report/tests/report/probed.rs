//! The zones of probed functions: very many short calls, and a few slow ones.

use super::explain::{filter, on, wait};
use super::*;

const US: u64 = 1000;

fn explained(session: &Session) -> Report {
    session.recording.finish().unwrap();
    let filter = filter(|it| it.zone = Some("query".into()));
    Report::within(&Scope::new(&session.recording, &filter).unwrap())
}

fn probes(session: &Session) -> (Lane, LocationId) {
    let process = session.process;
    let mut lane = session.recording.lane(Source::Probes { process });
    let query = place(&mut lane, "query", 1);
    (lane, query)
}

fn call(thread: ThreadId, location: LocationId, [start, time]: [Time; 2]) -> [Event<'static>; 2] {
    [
        begin(start, thread, location),
        Event::ZoneEnd { time, thread },
    ]
}

#[test]
#[rustfmt::skip]
fn one_slow_call_among_thousands_is_explained_although_its_leaves_all_differ() {
    let session = Session::new(1 << 22);
    let thread = session.thread(7, "server", ThreadKind::Profiled);
    let (mut kernel, (mut lane, query)) = (session.recording.lane(Source::Kernel), probes(&session));
    push_all(&mut kernel, [on(0, thread)]);
    for index in 0..3000 {
        let length = if index % 30 == 0 { 40 * US } else { 10 * US };
        push_all(&mut lane, call(thread, query, [index * 100 * US, index * 100 * US + length]));
    }
    push_all(&mut lane, call(thread, query, [400 * MS, 528 * MS]));
    for ms in 0..128 {
        let leaf = format!("leaf{ms}");
        let stack = session.stack(&mut kernel, &[(10 + ms, &[&leaf]), (1, &["sort"]), (2, &["query"])], StackEnd::Complete);
        push_all(&mut kernel, [Event::cpu_sample((400 + ms) * MS, thread, stack, None)]);
    }
    push_all(&mut kernel, [Event::Note { time: 600 * MS, text: "end" }]);

    let report = explained(&session);
    let slow = &report.zone.as_ref().unwrap().slow;
    assert_eq!((slow.count, slow.total_ns), (1, 128 * MS));
    let page = report.text(false);
    assert!(page.contains("
Instance 3001: 128 ms, at 0.400 s on server (7)
  running 128 ms (100.0%)
  Where it ran, by 128 samples:
    100.0%  sort  game.cpp:5
    100.0%  query  game.cpp:5
"), "{page}");
}

#[test]
#[rustfmt::skip]
fn the_same_wait_of_a_hundred_threads_is_one_entry() {
    let session = Session::new(1 << 22);
    let (mut kernel, (mut lane, query)) = (session.recording.lane(Source::Kernel), probes(&session));
    let sync = session.stack(&mut kernel, &[(1, &["fsync"])], StackEnd::Complete);
    for index in 0..100 {
        let (thread, start) = (session.thread(7 + index as u32, "backend", ThreadKind::Profiled), index * 10 * MS);
        push_all(&mut kernel, [on(start, thread)]);
        push_all(&mut kernel, wait(thread, [start, start + 5 * MS], sync, 1, None));
        push_all(&mut lane, call(thread, query, [start, start + 5 * MS]));
    }
    let page = explained(&session).text(false);
    assert!(page.contains("500 ms  blocked 100 times, woken by a timer"), "{page}");
}

#[test]
#[rustfmt::skip]
fn a_call_on_a_fiber_says_what_is_not_known_of_it() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "worker", ThreadKind::Profiled);
    let fiber = session.thread(0, "goroutine 5", ThreadKind::Fiber);
    let (mut kernel, (mut lane, query)) = (session.recording.lane(Source::Kernel), probes(&session));
    let enter = |time| Event::FiberEnter { time, thread, fiber, group: 0 };
    let leave = |time| Event::FiberLeave { time, thread };
    let [start, end] = call(fiber, query, [0, 100 * US]);
    push_all(&mut kernel, [on(0, thread), Event::Note { time: MS, text: "end" }]);
    push_all(&mut lane, [enter(0), start, leave(50 * US), enter(100 * US), end, leave(100 * US)]);
    let page = explained(&session).text(false);
    for text in ["on fiber goroutine 5 of game 7", "while no thread is seen to run it", "No sample shows"] {
        assert!(page.contains(text), "{page}");
    }
}

#[test]
#[rustfmt::skip]
fn untimed_calls_and_lost_hits_are_told() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "server", ThreadKind::Profiled);
    let (mut lane, query) = probes(&session);
    push_all(&mut lane, call(thread, query, [0, MS]));
    push_all(&mut lane, [Event::Loss { time: MS, cause: Loss::ProbeHits, count: 3 }]);
    for mut report in [explained(&session), Report::of(&session.recording)] {
        assert!(!report.text(false).contains("partial"));
        report.zones[0].figures.calls_missing = true;
        report.zones[0].processes[0].figures.calls_missing = true;
        let page = report.text(false);
        assert!(page.contains("partial: some calls were not timed"), "{page}");
        assert!(page.contains("3 entries or exits of timed functions, since the kernel's"), "{page}");
    }
    let summary = Report::summary(&session.recording);
    assert!(summary.contains("lost: 3 entries or exits of timed functions\n"), "{summary}");
}

#[test]
fn a_recording_without_zones_or_frames_points_to_the_options_that_make_them() {
    let recording = Session::new(1 << 20).recording;
    let zone = Scope::new(&recording, &filter(|it| it.zone = Some("query".into())));
    assert!(zone.err().unwrap().to_string().contains("--zone-at"));
    let frames = tracyd_report::Explanation::of_frames(&Scope::whole(&recording), None, 1);
    assert!(frames.unwrap_err().to_string().contains("--frame-at"));
}
