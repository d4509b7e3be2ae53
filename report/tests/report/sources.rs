//! Zones and frames of any source, samples of any kind, and events of a later release.

use std::io;
use std::os::unix::fs::FileExt;

use flate2::read::GzDecoder;
use tracyd_report::{DEFAULT_NOISE_PERCENT, Diff, Explanation, Measure};

use super::explain::{filter, on};
use super::*;

type SourceOf = fn(ProcessId) -> Source;

const CLIENT: SourceOf = |process| Source::Client {
    process,
    protocol: 83,
};
const PROBES: SourceOf = |process| Source::Probes { process };
const LATER: SourceOf = |process| Source::Other {
    process: Some(process),
};

/// Makes 20 frames of 20 ms. Each begins with the zone `tick`, and the last one crashes in it.
#[rustfmt::skip]
fn game(source: SourceOf, tick_ms: u64) -> Recording {
    let session = Session::new(1 << 20);
    let (thread, process) = (session.thread(7, "main", ThreadKind::Profiled), session.process);
    let [mut kernel, mut lane] = [Source::Kernel, source(process)].map(|it| session.recording.lane(it));
    let stack = session.stack(&mut kernel, &[(1, &["update"])], StackEnd::Complete);
    let tick = place(&mut lane, "tick", 1);
    push_all(&mut kernel, [on(0, thread)]);
    push_all(&mut kernel, (0..400).map(|ms| Event::cpu_sample(ms * MS, thread, stack, None)));
    for time in (0..=20).map(|frame| frame * 20 * MS) {
        push_all(&mut lane, [Event::Frame { time, set: None, mark: FrameMark::Boundary }, begin(time, thread, tick)]);
        push_all(&mut lane, (time < 400 * MS).then_some(Event::ZoneEnd { time: time + tick_ms * MS, thread }));
    }
    kernel.push_crash(crash(&session, thread, stack, 400 * MS));
    session.recording.finish().unwrap();
    session.recording
}

#[rustfmt::skip]
fn crash(session: &Session, thread: ThreadId, stack: StackId, time: Time) -> Crash {
    Crash {
        time, process: session.process, signal: 11, code: 1, address: None, diagnosis: None, killer: None,
        ending: Ending::Signal(11), registers: Vec::new(), modules: Vec::new(), details: Default::default(),
        threads: vec![ThreadStack { thread, crashed: true, state: None, stack: Ok(stack), waits_for: None }],
    }
}

fn export(scope: &Scope, format: Format) -> Vec<u8> {
    let mut out = Vec::new();
    Export::new(scope, format).unwrap().write(&mut out).unwrap();
    out
}

fn within_zone<'a>(recording: &'a Recording, name: &str) -> Scope<'a> {
    Scope::new(recording, &filter(|it| it.zone = Some(name.into()))).unwrap()
}

#[test]
fn zones_and_frames_count_whatever_their_source() {
    for source in [PROBES, LATER, |_| Source::Daemon] {
        let [recording, slower] = [5, 15].map(|tick_ms| game(source, tick_ms));
        let (report, whole) = (Report::of(&recording), Scope::whole(&recording));
        assert_eq!(
            (report.zones[0].figures.count, report.frames[0].count),
            (21, 20)
        );
        assert_eq!(report.crashes[0].threads[0].zones, ["tick".into()]);
        assert_eq!(
            Report::within(&within_zone(&recording, "tick"))
                .samples
                .total,
            100
        );
        assert_eq!(
            Explanation::of_frames(&whole, None, 1).unwrap().all.count,
            20
        );
        assert!(Report::summary(&recording).contains("21 zones, 21 frames"));
        let diff = Diff::between(&whole, &Scope::whole(&slower), DEFAULT_NOISE_PERCENT);
        let zone = diff
            .changes
            .iter()
            .find(|it| it.measure == Measure::Zone)
            .unwrap();
        assert_eq!((zone.before_ns, zone.after_ns), (5 * MS, 15 * MS));
    }
}

#[test]
fn exports_are_the_same_for_probes_as_for_a_client() {
    let [client, probes] = [CLIENT, PROBES].map(|source| game(source, 5));
    for format in [
        Format::Folded,
        Format::Svg,
        Format::Pprof,
        Format::Perfetto,
        Format::Html,
        Format::Firefox,
    ] {
        assert!(export(&Scope::whole(&client), format) == export(&Scope::whole(&probes), format));
        let [client, probes] = [&client, &probes].map(|it| within_zone(it, "tick"));
        assert!(
            export(&client, format) == export(&probes, format),
            "{format:?}"
        );
    }
    let trace = export(&Scope::whole(&probes), Format::Perfetto);
    assert!(trace.windows(4).any(|it| it == b"tick"));
}

#[test]
#[rustfmt::skip]
fn two_sources_may_have_zones_on_one_thread() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let sources = [Source::Kernel, CLIENT(session.process), PROBES(session.process)];
    let [mut kernel, mut client, mut probes] = sources.map(|it| session.recording.lane(it));
    let stack = session.stack(&mut kernel, &[(1, &["update"])], StackEnd::Complete);
    let [tick, outer, inner] = ["tick", "outer", "inner"].map(|name| place(&mut client, name, 1));
    let zone = |start, time| [begin(start, thread, tick), Event::ZoneEnd { time, thread }];
    push_all(&mut client, zone(50, 60).into_iter().chain([begin(80, thread, inner)]));
    push_all(&mut probes, [zone(10, 20), zone(52, 54)].concat().into_iter().chain([begin(70, thread, outer)]));
    push_all(&mut kernel, (0..100).map(|time| Event::cpu_sample(time, thread, stack, None)));
    kernel.push_crash(crash(&session, thread, stack, 100));
    session.recording.finish().unwrap();

    let report = Report::within(&within_zone(&session.recording, "tick"));
    assert_eq!(report.samples.total, 20);
    assert_eq!(report.crashes[0].threads[0].zones, ["inner".into(), "outer".into()]);
}

/// Has three periods of CPU time in `update`, and samples of the other kinds in `allocate`.
#[rustfmt::skip]
fn with_every_kind() -> Recording {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let [update, allocate] = [(1, "update"), (2, "allocate")]
        .map(|(offset, name)| session.stack(&mut lane, &[(offset, &[name])], StackEnd::Complete));
    let sample = |stack, kind, weight| Event::Sample { time: 1, thread, stack, kind, weight, cpu: None };
    let cycles = SampleKind::PerfEvent { name: lane.intern_name("cycles") };
    push_all(&mut lane, [sample(update, SampleKind::CpuTime, 3)]);
    push_all(&mut lane, [SampleKind::PageFault { block: 1, size: 1 }, SampleKind::Allocation { block: 2, size: 1 }, cycles].map(|it| sample(allocate, it, 100)));
    session.recording.finish().unwrap();
    session.recording
}

#[test]
fn cpu_time_has_the_weight_of_its_samples_and_no_other_kind() {
    let recording = with_every_kind();
    let report = Report::of(&recording);
    assert_eq!(
        (report.session.samples, report.samples.total_ns),
        (1, 3 * MS)
    );
    assert_eq!(folded(&recording), "main;update 3\n");
    let (packed, mut pprof) = (export(&Scope::whole(&recording), Format::Pprof), Vec::new());
    io::copy(&mut GzDecoder::new(&*packed), &mut pprof).unwrap();
    // The field of a sample's values has five bytes: 3 samples, and 3,000,000 ns.
    let values = [2 << 3 | 2, 5, 3, 0xc0, 0x8d, 0xb7, 0x01];
    assert!(pprof.windows(values.len()).any(|it| it == values));
    let trace = export(&Scope::whole(&recording), Format::Perfetto);
    assert!(!trace.windows(8).any(|it| it == b"allocate"));
}

#[test]
#[rustfmt::skip]
fn pprofs_counts_add_up_at_a_rate_that_has_fallen() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    push_all(&mut lane, [Event::SamplingPeriod { time: 0, period_ns: 3 * MS / 2 }]);
    for (offset, name) in [(1, "update"), (2, "render")] {
        let stack = session.stack(&mut lane, &[(offset, &[name])], StackEnd::Complete);
        push_all(&mut lane, [Event::cpu_sample(offset, thread, stack, None)]);
    }
    let (packed, mut pprof) = (export(&Scope::whole(&session.recording), Format::Pprof), Vec::new());
    io::copy(&mut GzDecoder::new(&*packed), &mut pprof).unwrap();
    // The field of a sample's values has four bytes: the count, and 1,500,000 ns.
    let counts = pprof.windows(6).filter(|it| it[..2] == [2 << 3 | 2, 4] && it[3..] == [0xe0, 0xc6, 0x5b]);
    assert_eq!(Vec::from_iter(counts.map(|it| it[2])), [2, 1]);
}

#[test]
fn a_report_counts_the_samples_of_a_kind_that_it_does_not_know() {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut lane = session.recording.lane(Source::Kernel);
    let stack = lane.intern_stack(&[], StackEnd::Complete);
    let (time, kind, weight, cpu) = (1, SampleKind::Allocation { block: 1, size: 1 }, 100, None);
    push_all(
        &mut lane,
        [Event::Sample {
            time,
            thread,
            stack,
            kind,
            weight,
            cpu,
        }],
    );
    let file = tempfile::tempfile().unwrap();
    session
        .recording
        .save_to(file.try_clone().unwrap())
        .unwrap();

    // So small a chunk is not compressed, so its kind can be replaced and its checksums mended.
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    let find = |pattern: &[u8]| {
        bytes
            .windows(pattern.len())
            .rposition(|it| it == pattern)
            .unwrap()
    };
    let (start, kind) = (find(b"\xf7tr\x05"), find(&[36, 1, 1, 2, 1, 1, 100]) + 3);
    bytes[kind] = 99;
    let (header, rest) = bytes[start..].split_at_mut(20);
    let checksum = crc32fast::hash(&rest[..header[8].into()]);
    header[12..16].copy_from_slice(&checksum.to_le_bytes());
    let checksum = crc32fast::hash(&header[..16]);
    header[16..].copy_from_slice(&checksum.to_le_bytes());
    file.write_all_at(&bytes, 0).unwrap();

    let report = Report::of(&Recording::open(file).unwrap());
    assert_eq!(report.losses, [("unknown_events", 1)].into());
    let page = report.text(false);
    assert!(
        page.contains("1 unknown event\n") && page.contains("use a newer tracyd"),
        "{page}"
    );
}

#[test]
#[rustfmt::skip]
fn a_crash_has_the_zones_of_all_probes_since_the_last_exec() {
    let session = Session::new(1 << 20);
    let [thread, fiber] = [ThreadKind::Profiled, ThreadKind::Fiber].map(|it| session.thread(7, "main", it));
    let probes = || session.recording.lane(PROBES(session.process));
    let (mut kernel, mut before) = (session.recording.lane(Source::Kernel), probes());
    let [shell, main, query, job] = ["shell", "main", "query", "job"].map(|name| place(&mut kernel, name, 1));
    push_all(&mut before, [begin(1, thread, shell), Event::ZoneCut { thread }, Event::ZoneEnd { time: 5, thread }]);
    drop(before);
    let (mut functions, mut pairs) = (probes(), probes());
    let enter = Event::FiberEnter { time: 20, thread, fiber, group: 0 };
    push_all(&mut functions, [begin(10, thread, main), enter, begin(40, fiber, job)]);
    push_all(&mut pairs, [begin(30, fiber, query)]);
    drop((functions, pairs));
    let stack = kernel.intern_stack(&[], StackEnd::Complete);
    kernel.push_crash(crash(&session, thread, stack, 100));
    assert_eq!(session.report()["crashes"][0]["threads"][0]["zones"], json!(["job", "query", "main"]));
}

#[test]
#[rustfmt::skip]
fn exports_of_two_lanes_are_those_of_one_lane_with_the_same_zones() {
    let [one, two] = [0, 1].map(|second| {
        let session = Session::new(1 << 20);
        let thread = session.thread(7, "main", ThreadKind::Profiled);
        let mut lanes = [CLIENT(session.process), PROBES(session.process), Source::Kernel].map(|it| session.recording.lane(it));
        let [a, b, c] = ["a", "b", "c"].map(|name| place(&mut lanes[0], name, 1));
        let end = |time| Event::ZoneEnd { time, thread };
        let text = Event::ZoneText { thread, text: "of a" };
        let events = [(0, begin(10, thread, a)), (second, begin(20, thread, b)), (0, begin(30, thread, c)), (0, end(40)), (second, end(50)), (0, text), (0, end(60))];
        events.into_iter().for_each(|(lane, event)| push_all(&mut lanes[lane], [event]));
        let stack = session.stack(&mut lanes[2], &[(1, &["update"])], StackEnd::Complete);
        push_all(&mut lanes[2], (0..70).map(|time| Event::cpu_sample(time, thread, stack, None)));
        drop(lanes);
        session.recording.finish().unwrap();
        session.recording
    });
    for format in [Format::Pprof, Format::Perfetto] {
        assert!(export(&Scope::whole(&one), format) == export(&Scope::whole(&two), format), "{format:?}");
    }
}

/// Has 400 ms of samples, and `calls` zones `tick` of 10 ms, which are all cut or all whole. Then
/// `tick` and `hot` are let go.
#[rustfmt::skip]
fn let_go_after(calls: u64, are_cut: bool) -> Recording {
    let session = Session::new(1 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let [mut kernel, mut lane] = [Source::Kernel, PROBES(session.process)].map(|it| session.recording.lane(it));
    let stack = session.stack(&mut kernel, &[(1, &["update"])], StackEnd::Complete);
    push_all(&mut kernel, (0..400).map(|ms| Event::cpu_sample(ms * MS, thread, stack, None)));
    let [tick, hot] = ["tick", "hot"].map(|name| place(&mut lane, name, 1));
    for time in (0..calls).map(|call| call * 10 * MS) {
        let (cut, end) = (are_cut.then_some(Event::ZoneCut { thread }), Event::ZoneEnd { time: time + 10 * MS, thread });
        push_all(&mut lane, [Some(begin(time, thread, tick)), cut, Some(end)].into_iter().flatten());
    }
    push_all(&mut lane, [tick, hot].map(|location| Event::Untimed { time: calls * 10 * MS, location }));
    drop((kernel, lane));
    session.recording.finish().unwrap();
    session.recording
}

#[test]
#[rustfmt::skip]
fn cut_zones_and_untimed_calls_are_partial() {
    let figures = |recording| {
        let report = serde_json::to_value(Report::of(recording)).unwrap();
        columns(&report["zones"], &["name", "count", "partial", "calls_missing", "max_ns"])
    };
    let [whole, cut] = [false, true].map(|are_cut| let_go_after(3, are_cut));
    assert_eq!(figures(&whole), json!([["tick", 3, 1, true, 10 * MS], ["hot", 0, 1, true, 0]]));
    assert_eq!(figures(&cut)[0], json!(["tick", 3, 3, true, 0]));
    assert_eq!(Report::within(&within_zone(&cut, "tick")).samples.total, 30);
    assert!(Report::of(&whole).text(false).contains("hot"));
}

#[test]
#[rustfmt::skip]
fn a_time_without_frame_marks_is_no_frame() {
    let session = Session::new(1 << 20);
    let mut lane = session.recording.lane(PROBES(session.process));
    let mark = |ms| Event::Frame { time: ms * MS, set: None, mark: FrameMark::Boundary };
    push_all(&mut lane, [mark(0), mark(10), Event::FrameCut { time: 15 * MS }, mark(900), mark(920)]);
    drop(lane);
    assert_eq!(columns(&session.report()["frames"], &["count", "max_ns"]), json!([[2, 20 * MS]]));
}

#[test]
fn a_diff_does_not_judge_the_total_of_a_zone_that_lacks_calls() {
    for are_cut in [false, true] {
        let [before, after] = [4, 40].map(|calls| let_go_after(calls, are_cut));
        let [before, after] = [&before, &after].map(|it| within_zone(it, "tick"));
        let diff = Diff::between(&before, &after, DEFAULT_NOISE_PERCENT);
        assert_eq!(diff.regressions(0.0).next(), None);
        assert!(
            diff.text(false)
                .contains("Some calls of tick were not timed")
        );
    }
}
