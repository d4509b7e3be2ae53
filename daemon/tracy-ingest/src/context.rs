//! What the threads that serve one session's clients have in common.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use tracing::debug;
use tracyd_common::notifier::Notifier;
use tracyd_common::options::ClientMode;
use tracyd_program::Target;
use tracyd_recording::{Event, Recording, Source, Time};
use tracyd_sys::allocator;

/// Further notices go only into the recording.
const MAX_SHOWN_NOTICES: usize = 20;

const TIDY_INTERVAL_NS: Time = 2_000_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: ClientMode,
    /// tracyd started the program, as `run` does, and did not attach to it.
    pub launched: bool,
}

pub struct ClientContext {
    pub recording: Recording,
    pub policy: Policy,
    pub notices: Arc<dyn Notifier>,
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
            told: Mutex::new(0),
            next_tidy: Mutex::new(0),
            end: OnceLock::new(),
            busy: RwLock::new(()),
        }
    }

    /// Ends the session, and waits until every connection has let its client go.
    pub fn finish(&self) {
        self.end.get_or_init(tracyd_sys::now);
        drop(self.busy.write());
    }

    /// When the session ended, once it has.
    pub fn end(&self) -> Option<Time> {
        self.end.get().copied()
    }

    /// The allocator keeps what one client's chunks have left for that client's thread, so a full
    /// buffer that passes from client to client would outgrow its budget.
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

    /// `None` if it is too late to connect.
    pub fn enter(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.busy.read().ok().filter(|_| self.end().is_none())
    }

    /// Tells whoever opens the recording. Returns the whole line.
    pub fn note(&self, target: &dyn Target, text: &str) -> String {
        let line = format!("{} ({}): {text}", target.name(), target.pid());
        debug!("{line}");
        let (time, text) = (tracyd_sys::now(), &line);
        (self.recording.lane(Source::Daemon)).push(&Event::Note { time, text });
        line
    }

    /// Tells the user now, and whoever opens the recording later.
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
