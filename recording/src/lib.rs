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
mod fingerprint;
mod interner;
mod join;
mod kept_crashes;
mod key;
mod lane;
mod layout;
mod listing;
mod listing_index;
mod listing_store;
mod merge;
mod pairing;
mod record;
mod recording;
mod state;
mod store;
mod sync;
mod totals;

pub use compact_zone::CompactZoneEvent;
pub use crash::*;
pub use cursor::{Batch, Cursor, Next, Origin, VANISHED_LANES};
pub use dictionary::*;
pub use error::Error;
pub use event::*;
pub use interner::Hold;
pub use join::{JoinInput, join};
pub use kept_crashes::{MAX_CRASH_BYTES, MAX_CRASHES};
pub use key::Key;
pub use lane::{Lane, MAX_EVENT_BYTES};
pub use layout::{FORMAT_VERSION, MIN_FILE_SIZE};
pub use listing::{Listing, ListingBuilder, MAX_LISTING_CODE, SourceFile};
pub use merge::{MergedCursor, Status};
pub use pairing::{BegunZone, PairedZone, ZonePairer};
pub use recording::Recording;
pub use state::*;
pub use totals::{FaultTotal, MAX_FAULT_KINDS, Totals};

use sync::{lock, wait_while};
