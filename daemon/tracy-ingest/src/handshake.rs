//! Opens a connection to a client, whatever its version.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use tracing::trace;
use tracyd_program::ProcessAccess;
use tracyd_protocol::{HandshakeStatus, Hello, OnDemand, Version, Welcome, WelcomeFlags};
use tracyd_recording::Time;

/// A wait for the client checks this often whether to go on.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Unknown versions are tried up to this number, which no release comes near.
const MAX_PROTOCOL: u32 = 255;

/// All that a client says in its handshake.
#[derive(Clone)]
pub struct Greeting {
    pub version: Version,
    pub welcome: Welcome,
    pub on_demand: Option<OnDemand>,
    /// The time at which the client sent it.
    pub time: Time,
}

impl Greeting {
    /// Returns the client's time at the start of its stream.
    pub fn first_ticks(&self) -> i64 {
        (self.on_demand).map_or(self.welcome.init_end, |start| start.current_time)
    }

    pub fn on_demand(mut self, start: OnDemand) -> Self {
        self.welcome.flags = self.welcome.flags | WelcomeFlags::ON_DEMAND;
        self.on_demand = Some(start);
        self
    }

    /// Encodes it for the way to a relay and back: the protocol and the time, then what the client
    /// sent.
    pub fn encode(&self) -> Vec<u8> {
        let header = [self.version.number().into(), self.time];
        let mut bytes = header.map(u64::to_le_bytes).concat();
        self.welcome.encode(self.version, &mut bytes);
        self.on_demand.inspect(|start| start.encode(&mut bytes));
        bytes
    }

    /// Decodes what [`encode`](Self::encode) wrote.
    pub fn read(
        stream: &mut impl Read,
        keep_waiting: &mut dyn FnMut() -> bool,
    ) -> Result<Self, Refusal> {
        let header = receive(stream, 2 * size_of::<u64>(), keep_waiting)?;
        let [protocol, time] = [0, 1].map(|index| u64::from_le_bytes(header.as_chunks().0[index]));
        Self::from_client(stream, protocol as u32, time, keep_waiting)
    }

    fn from_client(
        stream: &mut impl Read,
        protocol: u32,
        time: Time,
        keep_waiting: &mut dyn FnMut() -> bool,
    ) -> Result<Self, Refusal> {
        let version = Version::from_number(protocol).ok_or(Refusal::Version)?;
        let bytes = receive(stream, Welcome::size(version), keep_waiting)?;
        let welcome = Welcome::decode(version, &bytes).ok_or(Refusal::NotTracy)?;
        let on_demand = match welcome.flags.contains(WelcomeFlags::ON_DEMAND) {
            true => OnDemand::decode(&receive(stream, OnDemand::SIZE, keep_waiting)?),
            false => None,
        };
        Ok(Self {
            version,
            welcome,
            on_demand,
            time,
        })
    }
}

/// The reason why a handshake has failed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "it speaks a protocol that tracyd does not. Supported: {}",
        supported()
    )]
    Version,
    #[error(
        "it has served its one connection. Restart the program, or build it with TRACY_ON_DEMAND"
    )]
    UsedUp,
    #[error("the port does not answer as a Tracy client does")]
    NotTracy,
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Tries the versions in turn, since a client that refuses one does not name its own. It waits for
/// as long as `keep_waiting` returns true.
pub fn connect(
    access: &dyn ProcessAccess,
    address: SocketAddr,
    keep_waiting: &mut dyn FnMut() -> bool,
) -> Result<(TcpStream, Greeting), Refusal> {
    let (mut stream, protocol) = offer(access, address, known_protocols(), keep_waiting)?;
    let greeting = Greeting::from_client(&mut stream, protocol, tracyd_sys::now(), keep_waiting)?;
    Ok((stream, greeting))
}

/// Connects and hangs up, which ends a client's wait for a server. This part of the protocol has
/// never changed, so it works with versions that tracyd cannot decode.
pub fn release(
    access: &dyn ProcessAccess,
    address: SocketAddr,
    keep_waiting: &mut dyn FnMut() -> bool,
) -> Result<(), Refusal> {
    let unknown = (1..=MAX_PROTOCOL).filter(|&number| Version::from_number(number).is_none());
    offer(
        access,
        address,
        known_protocols().chain(unknown),
        keep_waiting,
    )
    .map(drop)
}

fn known_protocols() -> impl Iterator<Item = u32> {
    Version::ALL.into_iter().rev().map(Version::number)
}

fn supported() -> String {
    let name = |version: Version| format!("{} (Tracy {})", version.number(), version.release());
    Version::ALL.map(name).join(", ")
}

fn offer(
    access: &dyn ProcessAccess,
    address: SocketAddr,
    protocols: impl Iterator<Item = u32>,
    keep_waiting: &mut dyn FnMut() -> bool,
) -> Result<(TcpStream, u32), Refusal> {
    for protocol in protocols {
        trace!("offering protocol {protocol} to {address}");
        let mut stream = reach(access, address, keep_waiting)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.write_all(&Hello { protocol }.encode())?;
        match HandshakeStatus::decode(receive(&mut stream, 1, keep_waiting)?[0]) {
            Some(HandshakeStatus::Welcome) => return Ok((stream, protocol)),
            Some(HandshakeStatus::ProtocolMismatch) => {}
            Some(HandshakeStatus::NotAvailable) => return Err(Refusal::UsedUp),
            None => return Err(Refusal::NotTracy),
        }
    }
    Err(Refusal::Version)
}

/// Connects, with retries. A new network namespace has its loopback interface down, often only for
/// a moment.
fn reach(
    access: &dyn ProcessAccess,
    address: SocketAddr,
    keep_waiting: &mut dyn FnMut() -> bool,
) -> io::Result<TcpStream> {
    loop {
        match access.connect(address) {
            Err(error) if error.kind() == ErrorKind::NetworkUnreachable && keep_waiting() => {
                thread::sleep(POLL_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}

fn receive(
    stream: &mut impl Read,
    size: usize,
    keep_waiting: &mut dyn FnMut() -> bool,
) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::new();
    loop {
        let missing = (size - bytes.len()) as u64;
        match stream.by_ref().take(missing).read_to_end(&mut bytes) {
            Ok(_) if bytes.len() == size => return Ok(bytes),
            Ok(_) => return Err(Refusal::NotTracy),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            Err(_) if !keep_waiting() => return Err(io::Error::from(ErrorKind::TimedOut).into()),
            Err(_) => {}
        }
    }
}
