//! Reads the kernel's records, and puts them in order of time.

pub mod bpf;
pub mod hotplug;
pub mod mapped_code;
pub mod merge;
pub mod owned_record;
pub mod perf_only;
pub mod perf_record;
pub mod record;
pub mod sideband;
