//! The profiled processes: their threads, mappings and modules.

pub mod generated;
pub mod loader;
pub mod mapped_file;
pub mod mappings;
pub mod modules;
pub mod observer;
pub mod open_module;
pub mod program;
pub mod prune;
pub mod tasks;
#[cfg(test)]
pub mod testing;
