//! Records that wait in memory for their turn in the merge.

use super::perf_record::PerfRecord;
use super::sideband::Sideband;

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
