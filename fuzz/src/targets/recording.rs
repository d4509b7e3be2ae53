//! Whatever a file holds, it is refused, or it can be reported, exported and shown.
//!
//! An input that begins as a recording does is the file itself. Any other is a list of records
//! without checksums, lengths or compression, so that mutations reach what lies beneath those. A
//! record is its kind, its segment, and parts of which all but the first and the last are blocks.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use tracyd_protocol::Version;
use tracyd_recording::{FORMAT_VERSION, JoinInput, Recording, join};
use tracyd_report::{Diff, Explanation, Export, Filter, Format, MemoryView, Report, Scope, Weight};
use tracyd_test_simulation::client::view;

use super::input::{memory_file, split};
use super::scene;

const MAGIC: &[u8] = b"\x89TRACYD\n";
const RECORD_MARKER: &[u8] = b"<R>";
const PART_MARKER: &[u8] = b"<P>";
const HEADER_BYTES: usize = 20;

pub fn run(input: &[u8]) -> u64 {
    static INTACT: LazyLock<Recording> = LazyLock::new(|| scene::finished(2, 1 << 20));
    let file = match input.starts_with(MAGIC) {
        true => memory_file(input),
        false => memory_file(&pack(input)),
    };
    let Ok(recording) = Recording::open(file) else {
        return 0;
    };
    let report = Report::of(&recording);
    show(&report);
    Report::summary(&recording);
    view(&recording, Version::ALL[input.len() % Version::ALL.len()]).unwrap();

    let choice = input.iter().fold(0, |sum: u8, &byte| sum ^ byte);
    let has = |bit: u8| choice >> bit & 1 != 0;
    let filter = Filter {
        processes: Vec::from_iter((choice % 7 == 0).then(|| "game".into())),
        threads: Vec::from_iter((choice % 5 == 0).then(|| "main".into())),
        from_ns: (choice % 3 == 0).then_some(20),
        labels: Default::default(),
        last_ns: (choice % 11 == 0).then_some(1000),
        to_ns: (has(0) && has(1)).then_some(2500),
        zone: has(2).then(|| "renamed".into()),
        weight: match choice >> 5 {
            _ if has(3) => Weight::OffCpu,
            1 => Weight::Growth(MemoryView::Kept),
            2 => Weight::Heap(MemoryView::End),
            3 => Weight::Heap(MemoryView::Peak),
            4 => Weight::Event("cycles".into()),
            _ => Weight::Cpu,
        },
    };
    let scope = Scope::new(&recording, &filter).unwrap_or_else(|_| Scope::whole(&recording));
    show(&Report {
        slowest_frames: Explanation::of_frames(&scope, has(4).then_some("audio"), 2).ok(),
        ..Report::within(&scope)
    });
    let diff = Diff::between(&Scope::whole(&INTACT), &scope, 2.0);
    diff.text(false);
    serde_json::to_vec(&diff).unwrap();
    for format in [
        Format::Folded,
        Format::Svg,
        Format::Pprof,
        Format::Perfetto,
        Format::Html,
        Format::Firefox,
        Format::Otlp,
    ] {
        if let Ok(export) = Export::new(&scope, format) {
            export.write(&mut io::sink()).unwrap();
        }
    }
    let inputs = [&*INTACT, &recording].map(|recording| JoinInput {
        recording,
        start_unix_ns: recording.info().start_unix_ns,
        note: String::new(),
    });
    let merged = memory_file(&[]);
    if join(&inputs, merged.try_clone().unwrap()).is_ok() {
        show(&Report::of(&Recording::open(merged).unwrap()));
    }
    report.counts.events
}

fn show(report: &Report) {
    let text = report.text(false);
    assert!(!text.contains(['\x1b', '\r', '\0']), "{text:?}");
    serde_json::to_vec(report).unwrap();
}

fn pack(input: &[u8]) -> Vec<u8> {
    let mut file = [MAGIC, &FORMAT_VERSION.to_le_bytes()].concat();
    for record in split(input, RECORD_MARKER) {
        let Some((&[kind, segment], parts)) = record.split_first_chunk() else {
            continue;
        };
        let (parts, mut payload) = (Vec::from_iter(split(parts, PART_MARKER)), Vec::new());
        for (index, part) in parts.iter().enumerate() {
            if 0 < index && index < parts.len() - 1 {
                let len = part.len();
                payload.extend(
                    [
                        (len | 0x80) as u8,
                        (len >> 7 | 0x80) as u8,
                        (len >> 14) as u8,
                    ]
                    .repeat(2),
                );
            }
            payload.extend(*part);
        }
        let start = file.len();
        file.extend([0xf7, b't', b'r', kind]);
        let words = [
            segment.into(),
            payload.len() as u32,
            crc32fast::hash(&payload),
        ];
        file.extend(words.map(u32::to_le_bytes).concat());
        file.extend(crc32fast::hash(&file[start..]).to_le_bytes());
        file.extend(payload);
    }
    file
}

/// The reverse of [`pack`], for an intact file.
fn unpack(file: &[u8]) -> Vec<u8> {
    let (mut rest, mut records) = (&file[MAGIC.len() + 4..], Vec::new());
    while let Some(header) = rest.split_off(..HEADER_BYTES) {
        let len = u32::from_le_bytes(header.as_chunks().0[2]) as usize;
        let whole = rest.split_off(..len).unwrap();
        let mut payload = whole;
        let blocks = match header[3] {
            1 | 3 | 4 => 1,
            5 => {
                // The head is seven numbers, and two more if the third says that it is a client's.
                let [_, _, source] = [(); 3].map(|()| take_number(&mut payload));
                (0..if source == 1 { 6 } else { 4 }).for_each(|_| _ = take_number(&mut payload));
                4
            }
            _ => 0,
        };
        let mut parts = vec![[&header[3..5], &whole[..len - payload.len()]].concat()];
        for _ in 0..blocks {
            let [len, stored] = [(); 2].map(|()| take_number(&mut payload));
            let bytes = payload.split_off(..stored).unwrap();
            parts.push(match len == stored {
                true => bytes.into(),
                false => zstd::bulk::decompress(bytes, len).unwrap(),
            });
        }
        parts.push(payload.into());
        records.push(parts.join(PART_MARKER));
    }
    records.join(RECORD_MARKER)
}

fn take_number(bytes: &mut &[u8]) -> usize {
    let len = 1 + bytes.iter().position(|&byte| byte < 0x80).unwrap();
    let digits = bytes.split_off(..len).unwrap().iter();
    digits.rfold(0, |number, &digit| number << 7 | usize::from(digit & 0x7f))
}

pub fn saved(recording: &Recording) -> Vec<u8> {
    let file = memory_file(&[]);
    recording.save_to(file.try_clone().unwrap()).unwrap();
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

pub fn seeds() -> Vec<Vec<u8>> {
    let files = [(1, 1 << 20), (2, 1 << 20), (12, 16 << 10)]
        .map(|(rounds, buffer_bytes)| saved(&scene::finished(rounds, buffer_bytes)));
    let mut seeds = Vec::from_iter(files.iter().map(|file| unpack(file)));
    // Without each record in turn, so that readers resume from checkpoints.
    let records = Vec::from_iter(split(&seeds[2], RECORD_MARKER).map(Vec::from));
    let without = |index| [&records[..index], &records[index + 1..]].concat();
    seeds.extend((1..records.len()).map(|index| without(index).join(RECORD_MARKER)));
    seeds.push(files[0].clone());
    seeds
}
