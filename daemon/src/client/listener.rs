//! Finds a client's port among a process's own sockets, without speaking to any of them.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use nix::libc;
use tracyd_protocol::DEFAULT_PORT;

use super::{Host, process};

/// A client takes the first of these that is free.
pub const PORTS: RangeInclusive<u16> = DEFAULT_PORT..=DEFAULT_PORT + 19;

/// What every stock client passes to `listen`. Servers pass far more.
const STOCK_BACKLOG: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub address: SocketAddr,
    pub inode: u64,
    backlog: u32,
}

/// How far to believe that a listener is Tracy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// A stock client, on one of [`PORTS`] or on the one in its environment.
    Stock,
    /// The same, or else a port compiled into it.
    StockOnAnyPort,
    /// Another implementation, of which only the port is known.
    HomeMade,
}

/// The TCP listeners that are the process's own.
pub fn own(host: &dyn Host) -> io::Result<Vec<Listener>> {
    let inodes = host.socket_inodes()?;
    if inodes.is_empty() {
        return Ok(Vec::new());
    }
    let mut diag = File::from(host.socket_diag()?);
    let mut listeners = dump(&mut diag, libc::AF_INET)?;
    listeners.extend(dump(&mut diag, libc::AF_INET6)?);
    listeners.retain(|listener| inodes.contains(&listener.inode));
    Ok(listeners)
}

/// The port that the process's environment gives to its client.
pub fn chosen_port(host: &dyn Host) -> Option<u16> {
    process::variable(host, "TRACY_PORT")?.parse().ok()
}

pub fn plausible(mut own: Vec<Listener>, search: Search, chosen: Option<u16>) -> Vec<Listener> {
    own.retain(|listener| search == Search::HomeMade || listener.backlog == STOCK_BACKLOG);
    if search == Search::StockOnAnyPort && chosen.is_none() && own.len() == 1 {
        return own;
    }
    own.retain(|listener| match chosen {
        // The preloaded library hides the default port from a client, since tracyd has it.
        Some(port) if port != 0 && port != DEFAULT_PORT => listener.address.port() == port,
        _ => PORTS.contains(&listener.address.port()),
    });
    own
}

/// Asks the kernel for the TCP listeners of one address family: see sock_diag(7).
fn dump(diag: &mut File, family: i32) -> io::Result<Vec<Listener>> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const TCP_LISTEN: u32 = 10;
    const HEADER_SIZE: usize = 16;
    const REQUEST_SIZE: u32 = 72;

    let mut request = [0; REQUEST_SIZE as usize];
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16;
    request[..4].copy_from_slice(&REQUEST_SIZE.to_ne_bytes());
    request[4..6].copy_from_slice(&SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request[6..8].copy_from_slice(&flags.to_ne_bytes());
    request[16..18].copy_from_slice(&[family as u8, libc::IPPROTO_TCP as u8]);
    request[20..24].copy_from_slice(&(1u32 << TCP_LISTEN).to_ne_bytes());
    diag.write_all(&request)?;

    let mut listeners = Vec::new();
    let mut buffer = vec![0; 32 * 1024];
    loop {
        let received = diag.read(&mut buffer)?;
        let mut messages = &buffer[..received];
        while !messages.is_empty() {
            let size = u32::from_ne_bytes(field(messages, 0)?) as usize;
            let body = messages.get(HEADER_SIZE..size).unwrap_or_default();
            if u16::from_ne_bytes(field(messages, 4)?) != SOCK_DIAG_BY_FAMILY {
                return match i32::from_ne_bytes(field(body, 0)?) {
                    0 => Ok(listeners),
                    error => Err(io::Error::from_raw_os_error(-error)),
                };
            }
            listeners.push(parse(body, family)?);
            messages = messages.get(size.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Reads a `struct inet_diag_msg`.
fn parse(message: &[u8], family: i32) -> io::Result<Listener> {
    let ip = match family {
        libc::AF_INET => IpAddr::from(field::<4>(message, 8)?),
        _ => IpAddr::from(field::<16>(message, 8)?),
    };
    let ip = match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        // A stock client takes IPv4 there too, and many containers have no ::1.
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) if !is_ipv6_only(message) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        bound => bound,
    };
    Ok(Listener {
        address: SocketAddr::new(ip, u16::from_be_bytes(field(message, 4)?)),
        backlog: u32::from_ne_bytes(field(message, 60)?),
        inode: u32::from_ne_bytes(field(message, 68)?).into(),
    })
}

fn is_ipv6_only(message: &[u8]) -> bool {
    const INET_DIAG_SKV6ONLY: u16 = 11;
    let mut attribute = 72;
    while let Ok([low, high, kind @ .., value]) = field::<5>(message, attribute) {
        if u16::from_ne_bytes(kind) == INET_DIAG_SKV6ONLY {
            return value != 0;
        }
        attribute += usize::from(u16::from_ne_bytes([low, high]).max(4)).next_multiple_of(4);
    }
    false
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> io::Result<[u8; N]> {
    let field = bytes.get(offset..).and_then(<[u8]>::first_chunk);
    field.copied().ok_or(io::ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(own: &[(u16, u32)], search: Search, chosen: Option<u16>) -> Vec<u16> {
        let listener = |&(port, backlog)| Listener {
            address: (Ipv4Addr::LOCALHOST, port).into(),
            inode: port.into(),
            backlog,
        };
        let found = plausible(own.iter().map(listener).collect(), search, chosen);
        found.iter().map(|found| found.address.port()).collect()
    }

    #[test]
    fn a_servers_ports_are_not_taken_for_tracys() {
        let own = [(8086, 128), (8087, 4), (5432, 4)];
        assert_eq!(ports(&own, Search::Stock, None), [8087]);
        assert_eq!(ports(&own, Search::StockOnAnyPort, None), [8087]);
        assert_eq!(ports(&own[..1], Search::StockOnAnyPort, None), [0; 0]);
        assert_eq!(ports(&[(80, 128)], Search::HomeMade, None), [0; 0]);
    }

    #[test]
    fn a_chosen_port_is_the_only_one() {
        let own = [(8086, 4), (9000, 4)];
        assert_eq!(ports(&own, Search::Stock, Some(9000)), [9000]);
        assert_eq!(ports(&own[..1], Search::StockOnAnyPort, Some(9000)), [0; 0]);
        assert_eq!(ports(&own[1..], Search::StockOnAnyPort, None), [9000]);
    }
}
