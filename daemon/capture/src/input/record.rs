//! The kernel's records, whether they come from the probes or from perf alone.

use tracyd_ebpf::{Record, TaskKey};

use super::perf_only::PerfRecord;
use super::sideband::Sideband;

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

/// A record that was copied out of its ring, unlike the many that are read in place.
pub(crate) enum OwnedRecord {
    Probe(Box<[u8]>),
    Sideband(Sideband),
    PerfOnly(PerfRecord),
    /// Without the probes, this CPU's ring for switches was full from here on.
    Gap {
        cpu: u16,
    },
}
