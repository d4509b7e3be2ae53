//! A viewer that asks what Tracy's asks, and rejects whatever would fail, abort or corrupt it.
//!
//! The rules are those of `server/TracyWorker.cpp` in Tracy's source. [`StrictViewer`] has no
//! socket and no clock; [`Connection`] drives it over TCP.

/// Rejects the stream, with a formatted reason, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::viewer::Rejection(format!($($reason)+)));
        }
    };
}

mod connection;
mod context;
mod dictionary;
mod gpu;
mod locks;
mod memory;
pub mod model;
mod payloads;
mod queries;
mod rejection;
mod scheduler;
mod series;
mod strict;
#[cfg(test)]
mod tests;
mod views;
mod zones;

pub use connection::Connection;
pub use rejection::Rejection;
pub use strict::StrictViewer;
