//! Small types and helpers that every part of tracyd may use.

pub mod cached_map;
pub mod cgroup;
pub mod launchers;
pub mod notifier;
pub mod options;
pub mod perf_event;
pub mod text;
pub mod units;
