//! The event model, its store and its file format.

mod dictionary;
mod event;

pub use dictionary::*;
pub use event::*;
