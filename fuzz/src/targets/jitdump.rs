//! A jitdump gives the same records whether it is read at once or while it grows, and any records
//! make a history that can be asked about.

use std::io::Write;

use tracyd_symbolize::{DumpRecord, JitDump, JitFunctions};

use super::input::memory_file;

/// The growing file is written in pieces of this size, which end at every kind of place.
const PIECE_BYTES: usize = 23;

pub fn run(input: &[u8]) -> u64 {
    let records = read(input.chunks(input.len().max(1)));
    assert_eq!(records, read(input.chunks(PIECE_BYTES)));
    let mut functions = JitFunctions::default();
    for (time, record) in (1..).zip(&records) {
        functions.insert_dumped(record.clone(), time).unwrap();
    }
    let is_named = |(time, record): &(u64, DumpRecord)| {
        let places = [record.addresses.start, record.addresses.end.wrapping_sub(1)];
        let sources = places.map(|it| functions.source(functions.key(it, *time)));
        sources.iter().all(Option::is_some)
    };
    (1..).zip(records).filter(is_named).count() as u64
}

fn read<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Vec<DumpRecord> {
    let (mut file, mut size, mut records) = (memory_file(&[]), 0, Vec::new());
    let mut dump = JitDump::new(file.try_clone().unwrap());
    for piece in pieces {
        file.write_all(piece).unwrap();
        size += piece.len() as u64;
        loop {
            match dump.read(size, |it| records.push(it)) {
                Ok(true) => {}
                Ok(false) => break,
                Err(_) => return records,
            }
        }
    }
    records
}

pub fn seeds() -> Vec<Vec<u8>> {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let record = |kind: u64, fields: &[u64], rest: &[u8]| {
        let length = (16 + 8 * fields.len() + rest.len()) as u64;
        [&words(&[length << 32 | kind, 1]), &words(fields), rest].concat()
    };
    let header = |padding: u64| words(&[1 << 32 | 0x4a69_5444, 62 << 32 | 40, padding, 0, 0]);
    let load = |start, name: &[u8]| record(0, &[0, start, start, 0x80, 0], name);
    let later_line = [&b"app.js\0"[..], &words(&[0x1060, 8]), b"\xff\0"].concat();
    let records = [
        record(2, &[0x1000, 2, 0x1040, 7], &later_line),
        load(0x1000, b"first\0\x90\x90"),
        record(4, &[0, 0, 0], b""),
        load(0x1080, b"second\0"),
        record(1, &[0, 0x1040, 0x1000, 0x1040, 0x80, 0], b""),
    ];
    let seeds = [0, 0xdead_beef].map(|padding| [header(padding), records.concat()].concat());
    seeds.into()
}
