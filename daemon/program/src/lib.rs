//! The interface through which the unprivileged code that reads Tracy clients reaches a profiled
//! process.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;

use tracyd_recording::{Frame, ProcessId, ThreadId, Time};
use tracyd_sys::ipc::Handover;

/// The name that a stock client gives to the thread that serves its port.
pub const PROFILER_THREAD: &str = "Tracy Profiler";

/// Gives the access to a process that it takes to find its Tracy client and to connect to it.
pub trait ProcessAccess {
    /// Opens a file under the process's `/proc/PID`, or the directory `task`.
    fn open_proc(&self, file: &str) -> io::Result<File>;

    /// Lists the inodes of the process's sockets. Those that its parent holds too are left out,
    /// since children inherit Tracy's listener.
    fn socket_inodes(&self) -> io::Result<Vec<u64>>;

    /// Opens a `NETLINK_SOCK_DIAG` socket in the process's network namespace.
    fn socket_diag(&self) -> io::Result<OwnedFd>;

    /// Connects from inside its network namespace, and gives up within a second.
    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream>;
}

/// A program that a session's process runs, from its fork or exec to its next exec or its exit.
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

    /// Sets a thread's name from the Tracy client, which takes precedence over the kernel's.
    fn name_thread(&self, thread: ThreadId, name: &str);

    /// Says that the program's Tracy client marks frames, which take the place of probed ones.
    fn note_own_frames(&self) {}

    /// Places addresses, each inside an instruction, in the mappings that held at `time`.
    fn frames(&self, addresses: &[u64], time: Time) -> Vec<Frame>;

    /// Opens a socket to the relay of the process's client on `port`. A handover starts that relay.
    /// Only the service has relays.
    fn share_client(&self, _port: u16, _handover: Option<Handover>) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
