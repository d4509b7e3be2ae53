//! Gives frames their functions, files and lines.

pub mod annotate;
pub mod batch;
pub mod debug_files;
pub mod function;
pub mod kallsyms;
pub mod module_worker;
pub mod perf_map;
pub mod restore;
pub mod shared_symbols;
pub mod symbolizer;
pub mod variables;
