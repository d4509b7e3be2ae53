//! Each parser as a function of bytes, which panics when the parser breaks a promise.
//!
//! `make fuzz` drives these with libFuzzer, and `tests/e2e/cli/parsers.rs` with seeded mutations.

mod client;
mod control;
mod elf;
mod perf_map;
pub mod recording;
pub mod scene;
mod viewer;

use std::fs::File;
use std::io::Write;

use nix::sys::memfd::{MFdFlags, memfd_create};

pub struct Target {
    pub name: &'static str,
    /// Returns how many things the parser made of the input, to show that inputs get deep.
    pub run: fn(&[u8]) -> u64,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

#[rustfmt::skip]
pub const TARGETS: [Target; 7] = [
    Target { name: "client", run: client::run, seeds: client::seeds },
    Target { name: "viewer", run: viewer::run, seeds: viewer::seeds },
    Target { name: "recording", run: recording::run, seeds: recording::seeds },
    Target { name: "control", run: control::run, seeds: control::seeds },
    Target { name: "perf-map", run: perf_map::run, seeds: perf_map::seeds },
    Target { name: "unwinder", run: elf::unwind, seeds: elf::unwinding_seeds },
    Target { name: "names", run: elf::name, seeds: elf::naming_seeds },
];

/// Inputs have markers between their parts, and no lengths, so a mutation may resize a part.
fn split<'a>(input: &'a [u8], marker: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let ends = memchr::memmem::find_iter(input, marker).chain([input.len()]);
    ends.scan(0, move |start, end| {
        Some(&input[std::mem::replace(start, end + marker.len())..end])
    })
}

pub fn memory_file(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}
