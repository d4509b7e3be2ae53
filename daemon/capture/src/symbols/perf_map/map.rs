//! One program's perf map, as the capture thread, the follower and the symbolizer share it.

use std::ffi::OsString;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use tracyd_recording::Time;
use tracyd_symbolize::{JitFunctions, JitKey, ProcessAddress};
use tracyd_sys::user::Owner;

use super::follower::{Followed, Follower};
use super::reader::{MapReader, MapWriter, ScanContext};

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
    reader: Mutex<MapReader>,
    /// `functions` will learn no more about the times before this.
    known_until: AtomicU64,
    /// When the follower is to scan again.
    next_scan: AtomicU64,
    is_open: AtomicBool,
    end: AtomicU64,
    /// The first reason why the map, or a part of it, could not be used.
    problem: OnceLock<String>,
}

impl JitMap {
    pub fn new(writer: MapWriter, base: u64, follower: Option<&Arc<Follower>>) -> Arc<Self> {
        let map = Arc::new(Self {
            writer,
            base,
            follower: follower.cloned(),
            functions: RwLock::default(),
            reader: Mutex::default(),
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

    pub fn base(&self) -> u64 {
        self.base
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
        match self.functions.read().unwrap().key(address, time) {
            key if key == address.into() => offset,
            alias => alias.0,
        }
    }

    pub fn name(&self, offset: u64) -> Option<Arc<str>> {
        let key = match JitKey(offset) {
            alias if alias.is_alias() => alias,
            _ => ProcessAddress(offset.wrapping_add(self.base)).into(),
        };
        self.functions.read().unwrap().name(key).map(Arc::from)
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
        let (mut reader, now) = (self.reader.lock().unwrap(), tracyd_sys::now());
        while !self.step(&mut reader, owner) || reader.scanned_at < now.min(self.ended_at()) {}
    }

    fn ask_for_scan(&self) {
        self.next_scan.store(0, Ordering::Release);
    }

    fn ended_at(&self) -> Time {
        self.end.load(Ordering::Relaxed)
    }

    /// Returns whether that completed a scan.
    fn step(&self, reader: &mut MapReader, owner: &Owner) -> bool {
        let end = self.ended_at();
        self.next_scan.store(Time::MAX, Ordering::Release);
        if reader.scanned_at >= end {
            self.known_until.store(Time::MAX, Ordering::Release);
            return true;
        }
        let (is_complete, result) = reader.step(&ScanContext {
            writer: &self.writer,
            owner,
            functions: &self.functions,
            leftovers: self.follower.as_ref().map(|it| &it.leftovers),
            end,
        });
        if let Err(error) = result {
            self.problem.get_or_init(|| error.to_string());
        }
        if !is_complete {
            self.ask_for_scan();
            return false;
        }
        let quiet = (reader.scanned_at).saturating_sub(reader.changed_at.max(self.writer.start));
        let interval = (quiet / QUIET_TIME_PER_INTERVAL).clamp(SCAN_INTERVALS.0, SCAN_INTERVALS.1);
        let next = reader.scanned_at + interval;
        if reader.has_map() {
            self.next_scan.fetch_min(next, Ordering::Release);
        }
        // A program without a map costs a scan only when it is sampled, and then seldom.
        let known_until = if reader.has_map() {
            reader.scanned_at
        } else {
            next
        };
        self.known_until.store(known_until, Ordering::Release);
        self.is_open.store(reader.has_map(), Ordering::Release);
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
            && let Ok(mut reader) = self.reader.try_lock()
        {
            // The follower's thread has only the owner's rights already.
            self.step(&mut reader, &Owner::Current);
        }
        self.next_scan.load(Ordering::Acquire)
    }
}
