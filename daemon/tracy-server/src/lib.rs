//! The viewer port: toward a Tracy viewer, tracyd is a client whose program is a recording.
//!
//! Each viewer has a thread, a cursor and a [`Stream`] of its own, so none can slow the session or
//! another viewer.

mod connection;
mod discovery;
mod handshake;
mod server;
mod stream;

use std::sync::Arc;

pub use self::server::{MAX_VIEWERS, Server};
pub use self::stream::{Stream, UnknownQuery};

/// Reads a source file with the rights of the session's owner. It gets only paths that the
/// recording names, and may block: that holds up one viewer.
pub type Sources = Arc<dyn Fn(&str) -> Option<Vec<u8>> + Send + Sync>;

/// The options say who may view a session, and how the server reaches files and the user.
#[derive(Clone)]
pub struct Options {
    /// Whether a user of this machine may view the session. Peers on other machines have no user,
    /// and are served if the listener lets them reach it.
    pub allows: Arc<dyn Fn(u32) -> bool + Send + Sync>,
    pub sources: Sources,
    /// Tells the user of a viewer that was refused, given up on, or not shown everything.
    pub notify: Arc<dyn Fn(&str) + Send + Sync>,
    /// Whether the session appears on viewers' discovery lists.
    pub announce: bool,
    /// Whether a program may have a Tracy client, with events from before the session.
    pub awaits_client: bool,
}
