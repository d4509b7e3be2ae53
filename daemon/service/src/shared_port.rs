//! The listener of the service's own viewer port.
//!
//! The default port is every Tracy client's too, so the service has it only while it has a session.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;

use anyhow::{Context, Result};
use tracing::{debug, warn};

/// The viewer port that all of the service's sessions share.
pub struct SharedPort {
    address: SocketAddr,
    /// Whether the address was given, in which case the port is open all the time.
    pub is_fixed: bool,
    pub listener: Mutex<Option<Arc<TcpListener>>>,
    pub router: OnceLock<Thread>,
}

impl SharedPort {
    pub fn new(given: Option<SocketAddr>) -> Result<Self> {
        let port = Self {
            address: given.unwrap_or(tracyd_control::DEFAULT_ADDRESS),
            is_fixed: given.is_some(),
            listener: Mutex::default(),
            router: OnceLock::new(),
        };
        if let Some(address) = given {
            port.listen().with_context(|| {
                format!("cannot listen on {address}; choose another address with --listen")
            })?;
            if !address.ip().to_canonical().is_loopback() {
                warn!(
                    "anyone who can reach {address} can read the newest session of any user, unencrypted and without a password"
                );
            }
        }
        Ok(port)
    }

    /// Returns `None` while the port is closed.
    pub fn address(&self) -> Option<SocketAddr> {
        self.listener.lock().unwrap().as_ref()?.local_addr().ok()
    }

    /// Opens the port for a session that is starting, before that session's program can take it. If
    /// another process has the port, the service takes it as soon as it is free.
    pub fn open(&self) -> Option<SocketAddr> {
        if let Err(error) = self.listen() {
            debug!("cannot open the viewer port {} yet: {error}", self.address);
        }
        self.router.get().inspect(|router| router.unpark());
        self.address()
    }

    pub fn listen(&self) -> io::Result<()> {
        let mut slot = self.listener.lock().unwrap();
        if slot.is_none() {
            let listener = TcpListener::bind(self.address)?;
            listener.set_nonblocking(true)?;
            debug!("opened the viewer port {}", self.address);
            *slot = Some(listener.into());
        }
        Ok(())
    }
}
