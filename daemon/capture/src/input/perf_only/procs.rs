//! Processes and threads as `/proc` lists them.

use std::fs;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use nix::time::{ClockId, clock_gettime};
use procfs::FromRead;
use procfs::process::{Stat, StatFlags, Status};
use tracyd_ebpf::{SchedState, Task};
use tracyd_recording::Time;
use tracyd_sys::process::PidFd;

/// The children of each process, at one moment.
pub struct ProcessTree(HashMap<u32, Vec<u32>>);

impl ProcessTree {
    pub fn now() -> Result<Self> {
        let mut children = HashMap::<u32, Vec<u32>>::default();
        for pid in ids_in("/proc").context("cannot list processes; mount procfs at /proc")? {
            if let Some(stat) = read::<Stat>(&format!("/proc/{pid}/stat")) {
                children.entry(stat.ppid as u32).or_default().push(pid);
            }
        }
        Ok(Self(children))
    }

    /// Returns `roots` and their descendants, without tracyd and those that its user may not debug.
    pub fn of(&self, roots: &[u32]) -> HashSet<u32> {
        let (mut found, mut due) = (HashSet::default(), roots.to_vec());
        while let Some(pid) = due.pop() {
            let is_denied = fs::read_link(format!("/proc/{pid}/exe"))
                .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
            if pid != std::process::id() && !is_denied && found.insert(pid) {
                due.extend(self.0.get(&pid).into_iter().flatten());
            }
        }
        found
    }

    /// This process and all its descendants, each after its parent.
    pub fn tree(&self, root: u32) -> Vec<u32> {
        let (mut found, mut due) = (Vec::new(), vec![root]);
        // The list is not of one instant, so reused ids may close a cycle through the root.
        while let Some(pid) = due.pop() {
            found.push(pid);
            let children = self.0.get(&pid).into_iter().flatten();
            due.extend(children.filter(|&&it| it != root));
        }
        found
    }
}

/// The CPU time of a process and of the children that it has reaped. `/proc` rounds it down.
pub struct Usage {
    /// The start time, in ticks since the boot. It tells the process from a later one with its id.
    pub start: u64,
    pub least_ns: u64,
    pub most_ns: u64,
}

pub fn usage(pid: u32) -> Option<Usage> {
    let stat = read::<Stat>(&format!("/proc/{pid}/stat"))?;
    let of_children = [stat.cutime, stat.cstime].map(i64::cast_unsigned);
    let parts = [stat.utime, stat.stime, of_children[0], of_children[1]];
    let ticks: u64 = parts.iter().sum();
    let rounded = parts.iter().filter(|&&it| it > 0).count() as u64;
    let tick_ns = 1_000_000_000 / procfs::ticks_per_second();
    Some(Usage {
        start: stat.starttime,
        least_ns: ticks * tick_ns,
        most_ns: (ticks + rounded) * tick_ns,
    })
}

pub fn is_alive(pid: u32) -> bool {
    PidFd::open(pid).is_ok_and(|process| !process.has_exited())
}

/// The wait status of a process that has exited, until its parent collects it.
pub fn exit_status(pid: u32) -> Option<i32> {
    let stat = read::<Stat>(&format!("/proc/{pid}/stat"))?;
    // perf also reports an exit where a process runs a setuid program.
    let is_exiting = stat.flags & StatFlags::PF_EXITING.bits() != 0;
    stat.exit_code.filter(|_| is_exiting)
}

pub fn thread_ids(pid: u32) -> Vec<u32> {
    ids_in(&format!("/proc/{pid}/task")).unwrap_or_default()
}

/// Lists the threads of a process that have not exited.
pub fn threads(pid: u32) -> Vec<Task> {
    let Some(process) = read::<Stat>(&format!("/proc/{pid}/stat")) else {
        return Vec::new();
    };
    let process_start_time = start_time(&process);
    let describe = |tid| {
        let stat = read::<Stat>(&format!("/proc/{pid}/task/{tid}/stat"))?;
        // The bits of `include/linux/sched.h`.
        let state = match stat.state {
            'Z' | 'X' => return None,
            'R' => 0,
            'D' => 2,
            'T' => 4,
            't' => 8,
            _ => 1,
        };
        let mut task = Task::new(tracyd_sys::now(), pid, tid, SchedState(state));
        (task.start_time, task.process_start_time) = (start_time(&stat), process_start_time);
        task.own_tid = own_id(pid, tid);
        task.set_name(&stat.comm);
        Some(task)
    };
    thread_ids(pid).into_iter().filter_map(describe).collect()
}

/// A thread's id in its own pid namespace.
pub fn own_id(pid: u32, tid: u32) -> u32 {
    let status = read::<Status>(&format!("/proc/{pid}/task/{tid}/status"));
    let innermost = status.and_then(|status| status.nspid?.pop());
    innermost.map_or(tid, i32::cast_unsigned)
}

/// Converts a start time to the recording's clock. `/proc` counts from the boot, including the time
/// that the machine has slept.
fn start_time(stat: &Stat) -> Time {
    let since_boot = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
    let start = stat.starttime * (1_000_000_000 / procfs::ticks_per_second());
    tracyd_sys::now().saturating_sub((since_boot.as_nanos() as u64).saturating_sub(start))
}

fn ids_in(directory: &str) -> std::io::Result<Vec<u32>> {
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    Ok(fs::read_dir(directory)?.flatten().filter_map(id).collect())
}

/// procfs takes only UTF-8, and a thread may give itself any name.
pub(super) fn read<T: FromRead>(path: &str) -> Option<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path).ok()?).as_bytes()).ok()
}
