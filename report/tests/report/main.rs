//! Reports of small sessions whose figures are easy to work out.

mod busy;
mod diff;
mod explain;
mod functions;
mod idle;
mod limits;
mod memory;
mod namesakes;
mod probed;
mod processes;
mod rivals;
mod sources;

use serde_json::{Value, json};
use tracyd_recording::*;
use tracyd_report::{Export, Format, Report, Scope};

const MS: u64 = 1_000_000;

struct Session {
    recording: Recording,
    process: ProcessId,
    module: ModuleId,
}

impl Session {
    fn new(buffer_bytes: u64) -> Self {
        Self::starting_at(0, buffer_bytes)
    }

    fn starting_at(start: Time, buffer_bytes: u64) -> Self {
        let recording = Recording::new(
            SessionInfo {
                pid: 7,
                start,
                sampling_period_ns: MS,
                sampled: Sampled {
                    growth: true,
                    heap: true,
                    events: vec!["cycles".into(), "instructions".into()],
                    without_switches: false,
                },
                ..SessionInfo::default()
            },
            buffer_bytes,
        );
        let name = "game".into();
        let process = recording.add_process(Process::new(7, name));
        let module = recording.add_module(Module {
            path: "/opt/libgame.so".into(),
            build_id: Vec::new(),
            kind: ModuleKind::Elf,
        });
        Self {
            recording,
            process,
            module,
        }
    }

    fn thread(&self, tid: u32, name: &str, kind: ThreadKind) -> ThreadId {
        self.recording.add_thread(Thread {
            process: self.process,
            tid,
            name: name.into(),
            kind,
        })
    }

    fn client(&self) -> Lane {
        let (process, protocol) = (self.process, 83);
        self.recording.lane(Source::Client { process, protocol })
    }

    /// Each frame is an offset and its functions, innermost first.
    fn stack(&self, lane: &mut Lane, frames: &[(u64, &[&str])], end: StackEnd) -> StackId {
        let module = self.module;
        let places = frames.iter().map(|&(offset, _)| Frame { module, offset });
        let stack = lane.intern_stack(&places.collect::<Vec<_>>(), end);
        let ids = self.recording.stack(stack).unwrap().frames;
        for (&id, (_, functions)) in ids.iter().zip(frames) {
            let source = |&function: &&str| SourceFrame {
                function: function.into(),
                file: "game.cpp".into(),
                line: 5,
            };
            let symbol = Symbol {
                frames: functions.iter().map(source).collect(),
                ..Symbol::default()
            };
            self.recording.set_symbol(id, symbol);
        }
        stack
    }

    fn report(&self) -> Value {
        self.recording.finish().unwrap();
        serde_json::to_value(Report::of(&self.recording)).unwrap()
    }
}

/// Each object of a list as the list of its values for `keys`.
fn columns(objects: &Value, keys: &[&str]) -> Value {
    let row = |object: &Value| Value::from_iter(keys.iter().map(|&key| object[key].clone()));
    objects.as_array().unwrap().iter().map(row).collect()
}

fn folded(recording: &Recording) -> String {
    let (scope, mut out) = (Scope::whole(recording), Vec::new());
    Export::new(&scope, Format::Folded)
        .unwrap()
        .write(&mut out)
        .unwrap();
    String::from_utf8(out).unwrap()
}

fn place(lane: &mut Lane, name: &str, line: u32) -> LocationId {
    lane.intern_location(&Location {
        name: name.into(),
        function: "update".into(),
        file: "game.cpp".into(),
        line,
        color: 0,
    })
}

fn push_all<'a>(lane: &mut Lane, events: impl IntoIterator<Item = Event<'a>>) {
    for event in events {
        assert!(lane.push(&event), "{event:?}");
    }
    lane.flush();
}

fn begin(time: Time, thread: ThreadId, location: LocationId) -> Event<'static> {
    Event::ZoneBegin {
        time,
        thread,
        location,
        stack: None,
    }
}

#[test]
fn an_empty_recording_has_every_key() {
    let session = Session::new(1 << 20);
    let report = session.report();
    for key in [
        "threads",
        "waits",
        "busy_stretches",
        "zones",
        "gpu_zones",
        "faults",
        "crashes",
    ] {
        assert_eq!(report[key], json!([]), "{key}");
    }
    for key in ["total", "complete", "lost"] {
        assert_eq!(report["samples"][key], 0, "{key}");
    }
    let summary = Report::summary(&session.recording);
    assert_eq!(summary, "0: 0 samples\n");
}

#[test]
#[rustfmt::skip]
fn samples_give_functions_folded_stacks_and_a_summary() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "ma;in\n", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let main: (u64, &[&str]) = (9, &["main"]);
    for (frames, end, count) in [
        (&[(1, &["dot", "solve"][..]), main][..], StackEnd::Complete, 3),
        (&[(2, &["dot", "solve"]), main], StackEnd::Complete, 2),
        (&[(3, &["\x1b[2J"]), (4, &["\x1b[2J"]), main], StackEnd::Complete, 1),
        (&[(0x2a, &[])], StackEnd::NoUnwindRule, 2),
        (&[], StackEnd::NoUserContext, 4),
        (&[], StackEnd::Unknown, 8),
    ] {
        let stack = session.stack(&mut lane, frames, end);
        push_all(&mut lane, vec![Event::cpu_sample(1, thread, stack, None); count]);
    }
    push_all(&mut lane, [Event::Loss { time: 1_500_000_000, cause: Loss::Samples, count: 6 }]);

    let report = session.report();
    assert_eq!(report["samples"], json!({
        "total": 12, "total_ns": 20 * MS, "unknown_ns": 8 * MS, "by_frame_pointers": 0, "complete": 10, "lost": 6, "without_user_context": 4,
        "cut": [{"reason": "no_unwind_rule", "module": "/opt/libgame.so", "count": 2}],
    }));
    assert_eq!(report["threads"][0]["samples"], 12);
    let functions = &report["functions"];
    assert_eq!(functions[4], json!({"function": "\x1b[2J", "process": "game", "pid": 7, "process_count": 1, "self_samples": 1, "total_samples": 1, "self_ns": MS, "total_ns": MS}));
    assert_eq!(functions[5], json!({"function": "main", "process": "game", "pid": 7, "process_count": 1, "self_samples": 0, "total_samples": 6, "self_ns": 0, "total_ns": 6 * MS}));

    assert_eq!(folded(&session.recording).lines().collect::<Vec<_>>(), [
        r"ma:in\n;main;solve;dot 5",
        r"ma:in\n;main;\u{1b}[2J;\u{1b}[2J 1",
        r"ma:in\n;[truncated];libgame.so+0x2a 2",
        r"ma:in\n;[no user context] 4",
        r"ma:in\n;[unknown] 8",
    ]);
    assert_eq!(Report::summary(&session.recording).lines().collect::<Vec<_>>(), [
        "1.50 s: 12 samples (83.3% complete stacks), 1 thread",
        "hottest functions:",
        "   40.0%  [unknown]",
        "   25.0%  dot",
        "   20.0%  [no user context]",
        "   10.0%  libgame.so+0x2a",
        r"    5.0%  \u{1b}[2J",
        "2 stacks cut in /opt/libgame.so: no unwind rule",
        "lost: 6 samples",
    ]);
}

#[test]
#[rustfmt::skip]
fn samples_at_a_lower_rate_weigh_more() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let early = session.stack(&mut lane, &[(1, &["early"])], StackEnd::Complete);
    let late = session.stack(&mut lane, &[(2, &["late"])], StackEnd::Complete);
    push_all(&mut lane, [Event::cpu_sample(1, thread, early, None); 4]);
    push_all(&mut lane, [Event::SamplingPeriod { time: 2, period_ns: 8 * MS }]);
    push_all(&mut lane, [Event::cpu_sample(3, thread, late, None); 2]);

    assert_eq!(session.report()["samples"]["total_ns"], 20 * MS);
    assert!(Report::summary(&session.recording).ends_with("80.0%  late\n   20.0%  early\n"));
    assert_eq!(folded(&session.recording), "main;early 4\nmain;late 16\n");
}

#[test]
#[rustfmt::skip]
fn the_summary_leaves_out_negligible_losses_and_the_page_gives_their_cause() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let (time, stack) = (1, session.stack(&mut lane, &[], StackEnd::Complete));
    push_all(&mut lane, [Event::cpu_sample(time, thread, stack, None); 1000]);
    let losses = [(Loss::UnreportedSwitches, 1), (Loss::Samples, 3), (Loss::Mappings, 1)];
    push_all(&mut lane, losses.map(|(cause, count)| Event::Loss { time, cause, count }));

    assert_eq!(session.report()["losses"], json!({"unreported_switches": 1, "samples": 3, "mappings": 1}));
    let summary = Report::summary(&session.recording);
    assert_eq!(Vec::from_iter(summary.lines().skip(1)), ["lost: 1 mapping"]);
    let page = Report::of(&session.recording).text(false);
    assert!(page.contains("1 switch that the kernel did not report"), "{page}");
}

#[test]
#[rustfmt::skip]
fn a_threads_time_is_split_into_running_ready_and_blocked() {
    let session = Session::new(1 << 20);
    let thread = session.thread(8, "worker", ThreadKind::Profiled);
    let other = session.thread(9, "sshd", ThreadKind::Foreign);
    let mut lane = session.recording.lane(Source::Kernel);
    let stack = session.stack(&mut lane, &[(1, &["read"])], StackEnd::Complete);
    let (cpu, state) = (0, TaskState::Ready);
    let on = |time| Event::Switch { time, cpu, from: None, to: Some(thread), state };
    let off = |time, state| Event::Switch { time, cpu, from: Some(thread), to: None, state };
    let wake = |time, waker| Event::Wakeup { time, cpu, thread, waker };
    push_all(&mut lane, [
        Event::ThreadStart { time: 0, thread, state },
        on(1), off(11, TaskState::Ready),
        on(13), wake(20, None), off(23, TaskState::Sleeping),
        Event::WaitStack { time: 23, thread, stack, weight: 1 },
        wake(323, Some(other)), on(327), off(337, TaskState::Sleeping),
        wake(537, None), on(545), off(555, TaskState::Uninterruptible),
    ]);
    session.recording.advance_to(655);

    let report = session.report();
    assert_eq!(report["threads"], json!([{
        "process": "game", "pid": 7, "tid": 8, "name": "worker", "samples": 0, "switches": 4,
        "running_ns": 40, "ready_ns": 15, "blocked_ns": 600, "estimated_ns": 0,
    }]));
    let wait = |waker, waker_tid, total_ns, frames| json!({
        "process": "game", "pid": 7, "thread": "worker", "tid": 8, "waker": waker, "waker_tid": waker_tid, "count": 1,
        "total_ns": total_ns, "estimated_ns": 0, "frames": frames, "kernel_frames": 0,
    });
    assert_eq!(report["waits"], json!([
        wait("sshd", 9, 300, json!([{"function": "read", "file": "game.cpp", "line": 5}])),
        wait("[interrupt]", 0, 200, json!([])),
        wait("", 0, 100, json!([])),
    ]));
}

#[test]
#[rustfmt::skip]
fn zones_go_by_name_across_places_and_threads() {
    let session = Session::new(1 << 20);
    let [a, b] = [8, 9].map(|tid| session.thread(tid, "t", ThreadKind::Profiled));
    let mut lane = session.client();
    let [first, second, unnamed] =
        [("draw", 1), ("draw", 2), ("", 3)].map(|(name, line)| place(&mut lane, name, line));
    let end = |time, thread| Event::ZoneEnd { time, thread };
    push_all(&mut lane, [
        begin(0, a, unnamed), begin(10, a, first), begin(5, b, second), end(30, a), end(45, b),
        begin(50, b, first), Event::ZoneName { thread: b, name: "level 2" }, end(57, b),
        Event::Frame { time: 100, set: None, mark: FrameMark::Boundary },
    ]);
    let report = session.report();
    let keys = ["name", "count", "total_ns", "self_ns", "partial", "p50_ns", "max_ns"];
    assert_eq!(columns(&report["zones"], &keys), json!([
        ["update", 1, 100, 80, 1, 0, 0],
        ["draw", 2, 60, 60, 0, 20, 40],
        ["level 2", 1, 7, 7, 0, 7, 7],
    ]));
    assert_eq!(report["counts"]["frames"], 1);
}

#[test]
#[rustfmt::skip]
fn gpu_zones_without_both_times_are_counted_but_not_timed() {
    let session = Session::new(1 << 20);
    let (time, thread) = (1, session.thread(8, "render", ThreadKind::Profiled));
    let mut lane = session.client();
    let location = place(&mut lane, "shadows", 1);
    let begin = |query| GpuEvent::ZoneBegin { time, thread, query, location, stack: None };
    let end = |query| GpuEvent::ZoneEnd { time, thread, query };
    let passed = |query, gpu_time| GpuEvent::Time { query, gpu_time };
    let (api, calibrated) = (2, false);
    push_all(&mut lane, [
        GpuEvent::Context { time, gpu_time: 0, tick_ns: 2.5, thread: None, api, calibrated },
        begin(0), begin(1), end(2), end(3),
        passed(3, 200), passed(0, 100), passed(1, 110), passed(2, 120),
        begin(0), end(1), passed(0, 300),
    ].map(|event| Event::Gpu { context: 0, event }));
    assert_eq!(
        columns(&session.report()["gpu_zones"], &["name", "count", "total_ns", "missing_times", "p99_ns"]),
        json!([["shadows", 3, 275, 1, 250]])
    );
}

#[test]
#[rustfmt::skip]
fn faults_and_losses_outlive_eviction_and_reopened_zones_are_not_counted() {
    let session = Session::new(16 << 10);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    let mut lane = session.client();
    let (outer, inner) = (place(&mut lane, "outer", 1), place(&mut lane, "inner", 2));
    let rule = lane.intern_name("zone ended twice");
    let fault = Event::Fault { time: 0, rule, location: Some(inner), count: 2 };
    let loss = Event::Loss { time: 0, cause: Loss::ClientEvents, count: 4 };
    let end = |time| Event::ZoneEnd { time, thread };
    push_all(&mut lane, [begin(0, thread, outer), fault, fault, loss]);
    push_all(&mut lane, (0..50_000).flat_map(|time| [begin(time, thread, inner), end(time + 1)]));
    push_all(&mut lane, [end(60_000)]);

    let report = session.report();
    assert_eq!(report["faults"], json!([{
        "pid": 7, "message": "zone ended twice: inner at game.cpp:2", "rule": "zone ended twice",
        "count": 4, "function": "update", "file": "game.cpp", "line": 2,
    }]));
    assert_eq!(report["losses"]["client_events"], 4);
    let zones = &report["zones"];
    assert_eq!(columns(zones, &["name", "count", "total_ns", "partial"])[0], json!(["outer", 0, 60_000, 1]));
    let kept = report["counts"]["events"].as_u64().unwrap();
    assert_eq!(report["losses"]["history"], 100_005 - kept);
    assert_eq!(zones[1]["count"], (kept - 1) / 2);
    let summary = Report::summary(&session.recording);
    let start = format!("60.0 us: 0 samples, 50001 zones\nwithout the {} oldest", 100_005 - kept);
    assert!(summary.starts_with(&start), "{summary}");
}

#[test]
fn a_stack_that_was_found_by_frame_pointers_keeps_its_root() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let stack = session.stack(
        &mut lane,
        &[(1, &["hot"])],
        StackEnd::CompleteByFramePointers,
    );
    let time = 1;
    push_all(&mut lane, [Event::cpu_sample(time, thread, stack, None)]);
    session.recording.finish().unwrap();
    let scope = Scope::whole(&session.recording);
    let mut bytes = Vec::new();
    let export = Export::new(&scope, Format::Folded).unwrap();
    export.write(&mut bytes).unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), "main;hot 1\n");
}

#[test]
#[rustfmt::skip]
fn a_summary_says_that_it_lacks_the_oldest_samples() {
    let session = Session::new(16 << 10);
    let thread = session.thread(8, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let stack = session.stack(&mut lane, &[(1, &["main"])], StackEnd::Complete);
    push_all(&mut lane, (0..50_000).map(|time| Event::cpu_sample(time, thread, stack, None)));
    let summary = Report::summary(&session.recording);
    assert!(summary.starts_with("50.0 us: 50000 samples, 0 zones\nwithout the "), "{summary}");
}
