//! Holds the files of profiled programs without keeping their mounts busy.

pub mod copies;
pub mod memory;
pub mod root;
pub mod vdso;
