//! What the kernel calls a file that is mapped.

use std::fs::{self, File};
use std::num::NonZeroUsize;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// The inode number that mappings of the file have. On overlayfs, older kernels give them that of
/// the file below, where `stat` may give another.
pub fn mapped_inode(file: &File) -> Option<u64> {
    let (length, protection) = (NonZeroUsize::MIN, ProtFlags::PROT_NONE);
    // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
    let address = unsafe { mmap(None, length, protection, MapFlags::MAP_PRIVATE, file, 0) }.ok()?;
    let maps = fs::read("/proc/self/maps");
    // SAFETY: nothing refers to the mapping.
    let _ = unsafe { munmap(address, length.get()) };
    let (maps, start) = (maps.ok()?, format!("{:08x}-", address.addr()));
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.starts_with(&start))?;
    line.split_whitespace().nth(4)?.parse().ok()
}
