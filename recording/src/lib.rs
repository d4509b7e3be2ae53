//! The event model, its store and its file format.
//!
//! Sources append [`Event`]s to a [`Recording`], each through a [`Lane`] of its own. Viewers and
//! reports read them through [`Cursor`]s. A reader never slows a source: one that falls behind the
//! buffer is told how much it missed.

mod block;
mod chunk;
mod chunk_buffer;
mod codec;
mod compact_zone;
mod crash;
mod crash_zones;
mod crashes;
mod cursor;
mod dictionary;
mod entry;
mod envelope;
mod error;
mod event;
mod event_codec;
mod file;
mod interner;
mod kept_crashes;
mod key;
mod lane;
mod layout;
mod listing;
mod listing_index;
mod listing_store;
mod pairing;
mod record;
mod recording;
mod state;
mod store;
mod totals;

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use compact_zone::CompactZoneEvent;
pub use crash::*;
pub use cursor::{Batch, Cursor, Next, Origin, VANISHED_LANES};
pub use dictionary::*;
pub use error::Error;
pub use event::*;
pub use interner::Hold;
pub use kept_crashes::{MAX_CRASH_BYTES, MAX_CRASHES};
pub use key::Key;
pub use lane::{Lane, MAX_EVENT_BYTES};
pub use layout::{FORMAT_VERSION, MIN_FILE_SIZE};
pub use listing::{Listing, ListingBuilder, MAX_LISTING_CODE, SourceFile};
pub use pairing::{BegunZone, PairedZone, ZonePairer};
pub use recording::Recording;
pub use state::*;
pub use totals::{FaultTotal, MAX_FAULT_KINDS, Totals};

/// A panic in one source or reader must not keep the file from being closed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait_while<'a, T>(
    signal: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout: Duration,
    condition: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    let waited = signal.wait_timeout_while(guard, timeout, condition);
    waited.unwrap_or_else(PoisonError::into_inner).0
}
