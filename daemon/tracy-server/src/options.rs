//! The settings of a server.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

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
    /// How many programs may have a Tracy client, with events from before the session.
    pub awaited_clients: Arc<AtomicUsize>,
}
