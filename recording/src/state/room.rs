//! Accounts for the memory that a lane's state takes.

/// Bounds the memory of what one lane has open, counted as 64 bytes for each thing plus its text.
/// An event that would open more is refused, and counted as lost.
pub const MAX_STATE_BYTES: usize = 32 << 20;

pub(super) const ITEM_BYTES: usize = 64;

/// The share of [`MAX_STATE_BYTES`] that is in use.
#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub used: usize,
}

impl Room {
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Option<()> {
        self.exchange(0, bytes)
    }

    #[inline]
    pub fn give_back(&mut self, bytes: usize) {
        self.used -= bytes;
    }

    #[inline]
    pub fn exchange(&mut self, old: usize, new: usize) -> Option<()> {
        let used = self.used - old + new;
        (used <= MAX_STATE_BYTES).then(|| self.used = used)
    }

    pub fn rename(&mut self, slot: &mut Option<Box<str>>, name: &str) -> Option<()> {
        self.exchange(name_len(slot), name.len())?;
        *slot = Some(name.into());
        Some(())
    }
}

#[inline]
pub(super) fn name_len(name: &Option<Box<str>>) -> usize {
    name.as_deref().map_or(0, str::len)
}
