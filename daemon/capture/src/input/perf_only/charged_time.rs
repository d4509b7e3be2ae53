//! Compares the running time that perf's records show with what the kernel has charged.
//!
//! The records miss the time within switches, the end of each exit, and all that ran while a ring
//! was full. The kernel's totals in `/proc` have it, also for the children that have gone.

use foldhash::HashMap;
use tracyd_recording::Time;

use super::procs::{self, ProcessTree};
use super::thread_cpu_time;

/// The pause between two readings is at least this, and this many times the CPU time of one.
const MIN_PAUSE: Time = 100_000_000;
const PAUSE_PER_READING: u64 = 200;

/// A lower bound of the session's CPU time, read from `/proc`. It errs low, so it never invents
/// time.
#[derive(Default)]
pub struct ChargedTime {
    /// The processes that the user named, with their start times. They count until they are reaped.
    roots: HashMap<u32, u64>,
    /// What they and their descendants had used before the session.
    earlier_ns: u64,
    /// The time of the last reading, and the session's CPU time by then.
    reading: Option<(Time, u64)>,
    next_reading: Time,
}

impl ChargedTime {
    pub fn add_root(&mut self, pid: u32, processes: &ProcessTree) {
        if let Some(usage) = procs::usage(pid)
            && self.roots.insert(pid, usage.start) != Some(usage.start)
        {
            // Children come first, so that one that is reaped meanwhile is not missed.
            let children_first = processes.tree(pid).into_iter().rev();
            let usages = children_first.filter_map(procs::usage);
            self.earlier_ns += usages.map(|it| it.most_ns).sum::<u64>();
        }
    }

    /// The CPU time as of some moment up to `horizon`, if a new reading is at hand. `living` has
    /// each process with its start time.
    pub fn poll(
        &mut self,
        horizon: Time,
        is_last: bool,
        living: impl Iterator<Item = (Time, u32)>,
    ) -> Option<u64> {
        if is_last || self.reading.is_none() && horizon >= self.next_reading {
            self.read(living);
        }
        let reading = self.reading.take_if(|it| it.0 <= horizon || is_last);
        reading.map(|(_, ns)| ns)
    }

    fn read(&mut self, living: impl Iterator<Item = (Time, u32)>) {
        // A reading that merely waited for a CPU must not put off the next.
        let began = thread_cpu_time();
        let others = living.filter(|(_, pid)| !self.roots.contains_key(pid));
        let roots = self.roots.keys().map(|&pid| (0, pid));
        let mut processes = Vec::from_iter(roots.chain(others));
        // Parents come first, so that a child that is reaped meanwhile is not counted twice.
        processes.sort_unstable();
        let least_ns = |(_, pid)| {
            let usage = procs::usage(pid)?;
            let is_same = self.roots.get(&pid).is_none_or(|&it| it == usage.start);
            is_same.then_some(usage.least_ns)
        };
        let total_ns: u64 = processes.into_iter().filter_map(least_ns).sum();
        let now = tracyd_sys::now();
        self.reading = Some((now, total_ns.saturating_sub(self.earlier_ns)));
        self.next_reading = now + MIN_PAUSE.max((thread_cpu_time() - began) * PAUSE_PER_READING);
    }
}
