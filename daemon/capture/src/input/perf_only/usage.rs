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
    /// The bytes that each thread has read and written.
    traffic: HashMap<u32, [u64; 2]>,
}

impl UsagePoller {
    /// All that this new process uses counts, and not only what follows its first reading.
    pub fn start(&mut self, pid: u32) {
        self.0.insert(pid, Reading::default());
    }

    /// The kernel starts the peak anew with each program. The calling thread keeps its counts, and takes
    /// the process's id.
    pub fn exec(&mut self, pid: u32, caller: u32) {
        let last = self.0.entry(pid).or_default();
        last.earlier_peak = 0;
        let traffic = last.traffic.remove(&caller).unwrap_or_default();
        last.traffic.insert(pid, traffic);
    }

    /// `living` has the threads of each process.
    pub fn poll(&mut self, living: &HashMap<u32, HashSet<u32>>, mut out: impl FnMut(Input)) {
        self.0.retain(|pid, _| living.contains_key(pid));
        for (&pid, threads) in living {
            if let Some(usage) = self.read(pid, threads.iter().copied()) {
                out(usage);
            }
        }
    }

    /// Returns what a process has used since its last reading, unless that is nothing. This works until
    /// the process is reaped.
    pub fn read(&mut self, pid: u32, threads: impl Iterator<Item = u32>) -> Option<Input<'static>> {
        let stat = read::<Stat>(&format!("/proc/{pid}/stat"))?;
        let status = read::<Status>(&format!("/proc/{pid}/status"))?;
        let peak_bytes = status.vmhwm.unwrap_or(0) << 10;
        let is_first = !self.0.contains_key(&pid);
        let last = self.0.entry(pid).or_insert_with(|| Reading {
            earlier_peak: peak_bytes,
            ..Reading::default()
        });
        let mut now = Usage {
            peak_bytes: if peak_bytes > last.earlier_peak {
                peak_bytes
            } else {
                0
            },
            cpu_ns: (stat.utime + stat.stime) * (1_000_000_000 / procfs::ticks_per_second()),
            faults: stat.minflt + stat.majflt,
            resident_bytes: stat.rss * procfs::page_size(),
            ..last.usage
        };
        // The process's own file would include the children that it has reaped.
        let traffic = threads.filter_map(|tid| {
            let io = read::<Io>(&format!("/proc/{pid}/task/{tid}/io"))?;
            Some((tid, [io.read_bytes, io.write_bytes]))
        });
        last.add_traffic(traffic.collect(), &mut now);
        let before = mem::replace(&mut last.usage, now);
        let before = if is_first { now } else { before };
        (is_first || before != now).then_some(Input::Usage { pid, now, before })
    }
}

impl Reading {
    /// Each thread is compared with itself, since a sum would fall whenever one ends.
    fn add_traffic(&mut self, traffic: HashMap<u32, [u64; 2]>, total: &mut Usage) {
        for (tid, [read, written]) in &traffic {
            let [was_read, was_written] = self.traffic.get(tid).unwrap_or(&[0; 2]);
            total.read_bytes += read.saturating_sub(*was_read);
            total.written_bytes += written.saturating_sub(*was_written);
        }
        self.traffic = traffic;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_of_one_thread_hides_no_traffic_of_another() {
        let (mut reading, mut total) = (Reading::default(), Usage::default());
        let both = [(1, [10, 20]), (2, [1000, 2000])];
        reading.add_traffic(HashMap::from_iter(both), &mut total);
        reading.add_traffic(HashMap::from_iter([(1, [15, 27])]), &mut total);
        assert_eq!([total.read_bytes, total.written_bytes], [1015, 2027]);
    }

    #[test]
    fn an_exec_by_another_thread_counts_its_traffic_once() {
        let (mut poller, mut total) = (UsagePoller::default(), Usage::default());
        let both = HashMap::from_iter([(1, [10, 20]), (2, [1000, 2000])]);
        poller.0.entry(1).or_default().add_traffic(both, &mut total);
        poller.exec(1, 2);
        let left = HashMap::from_iter([(1, [1005, 2007])]);
        poller.0.entry(1).or_default().add_traffic(left, &mut total);
        assert_eq!([total.read_bytes, total.written_bytes], [1015, 2027]);
    }
}
