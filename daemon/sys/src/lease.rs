//! A lease on a file, which tells when another process is about to write to it.

#![expect(unsafe_code, reason = "nix has no wrapper for leases")]

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc::{self, c_int};

const F_SETSIG: c_int = 10;

/// A read lease. Whoever opens the file for writing waits until this is dropped, or for the
/// kernel's `lease-break-time`.
pub struct ReadLease(File);

impl ReadLease {
    /// This takes the file's owner or CAP_LEASE, and a file that nobody has open for writing.
    pub fn take(file: &File) -> std::io::Result<Self> {
        let lease = Self(file.try_clone()?);
        // The default signal would end this process, and this one is ignored.
        lease.control(F_SETSIG, libc::SIGURG)?;
        lease.control(libc::F_SETLEASE, libc::F_RDLCK)?;
        Ok(lease)
    }

    /// Whether a writer waits for the lease, or has stopped waiting.
    pub fn is_broken(&self) -> bool {
        self.control(libc::F_GETLEASE, 0) != Ok(libc::F_RDLCK)
    }

    fn control(&self, command: c_int, argument: c_int) -> nix::Result<c_int> {
        // SAFETY: none of the commands takes a pointer.
        Errno::result(unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) })
    }
}

impl Drop for ReadLease {
    fn drop(&mut self) {
        // Other descriptors share the lease, so closing this one would not end it. It fails only if
        // the lease has already ended.
        let _ = self.control(libc::F_SETLEASE, libc::F_UNLCK);
    }
}
