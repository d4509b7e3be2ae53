//! The options with which the probes are loaded.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use zerocopy::{Immutable, IntoBytes};

use crate::rings::ring_capacity;

/// The choices with which one set of probes is loaded.
pub struct Config {
    /// The process that reads the rings, which is never followed.
    pub reader_pid: u32,
    /// Follow only what this user could ptrace, and show no other task's name.
    pub only: Option<Ids>,
    /// Follow every process without being asked, and report the credentials of each dying one.
    pub follows_all: bool,
    /// Take samples and trace context switches.
    pub samples: bool,
    pub wakeups: Wakeups,
    /// One bit for each signal whose deaths are captured. The kernel's own SIGKILL always is.
    kept_signals: u64,
}

/// A user and a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

/// When the probes wake their reader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakeups {
    /// The reader polls.
    Never,
    /// The probes wake it at a crash, at the exit of a process that was not short-lived, and when
    /// many records wait.
    Urgent,
    UrgentAndExecs,
}

impl Config {
    /// The probes of a session.
    pub fn new(reader_pid: u32) -> Self {
        Self {
            reader_pid,
            only: None,
            follows_all: false,
            samples: true,
            wakeups: Wakeups::Never,
            kept_signals: u64::MAX,
        }
    }

    /// The probes of the crash monitor, which captures the deaths by these signals.
    pub fn crash_monitor(reader_pid: u32, signals: &[i32], execs: bool) -> Self {
        Self {
            reader_pid,
            only: None,
            follows_all: true,
            samples: false,
            wakeups: if execs {
                Wakeups::UrgentAndExecs
            } else {
                Wakeups::Urgent
            },
            kept_signals: (signals.iter()).fold(0, |bits, signal| bits | 1 << ((signal - 1) & 63)),
        }
    }
}

/// `struct config` of `probes/records.h`.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ProbeConfig {
    key_mask: u64,
    key_multiplier: u64,
    /// 0 where the rings only count losses.
    pub ring_bytes: u64,
    kept_signals: u64,
    pub events_bytes: u32,
    pub last_stacks_bytes: u32,
    pub hits_bytes: u32,
    pid_namespace: u32,
    own_pid: u32,
    uid: u32,
    gid: u32,
    is_restricted: u32,
    follows_all: u8,
    traces_switches: u8,
    wakes_reader: u8,
    wakes_at_exec: u8,
    padding: u32,
}

impl ProbeConfig {
    pub fn new(config: &Config, cpus: usize) -> io::Result<Self> {
        // Probes that take no samples run all the time, so their memory is kept small. Records that
        // find a buffer full are counted as lost, and crash stacks get shorter before that.
        let (ring_bytes, events_bytes, last_stacks_bytes, hits_bytes) = match config.samples {
            false => (0, 1 << 20, 16 << 20, 4 << 10),
            true => (ring_capacity(cpus) as u64, 4 << 20, 32 << 20, 4 << 20),
        };
        let random = RandomState::new();
        Ok(Self {
            key_mask: random.hash_one(0),
            key_multiplier: random.hash_one(1) | 1,
            ring_bytes,
            kept_signals: config.kept_signals,
            events_bytes,
            last_stacks_bytes,
            hits_bytes,
            pid_namespace: fs::metadata("/proc/self/ns/pid")?.ino() as u32,
            own_pid: config.reader_pid,
            uid: config.only.map_or(0, |ids| ids.uid),
            gid: config.only.map_or(0, |ids| ids.gid),
            is_restricted: config.only.is_some().into(),
            follows_all: config.follows_all.into(),
            traces_switches: config.samples.into(),
            wakes_reader: (config.wakeups != Wakeups::Never).into(),
            wakes_at_exec: (config.wakeups == Wakeups::UrgentAndExecs).into(),
            padding: 0,
        })
    }
}
