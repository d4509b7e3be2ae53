//! Serves one client's connection from its handshake to its end, on a thread of its own.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tracing::{debug, trace};
use tracyd_program::Target;
use tracyd_protocol::{Query, Version, WelcomeFlags};
use tracyd_sys::ipc::Handover;

use crate::consent::{self, Consent};
use crate::context::ClientContext;
use crate::decode::{AddressSpace, Ids, Ingest, IngestConfig};
use crate::drain::Drain;
use crate::handshake::{self, Greeting, Refusal};
use crate::memory::StockMemory;
use crate::process;
use crate::release::ClientReleaser;
use tracyd_sys::ticks::{Anchor, Clock, Timer};

const FLUSH_INTERVAL: Duration = Duration::from_millis(15);
const READ_SIZE: usize = 128 << 10;

/// After this long without an answer to the handshake, the user is told.
const HANDSHAKE_NOTICE: Duration = Duration::from_secs(5);

/// A relay may take this long to greet a session.
const RELAY_TIMEOUT: Duration = Duration::from_secs(10);
/// A relay may be silent for this long while it passes on the last events of a program that has
/// gone.
const RELAY_LAG: Duration = Duration::from_millis(500);

/// A program may take this long to end after its sockets have closed.
const DEATH_NOTICE: Duration = Duration::from_secs(2);

/// A client of an unsupported version is checked this often for waiting at its exit.
const RELEASE_INTERVAL: Duration = Duration::from_millis(200);

/// A Tracy client that has been found, and is to be served.
pub struct Connection {
    pub context: Arc<ClientContext>,
    pub target: Arc<dyn Target>,
    pub address: SocketAddr,
    /// Whether it is Tracy's own client, and not another implementation.
    pub is_stock: bool,
}

impl Connection {
    pub fn serve(self) {
        if let Some(_busy) = self.context.enter()
            && let Some(share) = self.join()
        {
            return self.follow(share);
        }
        // The session's end does not wait for the user to answer a question.
        let warning = match consent::decide(&self.context, &*self.target, self.is_stock) {
            Consent::Given { warning } => warning,
            Consent::Withheld => {
                self.context.expect_one_less();
                return debug!(
                    "not connecting to {}, which could harm its program",
                    self.address
                );
            }
        };
        let Some(_busy) = self.context.enter() else {
            return debug!(
                "not connecting to {}, since the session has ended",
                self.address
            );
        };
        let (start, mut has_told) = (Instant::now(), false);
        let mut share = None;
        let mut keep_waiting = || {
            // Another session may have won the race for the client.
            share = self.join();
            if share.is_some() {
                return false;
            }
            if start.elapsed() > HANDSHAKE_NOTICE && !std::mem::replace(&mut has_told, true) {
                self.tell(
                    "its Tracy client does not answer. Is a viewer connected to it, or is the \
                     loopback interface of its network namespace down?",
                );
            }
            self.target.is_alive() && self.context.end().is_none()
        };
        let connected = handshake::connect(&*self.target, self.address, &mut keep_waiting);
        if let Some(share) = share {
            return self.follow(share);
        }
        match connected {
            Ok((stream, greeting)) => {
                warning.inspect(|it| self.tell(it));
                if self.context.policy.launched && greeting.on_demand.is_some() {
                    self.tell(
                        "its Tracy client is on-demand, so the events before tracyd connected \
                         are missing. Build it without TRACY_ON_DEMAND to record its start",
                    );
                }
                self.hand_over(stream, &greeting);
            }
            Err(refusal) => {
                self.context.expect_one_less();
                let port = self.address.port();
                self.tell(&format!(
                    "no zones from its Tracy client on port {port}: {refusal}"
                ));
                if matches!(refusal, Refusal::Version) && self.context.policy.launched {
                    self.release_at_exit();
                }
            }
        }
    }

    /// Subscribes to the client's relay, if the service has one already.
    fn join(&self) -> Option<(UnixStream, Greeting)> {
        greeted(self.target.share_client(self.address.port(), None).ok()?).ok()
    }

    /// Gives the connection to a relay, if one can be had.
    fn hand_over(&self, stream: TcpStream, greeting: &Greeting) {
        let handover = Handover {
            connection: stream.as_fd(),
            greeting: greeting.encode(),
        };
        match (self.target).share_client(self.address.port(), Some(handover)) {
            Ok(socket) => {
                drop(stream);
                match greeted(socket) {
                    Ok(share) => self.follow(share),
                    Err(_) => self.tell(
                        "no zones: the service's relay of its Tracy client does not answer; see \
                         the service's log",
                    ),
                }
            }
            Err(error) => {
                self.warn_of_last_use(greeting, &error);
                let timeout = Some(FLUSH_INTERVAL);
                match (stream.set_read_timeout(timeout)).and(stream.set_write_timeout(timeout)) {
                    Ok(()) => {
                        if self.ingest(stream, greeting, Duration::ZERO) == StreamEnd::Cut {
                            self.note_cut();
                        }
                    }
                    Err(error) => self.tell(&lost(error)),
                }
            }
        }
    }

    /// Reads from a relay, and joins anew whenever that has cut the session off.
    fn follow(&self, first: (UnixStream, Greeting)) {
        let mut share = Some(first);
        while let Some((stream, greeting)) = share
            && self.ingest(stream, &greeting, RELAY_LAG) == StreamEnd::Cut
        {
            share = self.context.end().map_or_else(|| self.join(), |_| None);
            if share.is_some() {
                self.tell("this session fell behind its Tracy client, and has lost some events");
            } else if self.ends_soon() {
                self.note_cut();
            } else {
                self.tell(
                    "no further zones: its Tracy client has hung up, or the service's relay of \
                     that client has died; see the service's log",
                );
            }
        }
    }

    fn ends_soon(&self) -> bool {
        let deadline = tracyd_sys::now() + DEATH_NOTICE.as_nanos() as u64;
        // On a busy machine, capture may get to the program's end much later.
        let is_behind = || self.target.known_until() < deadline && self.context.end().is_none();
        while self.target.is_alive() && (tracyd_sys::now() < deadline || is_behind()) {
            thread::sleep(FLUSH_INTERVAL);
        }
        !self.target.is_alive()
    }

    fn note_cut(&self) {
        self.context.note(
            &*self.target,
            "its Tracy client's stream ended without a goodbye, as at an exec, an _exit or a \
             kill, or at the exit of a client without a destructor, so its last events may be missing",
        );
    }

    fn tell(&self, text: &str) {
        self.context.tell(&*self.target, text);
    }

    fn warn_of_last_use(&self, greeting: &Greeting, why: &io::Error) {
        if why.kind() != ErrorKind::Unsupported && self.target.is_alive() {
            self.tell(&format!(
                "the service cannot share its Tracy client with other sessions: {why}"
            ));
        }
        if !self.context.policy.launched && greeting.on_demand.is_none() {
            self.tell(
                "warning: its Tracy client accepts one connection in its life, and this uses it \
                 up. Build it with TRACY_ON_DEMAND to attach again",
            );
        }
    }

    fn release_at_exit(&self) {
        let mut releaser = ClientReleaser::default();
        while self.target.is_alive() && self.context.end().is_none() {
            releaser.release_if_waiting(&*self.target);
            thread::sleep(RELEASE_INTERVAL);
        }
    }

    /// Returns the client's timer, if tracyd can read it too, and the mapping of its ticks.
    fn clock(&self, greeting: &Greeting) -> (Option<Timer>, Clock) {
        let welcome = &greeting.welcome;
        let tick_ns = Some(welcome.timer_mul).filter(|&mul| mul.is_finite() && mul > 0.0);
        let tick_ns = tick_ns.unwrap_or(1.0);
        let ticks = greeting.first_ticks();
        let origin = self.context.recording.info().origin;
        let offset = process::clock_offset(&*self.target).unwrap_or(0);
        if let Some(timer) = Timer::identify(ticks, tick_ns, origin, offset) {
            return (Some(timer), timer.calibrate(ticks, tick_ns));
        }
        self.tell("its Tracy client has a clock of its own, so its events line up only roughly");
        let time = greeting.time.min(tracyd_sys::now());
        (None, Clock::new(Anchor { ticks, time }, tick_ns))
    }

    /// Reads the stream into the recording. `stream` must time out after [`FLUSH_INTERVAL`], and
    /// may trail the program by `lag`.
    fn ingest(
        &self,
        mut stream: impl Read + Write,
        greeting: &Greeting,
        lag: Duration,
    ) -> StreamEnd {
        let (timer, clock) = self.clock(greeting);
        let pid = self.target.pid();
        debug!(
            protocol = greeting.version.number(),
            on_demand = greeting.on_demand.is_some(),
            through_relay = !lag.is_zero(),
            ?timer,
            "connected to the Tracy client of process {pid}"
        );
        let space: Box<dyn AddressSpace> = match self.is_stock {
            true => Box::new(StockMemory::new(self.target.clone())),
            false => Box::new(Ids),
        };
        let version = greeting.version;
        let setup = IngestConfig {
            version,
            on_demand: greeting.on_demand,
            clock,
            space,
        };
        let recording = &self.context.recording;
        let mut ingest = Ingest::new(recording, self.target.clone(), setup, tracyd_sys::now());
        if (greeting.welcome.flags).contains(WelcomeFlags::IGNORE_MEMORY_FAULTS) {
            ingest.forgive_memory_faults();
        }
        let ending = self.pump(&mut stream, &mut ingest, version, timer, lag);
        let ending = ending.inspect_err(|problem| self.tell(problem));
        // After this query, a client discards its events and restores the signal handlers.
        send(&mut stream, version, &[Query::Terminate]);
        drop(stream);
        ingest.finish(tracyd_sys::now());
        debug!("disconnected from the Tracy client of process {pid}");
        ending.unwrap_or(StreamEnd::Over)
    }

    /// Passes bytes and queries along until it is time to disconnect.
    fn pump(
        &self,
        stream: &mut (impl Read + Write),
        ingest: &mut Ingest,
        version: Version,
        timer: Option<Timer>,
        lag: Duration,
    ) -> Result<StreamEnd, String> {
        let mut buffer = vec![0; READ_SIZE];
        let (mut last_flush, mut last_life) = (Instant::now(), Instant::now());
        let mut drain: Option<Drain> = None;
        while !ingest.is_done() {
            // Children inherit the socket, so the process can end without closing it.
            let size = match stream.read(&mut buffer) {
                Ok(0) => return Ok(StreamEnd::at_hang_up(ingest)),
                Ok(size) => size,
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock
                        if self.target.is_alive() || last_life.elapsed() < lag =>
                    {
                        0
                    }
                    ErrorKind::Interrupted => continue,
                    ErrorKind::WouldBlock | ErrorKind::ConnectionReset => {
                        return Ok(StreamEnd::at_hang_up(ingest));
                    }
                    _ => return Err(lost(error)),
                },
            };
            if size > 0 || self.target.is_alive() {
                last_life = Instant::now();
            }
            let (before, now) = (ingest.progress(), tracyd_sys::now());
            if size > 0 {
                timer.inspect(|timer| ingest.add_anchor(timer.anchor(4)));
                ingest.receive(&buffer[..size], now).map_err(|error| {
                    format!("no further zones: its Tracy client's stream is broken: {error}")
                })?;
            }
            send(stream, version, &ingest.take_queries());
            if last_flush.elapsed() >= FLUSH_INTERVAL {
                last_flush = Instant::now();
                ingest.flush(now);
                self.context.tidy(now);
            }
            if let Some(end) = self.context.end() {
                let drain = drain.get_or_insert_with(|| {
                    send(stream, version, &ingest.take_last_queries());
                    Drain::new(end, now)
                });
                let is_behind = ingest.progress() != before && ingest.progress() < end;
                if drain.is_over(now, size > 0, is_behind, ingest.is_settled())? {
                    break;
                }
            }
        }
        Ok(StreamEnd::Over)
    }
}

#[derive(PartialEq)]
enum StreamEnd {
    Over,
    /// The stream ended without a goodbye.
    Cut,
}

impl StreamEnd {
    fn at_hang_up(ingest: &Ingest) -> Self {
        match ingest.has_said_goodbye() {
            true => Self::Over,
            false => Self::Cut,
        }
    }
}

fn greeted(relay: OwnedFd) -> Result<(UnixStream, Greeting), Refusal> {
    let (mut stream, start) = (UnixStream::from(relay), Instant::now());
    stream.set_read_timeout(Some(FLUSH_INTERVAL))?;
    stream.set_write_timeout(Some(FLUSH_INTERVAL))?;
    let greeting = Greeting::read(&mut stream, &mut || start.elapsed() < RELAY_TIMEOUT)?;
    Ok((stream, greeting))
}

fn lost(error: io::Error) -> String {
    format!("the connection to its Tracy client failed: {error}")
}

/// Sends queries. If that fails, the client has gone or is not answering, and the next read finds
/// out which.
fn send(stream: &mut impl Write, version: Version, queries: &[Query]) {
    let packets = queries.iter().flat_map(|query| query.encode(version));
    if let Err(error) = stream.write_all(&packets.collect::<Vec<_>>()) {
        trace!("cannot send queries to a Tracy client: {error}");
    }
}
