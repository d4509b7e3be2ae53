//! The mount through which a file was opened.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc::{AT_EMPTY_PATH, AT_STATX_DONT_SYNC, STATX_INO, STATX_MNT_ID, statx};

#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub mount: u64,
    pub device: (u32, u32),
    pub inode: u64,
}

impl Place {
    /// It asks no file server.
    pub fn of(file: &File) -> io::Result<Self> {
        let (flags, mask) = (AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_MNT_ID);
        let mut status = MaybeUninit::<statx>::zeroed();
        let (descriptor, buffer) = (file.as_raw_fd(), status.as_mut_ptr());
        // SAFETY: the path is a C string, and the buffer has room for what the kernel writes.
        Errno::result(unsafe { statx(descriptor, c"".as_ptr(), flags, mask, buffer) })?;
        // SAFETY: it holds only integers, and began as zeros.
        let status = unsafe { status.assume_init() };
        Ok(Self {
            mount: status.stx_mnt_id,
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
        })
    }
}
