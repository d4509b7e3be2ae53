//! The kernel as a source of events: samples, context switches, crashes and the lives of threads.
//!
//! The capture thread polls the ring buffers, merges their records by time, unwinds each sample
//! against the mappings that held then, and appends to the recording. Other threads call the broker,
//! open files and symbolize. Nothing here needs privilege.

mod capture;
mod crash;
mod dispatch;
mod files;
mod input;
mod inspect;
mod io_pool;
mod losses;
mod options;
mod parked;
mod poller;
mod process;
mod rate_control;
mod resources;
mod sched;
mod scripts;
mod session_info;
mod snapshot;
mod symbols;
mod thinning;
mod unwind;
mod uprobes;

pub use self::capture::{Capture, CaptureConfig, MAX_STALL};
pub use self::crash::identity::Identity;
pub use self::input::merge::{Merge, follow};
pub use self::input::perf_only::PerfOnly;
pub use self::options::{CaptureOptions, Opening, Sampling, Scope, UprobeOptions};
pub use self::session_info::session_info;
pub use self::snapshot::{Snapshot, snapshot};
pub use self::symbols::batch::to_symbol;
pub use self::symbols::debug_files::DebugFiles;
pub use self::symbols::perf_map::name_from_map;
pub use self::symbols::restore::{Restorer, read_source_file};
pub use self::unwind::parallel::MAX_UNWIND_THREADS;
pub use self::uprobes::prober::ProbeStart;
