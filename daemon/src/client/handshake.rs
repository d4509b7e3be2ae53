//! Opens a connection to a client, whatever its version.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use tracyd_protocol::{HandshakeStatus, Hello, OnDemand, Version, Welcome, WelcomeFlags};

use super::Host;

/// How often a wait for the client asks whether to go on.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// No release comes near it.
const MAX_PROTOCOL: u32 = 255;

pub struct Greeting {
    pub version: Version,
    pub welcome: Welcome,
    pub on_demand: Option<OnDemand>,
}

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

/// Tries the versions in turn, since a refusal names none. Waits for as long as `patient` agrees.
pub fn connect(
    host: &dyn Host,
    address: SocketAddr,
    patient: &mut dyn FnMut() -> bool,
) -> Result<(TcpStream, Greeting), Refusal> {
    let (mut stream, protocol) = offer(host, address, known_protocols(), patient)?;
    let version = Version::from_number(protocol).ok_or(Refusal::Version)?;
    let bytes = receive(&mut stream, Welcome::size(version), patient)?;
    let welcome = Welcome::decode(version, &bytes).ok_or(Refusal::NotTracy)?;
    let on_demand = match welcome.flags.contains(WelcomeFlags::ON_DEMAND) {
        true => OnDemand::decode(&receive(&mut stream, OnDemand::SIZE, patient)?),
        false => None,
    };
    let greeting = Greeting {
        version,
        welcome,
        on_demand,
    };
    Ok((stream, greeting))
}

/// Connects and hangs up, which ends a client's wait for a server. This part of the protocol has
/// never changed, so it works with versions that tracyd cannot decode.
pub fn release(
    host: &dyn Host,
    address: SocketAddr,
    patient: &mut dyn FnMut() -> bool,
) -> Result<(), Refusal> {
    let unknown = (1..=MAX_PROTOCOL).filter(|&number| Version::from_number(number).is_none());
    offer(host, address, known_protocols().chain(unknown), patient).map(drop)
}

fn known_protocols() -> impl Iterator<Item = u32> {
    Version::ALL.into_iter().rev().map(Version::number)
}

fn supported() -> String {
    let name = |version: Version| format!("{} (Tracy {})", version.number(), version.release());
    Version::ALL.map(name).join(", ")
}

fn offer(
    host: &dyn Host,
    address: SocketAddr,
    protocols: impl Iterator<Item = u32>,
    patient: &mut dyn FnMut() -> bool,
) -> Result<(TcpStream, u32), Refusal> {
    for protocol in protocols {
        let mut stream = reach(host, address, patient)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.write_all(&Hello { protocol }.encode())?;
        match HandshakeStatus::decode(receive(&mut stream, 1, patient)?[0]) {
            Some(HandshakeStatus::Welcome) => return Ok((stream, protocol)),
            Some(HandshakeStatus::ProtocolMismatch) => {}
            Some(HandshakeStatus::NotAvailable) => return Err(Refusal::UsedUp),
            None => return Err(Refusal::NotTracy),
        }
    }
    Err(Refusal::Version)
}

/// A new network namespace has its loopback interface down, often only for a moment.
fn reach(
    host: &dyn Host,
    address: SocketAddr,
    patient: &mut dyn FnMut() -> bool,
) -> io::Result<TcpStream> {
    loop {
        match host.connect(address) {
            Err(error) if error.kind() == ErrorKind::NetworkUnreachable && patient() => {
                thread::sleep(POLL_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}

fn receive(
    stream: &mut TcpStream,
    size: usize,
    patient: &mut dyn FnMut() -> bool,
) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::new();
    loop {
        let missing = (size - bytes.len()) as u64;
        match stream.take(missing).read_to_end(&mut bytes) {
            Ok(_) if bytes.len() == size => return Ok(bytes),
            Ok(_) => return Err(Refusal::NotTracy),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            Err(_) if !patient() => return Err(io::Error::from(ErrorKind::TimedOut).into()),
            Err(_) => {}
        }
    }
}
