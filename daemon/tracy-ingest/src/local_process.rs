//! Access to a process without a broker, for the exit helper and the relays.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use nix::fcntl::OFlag;
use procfs::net::{TcpNetEntries, TcpNetEntry, TcpState};
use procfs::process::{Status, all_processes};
use procfs::{FromRead, FromReadSI, current_system_info};
use tracyd_program::ProcessAccess;
use tracyd_sys::network::{self, SocketKind};
use tracyd_sys::procfs::{open_at, own_sockets, sockets, stand_in};

/// A process that the caller reaches through `/proc`, with its own privileges.
pub struct LocalProcess<'a> {
    directory: File,
    older_listeners: &'a [u64],
}

impl<'a> LocalProcess<'a> {
    /// `older_listeners` has the inodes of listeners that are known not to be this process's.
    pub fn open(pid: u32, older_listeners: &'a [u64]) -> io::Result<Self> {
        let directory = File::open(format!("/proc/{pid}"))?;
        Ok(Self {
            directory: stand_in(&directory).unwrap_or(directory),
            older_listeners,
        })
    }

    /// Whether its listener at this address has a connection.
    pub fn is_connected(&self, address: SocketAddr) -> bool {
        let connections = self.tcp_sockets(TcpState::Established).unwrap_or_default();
        connections.iter().any(|it| it.local_address == address)
    }

    /// Lists the IPv4 listeners of its whole network namespace, which anyone may read.
    pub fn listeners(&self) -> io::Result<Vec<TcpNetEntry>> {
        self.tcp_sockets(TcpState::Listen)
    }

    /// Opens a socket in its network namespace, or in the caller's if the process is hidden.
    pub fn socket(&self, kind: SocketKind) -> io::Result<OwnedFd> {
        match self.is_hidden() {
            true => Ok(kind.open()?),
            false => kind.open_in(&self.open_proc("ns/net")?),
        }
    }

    fn tcp_sockets(&self, state: TcpState) -> io::Result<Vec<TcpNetEntry>> {
        let table = TcpNetEntries::from_read(self.open_proc("net/tcp")?, current_system_info());
        let mut sockets = table.map_err(io::Error::other)?.0;
        sockets.retain(|socket| socket.state == state);
        Ok(sockets)
    }

    /// Whether its descriptors may not be listed, as those of an undumpable or setuid process.
    fn is_hidden(&self) -> bool {
        let namespace = self.open_proc("ns/net");
        namespace.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    }

    /// Lists the listeners that a hidden process's client may have. They are those of its user on
    /// loopback, which are newer than the exit helper and which no visible process holds.
    fn unattributed_listeners(&self) -> io::Result<Vec<u64>> {
        let status = Status::from_read(self.open_proc("status")?);
        let uid = status.map_err(io::Error::other)?.fuid;
        let mut listeners = self.listeners()?;
        let visible = all_processes().map_err(io::Error::other)?.flatten();
        let others: HashSet<_> = visible
            .flat_map(|it| sockets(format!("/proc/{}", it.pid).as_ref()).unwrap_or_default())
            .chain(self.older_listeners.iter().copied())
            .collect();
        listeners.retain(|it| {
            it.uid == uid && it.local_address.ip().is_loopback() && !others.contains(&it.inode)
        });
        Ok(listeners.iter().map(|it| it.inode).collect())
    }
}

impl ProcessAccess for LocalProcess<'_> {
    fn open_proc(&self, file: &str) -> io::Result<File> {
        open_at(&self.directory, file, OFlag::O_RDONLY)
    }

    fn socket_inodes(&self) -> io::Result<Vec<u64>> {
        match self.is_hidden() {
            true => self.unattributed_listeners(),
            false => own_sockets(&self.directory),
        }
    }

    fn socket_diag(&self) -> io::Result<OwnedFd> {
        self.socket(SocketKind::Diagnostics)
    }

    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        network::connect(|kind| self.socket(kind), address)
    }
}
