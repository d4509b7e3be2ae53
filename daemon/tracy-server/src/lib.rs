//! The viewer port: toward a Tracy viewer, tracyd is a client whose program is a recording.
//!
//! Each viewer has a thread, a cursor and a [`Stream`] of its own, so none can slow the session or
//! another viewer.

mod connection;
mod discovery;
mod handshake;
mod options;
mod server;
mod stream;

pub use self::server::{MAX_VIEWERS, Server};
pub use self::stream::{Stream, UnknownQuery};
pub use options::{Options, Sources};
