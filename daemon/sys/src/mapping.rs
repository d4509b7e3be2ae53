//! Identifies a file in the way that `/proc/PID/maps` does.

#![expect(unsafe_code, reason = "it maps a file")]

use std::fs::{self, File};
use std::num::NonZeroUsize;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Returns the device and the inode number that mappings of the file have. On btrfs and overlayfs,
/// `stat` may give others.
pub fn mapped_as(file: &File) -> Option<((u32, u32), u64)> {
    let (length, protection) = (NonZeroUsize::MIN, ProtFlags::PROT_NONE);
    // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
    let address = unsafe { mmap(None, length, protection, MapFlags::MAP_PRIVATE, file, 0) }.ok()?;
    let maps = fs::read("/proc/self/maps");
    // SAFETY: nothing refers to the mapping.
    let _ = unsafe { munmap(address, length.get()) };
    let (maps, start) = (maps.ok()?, format!("{:08x}-", address.addr()));
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.starts_with(&start))?;
    let mut fields = line.split_whitespace().skip(3);
    let (major, minor) = fields.next()?.split_once(':')?;
    let number = |text| u32::from_str_radix(text, 16).ok();
    Some((
        (number(major)?, number(minor)?),
        fields.next()?.parse().ok()?,
    ))
}
