//! Crashes and saved recordings on disk, bounded in size, age and rate.
//!
//! Each is a directory that appears whole, by a rename. The service copies the files that workers
//! made, and never parses them.

mod files;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use tracing::{debug, info, warn};
use tracyd_common::text::counted;
use tracyd_control::Stored;

use self::files::{
    ENTRY, RECORDING, REPORT, UNFINISHED, copy, create_searchable, read_entry, replace,
    size_on_disk, unreadable_entry, write_entry,
};
use crate::config::StoreLimits;

/// A crash loop must not fill the disk, so only this many crashes of one user's program are stored
/// within `BURST_SECONDS`. Further ones are logged, and counted in `repeats`.
const MAX_BURST: usize = 5;
/// This is that limit for a fault that has no entry yet, which a crash loop should not hide.
const MAX_BURST_OF_NEW_FAULTS: usize = 10;
/// This is the same limit for all of one user's programs together.
const MAX_USER_BURST: usize = 60;
const BURST_SECONDS: u64 = 60;
/// Past this many entries of one program, the oldest of a fault that has others is removed, or else
/// the oldest. The very first stays, since it is the likeliest to show how a crash loop began.
const MAX_PER_PROGRAM: usize = 20;
/// The service lists all entries in memory. Past this, the user who has the most loses the oldest.
/// Each removal is logged. An entry that cannot be read goes only by age.
const MAX_ENTRIES: usize = 10_000;
const TOO_OLD: &str = "it is older than `store.max_age`";

struct StoreEntry {
    stored: Stored,
    bytes: u64,
    has_unwritten_repeats: bool,
}

/// A directory of stored crashes or recordings, with its index in memory.
pub struct Store {
    directory: PathBuf,
    /// The keys rise with time, so the oldest entry comes first.
    entries: BTreeMap<u64, StoreEntry>,
    next: u64,
    /// Entries that cannot be read, each with when it last changed.
    unreadable: Vec<(PathBuf, SystemTime)>,
    /// The directory's modification time at the last check for removed entries.
    changed: Option<SystemTime>,
}

pub fn unix_seconds() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}

impl Store {
    /// Reads the index. Entries that it cannot read stay until they are too old, since they may be
    /// a later release's.
    pub fn open(directory: PathBuf) -> io::Result<Self> {
        create_searchable(&directory)?;
        let mut found: Vec<(SystemTime, StoreEntry)> = Vec::new();
        let mut unreadable = Vec::new();
        for path in fs::read_dir(&directory)?
            .flatten()
            .map(|entry| entry.path())
        {
            let Some(stored) = read_entry(&path) else {
                unreadable.extend(unreadable_entry(path));
                continue;
            };
            let written = fs::metadata(&stored.recording).and_then(|it| it.modified());
            let entry = StoreEntry {
                stored,
                bytes: size_on_disk(&path),
                has_unwritten_repeats: false,
            };
            found.push((written.unwrap_or(UNIX_EPOCH), entry));
        }
        found.sort_by_key(|(written, entry)| (entry.stored.unix_seconds, *written));
        let entries: BTreeMap<_, _> = (0..)
            .zip(found.into_iter().map(|(_, entry)| entry))
            .collect();
        Ok(Self {
            directory,
            next: entries.len() as u64,
            entries,
            unreadable,
            changed: None,
        })
    }

    /// Forgets the entries that someone else has removed, and says so.
    pub fn forget_removed(&mut self) {
        let changed = fs::metadata(&self.directory)
            .and_then(|it| it.modified())
            .ok();
        if std::mem::replace(&mut self.changed, changed) == changed && changed.is_some() {
            return;
        }
        let is_gone = |_: &u64, entry: &mut StoreEntry| {
            matches!(
                self.directory.join(&entry.stored.id).try_exists(),
                Ok(false)
            )
        };
        if let count @ 1.. = self.entries.extract_if(.., is_gone).count() {
            let (count, directory) = (counted(count as u64, "recording"), self.directory.display());
            warn!("something else has removed {count} from {directory}");
        }
    }

    /// Describes a failed write, with its place and its fix.
    pub fn explain(&self, error: &io::Error) -> String {
        let fix = match error.kind() {
            ErrorKind::Other => return error.to_string(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "make room there, or lower `store.max_size`"
            }
            _ => "make it writable, and restart the service",
        };
        format!(
            "cannot write in {}: {error}; {fix}",
            self.directory.display()
        )
    }

    pub fn list(&self) -> impl DoubleEndedIterator<Item = &Stored> {
        self.entries.values().map(|entry| &entry.stored)
    }

    pub fn open_report(&self, stored: &Stored) -> io::Result<File> {
        File::open(self.directory.join(&stored.id).join(REPORT))
    }

    /// Stores an entry, and returns it with its id and its path. Returns `None` if it came too soon
    /// after others, and was only counted.
    pub fn add(
        &mut self,
        mut stored: Stored,
        report: Option<File>,
        recording: File,
        limits: &StoreLimits,
    ) -> io::Result<Option<Stored>> {
        self.forget_removed();
        let is_recent = |it: &&Stored| {
            it.real_uid == stored.real_uid
                && it.unix_seconds.abs_diff(stored.unix_seconds) < BURST_SECONDS
        };
        let recent = || self.list().filter(is_recent);
        let burst = match self.list().any(|it| is_same_fault(it, &stored)) {
            true => MAX_BURST,
            false => MAX_BURST_OF_NEW_FAULTS,
        };
        let of_program = recent().filter(|it| it.exe == stored.exe);
        if of_program.count() >= burst || recent().count() >= MAX_USER_BURST {
            if let Some(latest) = self.count_in_latest(&stored) {
                latest.repeats += 1;
            }
            return Ok(None);
        }
        let stem = format!("{}-{}", stored.unix_seconds, stored.pid);
        let mut ids = [stem.clone()]
            .into_iter()
            .chain((2..).map(|number| format!("{stem}-{number}")));
        stored.id = ids
            .find(|id| !self.directory.join(id).exists())
            .unwrap_or(stem);
        let (unfinished, place) = (
            self.directory.join(UNFINISHED),
            self.directory.join(&stored.id),
        );
        stored.recording = place.join(RECORDING);
        let _ = fs::remove_dir_all(&unfinished);
        let write = || {
            create_searchable(&self.directory)?;
            create_searchable(&unfinished)?;
            report.map_or(Ok(()), |report| {
                copy(report, &unfinished.join(REPORT), None, limits)
            })?;
            copy(
                recording,
                &unfinished.join(RECORDING),
                Some(stored.uid),
                limits,
            )?;
            write_entry(&unfinished.join(ENTRY), &stored)?;
            fs::rename(&unfinished, &place)?;
            File::open(&self.directory)?.sync_all()
        };
        write().inspect_err(|_| _ = fs::remove_dir_all(&unfinished))?;
        self.entries.insert(
            self.next,
            StoreEntry {
                stored: stored.clone(),
                bytes: size_on_disk(&place),
                has_unwritten_repeats: false,
            },
        );
        debug!("wrote {}", place.display());
        self.next += 1;
        self.trim(limits);
        Ok(Some(stored))
    }

    /// Adds the crashes that `unstored` stands for to the latest entry of its fault, and returns that.
    fn count_in_latest(&mut self, unstored: &Stored) -> Option<&mut Stored> {
        let latest = (self.entries.values_mut()).rfind(|it| is_same_fault(&it.stored, unstored))?;
        latest.has_unwritten_repeats = true;
        if let Some((tally, more)) = latest.stored.tally.as_mut().zip(unstored.tally) {
            *tally = tally.plus(more);
        }
        Some(&mut latest.stored)
    }

    pub fn replace_recording(
        &mut self,
        id: &str,
        recording: File,
        limits: &StoreLimits,
    ) -> io::Result<()> {
        let entry = self
            .entries
            .values_mut()
            .find(|entry| entry.stored.id == id)
            .ok_or(ErrorKind::NotFound)?;
        let place = self.directory.join(id);
        replace(&place, RECORDING, |path| {
            copy(recording, path, Some(entry.stored.uid), limits)
        })?;
        entry.bytes = size_on_disk(&place);
        self.trim(limits);
        Ok(())
    }

    /// Writes the counts that have changed, and removes what is too old.
    pub fn upkeep(&mut self, limits: &StoreLimits) {
        self.forget_removed();
        for entry in self
            .entries
            .values_mut()
            .filter(|entry| entry.has_unwritten_repeats)
        {
            let place = self.directory.join(&entry.stored.id);
            entry.has_unwritten_repeats =
                replace(&place, ENTRY, |path| write_entry(path, &entry.stored)).is_err();
        }
        let is_old =
            |it: &mut (_, SystemTime)| it.1.elapsed().is_ok_and(|age| age > limits.max_age);
        for (path, _) in self.unreadable.extract_if(.., is_old) {
            if fs::remove_dir_all(&path).is_ok() {
                info!(
                    "removed {}: it is unreadable, and {TOO_OLD}",
                    path.display()
                );
            }
        }
        self.trim(limits);
    }

    fn trim(&mut self, limits: &StoreLimits) {
        while let Some((key, reason)) = self.next_to_go(limits)
            && let Some(entry) = self.entries.remove(&key)
        {
            if reason != TOO_OLD {
                self.count_in_latest(&entry.stored);
            }
            let Stored {
                id, exe, repeats, ..
            } = &entry.stored;
            let place = self.directory.join(id);
            let repeats = counted(*repeats, "repeat");
            info!("removed {} ({exe}, {repeats}): {reason}", place.display());
            // It is renamed first, so that no half of it is ever seen.
            let unfinished = self.directory.join(UNFINISHED);
            let _ = fs::remove_dir_all(&unfinished);
            let moved = fs::rename(&place, &unfinished);
            if let Err(error) = moved.and_then(|()| fs::remove_dir_all(unfinished)) {
                debug!("cannot remove {}: {error}", place.display());
            }
        }
    }

    fn next_to_go(&self, limits: &StoreLimits) -> Option<(u64, &'static str)> {
        let keys_where = |test: &dyn Fn(&Stored) -> bool| {
            self.entries
                .iter()
                .filter(|(_, it)| test(&it.stored))
                .map(|(key, _)| *key)
                .collect::<Vec<_>>()
        };
        let (&oldest, first) = self.entries.first_key_value()?;
        if unix_seconds().saturating_sub(first.stored.unix_seconds) > limits.max_age.as_secs() {
            return Some((oldest, TOO_OLD));
        }
        let newest = self.list().next_back()?;
        let of_program = keys_where(&|it| (it.real_uid, &it.exe) == (newest.real_uid, &newest.exe));
        if of_program.len() > MAX_PER_PROGRAM {
            let stored = |key| &self.entries[key].stored;
            let has_twin = |key| {
                let mut others = of_program.iter().filter(|it| *it != key);
                others.any(|it| is_same_fault(stored(it), stored(key)))
            };
            // The recent entries stay, since the limit on bursts counts them.
            let is_settled =
                |key| stored(key).unix_seconds.abs_diff(newest.unix_seconds) >= BURST_SECONDS;
            let repeated = of_program[1..]
                .iter()
                .find(|key| is_settled(*key) && has_twin(*key));
            return Some((
                *repeated.unwrap_or(&of_program[1]),
                "its program has too many",
            ));
        }
        // The user who takes the most makes room, so that none can push out another's.
        let mut users: HashMap<u32, (u64, u64)> = HashMap::new();
        for entry in self.entries.values() {
            let (bytes, count) = users.entry(entry.stored.real_uid).or_default();
            (*bytes, *count) = (*bytes + entry.bytes, *count + 1);
        }
        let is_too_large = users.values().map(|(bytes, _)| bytes).sum::<u64>() > limits.max_size;
        let (&greediest, _) = users
            .iter()
            .max_by_key(|(_, (bytes, count))| if is_too_large { bytes } else { count })?;
        let reason = match is_too_large {
            true => "the store has reached `store.max_size`",
            false => "the store has too many",
        };
        (is_too_large || self.entries.len() > MAX_ENTRIES)
            .then(|| (keys_where(&|it| it.real_uid == greediest)[0], reason))
    }
}

/// Entries with different readers never count for each other.
fn is_same_fault(a: &Stored, b: &Stored) -> bool {
    (a.uid, a.real_uid, &a.exe, &a.signature) == (b.uid, b.real_uid, &b.exe, &b.signature)
}

#[cfg(test)]
mod tests;
