//! What the threads that serve one session's clients have in common.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use tracing::debug;
use tracyd_common::notifier::Notifier;
use tracyd_common::options::ClientMode;
use tracyd_program::Target;
use tracyd_recording::{Recording, Time};
use tracyd_sys::allocator;

/// Many clients must not flood the terminal, so further notices go only into the recording.
const MAX_SHOWN_NOTICES: usize = 20;

const TIDY_INTERVAL_NS: Time = 2_000_000_000;

/// The facts that decide whether a session connects to a client.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: ClientMode,
    /// Whether tracyd started the program, as `run` does, and did not attach to it.
    pub launched: bool,
}

/// The recording, the notifier and the end of the session that clients belong to.
pub struct ClientContext {
    pub recording: Recording,
    pub policy: Policy,
    pub notices: Arc<dyn Notifier>,
    pub expected: Arc<AtomicUsize>,
    told: Mutex<usize>,
    next_tidy: Mutex<Time>,
    end: OnceLock<Time>,
    /// Each connection holds it for reading, and the session's end waits for them all.
    busy: RwLock<()>,
}

impl ClientContext {
    pub fn new(recording: Recording, policy: Policy, notices: Arc<dyn Notifier>) -> Self {
        Self {
            recording,
            policy,
            notices,
            expected: Arc::default(),
            told: Mutex::new(0),
            next_tidy: Mutex::new(0),
            end: OnceLock::new(),
            busy: RwLock::new(()),
        }
    }

    /// Notes that a client will give no events, so that no viewer waits for them.
    pub fn expect_one_less(&self) {
        // One process may have several clients, so the count may be 0 already.
        let _ = (self.expected)
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| it.checked_sub(1));
    }

    /// Ends the session, and waits until every connection has let its client go.
    pub fn finish(&self) {
        self.end.get_or_init(tracyd_sys::now);
        drop(self.busy.write());
    }

    /// Returns the time at which the session ended, once it has.
    pub fn end(&self) -> Option<Time> {
        self.end.get().copied()
    }

    /// Returns free memory to the kernel now and then. The allocator keeps the memory of a client's
    /// evicted chunks for that client's thread, so a full buffer would outgrow its budget as
    /// clients take turns.
    pub fn tidy(&self, now: Time) {
        if let Ok(mut next) = self.next_tidy.try_lock()
            && now >= *next
        {
            *next = now + TIDY_INTERVAL_NS;
            if self.recording.has_dropped_history() {
                allocator::return_free_memory();
            }
        }
    }

    /// Registers a connection for as long as the guard is held. Returns `None` if the session has
    /// ended.
    pub fn enter(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.busy.read().ok().filter(|_| self.end().is_none())
    }

    /// Writes a note into the recording, and returns its whole text.
    pub fn note(&self, target: &dyn Target, text: &str) -> String {
        let line = format!("{} ({}): {text}", target.name(), target.pid());
        debug!("{line}");
        self.recording.note(tracyd_sys::now(), &line);
        line
    }

    /// Tells the user, and writes the same into the recording.
    pub fn tell(&self, target: &dyn Target, text: &str) {
        let text = &self.note(target, text);
        let mut told = self.told.lock().unwrap_or_else(PoisonError::into_inner);
        *told += 1;
        if *told <= MAX_SHOWN_NOTICES {
            self.notices.tell(text);
        } else if *told == MAX_SHOWN_NOTICES + 1 {
            (self.notices).tell("further notices about Tracy clients are only in the recording");
        }
    }
}
