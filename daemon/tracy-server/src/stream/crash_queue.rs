//! The crashes that wait to be shown to a viewer.

use std::collections::{BTreeSet, VecDeque};

use nix::libc;
use tracyd_recording::{Crash, CrashId, Hold, Killer, MAX_CRASHES, Recording};

/// The crashes that are still to be shown to one viewer.
#[derive(Default)]
pub struct CrashQueue {
    /// These crashes wait for room in the output.
    pub due: VecDeque<(CrashId, Hold)>,
    /// The latest crashes that were ever due, so that none is shown twice.
    seen: BTreeSet<CrashId>,
    /// The severity of the crash that the viewer's dialog shows.
    pub most_severe: CrashSeverity,
}

/// The severity decides which crash gets the viewer's one dialog.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum CrashSeverity {
    /// Ctrl-C, which is not worth the viewer's dialog.
    #[default]
    Interrupted,
    /// A signal ended the process, as SIGPIPE or SIGTERM ends a child that is no longer needed.
    Ended,
    Failed,
}

impl CrashSeverity {
    pub fn of(crash: &Crash) -> Self {
        match (crash.signal, &crash.killer) {
            (libc::SIGINT, Some(Killer::Kernel)) => Self::Interrupted,
            (_, Some(Killer::OutOfMemory)) => Self::Failed,
            (libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE, _) => Self::Failed,
            (libc::SIGABRT | libc::SIGTRAP | libc::SIGSYS, _) => Self::Failed,
            _ => Self::Ended,
        }
    }
}

impl CrashQueue {
    pub fn add(&mut self, id: CrashId, recording: &Recording) {
        if self.seen.insert(id) {
            self.due.push_back((id, recording.hold(id)));
        }
        if self.seen.len() > 2 * MAX_CRASHES {
            self.seen.pop_first();
        }
    }

    /// Adds the crashes whose events left the history before this viewer read them. Returns whether
    /// any crash is due.
    pub fn catch_up(&mut self, recording: &Recording) -> bool {
        if recording.has_dropped_history() || recording.is_finished() {
            (recording.crash_ids().into_iter()).for_each(|id| self.add(id, recording));
        }
        !self.due.is_empty()
    }
}
