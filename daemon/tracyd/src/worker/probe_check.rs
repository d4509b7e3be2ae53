//! The worker that checks an ordinary user's uprobes against the file itself.

use std::fs::File;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use nix::unistd::write;
use tracyd_symbolize::{FileOffset, Image};

/// Answers the service with one byte, which is 1 if the probes are safe.
pub fn run(
    file: File,
    sites: &[(u64, u64)],
    is_users_own: bool,
    service: BorrowedFd,
) -> Result<()> {
    let probe = |&(offset, semaphore): &(u64, u64)| {
        (
            FileOffset(offset),
            (semaphore != 0).then_some(FileOffset(semaphore)),
        )
    };
    let probes = Vec::from_iter(sites.iter().map(probe));
    let is_safe = Image::open(file).is_ok_and(|image| image.are_safe_probes(&probes, is_users_own));
    write(service, &[is_safe.into()])?;
    Ok(())
}
