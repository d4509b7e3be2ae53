//! Opens the viewer port.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Result, bail};

use super::terminal::say;

const DEFAULT_PORT: u16 = 8086;
const PORTS_TRIED: u16 = 200;

pub struct Port {
    pub listener: TcpListener,
    pub address: Address,
}

pub struct Address {
    bound: SocketAddr,
    moved: bool,
}

impl Port {
    /// The default moves to the next free port. One that was given does not.
    pub fn open(given: Option<SocketAddr>) -> Result<Self> {
        let defaults = (0..PORTS_TRIED)
            .map(|step| SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT + step)));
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
                        moved: given.is_none() && bound != first,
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
        say(&format!("viewers can connect to {bound}"));
    }
}
