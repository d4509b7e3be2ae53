//! The perf maps that earlier programs have left, and where their lines end.
//!
//! A map outlives its program, and a later program with the same pid may append to it. Nothing in
//! the file marks that place, so it has to be noted before the later program starts.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tracyd_recording::Time;
use tracyd_symbolize::MapTail;
use tracyd_sys::fs::open_in_root;

pub const DIRECTORY: &str = "/tmp";
const MAX_SNAPSHOTS: usize = 8192;
/// Capture learns of a new program within this time, so of a file's older snapshots only the last
/// is needed.
const KEEPING_TIME: Time = 1_000_000_000;

/// Remembers where perf maps ended: those in tracyd's own `/tmp` at the session's start and
/// whenever a writer closed one, and each followed map whenever it was read.
pub struct Leftovers {
    inotify: Option<Inotify>,
    /// Oldest first.
    snapshots: Mutex<VecDeque<MapState>>,
}

/// The end of one map at one time.
#[derive(Clone)]
pub struct MapState {
    pub file: FileIdentity,
    pub taken: Time,
    pub modified: SystemTime,
    pub tail: MapTail,
}

/// A file's device, inode and time of creation. The time tells apart two files that had the same
/// inode.
#[derive(Clone, Copy, PartialEq)]
pub struct FileIdentity(u64, u64, Option<SystemTime>);

impl FileIdentity {
    pub fn of(metadata: &Metadata) -> Self {
        Self(metadata.dev(), metadata.ino(), metadata.created().ok())
    }
}

impl Leftovers {
    pub fn new() -> Self {
        Self {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok(),
            snapshots: Mutex::default(),
        }
    }

    /// Notes the maps that are there now, and starts to watch for others.
    pub fn scan(&self) {
        let events =
            AddWatchFlags::IN_CREATE | AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVED_TO;
        // Without the watch, fewer lines can be trusted in a map that is older than its program.
        let _ = self
            .inotify
            .as_ref()
            .map(|it| it.add_watch(DIRECTORY, events));
        let entries = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
        let names = entries.map(|it| it.file_name()).filter(|it| is_map(it));
        names.take(MAX_SNAPSHOTS / 2).for_each(|it| self.note(&it));
    }

    /// Becomes readable when [`update`](Self::update) has work.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Notes the maps that are complete. Returns their file names, and those of new maps.
    pub fn update(&self) -> Vec<OsString> {
        let events = self.inotify.as_ref().and_then(|it| it.read_events().ok());
        let mut names = Vec::new();
        for event in events.into_iter().flatten() {
            if let Some(name) = event.name.filter(|it| is_map(it)) {
                if !event.mask.contains(AddWatchFlags::IN_CREATE) {
                    self.note(&name);
                }
                names.push(name);
            }
        }
        names
    }

    pub fn add(&self, snapshot: MapState) {
        let mut snapshots = self.snapshots.lock().unwrap();
        let is_old =
            |it: &MapState| it.file == snapshot.file && it.taken + KEEPING_TIME < snapshot.taken;
        if let Some(last_old) = snapshots.iter().rfind(|it| is_old(it)).map(|it| it.taken) {
            snapshots.retain(|it| !is_old(it) || it.taken == last_old);
        }
        if snapshots.len() == MAX_SNAPSHOTS {
            snapshots.pop_front();
        }
        snapshots.push_back(snapshot);
    }

    /// The latest snapshot of a file that `is_wanted` accepts.
    pub fn find(
        &self,
        file: FileIdentity,
        is_wanted: impl Fn(&MapState) -> bool,
    ) -> Option<MapState> {
        let snapshots = self.snapshots.lock().unwrap();
        let found = (snapshots.iter()).rfind(|it| it.file == file && is_wanted(it));
        found.cloned()
    }

    fn note(&self, name: &OsStr) {
        if let Ok(snapshot) = MapState::take(name) {
            self.add(snapshot);
        }
    }
}

impl MapState {
    fn take(name: &OsStr) -> io::Result<Self> {
        let file = open_in_root(&File::open(DIRECTORY)?, Path::new(name))?;
        let metadata = file.metadata()?;
        Ok(Self {
            file: FileIdentity::of(&metadata),
            taken: tracyd_sys::now(),
            modified: metadata.modified()?,
            tail: MapTail::read(&file, metadata.len())?,
        })
    }
}

fn is_map(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes();
    name.starts_with(b"perf-") && name.ends_with(b".map")
}
