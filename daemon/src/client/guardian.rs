//! A process that outlives the engine, so that `TRACY_NO_EXIT` never keeps a program waiting.
//!
//! It sleeps until the engine closes a pipe, by ending or by dying. Then it watches the processes
//! that inherited its mark in their environment, releases each client that waits at its exit, and
//! leaves with the last of them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use procfs::process::{FDTarget, Process, all_processes};

use super::Host;
use super::handshake::{self, Refusal};
use super::listener::{self, Search};
use super::process::{self, ClientThreads};

/// Holds the guardian's pid.
const MARK: &str = "TRACYD_GUARDIAN";

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// How long one client may keep the others waiting.
const PATIENCE: Duration = Duration::from_secs(2);

/// The engine's end. Dropping it sets the guardian to work.
pub struct Guardian {
    pid: u32,
    _pipe: Option<ChildStdin>,
}

impl Guardian {
    /// Runs `tracyd guardian`, which has to call [`main`].
    pub fn spawn() -> io::Result<Self> {
        // It must survive Ctrl-C, and must not keep the readers of tracyd's output waiting.
        let mut child = Command::new("/proc/self/exe")
            .arg0("tracyd")
            .arg("guardian")
            .process_group(0)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self {
            pid: child.id(),
            _pipe: child.stdin.take(),
        })
    }

    pub(super) fn mark(&self) -> (&'static str, String) {
        (MARK, self.pid.to_string())
    }
}

pub fn main() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;

    let own = Process::myself().and_then(|process| process.stat());
    let started = own.map_err(io::Error::other)?.starttime;
    let mark = Some(std::process::id().to_string());
    let mut wards = HashMap::new();
    let mut strangers = HashSet::new();
    // One sweep can miss a process that is just executing, or handing over to a child.
    let mut empty_sweeps = 0;
    while empty_sweeps < 2 {
        let (mut old_wards, old_strangers) = (wards, strangers);
        (wards, strangers) = Default::default();
        for process in all_processes().map_err(io::Error::other)?.flatten() {
            let pid = process.pid;
            let is_older = || process.stat().is_ok_and(|stat| stat.starttime < started);
            if old_strangers.contains(&pid) || is_older() {
                strangers.insert(pid);
                continue;
            }
            let local = Local(process);
            if process::variable(&local, MARK) == mark {
                let mut ward: Ward = old_wards.remove(&pid).unwrap_or_default();
                ward.release_if_waiting(&local);
                wards.insert(pid, ward);
            }
        }
        empty_sweeps = if wards.is_empty() {
            empty_sweeps + 1
        } else {
            0
        };
        thread::sleep(SWEEP_INTERVAL);
    }
    Ok(())
}

/// What was done for one process.
#[derive(Default)]
pub(super) struct Ward {
    released: HashSet<u64>,
    used_up: HashSet<u64>,
}

impl Ward {
    /// Leaves a running client alone, as far as its threads show that it is running. An on-demand
    /// client waits anew after each connection, so it may need several.
    pub(super) fn release_if_waiting(&mut self, host: &dyn Host) {
        let threads = ClientThreads::of(host).unwrap_or_default();
        if threads.profilers == 0 || threads.symbol_worker {
            return;
        }
        let own = listener::own(host).unwrap_or_default();
        let chosen = listener::chosen_port(host);
        for listener in listener::plausible(own, Search::StockOnAnyPort, chosen) {
            // A crash freezes the image worker, so it does not prove that the program runs.
            let spared = threads.image_worker && self.released.contains(&listener.inode);
            if spared || self.used_up.contains(&listener.inode) {
                continue;
            }
            let start = Instant::now();
            match handshake::release(host, listener.address, &mut || start.elapsed() < PATIENCE) {
                Ok(()) => self.released.insert(listener.inode),
                Err(Refusal::Io(_)) => continue,
                Err(_) => self.used_up.insert(listener.inode),
            };
        }
    }
}

/// A process as the guardian reaches it, with its own privileges.
struct Local(Process);

impl Local {
    fn in_its_network<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let namespace = self.open_proc("ns/net")?;
        if namespace.metadata()?.ino() == std::fs::metadata("/proc/self/ns/net")?.ino() {
            return work();
        }
        thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                setns(namespace, CloneFlags::CLONE_NEWNET)?;
                work()
            });
            visitor.join().expect("opening a socket does not panic")
        })
    }
}

impl Host for Local {
    fn open_proc(&self, file: &str) -> io::Result<File> {
        self.0.open_relative(file).map_err(io::Error::other)
    }

    fn socket_inodes(&self) -> io::Result<Vec<u64>> {
        let sockets = |process: &Process| -> HashSet<u64> {
            let descriptors = process.fd().into_iter().flatten().flatten();
            let inode = |target| match target {
                FDTarget::Socket(inode) => Some(inode),
                _ => None,
            };
            descriptors.filter_map(|fd| inode(fd.target)).collect()
        };
        let parent = self.0.stat().and_then(|stat| Process::new(stat.ppid));
        let inherited = parent.as_ref().map(sockets).unwrap_or_default();
        Ok(sockets(&self.0).difference(&inherited).copied().collect())
    }

    fn socket_diag(&self) -> io::Result<OwnedFd> {
        let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkSockDiag);
        let flags = SockFlag::SOCK_CLOEXEC;
        self.in_its_network(|| Ok(socket(family, SockType::Datagram, flags, protocol)?))
    }

    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.in_its_network(|| TcpStream::connect_timeout(&address, PATIENCE))
    }
}
