//! What all benchmarks share.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::sys::time::TimeValLike;
use tracyd_test_support::{Output, Process, Sandbox};

pub const BINARY: &str = env!("CARGO_BIN_EXE_tracyd");

/// The CPU time of all descendants that have been reaped.
pub fn cpu_time_of_children() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}

/// Runs a command to its end, and gives the CPU time that it and its children took.
pub fn cpu_time(command: &mut Command) -> (Duration, Output) {
    let before = cpu_time_of_children();
    let output = Process::spawn(command).success();
    (cpu_time_of_children() - before, output)
}

/// Starts a service without rules, through which the sandbox's commands then record.
pub fn serve(sandbox: &Sandbox) -> Process {
    std::fs::write(sandbox.path("empty"), "").unwrap();
    let service = sandbox.spawn(
        BINARY,
        &["serve", "--config", "empty", "--state-dir", "state"],
    );
    service.wait_for_stderr("tracyd: ready");
    service
}

pub fn stop(service: Process) {
    service.signal(Signal::SIGTERM);
    service.success();
}

/// One figure from each round. It prints as its median and its range.
#[derive(Default)]
pub struct Rounds(Vec<f64>);

impl Rounds {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Rounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(1);
        let (median, least, most) = (self.median(), self.0[0], self.0[self.0.len() - 1]);
        write!(f, "{median:.digits$} ({least:.digits$} to {most:.digits$})")
    }
}
