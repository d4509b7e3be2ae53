//! The profiled processes: their threads, mappings and modules.

pub mod budget;
pub mod copied_code;
pub mod generated;
pub mod jit_runtime;
pub mod live_memory;
pub mod loader;
pub mod mapped_file;
pub mod mappings;
pub mod modules;
pub mod moved_code;
pub mod observer;
pub mod open_module;
pub mod program;
pub mod prune;
pub mod tasks;
#[cfg(test)]
pub mod testing;
