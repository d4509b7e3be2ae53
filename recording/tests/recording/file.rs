//! Writing files, and opening them in any state.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use tempfile::NamedTempFile;
use tracyd_recording::*;

use crate::eviction::flood;
use crate::program::{self, Program, add_module, add_process, add_thread, symbol};
use crate::reading::{Reading, is_subsequence};
use crate::runner;

const FIRST_RECORD: usize = 12;
const RECORD_HEADER: usize = 20;

pub fn streaming(buffer_bytes: u64, max_size: u64) -> (Recording, NamedTempFile) {
    let (recording, file) = (program::recording(buffer_bytes), NamedTempFile::new());
    let file = file.unwrap();
    let write_only = File::create(file.path()).unwrap();
    recording.stream_to(write_only, max_size).unwrap();
    (recording, file)
}

pub fn open(file: &NamedTempFile) -> Recording {
    Recording::open(file.reopen().unwrap()).unwrap()
}

pub fn open_bytes(bytes: &[u8]) -> Result<Recording, Error> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Recording::open(file)
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_file_has_every_event_however_small_the_buffer() {
    let (recording, file) = streaming(16 << 10, 1 << 30);
    let mut programs = [1, 2].map(|seed| Program::new(&recording, seed));
    for round in 0..40 {
        programs[round % 2].run(500);
    }
    recording.finish().unwrap();
    assert!(recording.has_dropped_history());

    let opened = open(&file);
    let copy = NamedTempFile::new().unwrap();
    opened.save_to(copy.reopen().unwrap()).unwrap();
    for opened in [opened, open(&copy)] {
        let reading = Reading::all(&opened);
        for program in &programs {
            assert!(reading.recorded(program.lane.id()) == program.sent);
        }
        assert!(reading.missed.is_empty() && opened.warnings().is_empty());
        assert!(!opened.has_dropped_history());
        assert_eq!(opened.info(), recording.info());
        assert_eq!(opened.end_time(), recording.end_time());
        assert_eq!(opened.totals(), recording.totals());
        assert_eq!(opened.faults(), recording.faults());
    }
}

#[test]
fn a_saved_buffer_reads_as_the_buffer_does() {
    let recording = program::recording(48 << 10);
    let mut program = Program::new(&recording, 3);
    program.run(10_000);
    let file = NamedTempFile::new().unwrap();
    fs::write(file.path(), vec![1; 1 << 20]).unwrap();
    recording.save_to(file.reopen().unwrap()).unwrap();
    let (saved, buffered) = (Reading::all(&open(&file)), Reading::all(&recording));
    assert!(saved.recorded(program.lane.id()) == buffered.recorded(program.lane.id()));
    assert!(saved.missed == buffered.missed && saved.missed[&Loss::History] > 0);
    assert!(file.as_file().metadata().unwrap().len() < 64 << 10);
}

#[test]
fn an_unclosed_file_has_its_events_and_the_names_that_came_later() {
    let (recording, file) = streaming(1 << 20, 1 << 30);
    let thread = add_thread(&recording, add_process(&recording), "old");
    let (module, mut lane) = (add_module(&recording), recording.lane(Source::Kernel));
    let stack = lane.intern_stack(&[Frame { module, offset: 1 }], StackEnd::Complete);
    let frame = recording.stack(stack).unwrap().frames[0];
    lane.push(&Event::cpu_sample(2000, thread, stack, None));
    eventually(|| {
        lane.flush();
        let opened = open(&file);
        Reading::all(&opened).recorded(lane.id()).first().cloned()
    });
    recording.rename_thread(thread, "new");
    let mut named = symbol("main");
    named.definitions.push(Some(Definition {
        file: "main.cpp".into(),
        line: 2,
        number: 1,
    }));
    recording.set_symbol(frame, named.clone());
    let is_named =
        |it: &Recording| it.symbol(frame).is_some() && &*it.thread(thread).unwrap().name == "new";
    let opened = eventually(|| Some(open(&file)).filter(is_named));
    assert!(opened.warnings().last().unwrap().contains("not closed"));
    assert_eq!(*opened.symbol(frame).unwrap(), named);

    // An idle lane writes nothing.
    eventually(|| {
        let size = file.as_file().metadata().unwrap().len();
        for _ in 0..50 {
            lane.flush();
            thread::sleep(Duration::from_millis(20));
        }
        (file.as_file().metadata().unwrap().len() == size).then_some(())
    });
}

#[test]
fn a_full_file_keeps_the_newest_of_a_flood_and_all_of_a_quiet_lane() {
    let (recording, file) = streaming(1 << 20, MIN_FILE_SIZE);
    let mut quiet = Program::new(&recording, 1);
    quiet.run(300);
    let quiet_id = quiet.lane.id();
    drop(quiet.lane);
    flood(&mut recording.lane(Source::Daemon), 2 << 20);
    let mut busy = Program::new(&recording, 2);
    busy.run(40_000);
    recording.finish().unwrap();

    assert!(file.as_file().metadata().unwrap().len() <= MIN_FILE_SIZE);
    let opened = open(&file);
    let reading = Reading::all(&opened);
    assert!(opened.warnings().is_empty() && opened.has_dropped_history());
    assert!(reading.recorded(quiet_id) == quiet.sent);
    assert!((reading.recorded(busy.lane.id())).ends_with(&busy.sent[30_000..]));
    assert!(reading.missed.keys().eq([&Loss::History]));
    assert_eq!(reading.accounted() as u64, recording.totals().events);
    assert_eq!(opened.faults(), recording.faults());
}

#[test]
fn a_full_disk_is_an_error_and_the_session_goes_on() {
    let full = || File::create("/dev/full").unwrap();
    let recording = program::recording(1 << 20);
    for outcome in [
        recording.stream_to(full(), 1 << 30),
        recording.save_to(full()),
    ] {
        assert!(outcome.unwrap_err().to_string().contains("No space left"));
    }

    // A file in memory can be sealed against growth, which fails its writes from then on.
    use nix::fcntl::{FcntlArg, SealFlag, fcntl};
    use nix::sys::memfd::{MFdFlags, memfd_create};
    let file = File::from(memfd_create("recording", MFdFlags::MFD_ALLOW_SEALING).unwrap());
    let reopen = || Recording::open(file.try_clone().unwrap()).unwrap();
    (recording.stream_to(file.try_clone().unwrap(), 1 << 30)).unwrap();
    Program::new(&recording, 1).run(100);
    eventually(|| {
        Reading::all(&reopen())
            .lanes
            .contains_key(&LaneId(1))
            .then_some(())
    });
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW)).unwrap();
    Program::new(&recording, 2).run(100);
    eventually(|| recording.take_write_error());
    assert!(recording.take_write_error().is_none());
    Program::new(&recording, 3).run(100);
    assert!(matches!(recording.finish(), Err(Error::Incomplete)));
    assert_eq!(Reading::all(&recording).accounted(), 300);
    assert_eq!(Reading::all(&reopen()).recorded(LaneId(1)).len(), 100);
    assert!(!reopen().warnings().is_empty());
}

#[test]
fn other_files_are_refused_by_name() {
    let refusal = |bytes: &[u8]| open_bytes(bytes).err().unwrap().to_string();
    assert!(refusal(b"").starts_with("the file is empty"));
    assert!(refusal(b"#!/bin/sh\nexit 0\n").starts_with("not a tracyd recording"));
    assert!(refusal(b"tr\xfdP\x01\x04........").contains("Tracy viewer"));
    assert!(refusal(b"\x89TRACYD\n\x09\0\0\0").contains("format version 9"));
    assert!(refusal(b"\x89TRACYD\n\x01\0\0\0").contains("cut or damaged"));
    let directory = Recording::open(File::open("/").unwrap()).err().unwrap();
    assert!(directory.to_string().contains("Is a directory"));
}

/// A few chunks, and the events in them.
fn small_file() -> (Vec<u8>, Vec<String>) {
    let (recording, file) = streaming(16 << 10, 1 << 30);
    let mut program = Program::new(&recording, 5);
    program.run(220);
    recording.finish().unwrap();
    (fs::read(file.path()).unwrap(), program.sent)
}

/// Where each record starts and ends.
fn records(bytes: &[u8]) -> Vec<(usize, usize)> {
    let at = |start: usize| {
        let len = u32::from_le_bytes(*bytes.get(start + 8..)?.first_chunk()?);
        Some((start, start + RECORD_HEADER + len as usize))
    };
    std::iter::successors(at(FIRST_RECORD), |&(_, end)| at(end)).collect()
}

pub fn mend_checksums(record: &mut [u8]) {
    let (header, payload) = record.split_at_mut(RECORD_HEADER);
    header[12..16].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let checksum = crc32fast::hash(&header[..16]);
    header[16..].copy_from_slice(&checksum.to_le_bytes());
}

#[test]
fn a_file_cut_or_damaged_at_any_byte_gives_a_warning_and_only_true_events() {
    let (bytes, sent) = small_file();
    let without_meaning = |it: &String| it.split('\t').next().unwrap().to_owned();
    let sent: Vec<_> = sent.iter().map(without_meaning).collect();
    let header_end = records(&bytes)[0].1;
    for offset in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[offset] ^= 1 << (offset % 8);
        for (broken, is_cut) in [(&flipped[..], false), (&bytes[..offset], true)] {
            let Ok(opened) = open_bytes(broken) else {
                assert!(offset < header_end, "refused at {offset}");
                continue;
            };
            assert!(!opened.warnings().is_empty(), "no warning at {offset}");
            let reading = Reading::all(&opened);
            let read: Vec<_> = (reading.recorded(LaneId(1)).iter().map(without_meaning)).collect();
            assert!(is_subsequence(&read, &sent), "at {offset}");
            assert!(reading.missed.keys().all(|&cause| cause == Loss::Damage));
            if !is_cut {
                assert_eq!(reading.accounted(), sent.len(), "at {offset}");
                assert!(read.len() > sent.len() / 3, "at {offset}");
            }
        }
    }
}

#[test]
fn a_ring_that_is_cut_or_damaged_at_any_record_warns_unless_nothing_is_missing() {
    let (recording, file) = streaming(1 << 20, MIN_FILE_SIZE);
    flood(
        &mut recording.lane(Source::Daemon),
        3 * MIN_FILE_SIZE as usize / 2,
    );
    recording.finish().unwrap();
    let bytes = fs::read(file.path()).unwrap();
    let read = |bytes: &[u8]| {
        let opened = open_bytes(bytes).unwrap();
        let (mut cursor, mut events) = (opened.cursor(), 0);
        while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
            events += batch.events.len() * usize::from(!batch.is_synthetic());
        }
        (
            events,
            opened.totals(),
            opened.has_dropped_history(),
            opened.warnings(),
        )
    };
    let whole = read(&bytes);
    assert!(whole.0 > 0 && whole.2 && whole.3.is_empty());
    let starts = (records(&bytes[..FIRST_RECORD + RECORD_HEADER])[0].1..bytes.len())
        .filter(|&start| bytes[start..].starts_with(b"\xf7tr"));
    let mut warned = 0;
    for start in starts {
        let mut flipped = bytes.clone();
        flipped[start + 4] ^= 1;
        assert!(!read(&bytes[..start]).3.is_empty(), "cut at {start}");
        let damaged = read(&flipped);
        assert!(!damaged.3.is_empty() || damaged == whole, "at {start}");
        warned += damaged.3.len();
    }
    assert!(warned > 10);
}

#[test]
fn events_that_cannot_be_decoded_give_a_warning() {
    let (mut bytes, sent) = small_file();
    let mut records = records(&bytes).into_iter();
    let (start, end) = records.find(|&(start, _)| bytes[start + 3] == 5).unwrap();
    // The head's count of events, behind six fields of a byte each.
    bytes[start + RECORD_HEADER + 6] += 1;
    mend_checksums(&mut bytes[start..end]);
    let opened = open_bytes(&bytes).unwrap();
    assert!(Reading::all(&opened).recorded(LaneId(1)).len() <= sent.len());
    assert!(opened.warnings()[0].contains("could not be read"));
}

#[test]
fn damage_behind_mended_checksums_causes_no_panic() {
    let (bytes, _) = small_file();
    let records = records(&bytes);
    // The start of a payload holds counts and lengths, so half of the changes go there.
    let reach = prop::sample::select(vec![16, usize::MAX]);
    let byte = prop_oneof![Just(0), Just(0xff), any::<u8>()];
    let change = (
        prop::sample::select(records),
        reach,
        any::<prop::sample::Index>(),
        byte,
    );
    let events = Cell::new(0);
    let outcome = runner(3000).run(&prop::collection::vec(change, 1..=3), |changes| {
        let mut bytes = bytes.clone();
        for ((start, end), reach, offset, byte) in changes {
            let offset = RECORD_HEADER + offset.index(reach.min(end - start - RECORD_HEADER));
            bytes[start + offset] = byte;
            mend_checksums(&mut bytes[start..end]);
        }
        if let Ok(opened) = open_bytes(&bytes) {
            let mut cursor = opened.cursor();
            while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
                events.set(events.get() + batch.events.len());
            }
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(events.get() > 100_000, "the damage left too little to read");
}

#[test]
fn an_unknown_kind_of_record_is_skipped() {
    let (mut bytes, sent) = small_file();
    let start = records(&bytes)[1].0;
    let mut record = *b"\xf7tr\xc8\0\0\0\0\x03\0\0\0........new";
    mend_checksums(&mut record);
    bytes.splice(start..start, record);
    let opened = open_bytes(&bytes).unwrap();
    assert!(opened.warnings()[0].contains("(records: 1)"));
    assert!(Reading::all(&opened).recorded(LaneId(1)) == sent);
}

#[test]
fn names_that_replace_each_other_count_against_the_dictionarys_limit() {
    let (mut bytes, _) = small_file();
    let start = records(&bytes)[1].0;
    let varint = |n: usize| [n | 0x80, n >> 7 | 0x80, n >> 14 | 0x80, n >> 21].map(|it| it as u8);
    for letter in b'a'..b'k' {
        let name = vec![letter; 32 << 20];
        // Frame 1, with a symbol of one function.
        let fields = [1, 3, 1, 0, 1, 0, 0, 1];
        let entry = [&fields[..], &varint(name.len()), &name, &[0; 3]].concat();
        let block = zstd::bulk::compress(&entry, 1).unwrap();
        let payload = [&varint(entry.len())[..], &varint(block.len()), &block].concat();
        let size = (payload.len() as u32).to_le_bytes();
        let mut record = [&b"\xf7tr\x04\0\0\0\0"[..], &size, &[0; 8], &payload].concat();
        mend_checksums(&mut record);
        bytes.splice(start..start, record);
    }
    assert!(matches!(
        open_bytes(&bytes),
        Err(Error::DictionaryTooLarge(_))
    ));
}

#[test]
fn a_file_that_changes_after_it_is_opened_gives_a_counted_loss() {
    let (bytes, sent) = small_file();
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&bytes, 0).unwrap();
    let opened = Recording::open(file.try_clone().unwrap()).unwrap();
    file.set_len(bytes.len() as u64 * 2 / 3).unwrap();
    let reading = Reading::all(&opened);
    assert!(reading.missed[&Loss::Damage] > 0 && !opened.warnings().is_empty());
    assert_eq!(reading.accounted(), sent.len());
}

#[test]
fn a_sample_with_a_deep_stack_takes_at_most_six_bytes() {
    const SAMPLES: u64 = 30_000;
    let (recording, file) = streaming(256 << 20, 1 << 30);
    let thread = add_thread(&recording, add_process(&recording), "main");
    let (module, mut lane) = (add_module(&recording), recording.lane(Source::Kernel));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut frames: Vec<_> = (0..44).map(|offset| Frame { module, offset }).collect();
    for tick in 0..SAMPLES {
        frames[0].offset = 1000 + rng.u64(..200);
        let stack = lane.intern_stack(&frames, StackEnd::Complete);
        lane.push(&Event::cpu_sample(
            tick * 100_000 + rng.u64(..10_000),
            thread,
            stack,
            Some(tick as u16 / 100 % 8),
        ));
        for (frame, _) in recording.take_unresolved_frames() {
            recording.set_symbol(frame, symbol(&format!("function_{}", frame.0)));
        }
    }
    drop(lane);
    recording.finish().unwrap();
    let size = file.as_file().metadata().unwrap().len();
    println!("{:.2} bytes for each sample", size as f64 / SAMPLES as f64);
    assert!(size <= 6 * SAMPLES);
}
