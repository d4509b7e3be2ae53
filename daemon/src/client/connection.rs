//! The life of one client's connection, on a thread of its own.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tracyd_protocol::{Query, Version};
use tracyd_recording::Time;

use super::clock::{Anchor, Clock, Timer};
use super::guardian::Ward;
use super::handshake::{self, Greeting, Refusal};
use super::ingest::{AddressSpace, Ids, Ingest, Setup};
use super::memory::StockMemory;
use super::{Mode, Shared, Target, process, signals};
use crate::linux;

const FLUSH_INTERVAL: Duration = Duration::from_millis(15);
const READ_SIZE: usize = 128 << 10;

/// After this long without an answer to the handshake, the user is told.
const HANDSHAKE_NOTICE: Duration = Duration::from_secs(5);

/// How often a client of an unsupported version is checked for waiting at its exit.
const RELEASE_INTERVAL: Duration = Duration::from_millis(200);

/// At the session's end, a client is drained once it has sent nothing older for this long. It
/// sleeps for 10 ms between looks at its queues.
const QUIET_NS: Time = 50_000_000;
/// One that is stopped or hung is let go after the first, and one with a backlog after the second.
const MAX_SILENCE_NS: Time = 1_000_000_000;
const MAX_DRAIN_NS: Time = 10_000_000_000;

pub struct Connection {
    pub shared: Arc<Shared>,
    pub target: Arc<dyn Target>,
    pub address: SocketAddr,
    /// Tracy's own client, and not another implementation.
    pub is_stock: bool,
}

impl Connection {
    pub fn serve(self) {
        // The session's end does not wait for the user to answer a question.
        let Some(replaced) = self.consent() else {
            return;
        };
        let Some(_busy) = self.shared.enter() else {
            return;
        };
        let (start, mut has_told) = (Instant::now(), false);
        let mut patient = || {
            if start.elapsed() > HANDSHAKE_NOTICE && !std::mem::replace(&mut has_told, true) {
                self.tell(
                    "its Tracy client does not answer. Is a viewer connected to it, or is the \
                     loopback interface of its network namespace down?",
                );
            }
            self.target.is_alive() && self.shared.end().is_none()
        };
        match handshake::connect(&*self.target, self.address, &mut patient) {
            Ok((stream, greeting)) => {
                self.warn(&greeting, &replaced);
                self.ingest(stream, &greeting);
            }
            Err(refusal) => {
                let port = self.address.port();
                self.tell(&format!(
                    "no zones from its Tracy client on port {port}: {refusal}"
                ));
                if matches!(refusal, Refusal::Version) && self.shared.policy.launched {
                    self.release_at_exit();
                }
            }
        }
    }

    fn tell(&self, text: &str) {
        self.shared.tell(&*self.target, text);
    }

    /// `None` if tracyd must not connect. Otherwise, the signals to warn about.
    fn consent(&self) -> Option<Vec<Signal>> {
        let at_stake = signals::at_stake(&*self.target).unwrap_or_default();
        let policy = self.shared.policy;
        if !self.is_stock || at_stake.is_empty() {
            return Some(Vec::new());
        }
        if policy.launched || policy.mode == Mode::On {
            return Some(at_stake);
        }
        if !signals::may_have_handler(&*self.target) {
            return Some(Vec::new());
        }
        let (name, pid) = (self.target.name(), self.target.pid());
        let danger = danger(&at_stake);
        let question = format!("{name} ({pid}): once tracyd connects, {danger}. Connect?");
        if self.shared.notices.ask(&question) == Some(true) {
            return Some(Vec::new());
        }
        self.tell(&format!(
            "profiling without its zones, because once tracyd connects, {danger}. \
             `--client on` brings them. Building with TRACY_NO_CRASH_HANDLER ends the risk"
        ));
        None
    }

    fn warn(&self, greeting: &Greeting, replaced: &[Signal]) {
        if !replaced.is_empty() && signals::may_have_handler(&*self.target) {
            self.tell(&format!(
                "warning: while tracyd is connected, {}. Build it with TRACY_NO_CRASH_HANDLER, \
                 or pass `--client off`",
                danger(replaced)
            ));
        }
        if !self.shared.policy.launched && greeting.on_demand.is_none() {
            self.tell(
                "warning: its Tracy client accepts one connection in its life, and this uses it \
                 up. Build it with TRACY_ON_DEMAND to attach again",
            );
        }
    }

    fn release_at_exit(&self) {
        let mut ward = Ward::default();
        while self.target.is_alive() && self.shared.end().is_none() {
            ward.release_if_waiting(&*self.target);
            thread::sleep(RELEASE_INTERVAL);
        }
    }

    /// The client's timer, if tracyd can read it too, and the mapping of its ticks.
    fn clock(&self, greeting: &Greeting) -> (Option<Timer>, Clock) {
        let welcome = &greeting.welcome;
        let tick_ns = Some(welcome.timer_mul).filter(|&mul| mul.is_finite() && mul > 0.0);
        let tick_ns = tick_ns.unwrap_or(1.0);
        let ticks = (greeting.on_demand).map_or(welcome.init_end, |start| start.current_time);
        let origin = self.shared.recording.info().origin;
        let offset = process::clock_offset(&*self.target).unwrap_or(0);
        if let Some(timer) = Timer::identify(ticks, tick_ns, origin, offset) {
            return (Some(timer), timer.calibrate(ticks, tick_ns));
        }
        self.tell("its Tracy client has a clock of its own, so its events line up only roughly");
        let time = linux::now();
        (None, Clock::new(Anchor { ticks, time }, tick_ns))
    }

    fn ingest(&self, mut stream: TcpStream, greeting: &Greeting) {
        let (timer, clock) = self.clock(greeting);
        let space: Box<dyn AddressSpace> = match self.is_stock {
            true => Box::new(StockMemory::new(self.target.clone())),
            false => Box::new(Ids),
        };
        let version = greeting.version;
        let setup = Setup {
            version,
            on_demand: greeting.on_demand,
            clock,
            space,
        };
        let recording = &self.shared.recording;
        let mut ingest = Ingest::new(recording, self.target.clone(), setup, linux::now());
        if let Err(problem) = self.pump(&mut stream, &mut ingest, version, timer) {
            self.tell(&problem);
        }
        // A client that is let go discards its events from then on, and gives the signals back.
        send(&mut stream, version, &[Query::Terminate]);
        drop(stream);
        ingest.finish(linux::now());
    }

    /// Returns when the client is to be let go.
    fn pump(
        &self,
        stream: &mut TcpStream,
        ingest: &mut Ingest,
        version: Version,
        timer: Option<Timer>,
    ) -> Result<(), String> {
        let lost = |error| format!("the connection to its Tracy client failed: {error}");
        stream
            .set_read_timeout(Some(FLUSH_INTERVAL))
            .map_err(lost)?;
        (stream.set_write_timeout(Some(FLUSH_INTERVAL))).map_err(lost)?;
        let mut buffer = vec![0; READ_SIZE];
        let mut last_flush = Instant::now();
        let mut drain: Option<Drain> = None;
        while !ingest.is_done() {
            // Children inherit the socket, so the process can end without closing it.
            let size = match stream.read(&mut buffer) {
                Ok(0) => break,
                Ok(size) => size,
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock if self.target.is_alive() => 0,
                    ErrorKind::Interrupted => continue,
                    ErrorKind::WouldBlock | ErrorKind::ConnectionReset => break,
                    _ => return Err(lost(error)),
                },
            };
            let (before, now) = (ingest.progress(), linux::now());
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
            }
            if let Some(end) = self.shared.end() {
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
        Ok(())
    }
}

/// Decides when a client that goes on has sent all that happened before the session's end.
struct Drain {
    deadline: Time,
    last_heard: Time,
    last_behind: Time,
    has_answered: bool,
}

impl Drain {
    fn new(end: Time, now: Time) -> Self {
        Self {
            deadline: end + MAX_DRAIN_NS,
            last_heard: now,
            last_behind: now,
            has_answered: false,
        }
    }

    fn is_over(
        &mut self,
        now: Time,
        heard: bool,
        is_behind: bool,
        is_settled: bool,
    ) -> Result<bool, String> {
        if heard {
            self.last_heard = now;
        }
        if is_behind || !self.has_answered {
            self.last_behind = now;
        }
        self.has_answered |= is_settled;
        if now >= self.deadline {
            return Err("its Tracy client had more events queued, which are lost".into());
        }
        let is_drained = is_settled && now >= self.last_behind + QUIET_NS;
        Ok(is_drained || now >= self.last_heard + MAX_SILENCE_NS)
    }
}

/// A client that cannot be written to has gone, or is not answering. Reading finds out which.
fn send(stream: &mut TcpStream, version: Version, queries: &[Query]) {
    let packets = queries.iter().flat_map(|query| query.encode(version));
    let _ = stream.write_all(&packets.collect::<Vec<_>>());
}

fn danger(signals: &[Signal]) -> String {
    let names: Vec<_> = signals.iter().map(|signal| signal.as_str()).collect();
    format!(
        "its Tracy client takes over {}, which the program ignores or handles, and aborts the \
         program on such a signal",
        names.join(" and ")
    )
}
