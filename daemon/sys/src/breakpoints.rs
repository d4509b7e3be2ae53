//! Two empty functions of tracyd's own, on which the cost of a uprobe is measured.

use std::arch::naked_asm;
use std::io;

use procfs::FromRead;
use procfs::process::MemoryMaps;

/// The kernel emulates the first instruction of this function when it is probed.
// SAFETY: the function keeps the calling convention.
#[unsafe(naked)]
pub extern "C" fn emulated() {
    naked_asm!("push rbp", "pop rbp", "ret");
}

/// The kernel single-steps the first instruction of this function when it is probed.
// SAFETY: the function keeps the calling convention.
#[unsafe(naked)]
pub extern "C" fn stepped() {
    naked_asm!("ret");
}

/// Returns where a function of this program lies in `/proc/self/exe`.
pub fn file_offset(function: extern "C" fn()) -> io::Result<u64> {
    let address = function as usize as u64;
    let maps = std::fs::read("/proc/self/maps")?;
    let maps = MemoryMaps::from_read(String::from_utf8_lossy(&maps).as_bytes());
    let mut maps = maps.map_err(io::Error::other)?.into_iter();
    let map = maps.find(|map| (map.address.0..map.address.1).contains(&address));
    let map = map.ok_or(io::ErrorKind::NotFound)?;
    Ok(address - map.address.0 + map.offset)
}
