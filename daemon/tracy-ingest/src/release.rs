//! Releases Tracy clients that wait for a server at their program's exit.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use tracing::debug;
use tracyd_program::ProcessAccess;
use tracyd_sys::netlink;
use tracyd_sys::network::SocketKind;

use crate::find_port::{self, Listener, Search};
use crate::handshake::{self, Refusal};
use crate::local_process::LocalProcess;
use crate::process::{self, ClientThreads};

/// A client may wait this long at its exit for the session to connect, as with the preloaded
/// library.
const STRANDED_AFTER: Duration = Duration::from_secs(5);

/// One client may keep the others waiting for this long.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Lists the clients' listeners, unless the process's threads show that it is still running.
fn waiting_at_exit(access: &dyn ProcessAccess, threads: ClientThreads) -> Vec<Listener> {
    if threads.symbol_workers >= threads.profilers {
        return Vec::new();
    }
    let own = find_port::own(access).unwrap_or_default();
    find_port::plausible(own, Search::StockOnAnyPort, find_port::chosen_port(access))
}

/// The record of the attempts to release one process's clients.
#[derive(Default)]
pub struct ClientReleaser {
    suspected: HashSet<u64>,
    /// The time at which each listener was last released, by inode.
    released: HashMap<u64, Instant>,
    used_up: HashSet<u64>,
    unserved_since: Option<Instant>,
}

impl ClientReleaser {
    /// Releases a client that has waited too long while the session runs. A session cannot reach
    /// every client, such as one of a process that it no longer follows.
    pub fn release_if_stranded(&mut self, local: &LocalProcess) {
        let threads = ClientThreads::of(local).unwrap_or_default();
        let is_unserved = threads.image_workers < threads.profilers
            && (waiting_at_exit(local, threads).iter()).any(|it| !local.is_connected(it.address));
        self.unserved_since = is_unserved.then(|| self.unserved_since.unwrap_or_else(Instant::now));
        if self
            .unserved_since
            .is_some_and(|it| it.elapsed() > STRANDED_AFTER)
        {
            self.release_if_waiting(local);
        }
    }

    /// Releases one waiting client. An on-demand client waits anew after each connection, so it may
    /// need several calls.
    ///
    /// Nothing shows which of a process's clients waits, so they take turns, one at each call. A
    /// client must not begin its exit just after a connection: see docs/reference/clients.md.
    pub fn release_if_waiting(&mut self, access: &dyn ProcessAccess) {
        let threads = ClientThreads::of(access).unwrap_or_default();
        let may_be_running = threads.image_workers >= threads.profilers;
        let mut listeners = waiting_at_exit(access, threads);
        listeners.sort_by_key(|listener| self.released.get(&listener.inode));
        for listener in listeners {
            // A client that is starting may not have named its symbol worker yet.
            // One with the preloaded library may be about to stop waiting by itself.
            if (may_be_running || process::has_preload(access))
                && self.suspected.insert(listener.inode)
            {
                continue;
            }
            // A crash freezes the image worker, so it does not prove that the program runs.
            let spared = may_be_running && self.released.contains_key(&listener.inode);
            if spared || self.used_up.contains(&listener.inode) {
                continue;
            }
            let start = Instant::now();
            let keep_waiting = &mut || start.elapsed() < RELEASE_TIMEOUT;
            let outcome = handshake::release(access, listener.address, keep_waiting);
            debug!(
                ?outcome,
                "tried to release the client at {}", listener.address
            );
            match outcome {
                Ok(()) => {
                    self.released.insert(listener.inode, start);
                    return;
                }
                // On a busy machine, a client may hang up before it has been greeted.
                Err(Refusal::Io(_) | Refusal::NotTracy) => {}
                Err(_) => _ = self.used_up.insert(listener.inode),
            }
        }
    }
}

/// Brings loopback up where it is down, as in a bare sandbox. Nothing else could end a client's wait.
pub fn make_reachable(local: &LocalProcess) {
    let is_unreachable = |listener: &Listener| {
        let probe = local.connect(listener.address);
        probe.is_err_and(|error| error.kind() == io::ErrorKind::NetworkUnreachable)
    };
    let threads = ClientThreads::of(local).unwrap_or_default();
    if waiting_at_exit(local, threads).iter().any(is_unreachable) {
        // Without the right to do so, the session's notice is all that is left.
        let outcome = local
            .socket(SocketKind::Route)
            .and_then(netlink::raise_loopback);
        debug!(
            ?outcome,
            "tried to bring loopback up for a client that waits"
        );
    }
}
