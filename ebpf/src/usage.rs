//! The kernel's counts of what a thread and its process have used.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What a thread has used since it started, and the memory of its process.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Usage {
    pub cpu_ns: u64,
    pub faults: u64,
    /// These two count what reaches storage.
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// This is 0 for a thread that has let go of its memory.
    pub resident_bytes: u64,
    /// The most that the process has had, also before an exec or the session. The kernel updates it
    /// only when memory is released.
    pub peak_bytes: u64,
}
