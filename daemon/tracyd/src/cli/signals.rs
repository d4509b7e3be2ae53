//! The signals that ask tracyd to stop, taken as input so that it can finish its work.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use nix::libc::SI_KERNEL;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use procfs::process::Process;

/// A signal that has asked tracyd to stop.
#[derive(Clone, Copy)]
pub struct Stop {
    pub signal: u8,
    /// Whether the terminal sent it, in which case the rest of the foreground job got it too.
    pub from_terminal: bool,
}

/// The stop signals, blocked and read from a signalfd.
pub struct StopSignals {
    set: SigSet,
    descriptor: SignalFd,
}

impl StopSignals {
    /// Blocks the signals. Call it before starting any thread, and after starting every process.
    pub fn catch() -> Result<Self> {
        let mut set = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        let under_nohup =
            Process::myself()?.status()?.sigign & (1 << (Signal::SIGHUP as u32 - 1)) != 0;
        if !under_nohup {
            set.add(Signal::SIGHUP);
        }
        // With SIGXFSZ blocked, a limit on file sizes gives an error that can be explained.
        (set | Signal::SIGXFSZ).thread_block()?;
        let descriptor =
            SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { set, descriptor })
    }

    /// Returns at a signal, or after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Stop> {
        let mut watched = [PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN)];
        let timeout =
            PollTimeout::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX);
        let _ = poll(&mut watched, timeout);
        let info = self.descriptor.read_signal().ok()??;
        Some(Stop {
            signal: info.ssi_signo as u8,
            from_terminal: info.ssi_code == SI_KERNEL,
        })
    }

    /// Unblocks the signals, which end tracyd at once from now on.
    pub fn release(self) {
        while self.wait(Duration::ZERO).is_some() {}
        let _ = self.set.thread_unblock();
    }
}

impl AsFd for StopSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
