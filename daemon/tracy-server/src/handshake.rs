//! Connections that have yet to say hello. They cost no thread, and cannot keep a viewer out.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use tracyd_protocol::{HandshakeStatus, Hello, Version, refuse};
use tracyd_sys::netlink::local_user;

use crate::Options;

/// Bounds the descriptors that silent connections can take. Past it, the oldest is closed.
const MAX_WAITING: usize = 64;
/// A connection that has not said hello after this long is closed.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// A peer that may view the session, and speaks a version that tracyd does.
pub struct Viewer {
    pub socket: TcpStream,
    pub address: SocketAddr,
    pub version: Version,
}

/// The connections whose hello has not arrived yet, oldest first.
#[derive(Default)]
pub struct PendingHandshakes(VecDeque<PendingViewer>);

struct PendingViewer {
    socket: TcpStream,
    arrived: Instant,
    hello: Vec<u8>,
}

impl PendingHandshakes {
    pub fn enter(&mut self, socket: TcpStream) {
        if self.0.len() == MAX_WAITING {
            self.0.pop_front();
        }
        if socket
            .set_nonblocking(true)
            .and_then(|()| socket.set_nodelay(true))
            .is_ok()
        {
            self.0.push_back(PendingViewer {
                socket,
                arrived: Instant::now(),
                hello: Vec::new(),
            });
        }
    }

    pub fn sockets(&self) -> impl Iterator<Item = &TcpStream> {
        self.0.iter().map(|pending| &pending.socket)
    }

    /// Admits or refuses each connection that has now said hello. A refusal is a sentence for the
    /// user.
    pub fn admit(&mut self, options: &Options) -> Vec<Result<Viewer, String>> {
        let mut verdicts = Vec::new();
        for mut pending in std::mem::take(&mut self.0) {
            let missing = Hello::SIZE - pending.hello.len();
            let read = (&pending.socket)
                .take(missing as u64)
                .read_to_end(&mut pending.hello);
            if let Some(hello) = pending.hello.first_chunk() {
                verdicts.push(judge(pending.socket, Hello::decode(hello), options));
            } else if read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
                && pending.arrived.elapsed() < HELLO_TIMEOUT
            {
                self.0.push_back(pending);
            }
        }
        verdicts
    }
}

fn judge(socket: TcpStream, hello: Option<Hello>, options: &Options) -> Result<Viewer, String> {
    let hello = hello
        .ok_or("closed a connection to the viewer port that did not come from a Tracy viewer")?;
    let address = check_user(&socket, options)
        .map_err(|reason| refuse(&socket, HandshakeStatus::NotAvailable, &reason))?;
    let Some(version) = Version::from_number(hello.protocol) else {
        let numbers = Version::ALL
            .map(|version| version.number().to_string())
            .join(", ");
        let (oldest, latest) = (Version::ALL[0].release(), Version::LATEST.release());
        let reason = format!(
            "it speaks protocol {}, and tracyd speaks {numbers}; use a release of Tracy from {oldest} to {latest}",
            hello.protocol
        );
        return Err(refuse(&socket, HandshakeStatus::ProtocolMismatch, &reason));
    };
    Ok(Viewer {
        socket,
        address,
        version,
    })
}

fn check_user(socket: &TcpStream, options: &Options) -> Result<SocketAddr, String> {
    let unknown =
        |error| format!("its user is unknown, since the kernel did not find its socket: {error}");
    match local_user(socket).map_err(unknown)? {
        Some(uid) if !(options.allows)(uid) => Err(format!(
            "user {uid} may not see this session; run the viewer as the user who started it"
        )),
        _ => socket.peer_addr().map_err(unknown),
    }
}
