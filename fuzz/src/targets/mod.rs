//! Each parser as a function of bytes, which panics when the parser breaks a promise.
//!
//! `make fuzz` drives these with libFuzzer, and `tests/e2e/cli/parsers.rs` with seeded mutations.

mod client;
mod control;
mod elf;
pub mod input;
mod jitdump;
mod perf_map;
pub mod recording;
pub mod scene;
mod scripts;
mod viewer;

/// A parser to fuzz, with the inputs that fuzzing starts from.
pub struct Target {
    pub name: &'static str,
    /// Returns how many things the parser made of the input, to show that inputs get deep.
    pub run: fn(&[u8]) -> u64,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

#[rustfmt::skip]
pub const TARGETS: [Target; 9] = [
    Target { name: "client", run: client::run, seeds: client::seeds },
    Target { name: "viewer", run: viewer::run, seeds: viewer::seeds },
    Target { name: "recording", run: recording::run, seeds: recording::seeds },
    Target { name: "control", run: control::run, seeds: control::seeds },
    Target { name: "perf-map", run: perf_map::run, seeds: perf_map::seeds },
    Target { name: "scripts", run: scripts::run, seeds: scripts::seeds },
    Target { name: "jitdump", run: jitdump::run, seeds: jitdump::seeds },
    Target { name: "unwinder", run: elf::unwind, seeds: elf::unwinding_seeds },
    Target { name: "names", run: elf::name, seeds: elf::naming_seeds },
];
