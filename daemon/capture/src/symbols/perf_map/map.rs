//! One program's perf map and jitdump, as the capture thread, the follower and the symbolizer share
//! them.

use std::ffi::OsString;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use tracyd_recording::Time;
use tracyd_symbolize::{JitFunctions, JitKey, ProcessAddress, SourceFrame};
use tracyd_sys::user::Owner;

use super::dump::DumpReader;
use super::extents::Extents;
use super::follower::{Followed, Follower};
use super::reader::{MapReader, MapWriter, ScanContext};
use super::sightings::Sightings;

/// The time between two scans of a map grows with the time since it last changed.
const SCAN_INTERVALS: (Time, Time) = (2_000_000, 250_000_000);
const QUIET_TIME_PER_INTERVAL: u64 = 64;

/// The functions of one program's perf map over time. It gives each address a frame offset for the
/// code that was there at a given time, and names those offsets.
pub struct JitMap {
    writer: MapWriter,
    /// An address minus its offset in the module.
    base: u64,
    follower: Option<Arc<Follower>>,
    functions: RwLock<JitFunctions>,
    extents: Mutex<Extents>,
    readers: Mutex<Readers>,
    /// The path of the jitdump, once the program has mapped one.
    dump_path: OnceLock<String>,
    /// These are kept only for a jitdump. Lock them after `functions`.
    sightings: Mutex<Sightings>,
    /// `functions` will learn no more about the times before this.
    known_until: AtomicU64,
    /// When the follower is to scan again.
    next_scan: AtomicU64,
    is_open: AtomicBool,
    end: AtomicU64,
    /// The first reason why a file, or a part of it, could not be used.
    problem: OnceLock<String>,
}

#[derive(Default)]
struct Readers {
    map: MapReader,
    dump: Option<DumpReader>,
}

impl Readers {
    fn scanned_at(&self) -> Time {
        (self.dump.iter()).fold(self.map.scanned_at, |time, it| time.min(it.scanned_at))
    }

    fn changed_at(&self) -> Time {
        (self.dump.iter()).fold(self.map.changed_at, |time, it| time.max(it.changed_at))
    }
}

impl JitMap {
    pub fn new(writer: MapWriter, base: u64, follower: Option<&Arc<Follower>>) -> Arc<Self> {
        let map = Arc::new(Self {
            writer,
            base,
            follower: follower.cloned(),
            functions: RwLock::default(),
            extents: Mutex::default(),
            readers: Mutex::default(),
            dump_path: OnceLock::new(),
            sightings: Mutex::default(),
            known_until: 0.into(),
            next_scan: 0.into(),
            is_open: false.into(),
            end: Time::MAX.into(),
            problem: OnceLock::new(),
        });
        follower.inspect(|it| it.follow(Arc::<Self>::downgrade(&map)));
        map
    }

    pub fn path(&self) -> &Path {
        &self.writer.path
    }

    /// Whether this is the program's own jitdump, and its first. A child inherits its parent's.
    pub fn wants_dump(&self, named_for: u32) -> bool {
        named_for == self.writer.own_pid && !self.has_dump()
    }

    pub fn has_dump(&self) -> bool {
        self.dump_path.get().is_some()
    }

    /// Starts to read a jitdump. The program's monotonic clock is ahead by `clock_offset`.
    pub fn add_dump(&self, file: File, path: String, clock_offset: i64) {
        let mut readers = self.readers.lock().unwrap();
        readers.dump = Some(DumpReader::new(file, self.writer.start, clock_offset));
        self.dump_path.get_or_init(|| path);
        self.known_until.store(0, Ordering::Release);
        drop(readers);
        self.ask_for_scan();
        self.follower.iter().for_each(|it| it.wake());
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    /// Notes that the program has mapped generated code at these addresses.
    pub fn add_mapping(&self, addresses: Range<u64>) {
        let [start, end] = [addresses.start, addresses.end].map(|it| it.wrapping_sub(self.base));
        self.extents.lock().unwrap().add(start..end);
    }

    pub fn mapping_at(&self, offset: u64) -> Option<Range<u64>> {
        self.extents.lock().unwrap().find(offset)
    }

    pub fn problem(&self) -> Option<&str> {
        self.problem.get().map(String::as_str)
    }

    /// The offset that stands for the code that was at `offset` at `time`. It reads no file.
    pub fn offset_at(&self, offset: u64, time: Time) -> u64 {
        let is_known = || time <= self.known_until.load(Ordering::Acquire);
        if let Some(follower) = self.follower.as_ref().filter(|_| !is_known()) {
            self.ask_for_scan();
            follower.wait_briefly_until(is_known);
        }
        let address = ProcessAddress(offset.wrapping_add(self.base));
        let functions = self.functions.read().unwrap();
        let key = functions.key(address, time);
        if self.has_dump() {
            self.sightings.lock().unwrap().note(address, key, time);
        }
        self.offset_of(key)
    }

    pub fn has_name(&self, offset: u64) -> bool {
        (self.functions.read().unwrap().name(self.key_of(offset))).is_some()
    }

    pub fn source(&self, offset: u64) -> Option<SourceFrame> {
        let key = self
            .sightings
            .lock()
            .unwrap()
            .correct(self.key_of(offset))?;
        self.functions.read().unwrap().source(key)
    }

    pub fn has_revised(&self) -> bool {
        self.sightings.lock().unwrap().has_revised()
    }

    /// Returns the offsets whose [`source`](Self::source) a late record has changed.
    pub fn take_revised(&self) -> Vec<u64> {
        let keys = self.sightings.lock().unwrap().take_revised();
        keys.into_iter().map(|it| self.offset_of(it)).collect()
    }

    fn key_of(&self, offset: u64) -> JitKey {
        match JitKey(offset) {
            alias if alias.is_alias() => alias,
            _ => ProcessAddress(offset.wrapping_add(self.base)).into(),
        }
    }

    fn offset_of(&self, key: JitKey) -> u64 {
        match key.is_alias() {
            true => key.0,
            false => key.0.wrapping_sub(self.base),
        }
    }

    /// Returns a count that rises whenever an offset may have got a name.
    pub fn changes(&self) -> u64 {
        self.functions.read().unwrap().changes()
    }

    /// The program was gone by `time`, and the file may be its successor's from then on.
    pub fn end(&self, time: Time) {
        self.end.fetch_min(time, Ordering::Relaxed);
    }

    pub fn is_followed(&self) -> bool {
        self.follower.is_some()
    }

    /// Whether the follower has the file open and keeps up with it.
    pub fn is_current(&self) -> bool {
        let oldest = tracyd_sys::now().saturating_sub(2 * SCAN_INTERVALS.1);
        self.is_followed()
            && self.is_open.load(Ordering::Acquire)
            && self.known_until.load(Ordering::Acquire) > oldest
    }

    /// Reads all that the file has now, on this thread.
    pub fn read_all(&self, owner: &Owner) {
        let (mut readers, now) = (self.readers.lock().unwrap(), tracyd_sys::now());
        while !self.step(&mut readers, owner) || readers.scanned_at() < now.min(self.ended_at()) {}
    }

    fn ask_for_scan(&self) {
        self.next_scan.store(0, Ordering::Release);
    }

    fn ended_at(&self) -> Time {
        self.end.load(Ordering::Relaxed)
    }

    /// Returns whether that completed a scan.
    fn step(&self, readers: &mut Readers, owner: &Owner) -> bool {
        let end = self.ended_at();
        self.next_scan.store(Time::MAX, Ordering::Release);
        if readers.scanned_at() >= end {
            self.known_until.store(Time::MAX, Ordering::Release);
            return true;
        }
        let context = ScanContext {
            writer: &self.writer,
            owner,
            functions: &self.functions,
            leftovers: self.follower.as_ref().map(|it| &it.leftovers),
            end,
        };
        let settle = |path: &Path, (is_complete, result): (bool, anyhow::Result<()>)| {
            if let Err(error) = result {
                (self.problem).get_or_init(|| format!("cannot use {}: {error}", path.display()));
            }
            is_complete
        };
        // The dump goes first, since its times are the better ones.
        let is_complete =
            (readers.dump.as_mut().zip(self.dump_path.get())).is_none_or(|(dump, path)| {
                settle(
                    path.as_ref(),
                    dump.step(&self.functions, &self.sightings, end),
                )
            }) && settle(self.path(), readers.map.step(&context));
        if !is_complete {
            self.ask_for_scan();
            return false;
        }
        let (scanned_at, is_open) = (
            readers.scanned_at(),
            readers.map.has_map() || self.has_dump(),
        );
        let quiet = scanned_at.saturating_sub(readers.changed_at().max(self.writer.start));
        let interval = (quiet / QUIET_TIME_PER_INTERVAL).clamp(SCAN_INTERVALS.0, SCAN_INTERVALS.1);
        let next = scanned_at + interval;
        if is_open {
            self.next_scan.fetch_min(next, Ordering::Release);
        }
        // A program without a map costs a scan only when it is sampled, and then seldom.
        let known_until = if is_open { scanned_at } else { next };
        self.known_until.store(known_until, Ordering::Release);
        self.is_open.store(is_open, Ordering::Release);
        if let Some(follower) = &self.follower {
            follower.announce_scan();
        }
        true
    }
}

impl Followed for JitMap {
    fn poll(&self, changed_files: &[OsString]) -> Time {
        let is_own = |name: &OsString| Some(&**name) == self.path().file_name();
        if changed_files.iter().any(is_own) {
            self.ask_for_scan();
        }
        if self.next_scan.load(Ordering::Acquire) <= tracyd_sys::now()
            && let Ok(mut readers) = self.readers.try_lock()
        {
            // The follower's thread has only the owner's rights already.
            self.step(&mut readers, &Owner::Current);
        }
        self.next_scan.load(Ordering::Acquire)
    }
}
