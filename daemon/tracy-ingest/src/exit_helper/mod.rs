//! A process that outlives the session, so that `TRACY_NO_EXIT` never keeps a program waiting.
//!
//! It watches the processes that inherited its mark in their environment. The session closes a pipe
//! when it ends or dies. From then on, the helper releases each client that waits at its exit, and
//! it ends with the last of those processes.

mod marked;

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;
use std::{fs, io, mem, thread};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use tracing::debug;
use tracyd_sys::preload::MARK_VARIABLE;

use self::marked::MarkedProcesses;
use crate::local_process::LocalProcess;
use crate::release::make_reachable;

/// The processes are listed this often while the session lives.
const SESSION_SWEEP_MS: u16 = 1000;
const FIRST_SWEEP_MS: u16 = 50;

/// They are listed this often once it has ended.
const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// The session's handle on the exit helper, which starts to release clients when this is dropped.
pub struct ExitHelper {
    pid: u32,
    pipe: Option<ChildStdin>,
}

impl ExitHelper {
    /// Runs `tracyd exit-helper`, which has to call [`main`].
    pub fn spawn(log_environment: Vec<(&'static str, OsString)>) -> io::Result<Self> {
        // They are listed here, since the program may start before the exit helper does.
        let older_listeners =
            LocalProcess::open(std::process::id(), &[]).and_then(|own| own.listeners());
        let older_listeners = older_listeners.iter().flatten();
        // The reader of a pipe would wait for the exit helper, which lives as long as any descendant.
        let is_pipe = fs::metadata("/proc/self/fd/2").is_ok_and(|it| it.file_type().is_fifo());
        let stderr = match log_environment.is_empty() || is_pipe {
            true => Stdio::null(),
            false => Stdio::inherit(),
        };
        // A process group of its own lets it survive Ctrl-C.
        let mut child = Command::new("/proc/self/exe")
            .arg0("tracyd")
            .arg("exit-helper")
            .args(older_listeners.map(|it| it.inode.to_string()))
            .process_group(0)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(stderr)
            .envs(log_environment)
            .spawn()?;
        debug!("started the exit helper as process {}", child.id());
        Ok(Self {
            pid: child.id(),
            pipe: child.stdin.take(),
        })
    }

    /// Returns the pipe whose closing tells the helper that the session has ended.
    pub fn into_pipe(self) -> Option<OwnedFd> {
        self.pipe.map(OwnedFd::from)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub(super) fn mark(&self) -> (&'static str, String) {
        (MARK_VARIABLE, self.pid.to_string())
    }
}

/// Runs the exit helper. `owner` is the user that the program runs as. `older_listeners` has the
/// inodes of the listeners that were there before the program. `upkeep` is called about once a second
/// at least.
pub fn main(owner: u32, older_listeners: Vec<u64>, upkeep: impl Fn()) -> io::Result<()> {
    // It ends by itself, and `pkill tracyd` must not leave clients waiting for ever.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    // A terminal may send this to a background process that logs.
    SigSet::from(Signal::SIGTTOU).thread_block()?;
    let mut processes = MarkedProcesses::new(owner, older_listeners).map_err(io::Error::other)?;
    let pipe = io::stdin();
    let mut hang_up = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
    // The first sweep finds the program while it waits to start, and is still the session's child.
    let mut pause = FIRST_SWEEP_MS;
    while poll(&mut hang_up, mem::replace(&mut pause, SESSION_SWEEP_MS))? == 0 {
        processes.sweep(|local, releaser| {
            make_reachable(local);
            releaser.release_if_stranded(local);
        })?;
        upkeep();
    }
    debug!("the session has ended, so the exit helper releases the clients that wait");
    // One sweep can miss a process that is just executing, or handing over to a child.
    let mut empty_sweeps = 0;
    while empty_sweeps < 2 {
        processes.sweep(|local, releaser| {
            make_reachable(local);
            releaser.release_if_waiting(local);
        })?;
        empty_sweeps = if processes.is_empty() {
            empty_sweeps + 1
        } else {
            0
        };
        upkeep();
        thread::sleep(SWEEP_INTERVAL);
    }
    debug!("the exit helper ends, since no process of the session is left");
    Ok(())
}
