//! The profiled processes: their threads, mappings and modules.

pub mod generated;
pub mod mappings;
pub mod modules;
pub mod program;
pub mod prune;
pub mod tasks;
