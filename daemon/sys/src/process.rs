//! Handles on processes, and this process's priority and limits.

#![expect(
    unsafe_code,
    reason = "reading another process's limits has no safe wrapper"
)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal, setpriority_process,
    waitpid,
};
use tracing::debug;

use crate::errno::to_nix;

/// A handle on one process, which stays valid when another process reuses the id.
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> nix::Result<Self> {
        pidfd_open(to_pid(pid)?, PidfdFlags::empty())
            .map(Self)
            .map_err(to_nix)
    }

    pub fn has_exited(&self) -> bool {
        poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            PollTimeout::ZERO,
        ) == Ok(1)
    }

    /// Returns the process's id. That is `None` once the id is free again, for a process of another
    /// pid namespace, and for a descriptor that is no pidfd.
    pub fn pid(&self) -> Option<u32> {
        let info = std::fs::read(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd())).ok()?;
        let info = String::from_utf8_lossy(&info);
        info.lines()
            .find_map(|line| line.strip_prefix("Pid:"))?
            .trim()
            .parse()
            .ok()
            .filter(|&pid| pid != 0)
    }

    pub fn kill(&self) {
        if let Err(error) = pidfd_send_signal(&self.0, Signal::KILL) {
            debug!("cannot kill a process: {error}");
        }
    }
}

impl From<OwnedFd> for PidFd {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A child process that runs its program.
pub struct Child {
    pub pid: u32,
    pub handle: PidFd,
}

impl Child {
    /// Waits for its exit. Unlike nix's call, this knows real-time signals.
    pub fn wait(self) -> io::Result<ExitStatus> {
        let waited = waitpid(Some(to_pid(self.pid)?), WaitOptions::empty())?;
        let (_, status) = waited.ok_or(Errno::ECHILD)?;
        Ok(ExitStatus::from_raw(status.as_raw()))
    }
}

fn to_pid(pid: u32) -> nix::Result<Pid> {
    let positive = i32::try_from(pid).ok().and_then(Pid::from_raw);
    positive.ok_or(Errno::EINVAL)
}

/// Raises the calling thread's priority where that is allowed, so that it keeps up with the
/// programs that it profiles.
pub fn favour_this_thread() {
    const NICENESS: i32 = -20;
    // On Linux, `None` means the calling thread.
    if let Err(error) = setpriority_process(None, NICENESS) {
        let thread = std::thread::current();
        debug!(
            "cannot raise the priority of the thread {}: {error}",
            thread.name().unwrap_or("[unnamed]")
        );
    }
}

/// Gives this process the resource limits of another, as far as it may have them.
pub fn copy_limits(pid: u32) {
    for resource in 0..=libc::RLIMIT_RTTIME {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: `limit` outlives both calls. rustix's `prlimit` cannot read without writing.
        unsafe {
            if libc::prlimit(pid.cast_signed(), resource, std::ptr::null(), &mut limit) == 0 {
                libc::setrlimit(resource, &limit);
            }
        }
    }
}

/// Raises the limit on open files to the hard one, since each module and process takes a
/// descriptor.
pub fn raise_descriptor_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        debug!("cannot raise the limit on open files: {error}");
    }
}

/// The advice for a user whose session has run out of descriptors.
pub const MORE_DESCRIPTORS: &str = "raise `ulimit -Hn`, or the service's `LimitNOFILE`";

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(nix::libc::EMFILE)
}

pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Returns the bytes of a process's resident memory that no file backs.
pub fn anonymous_bytes(pid: u32) -> Option<u64> {
    let memory = procfs::process::Process::new(pid.cast_signed())
        .ok()?
        .statm()
        .ok()?;
    Some(memory.resident.saturating_sub(memory.shared) * procfs::page_size())
}
