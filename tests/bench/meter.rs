//! The CPU time and memory of one program's processes, apart from those that it starts.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::Process;

/// A process that is reaped before the meter stops may have run this much longer than is counted.
const INTERVAL: Duration = Duration::from_millis(10);

/// The CPU time and memory that a group of processes used.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub seconds: f64,
    /// The sum of each process's peak resident size.
    pub mebibytes: f64,
}

/// Follows every descendant of the benchmark that runs one binary.
pub struct Meter {
    running: Sender<()>,
    thread: JoinHandle<Usage>,
}

impl Meter {
    pub fn start(binary: &Path) -> Self {
        let binary = identity(binary).unwrap();
        let mut processes = HashMap::new();
        look(binary, &mut processes);
        let before: f64 = processes.values().map(|usage| usage.seconds).sum();
        let (running, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                look(binary, &mut processes);
            }
            look(binary, &mut processes);
            Usage {
                seconds: processes.values().map(|usage| usage.seconds).sum::<f64>() - before,
                mebibytes: processes.values().map(|usage| usage.mebibytes).sum(),
            }
        });
        Self { running, thread }
    }

    pub fn stop(self) -> Usage {
        drop(self.running);
        self.thread.join().unwrap()
    }
}

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

fn look(binary: (u64, u64), processes: &mut HashMap<i32, Usage>) {
    let mut pids = vec![std::process::id() as i32];
    while let Some(pid) = pids.pop() {
        let Ok(process) = Process::new(pid) else {
            continue;
        };
        let tasks = process.tasks().into_iter().flatten().flatten();
        let children = tasks.flat_map(|task| task.children()).flatten();
        pids.extend(children.map(|child| child as i32));
        match identity(format!("/proc/{pid}/exe")) {
            Some(running) if running == binary => _ = processes.entry(pid).or_default(),
            Some(_) => _ = processes.remove(&pid),
            // It has exited, and its clock can be read until it is reaped.
            None => {}
        }
        let Some(usage) = processes.get_mut(&pid) else {
            continue;
        };
        if let Ok(time) = ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).and_then(ClockId::now) {
            usage.seconds = Duration::from(time).as_secs_f64();
        }
        if let Some(kibibytes) = process.status().ok().and_then(|status| status.vmhwm) {
            usage.mebibytes = kibibytes as f64 / 1024.0;
        }
    }
}
