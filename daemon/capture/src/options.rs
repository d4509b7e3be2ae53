//! The choices that make a capture a profile, a snapshot or the crash monitor.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracyd_common::options::{ClientMode, FrameAt, ZoneAt};
use tracyd_program::Target;
use tracyd_recording::{CrashId, Time};
use tracyd_sys::user::Owner;

use crate::crash::identity::Identity;

/// How a capture behaves. The choices are independent, but the probes must be loaded to match.
#[derive(Default)]
pub struct CaptureOptions {
    pub scope: Scope,
    pub sampling: Sampling,
    pub opening: Opening,
    /// Sleeps for this long or until the probes report something urgent, in place of polling the rings.
    pub max_sleep: Option<Duration>,
    /// Set if the only task is a child that is held before its exec. It is the name of the program
    /// to run.
    pub held: Option<String>,
    /// The user with whose rights source files are read. Without one, no source or code is kept.
    pub owner: Option<Owner>,
    /// Without these, there are no zones or frames but a Tracy client's.
    pub uprobes: Option<UprobeOptions>,
    /// Keeps an interpreter's native frames in the stacks that have script frames.
    pub shows_interpreter_frames: bool,
    pub on_program: Option<OnProgram>,
    pub on_exec: Option<OnExec>,
    pub on_crash: Option<OnCrash>,
}

impl CaptureOptions {
    /// The time between two rounds of the work that no record prompts, and between two points of a plot of usage.
    /// The kernel's counts of CPU time advance in steps of up to 4 ms.
    pub(crate) fn upkeep_interval(&self) -> Time {
        match (self.max_sleep, self.sampling) {
            (Some(_), Sampling::Profile { .. }) => 1_000_000_000,
            _ => 100_000_000,
        }
    }
}

/// The functions that give zones and frames.
pub struct UprobeOptions {
    pub zone_at: Vec<ZoneAt>,
    pub frame_at: FrameAt,
    /// The files that the held child will map at its start, as far as they are known.
    pub program_files: Vec<PathBuf>,
    /// Whether a Tracy client's frames are to be expected.
    pub client: ClientMode,
}

/// Which of the processes that the probes report are captured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Scope {
    /// One process, without its descendants.
    Process(u32),
    /// The followed processes and their descendants, all of which the session's user may see.
    #[default]
    Descendants,
    /// Every process on the host, for a user who may see them all.
    Host,
    /// Every process on the host. Each crash is reported to the user of its process.
    HostByUser,
}

/// When the files of a process are opened. Those of one that crashes always are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Opening {
    #[default]
    AtOnce,
    /// Once the process has lasted a while. Nothing of them is kept for longer than needed.
    WhenLasting,
    /// At its first stack. Past a budget, they are closed again until the next.
    WhenSampled,
}

/// What the samples are for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sampling {
    /// There are no samples and no context switches.
    #[default]
    Off,
    /// Samples catch the running threads of a snapshot, and have no kernel frames.
    Snapshot,
    /// Samples make a profile, with kernel frames and with the names that JIT code had at the time.
    /// If `period_ns`, the requested period, is set, the rate adapts to the kernel's limit.
    Profile { period_ns: Option<u64> },
}

/// A callback for each program that starts. It is called again with `true` when a thread's name
/// shows a Tracy client. It must not block.
pub type OnProgram = Box<dyn Fn(Arc<dyn Target>, bool) + Send + Sync>;

/// A callback for the id of each process that has executed a program. It may block.
pub type OnExec = Arc<dyn Fn(u32) + Send + Sync>;

/// A callback for each crash as it enters the recording. It must not block.
pub type OnCrash = Box<dyn Fn(CrashId, Identity) + Send>;
