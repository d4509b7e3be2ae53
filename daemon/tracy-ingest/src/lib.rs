//! Toward a program's own Tracy client, tracyd is a Tracy server.
//!
//! [`Clients`] finds each client's port and connects. From there, bytes pass through [`ingest`],
//! which resolves names and times, and through the validator into a lane of the recording.

pub mod clock;
mod connection;
mod consent;
pub mod decode;
mod discovery;
pub mod exit_helper;
mod find_port;
mod handshake;
mod memory;
mod process;
mod relay;
mod signals;
mod validate;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard};
use std::thread::{self, JoinHandle};

use tracyd_common::notifier::Notifier;
use tracyd_common::options::ClientMode;
use tracyd_program::Target;
use tracyd_recording::{Event, Recording, Source, Time};
use tracyd_sys::allocator;

pub use self::exit_helper::ExitHelper;
pub use self::relay::Relay;

/// Further notices go only into the recording.
const MAX_SHOWN_NOTICES: usize = 20;

const TIDY_INTERVAL_NS: Time = 2_000_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: ClientMode,
    /// tracyd started the program, as `run` does, and did not attach to it.
    pub launched: bool,
}

/// What `run` adds to the program's environment. Clients wait for a server at their exit only if
/// there is an exit helper to release them.
pub fn environment(exit_helper: Option<&ExitHelper>) -> Vec<(&'static str, String)> {
    let mut switches = vec![
        "TRACY_ONLY_LOCALHOST",
        "TRACY_ONLY_IPV4",
        "TRACY_NO_SYS_TRACE",
        // Tracy 0.10 lacks the switch above.
        "TRACY_NO_SAMPLING",
        "TRACY_NO_SAMPLE_RETIREMENT",
        "TRACY_NO_SAMPLE_CACHE",
        "TRACY_NO_SAMPLE_BRANCH",
        "TRACY_NO_CONTEXT_SWITCH",
        "TRACY_NO_VSYNC_CAPTURE",
    ];
    switches.extend(exit_helper.map(|_| "TRACY_NO_EXIT"));
    let switches = switches.into_iter().map(|name| (name, "1".to_owned()));
    switches.chain(exit_helper.map(ExitHelper::mark)).collect()
}

/// The Tracy clients of one session.
pub struct Clients {
    shared: Arc<Shared>,
    discovery: Mutex<Option<DiscoveryThread>>,
    has_candidates: AtomicBool,
}

struct DiscoveryThread {
    targets: Sender<Arc<dyn Target>>,
    thread: JoinHandle<()>,
}

impl Clients {
    pub fn new(recording: Recording, policy: Policy, notices: Arc<dyn Notifier>) -> Self {
        let shared = Arc::new(Shared {
            recording,
            policy,
            notices,
            told: Mutex::new(0),
            next_tidy: Mutex::new(0),
            end: OnceLock::new(),
            busy: RwLock::new(()),
        });
        let running = (policy.mode != ClientMode::Off).then(|| {
            let (shared, (targets, receiver)) = (shared.clone(), mpsc::channel());
            let thread = thread::spawn(|| discovery::Discovery::run(shared, receiver));
            DiscoveryThread { targets, thread }
        });
        let discovery = Mutex::new(running);
        Self {
            shared,
            discovery,
            has_candidates: AtomicBool::new(false),
        }
    }

    /// Takes a process that has a thread named [`tracyd_program::PROFILER_THREAD`], or under [`ClientMode::On`] any
    /// process. It never blocks, and a repeat does no harm.
    pub fn candidate(&self, target: Arc<dyn Target>) {
        if let Some(running) = &*self
            .discovery
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
        {
            self.has_candidates.store(true, Ordering::Relaxed);
            let _ = running.targets.send(target);
        }
    }

    pub fn has_candidates(&self) -> bool {
        self.has_candidates.load(Ordering::Relaxed)
    }

    /// Drains every client up to now, and lets it go.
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
        self.shared.end.get_or_init(tracyd_sys::now);
        drop(self.shared.busy.write());
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.finish();
    }
}

struct Shared {
    recording: Recording,
    policy: Policy,
    notices: Arc<dyn Notifier>,
    told: Mutex<usize>,
    next_tidy: Mutex<Time>,
    end: OnceLock<Time>,
    /// Each connection holds it for reading, and the session's end waits for them all.
    busy: RwLock<()>,
}

impl Shared {
    /// When the session ended, once it has.
    fn end(&self) -> Option<Time> {
        self.end.get().copied()
    }

    /// The allocator keeps what one client's chunks have left for that client's thread, so a full
    /// buffer that passes from client to client would outgrow its budget.
    fn tidy(&self, now: Time) {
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
    fn enter(&self) -> Option<RwLockReadGuard<'_, ()>> {
        self.busy.read().ok().filter(|_| self.end().is_none())
    }

    /// Tells whoever opens the recording. Returns the whole line.
    fn note(&self, target: &dyn Target, text: &str) -> String {
        let line = format!("{} ({}): {text}", target.name(), target.pid());
        let (time, text) = (tracyd_sys::now(), &line);
        (self.recording.lane(Source::Daemon)).push(&Event::Note { time, text });
        line
    }

    /// Tells the user now, and whoever opens the recording later.
    fn tell(&self, target: &dyn Target, text: &str) {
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
