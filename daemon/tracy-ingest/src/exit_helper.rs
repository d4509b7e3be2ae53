//! A process that outlives the session, so that `TRACY_NO_EXIT` never keeps a program waiting.
//!
//! It watches the processes that inherited its mark in their environment. Once the session has
//! closed a pipe, by ending or by dying, it releases each client that waits at its exit, and leaves
//! with the last of those processes.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{FDTarget, Process, Stat, all_processes};
use procfs::{ProcError, ProcResult};
use tracyd_program::ProcessAccess;
use tracyd_sys::netlink;
use tracyd_sys::network::{self, SocketKind};

use crate::find_port::{self, Listener, Search};
use crate::handshake::{self, Refusal};
use crate::process::{self, ClientThreads};

/// Holds the exit helper's pid.
const MARK: &str = "TRACYD_GUARDIAN";

/// While the session lives, and after.
const SESSION_SWEEP_MS: u16 = 1000;
const FIRST_SWEEP_MS: u16 = 50;

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// How long a client waits at its exit for the session, as with the preloaded library.
const STRANDED_AFTER: Duration = Duration::from_secs(5);

/// How long one client may keep the others waiting.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The session's end. Dropping it sets the exit helper to work.
pub struct ExitHelper {
    pid: u32,
    pipe: Option<ChildStdin>,
}

impl ExitHelper {
    /// Runs `tracyd exit-helper`, which has to call [`main`].
    pub fn spawn() -> io::Result<Self> {
        // They are listed here, since the program may start before the exit helper does.
        let older_listeners = Process::myself().and_then(|own| listeners_of(&own));
        let older_listeners = older_listeners.iter().flatten();
        // It must survive Ctrl-C, and must not keep the readers of tracyd's output waiting.
        let mut child = Command::new("/proc/self/exe")
            .arg0("tracyd")
            .arg("exit-helper")
            .args(older_listeners.map(|it| it.inode.to_string()))
            .process_group(0)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self {
            pid: child.id(),
            pipe: child.stdin.take(),
        })
    }

    /// Whoever holds this is the session.
    pub fn into_pipe(self) -> Option<OwnedFd> {
        self.pipe.map(OwnedFd::from)
    }

    pub(super) fn mark(&self) -> (&'static str, String) {
        (MARK, self.pid.to_string())
    }
}

/// `owner` is the user that the program runs as. `older_listeners` has the inodes of the listeners
/// that were there before the program.
pub fn main(owner: u32, older_listeners: Vec<u64>) -> io::Result<()> {
    // It leaves by itself, and `pkill tracyd` must not leave clients waiting for ever.
    SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    let mut processes = MarkedProcesses::new(owner, older_listeners).map_err(io::Error::other)?;
    let pipe = io::stdin();
    let mut hang_up = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
    // The first sweep finds the program while it waits to start, and is still the session's child.
    let mut pause = FIRST_SWEEP_MS;
    while poll(&mut hang_up, mem::replace(&mut pause, SESSION_SWEEP_MS))? == 0 {
        processes.sweep(|local, releaser| {
            local.make_reachable();
            releaser.release_if_stranded(local);
        })?;
    }
    // One sweep can miss a process that is just executing, or handing over to a child.
    let mut empty_sweeps = 0;
    while empty_sweeps < 2 {
        processes.sweep(|local, releaser| {
            local.make_reachable();
            releaser.release_if_waiting(local);
        })?;
        empty_sweeps = if processes.marked.is_empty() {
            empty_sweeps + 1
        } else {
            0
        };
        thread::sleep(SWEEP_INTERVAL);
    }
    Ok(())
}

struct MarkedProcesses {
    mark: String,
    /// The exit helper's own start. No process that is older is looked into.
    started: u64,
    /// The process that started the exit helper, and the program.
    engine: i32,
    owner: u32,
    /// With the time at which each started.
    marked: HashMap<i32, (u64, ClientReleaser)>,
    older: HashSet<i32>,
    older_listeners: Vec<u64>,
}

impl MarkedProcesses {
    fn new(owner: u32, older_listeners: Vec<u64>) -> ProcResult<Self> {
        Ok(Self {
            mark: std::process::id().to_string(),
            started: Process::myself()?.stat()?.starttime,
            engine: Pid::parent().as_raw(),
            owner,
            marked: HashMap::new(),
            older: HashSet::new(),
            older_listeners,
        })
    }

    fn sweep(&mut self, visit: impl Fn(&LocalProcess, &mut ClientReleaser)) -> io::Result<()> {
        let (mut marked, older) = (mem::take(&mut self.marked), mem::take(&mut self.older));
        let is_engine_there = Pid::parent().as_raw() == self.engine && self.engine > 1;
        for process in all_processes().map_err(io::Error::other)?.flatten() {
            let pid = process.pid;
            let stat = (!older.contains(&pid))
                .then(|| process.stat().ok())
                .flatten();
            let Some(stat) = stat.filter(|stat| stat.starttime >= self.started) else {
                self.older.insert(pid);
                continue;
            };
            let known = marked
                .remove(&pid)
                .filter(|(start, _)| *start == stat.starttime);
            // A server may overwrite its environment with a title, and anyone can forge the mark.
            let descends =
                (stat.ppid == self.engine && is_engine_there && Pid::from_raw(pid) != Pid::this())
                    || self.marked.contains_key(&stat.ppid)
                    || marked.contains_key(&stat.ppid);
            let is_owners = process.uid().is_ok_and(|uid| uid == self.owner);
            let local = LocalProcess::new(process, &stat, &self.older_listeners);
            let has_mark = || process::variable(&local, MARK).is_some_and(|mark| mark == self.mark);
            if known.is_some() || descends || (is_owners && has_mark()) {
                let (start, mut releaser) =
                    known.unwrap_or((stat.starttime, ClientReleaser::default()));
                visit(&local, &mut releaser);
                self.marked.insert(pid, (start, releaser));
            }
        }
        Ok(())
    }
}

/// The listeners of a process whose threads do not show that it is still running.
fn waiting_at_exit(host: &dyn ProcessAccess, threads: ClientThreads) -> Vec<Listener> {
    if threads.symbol_workers >= threads.profilers {
        return Vec::new();
    }
    let own = find_port::own(host).unwrap_or_default();
    find_port::plausible(own, Search::StockOnAnyPort, find_port::chosen_port(host))
}

/// What was done for one process.
#[derive(Default)]
pub(super) struct ClientReleaser {
    suspected: HashSet<u64>,
    /// When each was last released.
    released: HashMap<u64, Instant>,
    used_up: HashSet<u64>,
    unserved_since: Option<Instant>,
}

impl ClientReleaser {
    /// A session cannot reach every client, such as one of a process that has left it.
    fn release_if_stranded(&mut self, local: &LocalProcess) {
        let threads = ClientThreads::of(local).unwrap_or_default();
        let is_unserved = threads.image_workers < threads.profilers
            && (waiting_at_exit(local, threads).iter()).any(|it| !local.is_connected(it));
        self.unserved_since = is_unserved.then(|| self.unserved_since.unwrap_or_else(Instant::now));
        if self
            .unserved_since
            .is_some_and(|it| it.elapsed() > STRANDED_AFTER)
        {
            self.release_if_waiting(local);
        }
    }

    /// An on-demand client waits anew after each connection, so it may need several.
    ///
    /// Nothing shows which of a process's clients waits, so they take turns, one at each call. A
    /// client must not begin its exit just after a connection: see docs/zones.md.
    pub(super) fn release_if_waiting(&mut self, host: &dyn ProcessAccess) {
        let threads = ClientThreads::of(host).unwrap_or_default();
        let may_be_running = threads.image_workers >= threads.profilers;
        let mut listeners = waiting_at_exit(host, threads);
        listeners.sort_by_key(|listener| self.released.get(&listener.inode));
        for listener in listeners {
            // A client that is starting may not have named its symbol worker yet.
            // One with the preloaded library may be about to stop waiting by itself.
            if (may_be_running || process::has_preload(host))
                && self.suspected.insert(listener.inode)
            {
                continue;
            }
            // A crash freezes the image worker, so it does not prove that the program runs.
            let spared = may_be_running && self.released.contains_key(&listener.inode);
            if spared || self.used_up.contains(&listener.inode) {
                continue;
            }
            let start = Instant::now();
            match handshake::release(host, listener.address, &mut || start.elapsed() < TIMEOUT) {
                Ok(()) => {
                    self.released.insert(listener.inode, start);
                    return;
                }
                // On a busy machine, a client may hang up before it has been greeted.
                Err(Refusal::Io(_) | Refusal::NotTracy) => {}
                Err(_) => _ = self.used_up.insert(listener.inode),
            }
        }
    }
}

/// A process as the exit helper or a relay reaches it, with its own privileges.
pub(super) struct LocalProcess<'a> {
    pub process: Process,
    pub older_listeners: &'a [u64],
}

impl<'a> LocalProcess<'a> {
    /// A first thread that has exited shows no sockets, so another stands for it.
    fn new(process: Process, stat: &Stat, older_listeners: &'a [u64]) -> Self {
        let other = || {
            let mut threads = process.tasks().ok()?.flatten();
            Process::new(threads.find(|thread| thread.tid != stat.pid)?.tid).ok()
        };
        let process = (stat.state == 'Z').then(other).flatten().unwrap_or(process);
        Self {
            process,
            older_listeners,
        }
    }

    /// Where loopback is down, as in a bare sandbox, nothing else can ever end a client's wait.
    fn make_reachable(&self) {
        let is_unreachable = |listener: &Listener| {
            let probe = self.connect(listener.address);
            probe.is_err_and(|error| error.kind() == io::ErrorKind::NetworkUnreachable)
        };
        let threads = ClientThreads::of(self).unwrap_or_default();
        if waiting_at_exit(self, threads).iter().any(is_unreachable) {
            // Without the right to do so, the session's notice is all that is left.
            let _ = self
                .socket(SocketKind::Route)
                .and_then(netlink::raise_loopback);
        }
    }

    fn is_connected(&self, listener: &Listener) -> bool {
        let sockets = self.process.tcp().unwrap_or_default();
        (sockets.iter())
            .any(|it| it.state == TcpState::Established && it.local_address == listener.address)
    }

    fn socket(&self, kind: SocketKind) -> io::Result<OwnedFd> {
        match self.is_hidden() {
            true => Ok(kind.open()?),
            false => kind.open_in(&self.open_proc("ns/net")?),
        }
    }

    /// Whether its descriptors may not be listed, as those of an undumpable or setuid process.
    fn is_hidden(&self) -> bool {
        matches!(
            self.process.open_relative("ns/net"),
            Err(ProcError::PermissionDenied(_))
        )
    }

    /// The listeners that a hidden process's client may have: those of its user on loopback, which
    /// are newer than the exit helper and which no visible process holds.
    fn unattributed_listeners(&self) -> ProcResult<Vec<u64>> {
        let uid = self.process.status()?.fuid;
        let mut listeners = listeners_of(&self.process)?;
        let visible = all_processes()?.flatten().flat_map(|it| sockets(&it));
        let others: HashSet<_> = visible
            .chain(self.older_listeners.iter().copied())
            .collect();
        listeners.retain(|it| {
            it.uid == uid && it.local_address.ip().is_loopback() && !others.contains(&it.inode)
        });
        Ok(listeners.iter().map(|it| it.inode).collect())
    }
}

/// The IPv4 listeners in a process's network namespace, which anyone may read.
fn listeners_of(process: &Process) -> ProcResult<Vec<TcpNetEntry>> {
    let mut sockets = process.tcp()?;
    sockets.retain(|socket| socket.state == TcpState::Listen);
    Ok(sockets)
}

fn sockets(process: &Process) -> HashSet<u64> {
    let descriptors = process.fd().into_iter().flatten().flatten();
    let inode = |target| match target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    };
    descriptors.filter_map(|fd| inode(fd.target)).collect()
}

impl ProcessAccess for LocalProcess<'_> {
    fn open_proc(&self, file: &str) -> io::Result<File> {
        self.process.open_relative(file).map_err(io::Error::other)
    }

    fn socket_inodes(&self) -> io::Result<Vec<u64>> {
        if self.is_hidden() {
            return self.unattributed_listeners().map_err(io::Error::other);
        }
        let parent = self.process.stat().and_then(|stat| Process::new(stat.ppid));
        let inherited = parent.as_ref().map(sockets).unwrap_or_default();
        Ok(sockets(&self.process)
            .difference(&inherited)
            .copied()
            .collect())
    }

    fn socket_diag(&self) -> io::Result<OwnedFd> {
        self.socket(SocketKind::Diagnostics)
    }

    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        network::connect(|kind| self.socket(kind), address)
    }
}
