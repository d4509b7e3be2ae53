//! Opens the viewer port.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Result, bail};
use tracyd_control::{DEFAULT_ADDRESS, SESSION_PORTS};

use super::terminal::say;

const DEFAULT_PORT: u16 = DEFAULT_ADDRESS.port();
/// The search for a free port ends here, with the advice to use `--listen`.
const MAX_PORTS_TRIED: u16 = 200;

/// An open viewer port.
pub struct Port {
    pub listener: TcpListener,
    pub address: Address,
}

/// The addresses at which viewers reach a session.
pub struct Address {
    bound: SocketAddr,
    moved: bool,
    /// The service's port, which leads to a user's newest session.
    pub shared: Option<SocketAddr>,
}

impl Port {
    /// Listens on the given address. Without one, it takes the first default port that is free.
    pub fn open(given: Option<SocketAddr>, in_service: bool) -> Result<Self> {
        let ports = if in_service {
            SESSION_PORTS
        } else {
            DEFAULT_PORT..DEFAULT_PORT + MAX_PORTS_TRIED
        };
        let defaults = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let candidates: Vec<SocketAddr> =
            given.map_or_else(|| defaults.collect(), |address| vec![address]);
        let first = candidates[0];
        match TcpListener::bind(&candidates[..]) {
            Ok(listener) => {
                let bound = listener.local_addr()?;
                Ok(Self {
                    listener,
                    address: Address {
                        bound,
                        moved: given.is_none() && !in_service && bound != first,
                        shared: None,
                    },
                })
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                bail!(
                    "{first} is taken; choose another port with --listen (`ss -ltnp` shows who has this one)"
                )
            }
            Err(error) => bail!(
                "cannot listen on {first}: {error}; choose an address of this machine with --listen"
            ),
        }
    }
}

impl Address {
    pub fn announce(&self) {
        let bound = self.bound;
        if self.moved {
            say(&format!(
                "port {DEFAULT_PORT} is taken, so this session uses port {}",
                bound.port()
            ));
        }
        if !bound.ip().to_canonical().is_loopback() {
            say(&format!(
                "warning: anyone who can reach {bound} can read the profile's stacks, names, messages and source files, \
                 unencrypted and without a password; an ssh tunnel to the default address is safer"
            ));
        }
        let also = self
            .shared
            .map(|shared| format!(" (or to {shared}, while this is your newest session)"));
        say(&format!(
            "viewers can connect to {bound}{}",
            also.unwrap_or_default()
        ));
    }
}
