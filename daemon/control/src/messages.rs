//! What a command and the service say to each other. `docs/reference/control.md` describes it.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use tracyd_common::options::{ClientMode, DebugOptions, FrameAt, ZoneAt};
use tracyd_common::perf_event::PerfEvent;
use tracyd_sys::credentials::Account;

use crate::otlp::{Backend, ExportCounts};

pub const DEFAULT_RATE: u32 = 1000;
/// A profile of the host's CPU time alone, at up to this rate, reads its rings only a few times a second.
const MAX_SPARSE_RATE: u32 = 100;
/// Beyond this, the timer's interrupts alone take half of a virtual machine's time. A higher rate
/// is refused.
pub const MAX_RATE: u32 = 25_000;
/// A smaller buffer, file or store could hold no useful history, and is refused.
pub const MIN_BUDGET: u64 = 1 << 20;
/// Each process that a call names takes a descriptor in the service, so a call with more is
/// refused. A unit or a cgroup may have any number.
pub const MAX_PROCESSES: usize = 1000;
/// Parsing may take 200 times as much memory, so a longer call is refused.
pub const MAX_CALL_BYTES: usize = 64 << 10;

/// A request to the service, which is the first message of a connection.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "method", content = "parameters")]
pub enum Call {
    /// Starts a session. It carries the viewers' listening socket, the exit helper's pipe if there
    /// is one, and a pidfd for each process.
    Record(Box<Job>),
    /// Takes the stacks of the process whose pidfd it carries.
    Stacks {
        #[serde(default)]
        debug: DebugOptions,
        #[serde(default)]
        interpreter_frames: bool,
    },
    Status {},
    /// Writes a session's history to the file that it carries.
    Save {
        session: u64,
        /// See [`Job::clock_error_ns`].
        #[serde(default)]
        clock_error_ns: Option<u64>,
    },
    Detach {
        session: u64,
    },
    Crashes {
        id: Option<String>,
    },
}

impl Call {
    /// Names the call for a log. Its parameters may hold secrets, such as debuginfod's headers.
    pub fn method(&self) -> &'static str {
        match self {
            Self::Record(_) => "Record",
            Self::Stacks { .. } => "Stacks",
            Self::Status {} => "Status",
            Self::Save { .. } => "Save",
            Self::Detach { .. } => "Detach",
            Self::Crashes { .. } => "Crashes",
        }
    }
}

/// The settings of one session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub selection: Selected,
    pub rate: u32,
    pub duration_ns: Option<u64>,
    pub buffer_bytes: u64,
    pub max_file_bytes: u64,
    /// Whether every file of the session gets source text and machine code.
    #[serde(default)]
    pub embed_source: bool,
    /// Whether stacks with script frames keep the interpreter's native frames too.
    #[serde(default)]
    pub interpreter_frames: bool,
    pub client: ClientMode,
    #[serde(default)]
    pub zone_at: Vec<ZoneAt>,
    #[serde(default)]
    pub frame_at: FrameAt,
    #[serde(default = "yes")]
    pub switches: bool,
    #[serde(default = "yes")]
    pub growth: bool,
    /// The perf events to sample besides CPU time.
    #[serde(default)]
    pub events: Vec<PerfEvent>,
    /// Whether the launched process gets the heap sampler.
    #[serde(default)]
    pub heap: bool,
    /// The program and the libraries that a launched process will start with, to probe them ahead.
    #[serde(default)]
    pub program_files: Vec<PathBuf>,
    /// Whether the session goes on when the caller has left.
    pub background: bool,
    #[serde(rename = "has_guardian")]
    pub has_exit_helper: bool,
    #[serde(default)]
    pub debug: DebugOptions,
    /// How far the wall clock may be off, if it is synchronized. The service may not ask the kernel.
    #[serde(default)]
    pub clock_error_ns: Option<u64>,
    /// The user who typed sudo. Only root may name one.
    pub owner: Option<Account>,
}

fn yes() -> bool {
    true
}

/// The way in which a session's processes were chosen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selected {
    /// The process is a child of the caller, and waits to run the program.
    Launched,
    /// Each process was named, so one that the caller may not profile is an error.
    Listed,
    /// They matched a name, and those that the caller may not profile are left out.
    Matched,
    /// They are treated as `Matched`, and processes that enter this cgroup later join.
    Cgroup(PathBuf),
    /// A rule chose them, so the session waits a while for more when they have gone.
    Rule,
    /// Every process and kernel thread, present and future.
    All,
}

impl Job {
    /// Whether the user has named a function to probe.
    pub fn names_functions(&self) -> bool {
        !self.zone_at.is_empty() || matches!(self.frame_at, FrameAt::Function(_))
    }

    /// Whether the session has nothing but a few samples of each CPU.
    pub fn is_sparse(&self) -> bool {
        self.selection == Selected::All
            && self.rate <= MAX_SPARSE_RATE
            && !(self.switches || self.growth)
            && self.events.is_empty()
    }

    pub fn period_ns(&self) -> u64 {
        1_000_000_000 / u64::from(self.rate)
    }
}

/// A message to a session or another worker, from its caller or from the service.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "method", content = "parameters")]
pub enum SessionCommand {
    /// Says that the start has succeeded. It carries the file to record to, if any.
    Begin {},
    /// Answers a [`Reply::Question`]. `yes` is `None` when nobody can be asked.
    Answer {
        yes: Option<bool>,
    },
    Stop {},
    /// Asks for one [`Reply::Progress`].
    Progress {},
    /// Carries the file to write the history to, and the connection to reply on.
    Save {
        clock_error_ns: Option<u64>,
    },
    /// Carries a viewer's connection.
    Viewer {},
    /// Gives a relay the socket of a session that joins it.
    Subscriber {},
    Follow {
        pids: Vec<u32>,
    },
    /// Gives the exporter a request with this many profiles, in the file that it carries.
    Export {
        profiles: u64,
    },
    /// Has the exporter send to another backend from now on.
    Redirect(Box<Backend>),
    /// A command that this release does not know.
    #[serde(other, deserialize_with = "ignore")]
    Unknown,
}

/// A message to a caller. `Done` or `Failed` is the last.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", content = "parameters")]
pub enum Reply {
    Started {
        session: Option<u64>,
        shared_address: Option<SocketAddr>,
    },
    /// Carries a file that the caller is to open. See [`crate::proof`].
    Prove {},
    /// The kernel cannot run the probes, or the caller is confined. It may do without the service.
    NoProbes {},
    Notice {
        text: String,
    },
    Question {
        text: String,
    },
    /// A process has crashed. `text` is left out after the first few. `hung_in` is a signal in
    /// whose handler the process is stuck.
    Crashed {
        pid: u32,
        headline: String,
        text: Option<String>,
        hung_in: Option<i32>,
        /// Whether this is a descendant's routine death, which has no `text`.
        #[serde(default)]
        is_routine: bool,
    },
    Progress(Progress),
    /// The file is closed. Viewers may still be reading.
    Recorded {
        summary: String,
        file_error: Option<String>,
        /// Why some of the functions to probe were never found.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        unmatched: Option<String>,
    },
    Stacks {
        text: String,
        json: String,
    },
    Status(Status),
    /// Carries the crash's report, as JSON in a file.
    Stored(Stored),
    Done {},
    Failed {
        message: String,
    },
    /// A reply that this release does not know.
    #[serde(other, deserialize_with = "ignore")]
    Unknown,
}

impl From<anyhow::Result<()>> for Reply {
    fn from(outcome: anyhow::Result<()>) -> Self {
        outcome.map_or_else(
            |error| Self::Failed {
                message: format!("{error:#}"),
            },
            |()| Self::Done {},
        )
    }
}

fn ignore<'de, D: Deserializer<'de>>(parameters: D) -> Result<(), D::Error> {
    IgnoredAny::deserialize(parameters).map(drop)
}

/// The state of the service, as far as the caller may see it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// The address at which a viewer gets the newest session that its user may see.
    pub address: Option<SocketAddr>,
    /// Whether the crash monitor runs, which means that rules are in force.
    pub watching: bool,
    pub sessions: Vec<SessionStatus>,
    /// The recordings that `save_when` has kept.
    pub saved: Vec<Stored>,
    /// It is set if profiles are exported, for those who may see every process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub export: Option<ExportCounts>,
}

/// One session in the service's status.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionStatus {
    pub id: u64,
    pub name: String,
    pub pids: Vec<u32>,
    pub uid: u32,
    pub address: SocketAddr,
    pub port: u16,
    pub rate: u32,
    pub from_rule: bool,
    pub worker_pid: u32,
    pub seconds: u64,
    #[serde(flatten)]
    pub progress: Progress,
}

/// The running totals of a session.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub samples: u64,
    pub zones: u64,
    pub lost: u64,
    pub viewers: usize,
}

/// A crash or a recording in the service's state directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stored {
    pub id: String,
    pub unix_seconds: u64,
    pub pid: u32,
    /// The user who may read it, besides root and the tracyd group.
    pub uid: u32,
    /// The user who started the process, and whose share of the store it takes.
    pub real_uid: u32,
    pub exe: String,
    pub unit: Option<String>,
    pub headline: String,
    /// The number of crashes of the same fault that followed too closely to be stored.
    pub repeats: u64,
    pub recording: PathBuf,
    /// Repeats of one fault share it. It is empty in a saved recording.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub signature: String,
    /// The crashes that the entry stands for: its own, its repeats, and those of removed entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tally: Option<Tally>,
}

/// How often a fault has occurred, and between which times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub first_unix_seconds: u64,
    pub last_unix_seconds: u64,
}

impl Tally {
    pub fn at(unix_seconds: u64, count: u64) -> Self {
        Self {
            count,
            first_unix_seconds: unix_seconds,
            last_unix_seconds: unix_seconds,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            first_unix_seconds: self.first_unix_seconds.min(other.first_unix_seconds),
            last_unix_seconds: self.last_unix_seconds.max(other.last_unix_seconds),
        }
    }
}
