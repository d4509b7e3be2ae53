//! The list of the latest crashes, within its limits.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Hold;
use crate::key::Key;

/// Bounds the crashes that a session keeps. Past it, routine deaths make room first and then the
/// oldest crashes, which count only in [`Totals::crashes`].
pub const MAX_CRASHES: usize = 1000;

/// Bounds the memory of the kept crashes and their stacks, as [`MAX_CRASHES`] does their number.
/// The latest is kept at any size.
pub const MAX_CRASH_BYTES: u64 = 64 << 20;

/// One crash, with a hold on the entries that it names.
#[derive(Clone)]
pub(crate) struct KeptCrash {
    pub key: Key,
    pub bytes: u64,
    pub is_routine: bool,
    pub _hold: Arc<Hold>,
}

/// The crashes that a recording keeps, oldest first.
#[derive(Clone, Default)]
pub(crate) struct KeptCrashes {
    crashes: VecDeque<KeptCrash>,
    bytes: u64,
}

impl KeptCrashes {
    pub fn keys(&self) -> impl DoubleEndedIterator<Item = Key> {
        self.crashes.iter().map(|kept| kept.key)
    }

    pub fn latest(&self) -> Option<Key> {
        self.keys().next_back()
    }

    pub fn remove(&mut self, key: Key) {
        let index = self.crashes.iter().rposition(|it| it.key == key);
        let removed = index.and_then(|index| self.crashes.remove(index));
        self.bytes -= removed.map_or(0, |it| it.bytes);
    }

    pub fn grow(&mut self, key: Key, bytes: u64) {
        if let Some(kept) = self.crashes.iter_mut().rfind(|it| it.key == key) {
            kept.bytes += bytes;
            self.bytes += bytes;
        }
    }

    pub fn push(&mut self, kept: KeptCrash) {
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
