//! Records crashes, which outlive the chunks that they came in.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashSet;

use crate::codec::MAX_LIST_LEN;
use crate::interner::{Entries, Entry, Key, Kind};
use crate::*;

/// Bounds the crashes that a session keeps. Past it, routine deaths make room first and then the
/// oldest crashes, which count only in [`Totals::crashes`].
pub const MAX_CRASHES: usize = 1000;
/// Bounds the memory of the kept crashes and their stacks, as [`MAX_CRASHES`] does their number.
/// The latest is kept at any size.
pub const MAX_CRASH_BYTES: u64 = 64 << 20;

#[derive(Clone)]
struct Kept {
    key: Key,
    bytes: u64,
    is_routine: bool,
    _hold: Arc<Hold>,
}

/// The crashes that a recording keeps, oldest first.
#[derive(Clone, Default)]
pub(crate) struct KeptCrashes {
    crashes: VecDeque<Kept>,
    bytes: u64,
}

impl KeptCrashes {
    pub fn keys(&self) -> impl DoubleEndedIterator<Item = Key> {
        self.crashes.iter().map(|kept| kept.key)
    }

    pub fn latest(&self) -> Option<Key> {
        self.keys().next_back()
    }

    fn push(&mut self, kept: Kept) {
        self.bytes += kept.bytes;
        self.crashes.push_back(kept);
        while self.crashes.len() > MAX_CRASHES
            || (self.bytes > MAX_CRASH_BYTES && self.crashes.len() > 1)
        {
            // A script's pipelines must not push out a real crash.
            let mut earlier = self.crashes.range(..self.crashes.len() - 1);
            let index = earlier.position(|it| it.is_routine).unwrap_or(0);
            self.bytes -= self.crashes.remove(index).map_or(0, |it| it.bytes);
        }
    }
}

impl Crash {
    pub(crate) fn parts(&self, mut visit: impl FnMut(Key)) {
        visit(self.process.into());
        for thread in &self.threads {
            visit(thread.thread.into());
            let stack = thread.stack.ok().map(Key::from);
            let owner = thread.waits_for.and_then(|wait| wait.owner).map(Key::from);
            stack.into_iter().chain(owner).for_each(&mut visit);
        }
        (self.modules.iter()).for_each(|&(module, _)| visit(module.into()));
    }

    pub(crate) fn bytes(&self) -> usize {
        let killer = match &self.killer {
            Some(Killer::Process { name, .. }) => name.len(),
            _ => 0,
        };
        let names: usize = self.registers.iter().map(|(name, _)| name.len()).sum();
        let lists = size_of_val(&*self.registers)
            + size_of_val(&*self.threads)
            + size_of_val(&*self.modules);
        size_of::<Self>() + killer + names + lists
    }
}

/// Returns the size of a crash and of the entries that it names.
fn weigh(entries: &Entries, crash: Key) -> u64 {
    let mut keys = HashSet::from_iter([crash]);
    if let Some(entry) = entries.get(crash) {
        entry.parts(|part| _ = keys.insert(part));
    }
    let found = keys.into_iter().filter_map(|key| entries.get(key));
    found.map(Entry::bytes).sum()
}

impl Lane {
    /// Puts a crash on the timeline and among [`Recording::crashes`], for readers to see at once.
    /// The ids in it must be valid now, and stay so with it.
    pub fn push_crash(&mut self, mut crash: Crash) -> CrashId {
        let time = crash.time;
        if let Some(excess @ 1..) = crash.threads.len().checked_sub(MAX_LIST_LEN) {
            crash.threads.sort_by_key(|thread| !thread.crashed);
            crash.threads.truncate(MAX_LIST_LEN);
            let text = &format!("a crash lists {MAX_LIST_LEN} threads, and leaves out {excess}");
            self.push(&Event::Note { time, text });
        }
        if let Some(excess @ 1..) = crash.modules.len().checked_sub(MAX_LIST_LEN) {
            crash.modules.truncate(MAX_LIST_LEN);
            let text = &format!("a crash lists {MAX_LIST_LEN} modules, and leaves out {excess}");
            self.push(&Event::Note { time, text });
        }
        let recording = self.recording().clone();
        let entry = Entry::Crash(Arc::new(crash));
        let kept = recording.hold_crash(|entries| entries.insert(entry));
        let crash = CrashId(kept.key.id);
        recording.store().crashes.push(kept.clone());
        self.push(&Event::Crash { time, crash });
        self.publish();
        crash
    }
}

impl Recording {
    /// Returns up to [`MAX_CRASHES`] crashes, oldest first, also when the history around them has
    /// gone.
    pub fn crashes(&self) -> Vec<Arc<Crash>> {
        let crash = |id| self.crash(id);
        self.crash_ids().into_iter().filter_map(crash).collect()
    }

    /// Returns the ids of [`crashes`](Self::crashes). Ids rise from one crash to the next.
    pub fn crash_ids(&self) -> Vec<CrashId> {
        let store = self.store();
        store.crashes.keys().map(|key| CrashId(key.id)).collect()
    }

    /// Takes it out of [`crashes`](Self::crashes), so that it lasts no longer than its history.
    pub fn forget_crash(&self, id: CrashId) {
        let kept = &mut self.store().crashes;
        let index = kept.crashes.iter().rposition(|it| it.key == id.into());
        let forgotten = index.and_then(|index| kept.crashes.remove(index));
        kept.bytes -= forgotten.map_or(0, |it| it.bytes);
    }

    pub(crate) fn keep_loaded_crashes(&self) {
        let mut keys = self.shared.interner.lock().keys();
        keys.retain(|key| key.kind == Kind::Crash);
        keys.sort_unstable();
        for key in keys {
            let kept = self.hold_crash(|_| key);
            self.store().crashes.push(kept);
        }
    }

    fn hold_crash(&self, find: impl FnOnce(&mut Entries) -> Key) -> Kept {
        let hold = self.empty_hold();
        let mut entries = self.shared.interner.lock();
        let key = find(&mut entries);
        hold.add_locked(&mut entries, [key]);
        Kept {
            key,
            bytes: weigh(&entries, key),
            is_routine: matches!(entries.get(key), Some(Entry::Crash(it)) if it.is_routine()),
            _hold: Arc::new(hold),
        }
    }
}
