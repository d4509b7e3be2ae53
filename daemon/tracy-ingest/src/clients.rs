//! A session's handle on its Tracy clients.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use tracing::debug;
use tracyd_common::notifier::Notifier;
use tracyd_common::options::ClientMode;
use tracyd_program::Target;
use tracyd_recording::Recording;

use crate::context::{ClientContext, Policy};
use crate::discovery::Discovery;

/// The Tracy clients of one session.
pub struct Clients {
    context: Arc<ClientContext>,
    discovery: Mutex<Option<DiscoveryThread>>,
}

struct DiscoveryThread {
    targets: Sender<Arc<dyn Target>>,
    thread: JoinHandle<()>,
}

impl Clients {
    pub fn new(recording: Recording, policy: Policy, notices: Arc<dyn Notifier>) -> Self {
        let context = Arc::new(ClientContext::new(recording, policy, notices));
        let running = (policy.mode != ClientMode::Off).then(|| {
            let (context, (targets, receiver)) = (context.clone(), mpsc::channel());
            let thread = thread::spawn(|| Discovery::run(context, receiver));
            DiscoveryThread { targets, thread }
        });
        let discovery = Mutex::new(running);
        Self { context, discovery }
    }

    /// Starts to look for a client in a process that has a thread named
    /// [`tracyd_program::PROFILER_THREAD`], or under [`ClientMode::On`] in any process. It never
    /// blocks, and a repeat does no harm.
    pub fn candidate(&self, target: Arc<dyn Target>) {
        if let Some(running) = &*self
            .discovery
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
        {
            self.context.expected.fetch_add(1, Ordering::Relaxed);
            debug!(
                "looking for a Tracy client in {} ({})",
                target.name(),
                target.pid()
            );
            let _ = running.targets.send(target);
        } else {
            debug!(
                "leaving the Tracy client of process {} alone, since clients are off or the session has ended",
                target.pid()
            );
        }
    }

    /// The number of candidates, less those that are known to give no events.
    pub fn expected(&self) -> Arc<AtomicUsize> {
        self.context.expected.clone()
    }

    /// Reads every client's events up to now, and disconnects.
    pub fn finish(&self) {
        let running = (self
            .discovery
            .lock()
            .unwrap_or_else(PoisonError::into_inner))
        .take();
        if let Some(DiscoveryThread { targets, thread }) = running {
            drop(targets);
            let _ = thread.join();
        }
        self.context.finish();
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.finish();
    }
}
