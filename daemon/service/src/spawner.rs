//! Starts workers' processes from a thread that has descriptors of its own.
//!
//! A child closes all that it inherits, and closing a file on a hung FUSE mount never returns. So
//! it must not inherit what callers have sent to the service.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::thread::{self, JoinHandle};

use nix::sched::{CloneFlags, unshare};
use serde::{Deserialize, Serialize};
use tracing::warn;
use tracyd_sys::ipc::{self, Sender};

/// A handle on the thread that starts workers.
pub struct Spawner {
    line: Mutex<(Sender, mpsc::Receiver<io::Result<Child>>)>,
    thread: JoinHandle<()>,
}

/// A request for a worker. It carries the worker's standard input, since a socket is the only way
/// to pass a descriptor to that thread.
#[derive(Serialize, Deserialize)]
struct Request {
    /// The name that `ps` shows.
    name: String,
}

impl Spawner {
    /// Starts the thread. Call it before the first call is accepted.
    pub fn start(environment: Vec<(&'static str, OsString)>) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (outbox, children) = mpsc::channel();
        let (started, start) = mpsc::channel::<()>();
        let thread = thread::Builder::new().name("spawner".into()).spawn(move || {
            if let Err(error) = unshare(CloneFlags::CLONE_FILES) {
                warn!(
                    "`unshare` is refused ({error}), so one user's hung mount can keep all sessions from starting"
                );
            }
            drop(started);
            let (_, mut requests) = ipc::channel(theirs);
            while let Ok(Some((Request { name }, mut descriptors))) = requests.receive()
                && let Some(input) = descriptors.pop()
                && outbox.send(spawn_worker(&name, input, &environment)).is_ok()
            {}
        })?;
        let _ = start.recv();
        let line = Mutex::new((ipc::channel(ours).0, children));
        Ok(Self { line, thread })
    }

    /// Whether the thread has ended, as it does when a request cannot be sent.
    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn spawn(&self, name: &str, input: UnixStream) -> io::Result<Child> {
        let (requests, children) = &*self.line.lock().unwrap();
        requests.send_with(&Request { name: name.into() }, &[input.as_fd()])?;
        children.recv().map_err(io::Error::other)?
    }
}

fn spawn_worker(name: &str, input: OwnedFd, environment: &[(&str, OsString)]) -> io::Result<Child> {
    Command::new("/proc/self/exe")
        .arg0(name)
        .arg("worker")
        .env_clear()
        .envs(environment.iter().cloned())
        .current_dir("/")
        .process_group(0)
        .stdin(input)
        .stdout(Stdio::null())
        .spawn()
}
