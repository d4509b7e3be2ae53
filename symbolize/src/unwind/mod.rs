//! Turns registers and a copy of the stack into frames.
//!
//! The walk knows no architecture and no language runtime. It gets both from [`crate::arch`] and
//! [`crate::runtimes`].

mod cache;
mod evaluate;
mod rule;
mod unwinder;

pub use self::unwinder::{MAX_FRAMES, Unwinder};
