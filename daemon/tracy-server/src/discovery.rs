//! Keeps a session on viewers' discovery lists.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use tracyd_protocol::{Broadcast, DEFAULT_PORT, Version};
use tracyd_recording::{Next, Recording, Source};

/// Viewers forget an entry after four seconds.
pub const INTERVAL: Duration = Duration::from_secs(1);
/// Reaches every viewer on this machine, which a datagram to 127.0.0.1 does not.
const LOOPBACK_BROADCAST: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);

/// An announcer broadcasts a session to viewers, and takes it off their lists when it is dropped.
pub struct Announcer {
    socket: UdpSocket,
    target: SocketAddr,
    message: Broadcast,
    started: Instant,
    next: Instant,
    /// A viewer greys out entries of any version but its own, and a port has one entry. The best
    /// guess is the last viewer's version, and before that the version of the program's client.
    likely_protocol: Option<u32>,
}

impl Announcer {
    /// Returns `None` for a listener that only IPv6 reaches, which viewers do not discover.
    pub fn new(listener: SocketAddr, recording: &Recording) -> io::Result<Option<Self>> {
        let source = match listener.ip().to_canonical() {
            IpAddr::V4(address) => address,
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv4Addr::UNSPECIFIED,
            IpAddr::V6(_) => return Ok(None),
        };
        // A viewer connects to the address that the datagram came from.
        let socket = UdpSocket::bind((source, 0))?;
        socket.set_broadcast(true)?;
        socket.set_nonblocking(true)?;
        let target = if source.is_loopback() {
            LOOPBACK_BROADCAST
        } else {
            Ipv4Addr::BROADCAST
        };
        let message = Broadcast {
            port: listener.port(),
            protocol: Version::LATEST.number(),
            pid: recording.info().pid.into(),
            active_seconds: None,
            program_name: format!("{} (tracyd)", recording.info().name),
        };
        let (target, started) = ((target, DEFAULT_PORT).into(), Instant::now());
        Ok(Some(Self {
            socket,
            target,
            message,
            started,
            next: started,
            likely_protocol: None,
        }))
    }

    pub fn saw_viewer(&mut self, version: Version) {
        self.likely_protocol = Some(version.number());
    }

    pub fn announce_if_due(&mut self, recording: &Recording) {
        if Instant::now() < self.next {
            return;
        }
        self.next = Instant::now() + INTERVAL;
        self.likely_protocol = self.likely_protocol.or_else(|| client_protocol(recording));
        self.message.protocol = self.likely_protocol.unwrap_or(self.message.protocol);
        self.send(self.started.elapsed().as_secs().try_into().ok());
    }

    fn send(&mut self, active_seconds: Option<u32>) {
        self.message.active_seconds = active_seconds;
        let datagram = self.message.encode();
        // A machine without a route to a network may still have a viewer of its own.
        if self.socket.send_to(&datagram, self.target).is_err() {
            let _ = self
                .socket
                .send_to(&datagram, (LOOPBACK_BROADCAST, DEFAULT_PORT));
        }
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        self.send(None);
    }
}

fn client_protocol(recording: &Recording) -> Option<u32> {
    let mut clients = recording
        .cursor()
        .only(|source| matches!(source, Source::Client { .. }));
    match clients.next(Duration::ZERO) {
        Next::Batch(tracyd_recording::Batch {
            source: Source::Client { protocol, .. },
            ..
        }) => Some(protocol),
        _ => None,
    }
}
