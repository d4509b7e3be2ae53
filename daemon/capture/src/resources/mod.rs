//! Each process's memory and its use of other resources.

mod blocks;
mod heap_coverage;
pub mod recorder;
mod usage;
