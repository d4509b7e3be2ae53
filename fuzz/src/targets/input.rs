//! Turns the bytes of an input into what a parser takes.

use std::fs::File;
use std::io::Write;

use nix::sys::memfd::{MFdFlags, memfd_create};

/// Inputs have markers between their parts, and no lengths, so a mutation may resize a part.
pub fn split<'a>(input: &'a [u8], marker: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let ends = memchr::memmem::find_iter(input, marker).chain([input.len()]);
    ends.scan(0, move |start, end| {
        Some(&input[std::mem::replace(start, end + marker.len())..end])
    })
}

/// Puts an input into a file in memory, for a parser that reads files.
pub fn memory_file(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}
