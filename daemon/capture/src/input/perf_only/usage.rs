//! Reads each process's use of resources from `/proc`, which the probes would take from the kernel.

use std::mem;

use foldhash::{HashMap, HashSet};
use procfs::process::{Io, Stat, Status};
use tracyd_ebpf::Usage;

use super::procs::read;
use crate::input::record::Input;

/// The last reading of each process.
#[derive(Default)]
pub struct UsagePoller(HashMap<u32, Reading>);

#[derive(Default)]
struct Reading {
    usage: Usage,
    /// The peak that the process had reached before the session.
    earlier_peak: u64,
}

impl UsagePoller {
    /// All that this new process uses counts, and not only what follows its first reading.
    pub fn start(&mut self, pid: u32) {
        self.0.insert(pid, Reading::default());
    }

    /// The kernel starts the peak anew with each program.
    pub fn exec(&mut self, pid: u32) {
        self.0.entry(pid).or_default().earlier_peak = 0;
    }

    /// `living` has the threads of each process.
    pub fn poll(&mut self, living: &HashMap<u32, HashSet<u32>>, mut out: impl FnMut(Input)) {
        self.0.retain(|pid, _| living.contains_key(pid));
        for (&pid, threads) in living {
            let Some(mut now) = usage(pid, threads) else {
                continue;
            };
            let is_first = !self.0.contains_key(&pid);
            let last = self.0.entry(pid).or_insert(Reading {
                usage: now,
                earlier_peak: now.peak_bytes,
            });
            if now.peak_bytes <= last.earlier_peak {
                now.peak_bytes = 0;
            }
            let before = mem::replace(&mut last.usage, now);
            if is_first || before != now {
                out(Input::Usage { pid, now, before });
            }
        }
    }
}

fn usage(pid: u32, threads: &HashSet<u32>) -> Option<Usage> {
    let stat = read::<Stat>(&format!("/proc/{pid}/stat"))?;
    let status = read::<Status>(&format!("/proc/{pid}/status"))?;
    let mut usage = Usage {
        peak_bytes: status.vmhwm.unwrap_or(0) << 10,
        cpu_ns: (stat.utime + stat.stime) * (1_000_000_000 / procfs::ticks_per_second()),
        faults: stat.minflt + stat.majflt,
        resident_bytes: stat.rss * procfs::page_size(),
        ..Usage::default()
    };
    // The process's own file would include the children that it has reaped.
    for io in threads
        .iter()
        .filter_map(|tid| read::<Io>(&format!("/proc/{pid}/task/{tid}/io")))
    {
        usage.read_bytes += io.read_bytes;
        usage.written_bytes += io.write_bytes;
    }
    Some(usage)
}
