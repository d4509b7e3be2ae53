//! Reads each process's use of resources from `/proc`, which the probes would take from the kernel.

use foldhash::{HashMap, HashSet};
use procfs::process::{Io, Stat};
use tracyd_ebpf::Usage;

use super::procs::read;
use crate::input::record::Input;

/// The last counts of each process.
#[derive(Default)]
pub struct UsagePoller(HashMap<u32, Usage>);

impl UsagePoller {
    /// `living` has the threads of each process.
    pub fn poll(&mut self, living: &HashMap<u32, HashSet<u32>>, mut out: impl FnMut(Input)) {
        self.0.retain(|pid, _| living.contains_key(pid));
        for (&pid, threads) in living {
            if let Some(now) = usage(pid, threads)
                && let before = self.0.insert(pid, now)
                && before != Some(now)
            {
                out(Input::Usage {
                    pid,
                    now,
                    before: before.unwrap_or(now),
                });
            }
        }
    }
}

fn usage(pid: u32, threads: &HashSet<u32>) -> Option<Usage> {
    let stat = read::<Stat>(&format!("/proc/{pid}/stat"))?;
    let mut usage = Usage {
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
