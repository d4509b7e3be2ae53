//! Signals a process, or reads its status.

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
