//! Polls processes until their clients listen, on one thread for all.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use tracing::{debug, trace};
use tracyd_common::options::ClientMode;
use tracyd_program::Target;
use tracyd_recording::Time;

use crate::connection::Connection;
use crate::context::ClientContext;
use crate::find_port::{self, Listener, PORTS, Search};
use crate::process::ClientThreads;

/// The pause between two polls is a candidate's age divided by this, within the bounds below.
const AGE_PER_PAUSE: u32 = 4;
const MIN_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// A stock client listens within about 10 ms of naming its thread. After this long, a port outside
/// the usual range is accepted too.
const USUAL_PORT_DELAY: Duration = Duration::from_millis(200);
/// After this long, the user is told that the client has no port.
const NO_PORT_DELAY: Duration = Duration::from_secs(3);

/// This many listeners are remembered as tried, since a process's next program inherits them.
const MAX_CLAIMED: usize = 4096;

/// Each connection takes a thread and about a megabyte. Further clients give no zones, and the user
/// gets a notice.
const MAX_CONNECTIONS: usize = 1024;
/// A worker's limit on memory counts whole stacks, and the usual ones would use it up.
const CONNECTION_STACK_BYTES: usize = 256 << 10;

/// The state of the thread that finds clients' ports and starts their connections.
pub struct Discovery {
    context: Arc<ClientContext>,
    candidates: Vec<Candidate>,
    claimed: VecDeque<u64>,
    connections: Vec<thread::JoinHandle<()>>,
}

struct Candidate {
    target: Arc<dyn Target>,
    since: Instant,
    next_look: Instant,
    /// Whether the thread of a stock client has been seen. It is taken to stay.
    is_stock: bool,
    found: Vec<u64>,
    /// The time at which a client was seen that may belong to the process's next program.
    in_doubt_since: Option<Time>,
    /// Whether each of its clients has been found.
    is_served: bool,
    /// The reason why the last poll failed.
    error: Option<io::Error>,
    is_reported: bool,
}

impl Discovery {
    /// Polls the targets that it receives, until their sender is dropped.
    pub fn run(context: Arc<ClientContext>, targets: Receiver<Arc<dyn Target>>) {
        let mut discovery = Self {
            context,
            candidates: Vec::new(),
            claimed: VecDeque::new(),
            connections: Vec::new(),
        };
        loop {
            let now = Instant::now();
            let pauses = (discovery.candidates.iter()).map(|it| it.next_look - now);
            match targets.recv_timeout(pauses.min().unwrap_or(Duration::MAX)) {
                Ok(target) => discovery.add(target),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            let mut candidates = std::mem::take(&mut discovery.candidates);
            candidates.retain_mut(|it| it.next_look > now || discovery.visit(it));
            discovery.candidates = candidates;
        }
        for candidate in &mut discovery.candidates {
            if candidate.since.elapsed() > USUAL_PORT_DELAY {
                candidate.report_no_port(&discovery.context);
            }
        }
    }

    fn add(&mut self, target: Arc<dyn Target>) {
        let is_same =
            |it: &Candidate| it.target.process() == target.process() && it.target.is_alive();
        let earlier = self.candidates.iter().position(is_same);
        let earlier = earlier.map(|index| self.candidates.swap_remove(index));
        self.candidates.push(Candidate {
            target,
            since: Instant::now(),
            next_look: Instant::now(),
            is_stock: self.context.policy.mode == ClientMode::Auto,
            found: earlier.map(|it| it.found).unwrap_or_default(),
            in_doubt_since: None,
            is_served: false,
            error: None,
            is_reported: false,
        });
    }

    /// Polls a candidate, and returns whether to keep it.
    fn visit(&mut self, candidate: &mut Candidate) -> bool {
        // This is asked first, so that `is_alive` then covers the moment at which the client was
        // seen.
        let must_wait = candidate.is_in_doubt();
        if !candidate.target.is_alive() {
            candidate.report_no_port(&self.context);
            return false;
        }
        let age = candidate.since.elapsed();
        if !candidate.is_served && !must_wait {
            candidate.error = self.look(candidate, age).err();
            trace!(error = ?candidate.error, "looked for a port in process {}", candidate.target.pid());
        }
        if age > NO_PORT_DELAY {
            candidate.report_no_port(&self.context);
        }
        let pause = match candidate.is_served {
            true => MAX_PAUSE,
            false if candidate.in_doubt_since.is_some() => MIN_PAUSE,
            false => (age / AGE_PER_PAUSE).clamp(MIN_PAUSE, MAX_PAUSE),
        };
        candidate.next_look = Instant::now() + pause;
        true
    }

    fn look(&mut self, candidate: &mut Candidate, age: Duration) -> io::Result<()> {
        // Without `ClientMode::On`, capture has seen the client's own thread in this very program.
        let is_vouched_for =
            candidate.in_doubt_since.take().is_some() || self.context.policy.mode != ClientMode::On;
        let target = &*candidate.target;
        let own = find_port::own(target)?;
        let is_new = |listener: &Listener| !self.claimed.contains(&listener.inode);
        // A stock client names its thread before it listens, so this order cannot mistake one.
        let threads = match own.iter().any(is_new) || age <= USUAL_PORT_DELAY {
            true => ClientThreads::of(target)?,
            false => return Ok(()),
        };
        let is_stock = candidate.is_stock || threads.profilers > 0;
        let search = match (is_stock, age > USUAL_PORT_DELAY) {
            (false, _) => Search::HomeMade,
            (true, false) => Search::Stock,
            (true, true) => Search::StockOnAnyPort,
        };
        let plausible = find_port::plausible(own, search, find_port::chosen_port(target));
        if !is_vouched_for && (is_stock != candidate.is_stock || plausible.iter().any(is_new)) {
            candidate.in_doubt_since = Some(tracyd_sys::now());
            return Ok(());
        }
        candidate.is_stock = is_stock;
        for listener in &plausible {
            if !self.claimed.contains(&listener.inode) {
                if !self.has_room() {
                    let why = format!("a session serves {MAX_CONNECTIONS} clients at most");
                    candidate.report(&self.context, &why);
                    return Ok(());
                }
                self.connect(candidate, listener)?;
                candidate.found.push(listener.inode);
            }
        }
        let served = (plausible.iter()).filter(|it| candidate.found.contains(&it.inode));
        candidate.is_served = served.count() >= threads.profilers.max(1);
        Ok(())
    }

    fn has_room(&mut self) -> bool {
        self.connections.retain(|thread| !thread.is_finished());
        self.connections.len() < MAX_CONNECTIONS
    }

    fn connect(&mut self, candidate: &Candidate, listener: &Listener) -> io::Result<()> {
        let (pid, is_stock) = (candidate.target.pid(), candidate.is_stock);
        debug!(
            is_stock,
            "found a Tracy client of process {pid} at {}", listener.address
        );
        let connection = Connection {
            context: self.context.clone(),
            target: candidate.target.clone(),
            address: listener.address,
            is_stock: candidate.is_stock,
        };
        let builder = thread::Builder::new()
            .name("client".into())
            .stack_size(CONNECTION_STACK_BYTES);
        self.connections.push(builder.spawn(|| connection.serve())?);
        if self.claimed.len() == MAX_CLAIMED {
            self.claimed.pop_front();
        }
        self.claimed.push_back(listener.inode);
        Ok(())
    }
}

impl Candidate {
    fn is_in_doubt(&self) -> bool {
        (self.in_doubt_since).is_some_and(|since| self.target.known_until() < since)
    }

    fn report_no_port(&mut self, context: &ClientContext) {
        if !self.is_stock || !self.found.is_empty() || self.in_doubt_since.is_some() {
            return;
        }
        let why = match &self.error {
            Some(error) if self.target.is_alive() => error.to_string(),
            _ => format!(
                "it got no port, or ended first. It needs one of {} to {} to be free, or else the \
                 one in TRACY_PORT",
                PORTS.start(),
                PORTS.end()
            ),
        };
        self.report(context, &why);
    }

    fn report(&mut self, context: &ClientContext, why: &str) {
        if !std::mem::replace(&mut self.is_reported, true) {
            context.tell(
                &*self.target,
                &format!("no zones from its Tracy client: {why}"),
            );
        }
    }
}
