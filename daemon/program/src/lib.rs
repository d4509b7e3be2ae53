//! All that this side of tracyd may know of a process, since it runs without privilege.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;

use tracyd_recording::{Frame, ProcessId, ThreadId, Time};
use tracyd_sys::ipc::Handover;

/// The name that a stock client gives to the thread that serves its port.
pub const PROFILER_THREAD: &str = "Tracy Profiler";

/// What it takes to find a process's Tracy client and to reach it.
pub trait ProcessAccess {
    /// Opens a file under the process's `/proc/PID`, or the directory `task`.
    fn open_proc(&self, file: &str) -> io::Result<File>;

    /// Its sockets, without those that its parent holds too: children inherit Tracy's listener.
    fn socket_inodes(&self) -> io::Result<Vec<u64>>;

    /// A `NETLINK_SOCK_DIAG` socket in its network namespace.
    fn socket_diag(&self) -> io::Result<OwnedFd>;

    /// Connects from inside its network namespace, and gives up within a second.
    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream>;
}

/// One program image of a session's process.
pub trait Target: ProcessAccess + Send + Sync {
    fn process(&self) -> ProcessId;

    fn pid(&self) -> u32;

    fn name(&self) -> String;

    /// False once the process has exited, or has executed another program.
    fn is_alive(&self) -> bool;

    /// An exit or an exec before this time shows in [`is_alive`](Self::is_alive).
    fn known_until(&self) -> Time;

    /// Opens a file as the process sees it.
    fn open_file(&self, path: &Path) -> io::Result<File>;

    fn open_executable(&self) -> io::Result<File>;

    /// The thread that had `tid`, in the process's own pid namespace, at `time`. It may block
    /// briefly, and makes up a thread for an id that the kernel never reported.
    fn thread(&self, tid: u32, time: Time) -> ThreadId;

    /// A name from the client wins over the kernel's.
    fn name_thread(&self, thread: ThreadId, name: &str);

    /// Places addresses, each inside an instruction, in the mappings that held at `time`.
    fn frames(&self, addresses: &[u64], time: Time) -> Vec<Frame>;

    /// A socket to the relay of its client on `port`. A handover starts that relay. Only the
    /// service has relays.
    fn share_client(&self, _port: u16, _handover: Option<Handover>) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
