//! Opens sockets in another process's network namespace.
//!
//! A socket stays in the namespace where it was made, so only a short-lived thread or child enters.

#![expect(unsafe_code, reason = "it clones a child that shares its descriptors")]

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{io, thread};

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockProtocol, SockType, SockaddrStorage};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rustix::io::{DupFlags, dup3};
use serde::{Deserialize, Serialize};

use crate::errno::to_nix;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// A kind of socket that tracyd opens in a process's network namespace.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SocketKind {
    TcpV4,
    TcpV6,
    /// A netlink socket that lists other sockets.
    Diagnostics,
    /// A netlink socket that changes interfaces. It cannot be deserialized, so no worker can ask
    /// for one.
    #[serde(skip)]
    Route,
}

/// Connects a socket that `open` makes, and gives up within a second.
pub fn connect(
    open: impl FnOnce(SocketKind) -> io::Result<OwnedFd>,
    address: SocketAddr,
) -> io::Result<TcpStream> {
    let stream = TcpStream::from(open(match address {
        SocketAddr::V4(_) => SocketKind::TcpV4,
        SocketAddr::V6(_) => SocketKind::TcpV6,
    })?);
    // On Linux this bounds `connect` too.
    stream.set_write_timeout(Some(CONNECT_TIMEOUT))?;
    socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(address))?;
    stream.set_write_timeout(None)?;
    Ok(stream)
}

impl SocketKind {
    /// Opens an unconnected socket in the calling thread's namespace.
    pub fn open(self) -> nix::Result<OwnedFd> {
        let netlink = |protocol| (AddressFamily::Netlink, SockType::Datagram, Some(protocol));
        let (family, style, protocol) = match self {
            Self::TcpV4 => (AddressFamily::Inet, SockType::Stream, None),
            Self::TcpV6 => (AddressFamily::Inet6, SockType::Stream, None),
            Self::Diagnostics => netlink(SockProtocol::NetlinkSockDiag),
            Self::Route => netlink(SockProtocol::NetlinkRoute),
        };
        socket::socket(family, style, SockFlag::SOCK_CLOEXEC, protocol)
    }

    /// Opens an unconnected socket in `namespace`, which is a process's `ns/net`.
    pub fn open_in(self, namespace: &File) -> io::Result<OwnedFd> {
        if namespace.metadata()?.ino() == fs::metadata("/proc/thread-self/ns/net")?.ino() {
            return Ok(self.open()?);
        }
        let opened = thread::scope(|scope| scope.spawn(|| self.enter_and_open(namespace)).join());
        match opened.expect("the thread does not panic") {
            Err(Errno::EPERM) => self.open_as_owner(namespace).map_err(|_| {
                io::Error::other(
                    "not permitted to enter its network namespace; run tracyd with sudo, or give \
                     it CAP_SYS_ADMIN",
                )
            }),
            opened => Ok(opened?),
        }
    }

    fn enter_and_open(self, namespace: &File) -> nix::Result<OwnedFd> {
        setns(namespace, CloneFlags::CLONE_NEWNET)?;
        self.open()
    }

    /// A user may enter the user namespaces that they made, and from there the network namespace.
    /// That takes a process with one thread, so a child does it, and shares this one's descriptors.
    fn open_as_owner(self, namespace: &File) -> nix::Result<OwnedFd> {
        // SAFETY: the request takes no pointer.
        let users =
            Errno::result(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let users = unsafe { OwnedFd::from_raw_fd(users) };
        let mut result = self.open()?;
        let mut replace_result = || {
            // The namespace's own processes must not be able to trace the child.
            prctl::set_dumpable(false)?;
            setns(&users, CloneFlags::CLONE_NEWUSER)?;
            let socket = self.enter_and_open(namespace)?;
            dup3(&socket, &mut result, DupFlags::CLOEXEC).map_err(to_nix)
        };
        // SAFETY: the child has its own copy of the memory, and makes only system calls, so it needs
        // no lock that another thread may hold. Its exit raises no signal.
        let child = Errno::result(unsafe {
            libc::syscall(libc::SYS_clone, libc::CLONE_FILES, 0, 0, 0, 0)
        })?;
        if child == 0 {
            let status = replace_result().is_err().into();
            // SAFETY: the call takes no pointer. It skips the parent's exit handlers.
            unsafe { libc::_exit(status) }
        }
        loop {
            match waitpid(Pid::from_raw(child as i32), Some(WaitPidFlag::__WALL)) {
                Err(Errno::EINTR) => {}
                Ok(WaitStatus::Exited(_, 0)) => return Ok(result),
                _ => return Err(Errno::EPERM),
            }
        }
    }
}
