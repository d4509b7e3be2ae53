//! Signals a process, or reads its status.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracyd_test_support::wait_for;

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// Stops a process, and returns when all of its threads have stopped.
pub fn stop(pid: u32) {
    signal(pid, Signal::SIGSTOP);
    let has_stopped = |thread: fs::DirEntry| {
        let state = status(
            thread.file_name().to_str().unwrap().parse().unwrap(),
            "State",
        );
        state.is_empty() || state.starts_with(['T', 'Z'])
    };
    wait_for("the stop", || {
        let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        threads.all(has_stopped).then_some(())
    });
}

/// Reads one field of `/proc/PID/status`. It is empty once the process is gone.
pub fn status(pid: u32, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.unwrap_or_default().trim().to_owned()
}

pub fn resident_kib(pid: u32) -> u64 {
    let resident = status(pid, "RssAnon");
    resident.trim_end_matches(" kB").parse().unwrap()
}

/// The ids of the eBPF programs that a process holds.
pub fn probes_of(pid: u32) -> BTreeSet<u32> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap();
    let id = |entry: fs::DirEntry| {
        let info = fs::read_to_string(entry.path()).ok()?;
        let id = info.lines().find_map(|line| line.strip_prefix("prog_id:"));
        id?.trim().parse().ok()
    };
    descriptors.flatten().filter_map(id).collect()
}

/// Waits until the process has nothing open that makes a probe run.
#[track_caller]
pub fn wait_until_detached(pid: u32) {
    wait_for("the probes to be detached", || {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        let mut kinds = descriptors.filter_map(|it| fs::read_link(it.path()).ok());
        let attaches = |kind: &str| {
            kind.starts_with("anon_inode:")
                && (kind.contains("link") || kind.contains("perf_event"))
        };
        (!kinds.any(|it| attaches(&it.to_string_lossy()))).then_some(())
    });
}
