//! Recordings made by hand, and a strict viewer joined to them in memory.

mod constants;
mod crashes;
mod events;
mod every_kind;
mod recording;
mod watcher;

pub use constants::*;
pub use crashes::*;
pub use events::*;
pub use every_kind::*;
pub use recording::*;
pub use watcher::*;
