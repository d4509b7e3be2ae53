//! How the other threads reach the rule engine's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

const RELOAD_TIMEOUT: Duration = Duration::from_secs(20);

/// A message to the rule engine.
pub enum RuleInput {
    /// The configuration has changed. The sender is dropped once it is in force.
    Reload(mpsc::Sender<()>),
    Exec {
        pid: u32,
    },
    Stop,
}

/// The other threads' handle on the rule engine.
pub struct RuleHandle {
    inbox: mpsc::SyncSender<RuleInput>,
    is_watching: AtomicBool,
    needs_scan: AtomicBool,
}

impl RuleHandle {
    pub fn new() -> (Self, mpsc::Receiver<RuleInput>) {
        let (inbox, inputs) = mpsc::sync_channel(4096);
        (
            Self {
                inbox,
                is_watching: false.into(),
                needs_scan: false.into(),
            },
            inputs,
        )
    }

    pub fn is_watching(&self) -> bool {
        self.is_watching.load(Ordering::Relaxed)
    }

    /// Returns when the service's configuration is in force, or at the latest before systemd would
    /// time out.
    pub fn reload(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.inbox.send(RuleInput::Reload(done));
        let _ = wait.recv_timeout(RELOAD_TIMEOUT);
    }

    pub fn set_watching(&self, is_watching: bool) {
        self.is_watching.store(is_watching, Ordering::Relaxed);
    }

    /// Reports an exec without blocking. If the inbox is full, a scan finds the process.
    pub fn report_exec(&self, pid: u32) {
        if self.inbox.try_send(RuleInput::Exec { pid }).is_err() {
            self.request_scan();
        }
    }

    /// Has the next review match every process against the rules.
    pub fn request_scan(&self) {
        self.needs_scan.store(true, Ordering::Relaxed);
    }

    pub fn take_scan_request(&self) -> bool {
        self.needs_scan.swap(false, Ordering::Relaxed)
    }

    pub fn stop(&self) {
        let _ = self.inbox.send(RuleInput::Stop);
    }
}
