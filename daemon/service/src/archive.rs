//! Keeps the crashes and the recordings of slow stretches that workers bring.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use tracing::{error, info, warn};
use tracyd_control::worker::ProcessInfo;
use tracyd_control::{Stored, Tally};

use crate::access::Rights;
use crate::config::StoreLimits;
use crate::store::{Store, unix_seconds};

/// Marks the entries of crashes, for `journalctl MESSAGE_ID=...`.
const CRASH_MESSAGE_ID: &str = "7c1f0e6b5d9a4b3f8e2a41c6d07b95e3";
/// The crash monitor and a rule's session tell of one crash within this time, in either order.
const SAME_CRASH_SECONDS: u64 = 30;
/// Each history that waits for its crash holds a file in memory. Past this, the oldest is dropped
/// and logged, and its crash is stored without history.
const MAX_WAITING_HISTORIES: usize = 8;

/// The service's two stores, of crashes and of saved recordings.
pub struct Archive(Mutex<Stores>);

struct Stores {
    crashes: Store,
    saved: Store,
    waiting: VecDeque<History>,
}

struct History {
    pid: u32,
    owner: u32,
    unix_seconds: u64,
    recording: File,
}

/// A crash as the crash monitor reports it, before it is stored.
pub struct NewCrash {
    pub pid: u32,
    pub info: ProcessInfo,
    pub signal: i32,
    pub headline: String,
    pub signature: String,
    pub unix_seconds: u64,
    pub report: File,
    pub recording: File,
}

impl Stores {
    /// Replaces a crash's recording. If that fails, the crash keeps its own.
    fn put_history(&mut self, id: &str, recording: File, limits: &StoreLimits) {
        if let Err(error) = self.crashes.replace_recording(id, recording, limits) {
            let error = self.crashes.explain(&error);
            warn!("cannot store the history of crash {id}: {error}");
        }
    }
}

impl Archive {
    pub fn open(directory: &Path) -> Result<Self> {
        let open = |name: &str| {
            let store = std::fs::create_dir_all(directory)
                .and_then(|()| Store::open(std::path::absolute(directory)?.join(name)));
            store.with_context(|| {
                format!(
                    "cannot use {}; choose another directory with --state-dir",
                    directory.display()
                )
            })
        };
        Ok(Self(Mutex::new(Stores {
            crashes: open("crashes")?,
            saved: open("saved")?,
            waiting: VecDeque::new(),
        })))
    }

    /// Stores and logs a crash. `reader` may read it, besides root and the tracyd group.
    pub fn add_crash(&self, crash: NewCrash, reader: u32, limits: &StoreLimits) {
        let NewCrash {
            pid,
            info,
            signal,
            headline,
            signature,
            unix_seconds: crashed_at,
            report,
            recording,
        } = crash;
        let stores = &mut *self.0.lock().unwrap();
        let history = stores
            .waiting
            .iter()
            .position(|it| (it.pid, it.owner) == (pid, info.owner()));
        let history = history.and_then(|index| stores.waiting.remove(index));
        let unit = info.unit().map(String::from);
        let stored = Stored {
            unix_seconds: unix_seconds(),
            pid,
            uid: reader,
            real_uid: info.real_uid,
            exe: info.exe.clone(),
            unit,
            headline: headline.clone(),
            signature,
            tally: Some(Tally::at(crashed_at, 1)),
            ..Stored::default()
        };
        let (id, outcome) = match stores.crashes.add(stored, Some(report), recording, limits) {
            Ok(Some(Stored { id, .. })) => (
                id.clone(),
                format!("to see its stacks, run: tracyd crashes {id}"),
            ),
            Ok(None) => (
                String::new(),
                "it is not stored, since too many came within a minute".into(),
            ),
            Err(error) => (
                String::new(),
                format!("it is not stored: {}", stores.crashes.explain(&error)),
            ),
        };
        if let Some(history) = history.filter(|_| !id.is_empty()) {
            stores.put_history(&id, history.recording, limits);
        }
        let signal = Signal::try_from(signal)
            .map_or_else(|_| signal.to_string(), |signal| signal.to_string());
        error!(
            MESSAGE_ID = CRASH_MESSAGE_ID,
            TRACYD_CRASH_ID = id,
            TRACYD_PID = pid,
            TRACYD_UID = info.uid,
            TRACYD_EXE = info.exe,
            TRACYD_UNIT = info.unit().unwrap_or_default(),
            TRACYD_SIGNAL = signal,
            "{}; {outcome}",
            headline.trim_end_matches('.')
        );
    }

    /// Puts a session's last seconds in place of a crash's own recording, if both have one owner.
    pub fn add_history(&self, pid: u32, owner: u32, recording: File, limits: &StoreLimits) {
        let stores = &mut *self.0.lock().unwrap();
        let now = unix_seconds();
        let is_same = |it: &&Stored| {
            it.pid == pid
                && (it.uid == owner || (it.uid, it.real_uid) == (0, owner))
                && it.unix_seconds.abs_diff(now) < SAME_CRASH_SECONDS
        };
        let Some(id) = stores.crashes.list().rfind(is_same).map(|it| it.id.clone()) else {
            if stores.waiting.len() == MAX_WAITING_HISTORIES
                && let Some(History { pid, .. }) = stores.waiting.pop_front()
            {
                info!(
                    "the history of process {pid} is dropped: its crash is not stored yet, and others wait"
                );
            }
            return stores.waiting.push_back(History {
                pid,
                owner,
                unix_seconds: now,
                recording,
            });
        };
        stores.put_history(&id, recording, limits);
    }

    pub fn add_slow(&self, stored: Stored, recording: File, limits: &StoreLimits) {
        let headline = stored.headline.clone();
        let saved = &mut self.0.lock().unwrap().saved;
        match saved.add(
            Stored {
                unix_seconds: unix_seconds(),
                ..stored
            },
            None,
            recording,
            limits,
        ) {
            Ok(Some(stored)) => {
                info!("{headline}; saved {}", stored.recording.display())
            }
            Ok(None) => info!("{headline}; not saved, since too many came within a minute"),
            Err(error) => {
                warn!("{headline}; not saved: {}", saved.explain(&error))
            }
        }
    }

    pub fn crashes(&self, rights: Rights, id: Option<&str>) -> Vec<Stored> {
        let mut stores = self.0.lock().unwrap();
        stores.crashes.forget_removed();
        stores
            .crashes
            .list()
            .filter(|it| rights.cover(it.uid) && id.is_none_or(|id| id == it.id))
            .cloned()
            .collect()
    }

    pub fn saved(&self, rights: Rights) -> Vec<Stored> {
        self.0
            .lock()
            .unwrap()
            .saved
            .list()
            .filter(|it| rights.cover(it.uid))
            .cloned()
            .collect()
    }

    pub fn open_report(&self, crash: &Stored) -> io::Result<File> {
        self.0.lock().unwrap().crashes.open_report(crash)
    }

    pub fn upkeep(&self, limits: &StoreLimits) {
        let stores = &mut *self.0.lock().unwrap();
        stores
            .waiting
            .retain(|it| it.unix_seconds.abs_diff(unix_seconds()) < SAME_CRASH_SECONDS);
        stores.crashes.upkeep(limits);
        stores.saved.upkeep(limits);
    }
}

#[cfg(test)]
mod limits {
    use super::*;
    use tracyd_sys::fs::memory_file;

    #[test]
    fn a_history_that_is_too_large_leaves_its_crash() {
        let (directory, limits) = (tempfile::tempdir().unwrap(), StoreLimits::default());
        let archive = Archive::open(directory.path()).unwrap();
        let (history, info) = (
            memory_file(&[]).unwrap(),
            crate::rules::process_info(std::process::id()).unwrap(),
        );
        history.set_len(limits.max_size).unwrap();
        archive.add_history(7, info.owner(), history, &limits);
        let crash = NewCrash {
            pid: 7,
            info,
            signal: 11,
            headline: String::new(),
            signature: String::new(),
            unix_seconds: 0,
            report: memory_file(b"{}").unwrap(),
            recording: memory_file(b"own").unwrap(),
        };
        archive.add_crash(crash, 0, &limits);
        let stored = archive.crashes(Rights::Everything, None);
        assert_eq!(std::fs::read(&stored[0].recording).unwrap(), b"own");
    }
}
