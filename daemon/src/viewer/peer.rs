//! Who is at the other end of a TCP connection within this machine.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;
const ANY_COOKIE: [u32; 2] = [!0; 2];

// The structures of netlink(7) and linux/inet_diag.h.

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    size: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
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
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    id: SocketId,
}

#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    _family: u8,
    state: u8,
    _timers: [u8; 2],
    _id: SocketId,
    _expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

/// The user who made the socket that connects `peer` to `local`.
///
/// The kernel also matches a listener on the peer's port, and reports user 0 for a socket that
/// was closed. Neither counts.
pub fn owner(peer: SocketAddr, local: SocketAddr) -> io::Result<u32> {
    let addresses = [peer, local].map(|address| address.ip().to_canonical());
    let family = if addresses[0].is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    };
    let request = Request {
        header: Header {
            size: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence_and_sender: [0; 2],
        },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: 0,
        states: !0,
        id: SocketId {
            ports: [peer, local].map(|address| address.port().into()),
            addresses: addresses.map(octets),
            interface: 0,
            cookie: ANY_COOKIE,
        },
    };
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let mut diag = File::from(socket(
        AddressFamily::Netlink,
        SockType::Datagram,
        flags,
        SockProtocol::NetlinkSockDiag,
    )?);
    diag.write_all(request.as_bytes())?;
    let mut buffer = [0; 1024];
    let size = diag.read(&mut buffer)?;

    let (header, body): (Header, _) = parse(&buffer[..size])?;
    if header.kind != SOCK_DIAG_BY_FAMILY {
        return Err(match -parse::<i32>(body)?.0 {
            libc::ENOENT => io::Error::new(
                io::ErrorKind::NotFound,
                "its socket is gone, or the kernel needs `modprobe tcp_diag`",
            ),
            code => io::Error::from_raw_os_error(code),
        });
    }
    let (reply, _): (Reply, _) = parse(body)?;
    if reply.state != TCP_ESTABLISHED || reply.inode == 0 {
        return Err(io::ErrorKind::NotConnected.into());
    }
    Ok(reply.uid)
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
