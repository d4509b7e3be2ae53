//! The options with which the probes are loaded.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use zerocopy::{Immutable, IntoBytes};

use crate::rings::{ring_capacity, sparse_ring_capacity};
use crate::{HIDES_UNUSED_PAGES, host};

/// The choices with which one set of probes is loaded.
#[derive(Clone, PartialEq)]
pub struct Config {
    /// Whether the probes can serve an [`Audience`] that is limited to one user.
    pub may_restrict: bool,
    /// Follow every process without being asked.
    pub follows_all: bool,
    pub samples: bool,
    /// It needs `samples`.
    pub traces_switches: bool,
    /// Sample the memory that processes touch. It needs `samples`.
    pub samples_growth: bool,
    /// Take the messages of the preloaded heap sampler. It needs `samples_growth`.
    pub samples_heap: bool,
    /// So few records are expected that small buffers do.
    pub is_sparse: bool,
    pub wakeups: Wakeups,
    /// One bit for each signal whose deaths are captured. The kernel's own SIGKILL always is.
    pub kept_signals: u64,
}

/// Whom the probes' records are for.
#[derive(Clone, Copy)]
pub struct Audience {
    /// The process that reads the rings. Only a profile of the host follows it.
    pub reader_pid: u32,
    /// A profile of the host copies no memory of this process and its children.
    pub service_pid: Option<u32>,
    /// Follow only what this user could ptrace, and show no other task's name.
    pub only: Option<Ids>,
}

impl Audience {
    pub fn this_process() -> Self {
        Self {
            reader_pid: std::process::id(),
            service_pid: None,
            only: None,
        }
    }

    /// `struct audience` of `probes/records.h`.
    pub(crate) fn words(self) -> [u32; 6] {
        let (uid, gid) = self.only.map_or((0, 0), |ids| (ids.uid, ids.gid));
        [
            self.reader_pid,
            self.service_pid.unwrap_or(0),
            self.only.is_some().into(),
            uid,
            gid,
            RandomState::new().hash_one(0) as u32,
        ]
    }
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

/// These probes sample CPU time and trace context switches.
impl Default for Config {
    fn default() -> Self {
        Self {
            may_restrict: false,
            follows_all: false,
            samples: true,
            traces_switches: true,
            samples_growth: false,
            samples_heap: false,
            is_sparse: false,
            wakeups: Wakeups::Never,
            kept_signals: u64::MAX,
        }
    }
}

impl Config {
    /// Returns the bits of [`kept_signals`](Self::kept_signals) for these signals.
    pub fn signal_bits(signals: &[i32]) -> u64 {
        (signals.iter()).fold(0, |bits, signal| bits | 1 << ((signal - 1) & 63))
    }

    /// The probes of the crash monitor, which also report the credentials of each dying process.
    pub fn crash_monitor(signals: &[i32], execs: bool) -> Self {
        Self {
            follows_all: true,
            samples: false,
            traces_switches: false,
            kept_signals: Self::signal_bits(signals),
            wakeups: if execs {
                Wakeups::UrgentAndExecs
            } else {
                Wakeups::Urgent
            },
            ..Self::default()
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
    may_restrict: u8,
    follows_all: u8,
    profiles_host: u8,
    traces_switches: u8,
    wakes_reader: u8,
    wakes_at_exec: u8,
    pub has_hidden_pages: u8,
    samples_heap: u8,
    traces_faults: u8,
    page_shift: u8,
    padding: [u8; 6],
}

impl ProbeConfig {
    pub fn new(config: &Config, cpus: usize, traces_faults: bool) -> io::Result<Self> {
        let page = host::page_size() as u32;
        // Probes that take no samples run all the time, so their memory is kept small. Records that
        // find a buffer full are counted as lost, and crash stacks get shorter before that.
        let (ring_bytes, events_bytes, last_stacks_bytes, hits_bytes) = match config.samples {
            false => (0, 1 << 20, 16 << 20, page),
            true if config.is_sparse => {
                (sparse_ring_capacity(cpus) as u64, 1 << 20, 16 << 20, page)
            }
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
            may_restrict: config.may_restrict.into(),
            follows_all: config.follows_all.into(),
            profiles_host: (config.follows_all && config.samples).into(),
            traces_switches: config.traces_switches.into(),
            wakes_reader: (config.wakeups != Wakeups::Never).into(),
            wakes_at_exec: (config.wakeups == Wakeups::UrgentAndExecs).into(),
            has_hidden_pages: (HIDES_UNUSED_PAGES || host::has_several_nodes()).into(),
            samples_heap: config.samples_heap.into(),
            traces_faults: traces_faults.into(),
            page_shift: page.ilog2() as u8,
            padding: [0; 6],
        })
    }
}
