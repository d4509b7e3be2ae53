//! A child that waits between its fork and its exec, so that profiling can start first.

#![expect(unsafe_code, reason = "it forks")]

use std::io::{self, PipeReader, PipeWriter, Read, Write};

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, fork};

use crate::process::{Child, PidFd};

/// A forked child that has not run its program yet. Dropping it makes the child exit.
pub struct HeldChild {
    pid: u32,
    release: PipeWriter,
    failure: PipeReader,
}

impl HeldChild {
    /// Forks the child. Once released, it calls `exec`, which returns only when it fails.
    pub fn fork(exec: impl FnOnce() -> io::Error) -> io::Result<Self> {
        assert_eq!(
            std::fs::read_dir("/proc/self/task")?.count(),
            1,
            "fork before starting threads"
        );
        let (mut released, release) = io::pipe()?;
        let (failure, mut failed) = io::pipe()?;
        // While SIGCHLD is ignored, the kernel keeps no child's status.
        // SAFETY: no handler is installed.
        let inherited = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        // SAFETY: this is the only thread, so the child finds no lock held.
        match unsafe { fork() }? {
            ForkResult::Parent { child } => Ok(Self {
                pid: child.as_raw() as u32,
                release,
                failure,
            }),
            ForkResult::Child => {
                drop(release);
                // SAFETY: this restores the disposition that the process had a moment ago.
                let _ = unsafe { signal(Signal::SIGCHLD, inherited) };
                if released.read_exact(&mut [0]).is_ok() {
                    let code = exec().raw_os_error().unwrap_or(libc::EINVAL);
                    let _ = failed.write_all(&code.to_ne_bytes());
                }
                // SAFETY: the call takes no pointer. It skips the parent's exit handlers.
                unsafe { libc::_exit(127) }
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Lets the child run its program, and returns when that has started.
    pub fn release(mut self) -> io::Result<Child> {
        let child = Child {
            pid: self.pid,
            handle: PidFd::open(self.pid)?,
        };
        self.release.write_all(&[0])?;
        let mut code = [0; size_of::<i32>()];
        match self.failure.read_exact(&mut code) {
            Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code))),
            // A successful exec closes the pipe.
            Err(_) => Ok(child),
        }
    }
}
