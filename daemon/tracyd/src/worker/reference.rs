//! The worker that does nothing but let its user read it, to show whether a caller is confined.

use std::io;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use nix::sys::prctl;
use nix::unistd::{dup2_stderr, read, write};

use super::seccomp;

/// Sends one byte when it is ready, and returns when the service closes the channel.
pub fn run(service: BorrowedFd) -> Result<()> {
    // Its user may debug it, and must get neither the service's log nor its cgroup that way.
    seccomp::restrict_to_waiting()?;
    dup2_stderr(io::stdout())?;
    prctl::set_dumpable(true)?;
    write(service, &[0])?;
    read(service, &mut [0])?;
    Ok(())
}
