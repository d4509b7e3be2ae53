//! Files that a later release might write, assembled byte by byte, and files of earlier ones.

use std::fs::File;
use std::time::Duration;

use proptest::prelude::*;
use tracyd_recording::*;

use crate::file::{mend_checksums, open, open_bytes, streaming};
use crate::program::{add_module, add_process, add_thread};
use crate::runner;

const SESSION: &str = r#"{"name":"game","pid":7,"start":0,"origin":0,"start_unix_ns":0,
    "sampling_period_ns":1,"host":"","cpus":[],"arch":"riscv64"}"#;
const ENVELOPE: u8 = 61;

fn record(kind: u8, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_le_bytes();
    let mut record = [
        b"\xf7tr",
        &[kind, 0, 0, 0, 0][..],
        &length,
        &[0; 8],
        payload,
    ]
    .concat();
    mend_checksums(&mut record);
    record
}

/// Makes a block that is not compressed.
fn block(bytes: &[u8]) -> Vec<u8> {
    let length = [bytes.len() as u8 | 0x80, (bytes.len() >> 7) as u8];
    [&length, &length, bytes].concat()
}

fn envelope(times: u8, content: &[u8]) -> Vec<u8> {
    [&[ENVELOPE, times, content.len() as u8], content].concat()
}

/// Makes the only chunk of lane 1, whose events are each 10 ns after the one before.
fn chunk(source: &[u8], events: &[&[u8]], times: usize) -> Vec<u8> {
    let head = [&[0, 1], source, &[0, events.len() as u8, 0, 1]].concat();
    let (fields, times) = (block(&events.concat()), block(&vec![20; times]));
    [head, block(&[]), block(&[]), fields, times].concat()
}

fn file(session: &str, records: &[Vec<u8>]) -> Recording {
    let session = [block(session.as_bytes()), (1u64 << 20).to_le_bytes().into()].concat();
    let start = [&b"\x89TRACYD\n\x02\0\0\0"[..], &record(1, &session)].concat();
    open_bytes(&[start, records.concat(), record(7, &[0; 8])].concat()).unwrap()
}

/// Each event, with the origin of its batch.
fn events(recording: &Recording) -> Vec<(Origin, String)> {
    let (mut cursor, mut found) = (recording.cursor(), Vec::new());
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        found.extend(
            batch
                .events
                .iter()
                .map(|it| (batch.origin, format!("{it:?}"))),
        );
    }
    found
}

fn described(origin: Origin, events: &[Event]) -> Vec<(Origin, String)> {
    Vec::from_iter(events.iter().map(|it| (origin, format!("{it:?}"))))
}

#[test]
#[rustfmt::skip]
fn unknown_events_are_skipped_and_counted_and_leave_the_others_as_they_are() {
    let chunk = chunk(&[2], &[
        &[7, 1, 1, 0],                                 // A zone begins.
        &envelope(2, &[200, 62, 63, 0xff]),            // The event is new, and has two times.
        &envelope(1, &[36, 1, 1, 99, 5, 0]),           // The kind of this sample is new.
        &envelope(2, &[31, 2, b'h', b'i', 1, 2, 3]),   // A note has more fields, and a second time.
        &envelope(1, &[29, 77, 4]),                    // The cause of this loss is new.
        &[62],                                         // The zone ends, in the short form.
    ], 8);
    let recording = file(SESSION, &[record(5, &chunk)]);
    let (thread, time) = (ThreadId(1), 80);
    let recorded = described(Origin::Recorded, &[
        Event::ZoneBegin { time: 10, thread, location: LocationId(1), stack: None },
        Event::Note { time: 50, text: "hi" },
        Event::Loss { time: 70, cause: Loss::Other, count: 4 },
        Event::ZoneEnd { time, thread },
    ]);
    let skipped = described(Origin::Skipped, &[
        Event::Loss { time, cause: Loss::UnknownEvents, count: 2 },
        Event::Loss { time, cause: Loss::PartlyUnknownEvents, count: 1 },
    ]);
    let expected = [recorded, skipped].concat();
    assert_eq!(events(&recording), expected);
    assert!(matches!(&recording.warnings()[..], [only] if only.contains("use a newer tracyd")));

    // A copy, as `tracyd symbolize` makes one, keeps the events that this release cannot read.
    let copy = tempfile::tempfile().unwrap();
    recording.save_to(copy.try_clone().unwrap()).unwrap();
    assert_eq!(events(&Recording::open(copy).unwrap()), expected);
}

#[test]
fn an_envelope_that_overstates_its_size_is_damage() {
    for event in [&[ENVELOPE, 1, 100, 200][..], &[ENVELOPE, 100, 1, 200]] {
        let recording = file(SESSION, &[record(5, &chunk(&[2], &[event], 1))]);
        let (time, cause, count) = (0, Loss::Damage, 1);
        assert_eq!(
            events(&recording),
            described(Origin::Gap, &[Event::Loss { time, cause, count }])
        );
    }
}

#[test]
#[rustfmt::skip]
fn unknown_entries_records_and_fields_are_counted_in_a_warning() {
    let entries = [
        &[1][..], &envelope(0, &[40, 1, 2, 3]),        // The kind of entry 1 is new.
        &[1], &envelope(0, &[4, 99, 0]),               // Stack 2 ends for a new reason.
        &[1], &envelope(0, &[6, 1, b'a', 9, 9]),       // Name 3 has further fields.
        &[1], &[6, 1, b'b'],                           // Name 4 is as ever.
    ];
    // It has two new causes of loss, and one more field.
    let progress = [5, 0, 0, 0, 0, 0, 0, 0, 0, 2, 77, 4, 78, 5, 0, 42];
    let recording = file(&SESSION.replace("\"pid\"", "\"new\":[1],\"pid\""), &[
        record(2, &progress),
        record(200, b"new"),
        record(4, &block(&entries.concat())),
        record(5, &[chunk(&[2], &[], 0), block(b"a fifth block")].concat()),
    ]);
    let counts = "records: 1, dictionary entries: 2, further fields of records: 3, \
                  further fields of dictionary entries: 1";
    assert_eq!(events(&recording), []);
    assert!(matches!(&recording.warnings()[..], [only] if only.contains(counts)), "{:?}", recording.warnings());
    assert_eq!([3, 4].map(|id| recording.name(NameId(id)).unwrap()), ["a".into(), "b".into()]);
    assert_eq!(recording.stack(StackId(2)), None);
    assert_eq!((recording.totals().lost(Loss::Other), recording.info().arch), (9, Arch::Other));
}

#[test]
fn the_lane_of_an_unknown_source_is_read() {
    let recording = file(SESSION, &[record(5, &chunk(&[9, 1, 5], &[&[13, 0, 0]], 1))]);
    let mut cursor = recording.cursor();
    let Next::Batch(batch) = cursor.next(Duration::ZERO) else {
        panic!("the lane is missing");
    };
    let (time, set, mark) = (10, None, FrameMark::Boundary);
    assert_eq!(batch.source.process(), Some(ProcessId(5)));
    assert_eq!(batch.events, [Event::Frame { time, set, mark }]);
}

#[test]
fn samples_keep_their_kind_weight_and_cpu() {
    let weight = prop_oneof![Just(1), any::<u64>()];
    let cpu = prop::option::of(prop_oneof![0..30u16, any::<u16>()]);
    let samples = prop::collection::vec((any::<Time>(), 0..6usize, weight, cpu), 1..50);
    let check = |samples: Vec<(Time, usize, u64, Option<u16>)>| {
        let (recording, file) = streaming(1 << 20, 1 << 30);
        let thread = add_thread(&recording, add_process(&recording), "main");
        let (module, mut lane) = (add_module(&recording), recording.lane(Source::Kernel));
        let stack = lane.intern_stack(&[Frame { module, offset: 1 }], StackEnd::Complete);
        let name = lane.intern_name("cycles");
        let others = [
            SampleKind::PageFault {
                block: 1,
                size: 4096,
            },
            SampleKind::Allocation {
                block: u64::MAX,
                size: 0,
            },
            SampleKind::PerfEvent { name },
        ];
        let sent = Vec::from_iter(samples.into_iter().map(|(time, kind, weight, cpu)| {
            let kind = others.get(kind).copied().unwrap_or(SampleKind::CpuTime);
            Event::Sample {
                time,
                thread,
                stack,
                kind,
                weight,
                cpu,
            }
        }));
        sent.iter().for_each(|event| assert!(lane.push(event)));
        drop(lane);
        recording.finish().unwrap();
        prop_assert_eq!(events(&open(&file)), described(Origin::Recorded, &sent));
        Ok(())
    };
    runner(64).run(&samples, check).unwrap();
}

#[test]
fn a_cgroup_reaches_the_file_when_it_is_set_later() {
    let (recording, file) = streaming(1 << 20, 1 << 30);
    let process = add_process(&recording);
    recording.set_process_cgroup(process, "/game.slice");
    recording.finish().unwrap();
    let opened = open(&file);
    assert_eq!(
        opened.process(process).unwrap().cgroup.as_deref(),
        Some("/game.slice")
    );
    assert!(opened.warnings().is_empty());
}

#[test]
fn stored_recordings_have_true_defaults_and_all_that_version_2_added() {
    let [first, second] = [1, 2].map(|version| {
        let path = format!(
            "{}/../tests/fixtures/recording-{version}.tracyd",
            env!("CARGO_MANIFEST_DIR")
        );
        Recording::open(File::open(path).unwrap()).unwrap()
    });
    let (game, other) = (ProcessId(1), ProcessId(2));
    assert_eq!(
        (first.info().arch, second.info().arch),
        (Arch::X86_64, Arch::Aarch64)
    );
    assert!(matches!(
        first.process(game),
        Some(Process {
            host: None,
            cgroup: None,
            ..
        })
    ));
    assert_eq!(
        second.process(game).unwrap().cgroup.as_deref(),
        Some("/game.slice")
    );
    assert_eq!(second.info().host_name(), Some("arcade"));
    let hosts = [game, other].map(|it| second.process(it).unwrap().host);
    assert_eq!(hosts, [None, Some("build-3".into())]);
}
