//! Finds a client's port among a process's own sockets, without speaking to any of them.

use std::io;
use std::ops::RangeInclusive;

use tracyd_program::ProcessAccess;
use tracyd_protocol::DEFAULT_PORT;
use tracyd_sys::netlink;
pub use tracyd_sys::netlink::Listener;

use crate::process;

/// A client takes the first of these that is free.
pub const PORTS: RangeInclusive<u16> = DEFAULT_PORT..=DEFAULT_PORT + 19;

const _: () = assert!(tracyd_sys::preload::RESERVED_PORT == DEFAULT_PORT);
/// Every stock client passes this to `listen`. Servers pass far more.
const STOCK_BACKLOG: u32 = 4;

/// The kind of client to look for, which decides the listeners that count as Tracy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// A stock client, on one of [`PORTS`] or on the one in its environment.
    Stock,
    /// A stock client, which may also have a port compiled into it.
    StockOnAnyPort,
    /// Another implementation, of which only the port is known.
    HomeMade,
}

/// Lists the TCP listeners that are the process's own.
pub fn own(access: &dyn ProcessAccess) -> io::Result<Vec<Listener>> {
    let inodes = access.socket_inodes()?;
    if inodes.is_empty() {
        return Ok(Vec::new());
    }
    let mut listeners = netlink::listeners(access.socket_diag()?)?;
    listeners.retain(|listener| inodes.contains(&listener.inode));
    Ok(listeners)
}

/// Returns the port that the process's environment gives to its client.
pub fn chosen_port(access: &dyn ProcessAccess) -> Option<u16> {
    process::variable(access, "TRACY_PORT")?.parse().ok()
}

/// Keeps the listeners that may be a Tracy client's.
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

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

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
