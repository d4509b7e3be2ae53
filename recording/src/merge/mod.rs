//! Reads the zones of all lanes on one thread in the order of their times.

mod cursor;
mod nesting;
mod output;
mod progress;
mod queue;
mod splicer;
mod zone_event;

pub use cursor::{MergedCursor, Status};
