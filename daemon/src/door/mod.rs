//! The one way to privilege. Requests go in and descriptors come out, so that everything which
//! parses what a user controls can run without any.

mod kernel;
mod process;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

pub use kernel::KernelDoor;
pub use process::open_regular;

pub trait Door: Send + Sync {
    /// Follows these processes and their descendants, and opens the list of all followed threads.
    fn follow(&self, pids: &[u32]) -> io::Result<File>;

    /// Opens the list of a followed process's threads, with their states and saved registers.
    fn inspect(&self, pid: u32) -> io::Result<File>;

    fn open(&self, pid: u32, part: &Part) -> io::Result<File>;
}

/// Something of a process.
#[derive(Clone, Debug)]
pub enum Part {
    /// An entry of its `/proc` directory, from a short list.
    Proc(String),
    /// The file behind exactly this mapping, even if it was deleted or replaced.
    Mapping {
        start: u64,
        end: u64,
    },
    Executable,
    /// Its root directory, to resolve paths in.
    Root,
    /// The inode numbers of the sockets that it holds and its parent does not, 8 bytes each.
    SocketList,
    /// An unconnected socket in its network namespace.
    Socket(SocketKind),
}

#[derive(Clone, Copy, Debug)]
pub enum SocketKind {
    TcpV4,
    TcpV6,
    Diagnostics,
}

/// Where a session reads what the kernel saw.
pub struct Feeds {
    pub rings: OwnedFd,
    pub events: [OwnedFd; 2],
    /// One perf event for each CPU.
    pub sideband: Vec<OwnedFd>,
}
