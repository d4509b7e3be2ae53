//! What the service and its workers say to each other.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracyd_common::options::DebugOptions;
use tracyd_sys::credentials::Account;
use tracyd_sys::user;

use crate::messages::{Job, Progress};
use crate::otlp::{Backend, ExportCounts, ExportPolicy};
use crate::setting::duration;

/// A rule's session outlasts its processes, so that a restarted one is covered from its exec on.
pub const RULE_LINGER: Duration = Duration::from_secs(300);
/// A healthy worker sends the service a message at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// The first message to a worker. It carries the broker's socket, the descriptors of the role, and
/// those of the rings.
#[derive(Serialize, Deserialize)]
pub struct WorkerConfig {
    pub account: Account,
    pub memory_limit: u64,
    pub role: Role,
}

/// The job that a worker does.
#[derive(Serialize, Deserialize)]
pub enum Role {
    /// Runs a session. Its descriptors are the viewers' listener, then the caller's connection and
    /// the exit helper's pipe if there are any.
    Session(Box<SessionRole>),
    /// Takes a process's stacks. Its descriptor is the caller's connection.
    Stacks {
        pid: u32,
        debug: DebugOptions,
        interpreter_frames: bool,
    },
    /// Watches every process for deaths by these signals, and perhaps for execs.
    CrashMonitor { signals: Vec<i32>, execs: bool },
    /// Shares a Tracy client, without a broker or rings. Its descriptors are the client's
    /// connection, its pidfd and a socket to the first session.
    Relay { greeting: Vec<u8> },
    /// Sends the sessions' profiles to a backend, without descriptors.
    Exporter(Box<Backend>),
    /// Only waits, without descriptors. A caller proves that it is not confined by reading this
    /// process.
    Reference,
    /// Checks that probes at these offsets, each with that of its semaphore or 0, cannot corrupt the
    /// file that is its only descriptor. It answers with one byte, which is 1 if they cannot.
    ProbeCheck {
        sites: Vec<(u64, u64)>,
        /// Whether the file belongs to the session's user, so that no setuid program loads it.
        is_users_own: bool,
    },
}

/// The settings of a worker that runs a session.
#[derive(Serialize, Deserialize)]
pub struct SessionRole {
    pub id: u64,
    pub job: Job,
    pub pids: Vec<u32>,
    /// Since when the service has followed `pids`, if it has not waited for the worker.
    pub start: Option<u64>,
    pub shared_address: Option<SocketAddr>,
    /// The user who may view it, besides root and the tracyd group.
    pub viewer: Option<u32>,
    /// This is set for a session that a rule started, which has no caller.
    pub policy: Option<RulePolicy>,
}

/// The occasions on which a rule's session saves or exports its history.
#[derive(Serialize, Deserialize)]
pub struct RulePolicy {
    /// A death by one of these is kept, with the history that led to it.
    pub signals: Vec<i32>,
    pub save_when: Option<SaveWhen>,
    pub cool_down: Duration,
    pub export: Option<ExportPolicy>,
}

/// A message from a worker to the service.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "event", content = "parameters")]
pub enum WorkerEvent {
    Alive(Progress),
    Notice {
        text: String,
    },
    Exec {
        pid: u32,
    },
    /// Carries the crash's report and a recording.
    Crash {
        pid: u32,
        info: ProcessInfo,
        signal: i32,
        out_of_memory: bool,
        headline: String,
        /// Repeats of one fault share it.
        signature: String,
        unix_seconds: u64,
    },
    /// Carries an OTLP request with this many profiles.
    Profiles {
        count: u32,
    },
    /// The exporter's counts since its start.
    Exported(ExportCounts),
    /// Carries a recording of the seconds before this process's crash.
    History {
        pid: u32,
    },
    /// Carries a recording of the seconds around a slow frame or zone.
    Slow {
        pid: u32,
        name: String,
        headline: String,
    },
}

/// The slow frames and zones at which a rule's session saves a recording.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SaveWhen {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frame_over: Option<Threshold>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone_over: Option<ZoneOver>,
}

/// The name of a zone, and the duration past which it counts as slow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ZoneOver {
    pub name: String,
    pub time: Threshold,
}

/// A duration past which something counts as slow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String")]
pub struct Threshold(#[serde(deserialize_with = "duration")] pub Duration);

impl From<Threshold> for String {
    fn from(threshold: Threshold) -> Self {
        format!("{}ns", threshold.0.as_nanos())
    }
}

/// The facts about a process that rules match on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub exe: String,
    pub name: String,
    pub cgroup: String,
    pub uid: u32,
    pub real_uid: u32,
    /// Its user and group, if that user could ptrace it.
    pub plain_user: Option<(u32, u32)>,
}

impl ProcessInfo {
    /// Clears `plain_user` if the process has a group that its user lacks, since files and viewers
    /// know a user by uid alone.
    pub fn with_group_checked(mut self) -> Self {
        self.plain_user = self.plain_user.filter(|&(uid, gid)| match user::user(uid) {
            Some(user) => user::account(uid, user.gid.as_raw()).groups.contains(&gid),
            None => gid == uid,
        });
        self
    }

    /// Returns the user who owns its recordings. That is root if only root could debug it.
    pub fn owner(&self) -> u32 {
        self.plain_user.map_or(0, |(uid, _)| uid)
    }

    pub fn unit(&self) -> Option<&str> {
        tracyd_common::cgroup::unit(&self.cgroup)
    }
}
