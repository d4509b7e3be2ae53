//! What every pass over a recording needs.

use std::time::Duration;

use tracyd_recording::{Batch, Cursor, Next};

/// Reads all that there is now. It does not wait for more of a live recording.
pub(crate) fn read_all(mut cursor: Cursor, mut visit: impl FnMut(&Batch)) {
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        visit(&batch);
    }
}

/// Adds without overflow, since a file's figures may be anything.
pub(crate) fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}
