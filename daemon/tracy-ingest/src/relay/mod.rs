//! Holds one client's connection for the service, and shares it among sessions, its subscribers.
//!
//! Toward a subscriber, the relay acts as the client. It sends a greeting, and then the client's
//! items in the client's version, encoded anew since times are deltas.

mod queries;
mod setup;
mod subscriber;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::debug;
use tracyd_protocol::{Decoder, FrameReader, Item, OnDemand, Query, Version};
use tracyd_sys::process::PidFd;

use self::queries::Queries;
use self::setup::ClientSetup;
use self::subscriber::{Feed, Subscriber};
use crate::handshake::Greeting;
use crate::local_process::LocalProcess;
use crate::process::ClientThreads;

const READ_SIZE: usize = 64 << 10;
/// Each subscriber has its own copy of the stream encoded. Further ones are refused, which is
/// logged.
const MAX_SUBSCRIBERS: usize = 128;

/// Sessions that start with the program race for its client. Within this time and the next size,
/// all of them get the stream from its start. Later ones begin where they join.
const PROLOGUE_TIME: Duration = Duration::from_secs(1);
const MAX_PROLOGUE_BYTES: usize = 4 << 20;

/// A program that exits at once is held this long, so that the losers of that race can join.
const MIN_HOLD: Duration = Duration::from_millis(200);

/// A new subscriber waits at most this long for the stream to be between two events.
const MAX_ENTRY_WAIT: Duration = Duration::from_millis(500);

/// The client is read no further ahead of the fastest subscriber.
const MAX_LEAD_BYTES: usize = 1 << 20;
/// Past this backlog of all subscribers together, frames are worth compressing.
const MAX_PLAIN_BYTES: usize = 4 << 20;
/// This bounds the memory that slow subscribers take together. Past it, the slowest is cut off,
/// tells its user and joins again.
const MAX_BACKLOG_BYTES: usize = 64 << 20;

/// Neither the stream nor the program's exit waits for a subscriber that has done nothing for this long.
const STALL: Duration = Duration::from_secs(2);
/// Once the client has gone, what is left for such a subscriber is kept this long.
const LINGER: Duration = Duration::from_secs(60);

/// The times above are checked this often. A dead process's socket is empty after one such wait.
const TICK: Duration = Duration::from_millis(50);

/// The state of a relay. [`admit`](Self::admit) the first subscriber, and then call
/// [`step`](Self::step) until [`is_done`](Self::is_done).
pub struct Relay {
    /// This is `None` once either side has disconnected.
    client: Option<TcpStream>,
    process: PidFd,
    has_exited: bool,
    last_heard: Instant,
    frames: FrameReader,
    buffer: Box<[u8]>,
    stream: SharedStream,
    greeting: Greeting,
    can_reconnect: bool,
    started: Instant,
    newcomers: VecDeque<(Instant, UnixStream)>,
    last_subscriber: u64,
    is_stopping: bool,
    has_refused: bool,
}

/// The client's decoded stream, and all that receive its items.
struct SharedStream {
    decoder: Decoder,
    setup: ClientSetup,
    queries: Queries,
    prologue: Option<Feed>,
    subscribers: Vec<Subscriber>,
    goodbye: Option<Instant>,
}

impl Relay {
    /// Takes over a connection. `greeting` is that of a [`Handover`](tracyd_sys::ipc::Handover).
    pub fn new(client: TcpStream, mut greeting: &[u8], process: PidFd) -> io::Result<Self> {
        let greeting = Greeting::read(&mut greeting, &mut || false).map_err(io::Error::other)?;
        client.set_nonblocking(true)?;
        Ok(Self {
            client: Some(client),
            can_reconnect: can_reconnect(&greeting, &process),
            process,
            has_exited: false,
            last_heard: Instant::now(),
            frames: FrameReader::new(),
            buffer: vec![0; READ_SIZE].into(),
            stream: SharedStream {
                decoder: Decoder::new(greeting.version),
                setup: ClientSetup::default(),
                queries: Queries::new(greeting.version),
                prologue: Some(Feed::new(&greeting)),
                subscribers: Vec::new(),
                goodbye: None,
            },
            greeting,
            started: Instant::now(),
            newcomers: VecDeque::new(),
            last_subscriber: 0,
            is_stopping: false,
            has_refused: false,
        })
    }

    /// Adds a subscriber. One that is refused finds its socket closed.
    pub fn admit(&mut self, socket: UnixStream) {
        let has_room = self.stream.subscribers.len() + self.newcomers.len() < MAX_SUBSCRIBERS;
        self.has_refused |= !has_room;
        if has_room && self.client.is_some() && socket.set_nonblocking(true).is_ok() {
            self.newcomers.push_back((Instant::now(), socket));
            self.subscribe_newcomers();
        }
    }

    /// Makes the relay disconnect from the client as soon as the subscribers have left.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Returns a line for the log on each limit that has been passed.
    pub fn passed_limits(&self) -> impl Iterator<Item = &'static str> {
        let limits = [
            (
                self.stream.setup.has_overflowed,
                "it has too many locks and settings to keep; sessions that join from now on lack \
                 the rest, and report their use as faults",
            ),
            (
                self.has_refused,
                "too many sessions share it, so one was refused",
            ),
            (
                self.stream.queries.has_refused,
                "too many queries for its names are open, so a session was cut off",
            ),
        ];
        limits
            .into_iter()
            .filter_map(|(is_passed, line)| is_passed.then_some(line))
    }

    pub fn is_done(&self) -> bool {
        self.client.is_none() && self.stream.subscribers.is_empty()
    }

    /// Does what can be done now. Then it waits for more, until `wake_up` is readable or `timeout`
    /// has passed.
    pub fn step(&mut self, wake_up: BorrowedFd, timeout: Duration) {
        if self.wants_input() {
            self.read_client();
        }
        self.subscribe_newcomers();
        self.serve_subscribers();
        if self.may_disconnect() {
            self.disconnect();
        }
        if let Some(client) = &self.client {
            self.stream.queries.send(client);
        }
        if !self.is_done() {
            self.wait(wake_up, timeout);
        }
    }

    fn wants_input(&self) -> bool {
        let subscribers = &self.stream.subscribers;
        subscribers
            .iter()
            .any(|it| it.feed.backlog() < MAX_LEAD_BYTES)
            || subscribers
                .iter()
                .all(|it| it.last_active.elapsed() > STALL)
    }

    fn read_client(&mut self) {
        let Some(client) = &mut self.client else {
            return;
        };
        match client.read(&mut self.buffer) {
            Ok(size @ 1..) => {
                self.last_heard = Instant::now();
                self.frames.feed(&self.buffer[..size]);
                if !self.stream.accept(&mut self.frames) {
                    self.disconnect();
                }
            }
            // Children inherit the socket, so the process can end without closing it.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                if self.has_exited && self.last_heard.elapsed() >= TICK {
                    self.disconnect();
                } else if !self.has_exited && self.process.has_exited() {
                    (self.has_exited, self.last_heard) = (true, Instant::now());
                }
            }
            _ => self.disconnect(),
        }
    }

    fn subscribe_newcomers(&mut self) {
        let stream = &mut self.stream;
        stream.prologue.take_if(|prologue| {
            prologue.flush();
            self.started.elapsed() > PROLOGUE_TIME || prologue.backlog() > MAX_PROLOGUE_BYTES
        });
        let may_enter = stream.prologue.is_some() || stream.setup.is_between_events();
        let is_due = |(since, _): &mut (Instant, _)| may_enter || since.elapsed() > MAX_ENTRY_WAIT;
        while let Some((_, socket)) = self.newcomers.pop_front_if(is_due) {
            let feed = (stream.prologue.clone()).unwrap_or_else(|| stream.midway(&self.greeting));
            self.last_subscriber += 1;
            let from_start = stream.prologue.is_some();
            debug!(
                from_start,
                "subscriber {} joins the relay", self.last_subscriber
            );
            stream
                .subscribers
                .push(Subscriber::new(self.last_subscriber, socket, feed));
        }
    }

    fn serve_subscribers(&mut self) {
        let (stream, is_over) = (&mut self.stream, self.client.is_none());
        stream.subscribers.retain_mut(|subscriber| {
            let is_there = subscriber.listen(&mut stream.queries) && subscriber.send();
            let is_owed =
                subscriber.feed.backlog() > 0 && subscriber.last_active.elapsed() < LINGER;
            is_there && (is_owed || !is_over)
        });
        let backlogs = stream
            .subscribers
            .iter()
            .map(|subscriber| subscriber.feed.backlog());
        if backlogs.clone().sum::<usize>() > MAX_BACKLOG_BYTES
            && let Some((slowest, _)) = backlogs.enumerate().max_by_key(|&(_, backlog)| backlog)
        {
            let id = stream.subscribers.remove(slowest).id;
            debug!("cut off subscriber {id}, which is the furthest behind");
        }
    }

    fn may_disconnect(&self) -> bool {
        let SharedStream {
            subscribers,
            goodbye,
            ..
        } = &self.stream;
        match goodbye {
            Some(_) if self.started.elapsed() < MIN_HOLD => false,
            // A subscriber reads names from the program's memory, and leaves when it has them all.
            Some(goodbye) => {
                (subscribers.iter()).all(|it| it.last_active.max(*goodbye).elapsed() > STALL)
            }
            None => {
                let is_wanted = !subscribers.is_empty() || !self.newcomers.is_empty();
                !is_wanted && (self.is_stopping || self.can_reconnect)
            }
        }
    }

    fn disconnect(&mut self) {
        let Some(client) = self.client.take() else {
            return;
        };
        debug!("the relay disconnects from its Tracy client");
        self.stream.queries.push(Query::Terminate);
        self.stream.queries.send(&client);
        self.newcomers.clear();
        self.stream.feeds().for_each(Feed::flush);
    }

    fn wait(&self, wake_up: BorrowedFd, timeout: Duration) {
        let when = |wanted: bool, flags| if wanted { flags } else { PollFlags::empty() };
        let (input, output, stream) = (PollFlags::POLLIN, PollFlags::POLLOUT, &self.stream);
        let mut sources = vec![(wake_up, input)];
        if let Some(client) = &self.client {
            let (reads, writes) = (self.wants_input(), stream.queries.has_unsent());
            sources.push((client.as_fd(), when(reads, input) | when(writes, output)));
            sources.push((self.process.as_fd(), when(reads && !self.has_exited, input)));
        }
        for subscriber in &stream.subscribers {
            sources.push((
                subscriber.as_fd(),
                input | when(subscriber.feed.backlog() > 0, output),
            ));
        }
        sources.retain(|(_, flags)| !flags.is_empty());
        let sources = sources.into_iter().map(|(fd, it)| PollFd::new(fd, it));
        let is_ending = self.has_exited || stream.goodbye.is_some();
        let is_idle = stream.subscribers.is_empty() && self.newcomers.is_empty() && !is_ending;
        let timeout = PollTimeout::try_from(if is_idle { timeout } else { TICK });
        let _ = poll(
            &mut sources.collect::<Vec<_>>(),
            timeout.unwrap_or(PollTimeout::MAX),
        );
    }
}

/// Whether the client accepts another connection. An on-demand client does, but one of Tracy 0.13
/// would wait for ever for a symbol worker that a build without call stacks lacks.
fn can_reconnect(greeting: &Greeting, process: &PidFd) -> bool {
    let threads = || ClientThreads::of(&LocalProcess::open(process.pid()?, &[]).ok()?).ok();
    let lacks_worker = || threads().is_some_and(|it| it.symbol_workers < it.profilers);
    greeting.on_demand.is_some() && !(greeting.version == Version::V76 && lacks_worker())
}

impl SharedStream {
    /// Passes the received frames on, and returns false if the stream is broken. The subscribers
    /// get the bytes that break it, and name the fault.
    fn accept(&mut self, frames: &mut FrameReader) -> bool {
        loop {
            let mut frame = match frames.next_frame() {
                Ok(Some(frame)) => frame,
                Ok(None) => return true,
                Err(_) => break,
            };
            let backlog: usize = self.subscribers.iter().map(|it| it.feed.backlog()).sum();
            for subscriber in &mut self.subscribers {
                subscriber.feed.set_compression(backlog > MAX_PLAIN_BYTES);
            }
            loop {
                let rest = frame;
                match self.decoder.decode(&mut frame) {
                    // From here on, every feed has the client's own time to count from.
                    Some(Ok(item @ (Item::ZoneBegin { .. } | Item::ZoneEnd { .. }))) => {
                        self.route(&item);
                        let zones = self.decoder.raw_zones(&mut frame);
                        self.feeds().for_each(|feed| feed.push_zones(zones));
                    }
                    Some(Ok(item)) => self.route(&item),
                    Some(Err(_)) => {
                        self.feeds().for_each(|feed| feed.push_broken_items(rest));
                        return false;
                    }
                    None => break,
                }
            }
        }
        (self.feeds()).for_each(|feed| feed.push_broken_frame(frames.unread()));
        false
    }

    #[inline(always)]
    fn route(&mut self, item: &Item) {
        if let Some(asker) = self.queries.asker(item) {
            let subscriber = self
                .subscribers
                .iter_mut()
                .find(|subscriber| subscriber.id == asker);
            return subscriber
                .into_iter()
                .for_each(|subscriber| subscriber.feed.push(item));
        }
        if matches!(item, Item::Terminate) {
            self.goodbye.get_or_insert_with(Instant::now);
        }
        self.setup.note(item);
        self.feeds().for_each(|feed| feed.push(item));
    }

    #[inline(always)]
    fn feeds(&mut self) -> impl Iterator<Item = &mut Feed> {
        let subscribers = self
            .subscribers
            .iter_mut()
            .map(|subscriber| &mut subscriber.feed);
        subscribers.chain(&mut self.prologue)
    }

    /// Makes the feed of a late subscriber. It begins as an on-demand client's stream does, so that
    /// ends without beginnings are no faults.
    fn midway(&self, greeting: &Greeting) -> Feed {
        let unseen = greeting.on_demand.map_or(0, |start| start.frames);
        let mut feed = Feed::new(&greeting.clone().on_demand(OnDemand {
            frames: unseen.saturating_add(self.setup.frames),
            // The set-up is as old as this, and the session calibrates its clock to suit.
            current_time: greeting.first_ticks(),
        }));
        self.setup.replay(|item| feed.push(item));
        if self.goodbye.is_some() {
            feed.push(&Item::Terminate);
        }
        feed
    }
}

#[cfg(test)]
mod limits {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_session_past_the_limit_is_cut_off_and_logged() {
        let greeting = Greeting {
            version: Version::LATEST,
            welcome: Default::default(),
            on_demand: None,
            time: 0,
        };
        let (client, _program) = UnixStream::pair().unwrap();
        let process = PidFd::open(std::process::id()).unwrap();
        let mut relay =
            Relay::new(OwnedFd::from(client).into(), &greeting.encode(), process).unwrap();
        let mut join = || {
            let (ours, theirs) = UnixStream::pair().unwrap();
            relay.admit(ours);
            (theirs, relay.passed_limits().count())
        };
        assert!((0..MAX_SUBSCRIBERS).all(|_| join().1 == 0));
        let (mut refused, log_lines) = join();
        assert_eq!(log_lines, 1);
        assert_eq!(refused.read(&mut [0]).unwrap(), 0);
    }
}
