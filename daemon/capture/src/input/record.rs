//! The kernel's records, whether they come from the probes or from perf alone.

use tracyd_ebpf::{Record, TaskKey};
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
    /// So many periods of CPU time, of which not even the thread is known.
    Unattributed {
        periods: u64,
    },
    /// Without the probes, the status is known only until the parent has collected it.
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
