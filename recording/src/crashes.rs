//! Records crashes, which outlive the chunks that they came in.

use std::sync::Arc;

use foldhash::HashSet;

use crate::codec::MAX_LIST_LEN;
use crate::entry::Entry;
use crate::interner::Entries;
use crate::kept_crashes::KeptCrash;
use crate::key::{EntryKind, Key};
use crate::{Crash, CrashId, Event, FrameVariables, Lane, Recording};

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

    /// Completes a crash whose details are pending.
    pub fn set_crash_variables(&self, id: CrashId, variables: Vec<FrameVariables>) {
        let mut added = 0;
        self.shared.interner.lock().update(id.into(), |entry| {
            if let Entry::Crash(crash) = entry {
                let details = &mut Arc::make_mut(crash).details;
                let before = details.bytes();
                (details.variables, details.is_pending) = (variables, false);
                added = details.bytes().saturating_sub(before);
            }
        });
        self.store().crashes.grow(id.into(), added as u64);
    }

    /// Takes it out of [`crashes`](Self::crashes), so that it lasts no longer than its history.
    pub fn forget_crash(&self, id: CrashId) {
        self.store().crashes.remove(id.into());
    }

    pub(crate) fn keep_loaded_crashes(&self) {
        let mut keys = self.shared.interner.lock().keys();
        keys.retain(|key| key.kind == EntryKind::Crash);
        keys.sort_unstable();
        for key in keys {
            let kept = self.hold_crash(|_| key);
            self.store().crashes.push(kept);
        }
    }

    fn hold_crash(&self, find: impl FnOnce(&mut Entries) -> Key) -> KeptCrash {
        let hold = self.empty_hold();
        let mut entries = self.shared.interner.lock();
        let key = find(&mut entries);
        hold.add_locked(&mut entries, [key]);
        KeptCrash {
            key,
            bytes: weigh(&entries, key),
            is_routine: matches!(entries.get(key), Some(Entry::Crash(it)) if it.is_routine()),
            _hold: Arc::new(hold),
        }
    }
}
