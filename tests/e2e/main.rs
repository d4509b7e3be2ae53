//! End-to-end tests of the `tracyd` binary.

mod capture;
mod cli;
mod crash;
#[path = "../../fuzz/src/targets/mod.rs"]
mod fuzz_targets;
mod guest;
mod helpers;
mod host;
mod ingest;
mod memory;
mod repository;
mod scripts;
mod service;
mod uprobes;
mod viewer;
