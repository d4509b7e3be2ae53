//! Process descriptors, and a child that waits before it becomes its program.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, fork};

/// One process, whatever later gets its id.
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> nix::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    pub fn has_exited(&self) -> bool {
        poll(
            &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
            PollTimeout::ZERO,
        ) == Ok(1)
    }

    /// `None` once the id is free again, for a process of another pid namespace, and for a
    /// descriptor that is no pidfd.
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
        let no_details = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the only pointer is null, which the call allows.
        unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                self.0.as_raw_fd(),
                libc::SIGKILL,
                no_details,
                0,
            )
        };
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

/// A forked child that has not run its program yet. Dropping it makes the child exit.
pub struct HeldChild {
    pid: u32,
    release: PipeWriter,
    failure: PipeReader,
}

impl HeldChild {
    /// Once released, the child calls `exec`, which returns only when it fails.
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
                // SAFETY: this is what the process had a moment ago.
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

    /// Returns when the program has started.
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

pub struct Child {
    pub pid: u32,
    pub handle: PidFd,
}

impl Child {
    /// Waits for its exit. Unlike nix's call, this knows real-time signals.
    pub fn wait(self) -> io::Result<ExitStatus> {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        Errno::result(unsafe { libc::waitpid(self.pid.cast_signed(), &mut status, 0) })?;
        Ok(ExitStatus::from_raw(status))
    }
}

/// Lets the calling thread run ahead of the programs that it must keep up with, where allowed.
pub fn favour_this_thread() {
    const NICENESS: i32 = -20;
    // SAFETY: the call takes no pointer. On Linux, 0 means the calling thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS) };
}

/// Gives this process the resource limits of another, as far as it may have them.
pub fn copy_limits(pid: u32) {
    for resource in 0..=libc::RLIMIT_RTTIME {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: `limit` outlives both calls.
        unsafe {
            if libc::prlimit(pid.cast_signed(), resource, std::ptr::null(), &mut limit) == 0 {
                libc::setrlimit(resource, &limit);
            }
        }
    }
}

/// Each module and process takes a descriptor.
pub fn raise_descriptor_limit() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}

pub const MORE_DESCRIPTORS: &str = "raise `ulimit -Hn`, or the service's `LimitNOFILE`";

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    error.raw_os_error() == Some(nix::libc::EMFILE)
}
