//! What one set of probes is for.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::MetadataExt;

use zerocopy::{Immutable, IntoBytes};

use crate::rings::RINGS_PER_CPU;

/// All rings together take this much, while each stays within the two sizes below.
const RING_BUDGET: usize = 256 << 20;
const MIN_RING_BYTES: usize = 2 << 20;
const MAX_RING_BYTES: usize = 8 << 20;

pub(crate) fn ring_capacity(cpus: usize) -> usize {
    let share = RING_BUDGET / RINGS_PER_CPU / cpus;
    1 << share.clamp(MIN_RING_BYTES, MAX_RING_BYTES).ilog2()
}

pub struct Config {
    /// The process that reads the rings, which is never followed.
    pub reader_pid: u32,
    /// Follow only what this user could ptrace, and show no other task's name.
    pub only: Option<Ids>,
    pub watch: Option<Watch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

/// Follow every process, without samples or switches, and wake the reader only when it matters.
#[derive(Clone, Copy)]
pub struct Watch {
    signals: u64,
    execs: bool,
}

impl Watch {
    /// Captures the deaths by these signals, and by the kernel's SIGKILL. With `execs`, each exec
    /// wakes the reader.
    pub fn new(signals: &[i32], execs: bool) -> Self {
        Self {
            signals: signals
                .iter()
                .fold(0, |bits, signal| bits | 1 << ((signal - 1) & 63)),
            execs,
        }
    }
}

impl Config {
    pub fn new(reader_pid: u32) -> Self {
        Self {
            reader_pid,
            only: None,
            watch: None,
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
    pid_namespace: u32,
    own_pid: u32,
    uid: u32,
    gid: u32,
    is_restricted: u32,
    is_watching: u16,
    wakes_at_exec: u16,
}

impl ProbeConfig {
    pub fn new(config: &Config, cpus: usize) -> io::Result<Self> {
        // A watcher runs all the time, so it keeps its memory small.
        let (ring_bytes, events_bytes, last_stacks_bytes) = match config.watch {
            Some(_) => (0, 1 << 20, 16 << 20),
            None => (ring_capacity(cpus) as u64, 4 << 20, 32 << 20),
        };
        let random = RandomState::new();
        Ok(Self {
            key_mask: random.hash_one(0),
            key_multiplier: random.hash_one(1) | 1,
            ring_bytes,
            kept_signals: config.watch.map_or(u64::MAX, |watch| watch.signals),
            events_bytes,
            last_stacks_bytes,
            pid_namespace: fs::metadata("/proc/self/ns/pid")?.ino() as u32,
            own_pid: config.reader_pid,
            uid: config.only.map_or(0, |ids| ids.uid),
            gid: config.only.map_or(0, |ids| ids.gid),
            is_restricted: config.only.is_some().into(),
            is_watching: config.watch.is_some().into(),
            wakes_at_exec: config.watch.is_some_and(|watch| watch.execs).into(),
        })
    }
}
