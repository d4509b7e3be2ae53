//! Reads the kernel's records, and puts them in order of time.

pub mod bpf;
pub mod mapped_code;
pub mod merge;
pub mod missed_probes;
pub mod perf_only;
pub mod record;
pub mod sideband;
