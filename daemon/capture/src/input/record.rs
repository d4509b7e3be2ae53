//! The kernel's records, whether they come from the probes or from perf alone.

use tracyd_ebpf::{Record, TaskKey, Usage};
use tracyd_recording::Time;

use super::sideband::Sideband;

/// One record, as the merge passes it on.
pub enum Input<'a> {
    Probe {
        cpu: u16,
        record: Record<'a>,
    },
    Sideband(Sideband),
    /// Without the probes, a thread has run for one more period than its samples account for.
    Unsampled {
        task: TaskKey,
    },
    /// Some periods of CPU time were used by an unknown thread.
    Unattributed {
        periods: u64,
    },
    /// Without the probes, these are the counts of a whole process.
    Usage {
        pid: u32,
        now: Usage,
        before: Usage,
    },
    /// Without the probes, a process has exited. Its status is unknown if the parent has already
    /// collected it.
    Exited {
        pid: u32,
        status: Option<i32>,
    },
}

/// Takes the merge's records.
pub trait Sink {
    /// Whether the record can be taken now. If not, it is offered again later.
    fn is_ready(&mut self, record: &Record) -> bool;

    fn take(&mut self, time: Time, input: Input);
}
