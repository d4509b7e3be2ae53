//! Two empty functions of tracyd's own, on which the cost of a uprobe is measured.

use std::io;

use procfs::FromRead;
use procfs::process::MemoryMaps;

pub use crate::arch::{emulated, stepped};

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
