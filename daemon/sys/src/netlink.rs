//! Netlink requests: the kernel's table of TCP sockets, and the loopback interface's state.
//!
//! The structures are those of netlink(7), sock_diag(7) and rtnetlink(7).

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use nix::libc;
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::network::SocketKind;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKV6ONLY: u16 = 11;
const TCP_ESTABLISHED: u8 = 1;
const TCP_LISTEN: u8 = 10;
const ANY_COOKIE: [u32; 2] = [!0; 2];
const LOOPBACK_INDEX: u32 = 1;

/// The kernel puts at most this much of a dump into one datagram.
const DATAGRAM_BYTES: usize = 32 << 10;

/// A listening TCP socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    /// The address to connect to. For a socket that is bound to every address, this is loopback.
    pub address: SocketAddr,
    pub inode: u64,
    /// The value that its owner passed to `listen`.
    pub backlog: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageHeader {
    size: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

#[derive(FromBytes)]
#[repr(C)]
struct AttributeHeader {
    size: u16,
    kind: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DiagRequest {
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct DiagReply {
    family: u8,
    state: u8,
    _timers: [u8; 2],
    id: SocketId,
    _expiry_and_read_queue: [u32; 2],
    /// For a listener, this is its backlog.
    write_queue: u32,
    uid: u32,
    inode: u32,
}

/// Lists the listeners in the network namespace of `diag`, a [`SocketKind::Diagnostics`].
pub fn listeners(diag: OwnedFd) -> io::Result<Vec<Listener>> {
    let mut diag = File::from(diag);
    let mut listeners = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        let request = DiagRequest::tcp(family, 1 << TCP_LISTEN, SocketId::new_zeroed());
        send(&mut diag, SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, &request)?;
        while receive(&mut diag, |reply, attributes| {
            listeners.push(reply.listener(attributes));
        })? {}
    }
    Ok(listeners)
}

/// Returns the user at the other end of a connection, or `None` if that is on another machine.
pub fn local_user(socket: &TcpStream) -> io::Result<Option<u32>> {
    let (peer, local) = (socket.peer_addr()?, socket.local_addr()?);
    // A local program may take any of the machine's addresses for its own end.
    let is_local = [peer, local]
        .iter()
        .any(|address| address.ip().to_canonical().is_loopback());
    is_local.then(|| owner(peer, local)).transpose()
}

/// Brings loopback up in the network namespace of `route`, a [`SocketKind::Route`].
pub fn raise_loopback(route: OwnedFd) -> io::Result<()> {
    let up = libc::IFF_UP as u32;
    // A `struct ifinfomsg` has a family and type, an index, flags, and a mask of those to change.
    let link = [0, LOOPBACK_INDEX, up, up];
    send(&mut route.into(), libc::RTM_NEWLINK, 0, &link)
}

/// Returns the user who made the socket that connects `peer` to `local`.
fn owner(peer: SocketAddr, local: SocketAddr) -> io::Result<u32> {
    let addresses = [peer, local].map(|address| address.ip().to_canonical());
    let family = match addresses[0] {
        IpAddr::V4(_) => libc::AF_INET,
        IpAddr::V6(_) => libc::AF_INET6,
    };
    let id = SocketId {
        ports: [peer, local].map(|address| address.port().into()),
        addresses: addresses.map(octets),
        interface: 0,
        cookie: ANY_COOKIE,
    };
    let mut diag = File::from(SocketKind::Diagnostics.open()?);
    let request = DiagRequest::tcp(family, !0, id);
    send(&mut diag, SOCK_DIAG_BY_FAMILY, 0, &request)?;
    let mut owner = None;
    // The kernel also matches a listener on the peer's port, and reports user 0 for a closed socket.
    let received = receive(&mut diag, |reply, _| {
        owner = (reply.state == TCP_ESTABLISHED && reply.inode != 0).then_some(reply.uid);
    });
    match received {
        Ok(_) => owner.ok_or(io::ErrorKind::NotConnected.into()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(io::Error::new(
            error.kind(),
            "its socket is gone, or the kernel needs `modprobe tcp_diag`",
        )),
        Err(error) => Err(error),
    }
}

impl DiagRequest {
    fn tcp(family: i32, states: u32, id: SocketId) -> Self {
        Self {
            family: family as u8,
            protocol: libc::IPPROTO_TCP as u8,
            extensions: 0,
            states,
            id,
        }
    }
}

impl DiagReply {
    fn listener(&self, attributes: &[u8]) -> Listener {
        let bound = self.id.addresses[0];
        let bound = match i32::from(self.family) {
            libc::AF_INET => IpAddr::from(bound.as_chunks::<4>().0[0]),
            _ => IpAddr::from(bound),
        };
        let is_ipv6_only = attribute(attributes, INET_DIAG_SKV6ONLY) == Some(&[1]);
        // IPv4 is preferred, since many containers have no ::1.
        let ip = match (bound.is_unspecified(), is_ipv6_only) {
            (true, false) => Ipv4Addr::LOCALHOST.into(),
            (true, true) => Ipv6Addr::LOCALHOST.into(),
            (false, _) => bound,
        };
        Listener {
            address: SocketAddr::new(ip, self.id.ports[0].get()),
            inode: self.inode.into(),
            backlog: self.write_queue,
        }
    }
}

fn send(
    socket: &mut File,
    kind: u16,
    flags: i32,
    body: &(impl IntoBytes + Immutable),
) -> io::Result<()> {
    let header = MessageHeader {
        size: (size_of::<MessageHeader>() + size_of_val(body)) as u32,
        kind,
        flags: (libc::NLM_F_REQUEST | flags) as u16,
        sequence_and_sender: [0; 2],
    };
    socket.write_all(&[header.as_bytes(), body.as_bytes()].concat())
}

/// Visits the sockets in one datagram, with their attributes. Returns false at the end of a dump.
fn receive(diag: &mut File, mut visit: impl FnMut(DiagReply, &[u8])) -> io::Result<bool> {
    let mut buffer = vec![0; DATAGRAM_BYTES];
    let received = diag.read(&mut buffer)?;
    let mut messages = &buffer[..received];
    while !messages.is_empty() {
        let (header, _) = parse::<MessageHeader>(messages)?;
        let size = header.size as usize;
        let body = messages.get(size_of::<MessageHeader>()..size);
        let body = body.unwrap_or_default();
        if header.kind != SOCK_DIAG_BY_FAMILY {
            return match parse::<i32>(body)?.0 {
                0 => Ok(false),
                error => Err(io::Error::from_raw_os_error(-error)),
            };
        }
        let (reply, attributes) = parse(body)?;
        visit(reply, attributes);
        messages = messages.get(size.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(true)
}

fn attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let (header, _) = parse::<AttributeHeader>(attributes).ok()?;
        let size = usize::from(header.size);
        let value = attributes.get(size_of::<AttributeHeader>()..size)?;
        if header.kind == kind {
            return Some(value);
        }
        attributes = attributes.get(size.next_multiple_of(4)..)?;
    }
}

fn parse<T: FromBytes>(bytes: &[u8]) -> io::Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| io::ErrorKind::UnexpectedEof.into())
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}
