//! Finds the mount through which a file was opened.

use std::fs::File;
use std::io;

use rustix::fs::{AtFlags, StatxFlags, statx};

/// The mount, device and inode of an open file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MountLocation {
    pub mount: u64,
    pub device: (u32, u32),
    pub inode: u64,
}

impl MountLocation {
    /// Uses only cached attributes, so it never waits for a file server.
    pub fn of(file: &File) -> io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = statx(file, c"", flags, StatxFlags::INO | StatxFlags::MNT_ID)?;
        Ok(Self {
            mount: status.stx_mnt_id,
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
        })
    }
}
