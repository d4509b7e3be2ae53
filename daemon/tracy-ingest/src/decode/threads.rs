//! Maps a client's thread and fiber ids to the recording's threads, and asks for their names.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_program::Target;
use tracyd_protocol::Query;
use tracyd_recording::{Hold, Recording, Thread, ThreadId, ThreadKind, Time};

use crate::validate::{Output, Rule};

/// Thread ids get reused, so one that has been known for this long is looked up again.
const LOOKUP_INTERVAL_NS: Time = 1_000_000_000;

/// A thread may name itself after its first event, so it is asked once more after this long.
const RENAME_DELAY_NS: Time = 1_000_000_000;

/// This bounds the threads that are known, past which the oldest are forgotten. It also bounds
/// those that wait for their names, past which a thread keeps the kernel's name and counts as a
/// fault.
const MAX_THREADS: usize = 1 << 16;
/// Each fiber stays in the recording for the connection's life. The zones of further ones go to
/// their thread, and count as a fault.
const MAX_FIBERS: usize = 1 << 20;
/// This many queries always fit a socket's buffer, so sending never blocks. Further ones wait.
const MAX_QUERIES_IN_FLIGHT: usize = 1024;

/// The table of one client's threads and fibers.
pub struct ClientThreadTable {
    target: Arc<dyn Target>,
    recording: Recording,
    known: HashMap<u32, Known>,
    fibers: HashMap<u64, ThreadId>,
    unnamed: VecDeque<u32>,
    /// The threads that have been asked once, each with the time at which to ask again.
    named_once: VecDeque<(Time, u32)>,
    in_flight: usize,
    /// Threads that found no room in `unnamed`, since the last report.
    unasked: u64,
}

struct Known {
    thread: ThreadId,
    looked_up: Time,
    _hold: Hold,
}

impl ClientThreadTable {
    pub fn new(target: Arc<dyn Target>, recording: Recording) -> Self {
        Self {
            target,
            recording,
            known: HashMap::default(),
            fibers: HashMap::default(),
            unnamed: VecDeque::new(),
            named_once: VecDeque::new(),
            in_flight: 0,
            unasked: 0,
        }
    }

    /// Looks a thread up for an event without a time. Such an event only concerns a thread that has
    /// had a timed one.
    pub fn latest(&self, tid: u32) -> Option<ThreadId> {
        Some(self.known.get(&tid)?.thread)
    }

    pub fn at(&mut self, tid: u32, time: Time) -> ThreadId {
        match self.known.get(&tid) {
            Some(known) if time < known.looked_up + LOOKUP_INTERVAL_NS => known.thread,
            _ => self.look_up(tid, time),
        }
    }

    fn look_up(&mut self, tid: u32, time: Time) -> ThreadId {
        if self.known.len() >= MAX_THREADS {
            let mut ages: Vec<_> =
                (self.known.iter().map(|(&tid, it)| (it.looked_up, tid))).collect();
            for (_, tid) in ages.select_nth_unstable(MAX_THREADS / 2).0 {
                self.known.remove(tid);
            }
        }
        let thread = self.target.thread(tid, time);
        let known = Known {
            thread,
            looked_up: time,
            _hold: self.recording.hold(thread),
        };
        let before = self.known.insert(tid, known);
        if before.is_none_or(|before| before.thread != thread) {
            match self.unnamed.len() < MAX_THREADS {
                true => self.unnamed.push_back(tid),
                false => self.unasked += 1,
            }
        }
        thread
    }

    pub fn report_faults(&mut self, out: &mut Output) {
        for _ in 0..std::mem::take(&mut self.unasked) {
            out.fault(Rule::TooManyUnnamedThreads, None);
        }
    }

    /// Looks a fiber up by the address of its name. Returns `None` if there are too many.
    pub fn fiber(&mut self, address: u64, name: Arc<str>) -> Option<ThreadId> {
        if self.fibers.len() >= MAX_FIBERS {
            return self.fibers.get(&address).copied();
        }
        let add = || {
            self.recording.add_thread(Thread {
                process: self.target.process(),
                tid: 0,
                name,
                kind: ThreadKind::Fiber,
            })
        };
        Some(*self.fibers.entry(address).or_insert_with(add))
    }

    /// Adds the queries for names that are due. With `last_chance`, all are due.
    pub fn take_queries(&mut self, now: Time, last_chance: bool, queries: &mut Vec<Query>) {
        while self.in_flight < MAX_QUERIES_IN_FLIGHT {
            let is_due = |&mut (due, _): &mut (Time, u32)| last_chance || due <= now;
            if let Some((_, tid)) = self.named_once.pop_front_if(is_due) {
                self.ask(tid, queries);
            } else if let Some(tid) = self.unnamed.pop_front() {
                self.ask(tid, queries);
                if !last_chance {
                    self.named_once.push_back((now + RENAME_DELAY_NS, tid));
                }
            } else {
                break;
            }
        }
    }

    /// Asks for a thread's name. A client answers this for any id, without touching memory.
    pub fn ask(&mut self, tid: u32, queries: &mut Vec<Query>) {
        self.in_flight += 1;
        queries.push(Query::ThreadString(tid.into()));
    }

    pub fn is_settled(&self) -> bool {
        self.in_flight == 0 && self.unnamed.is_empty()
    }

    pub fn answer(&mut self, tid: u64, name: &[u8]) {
        self.in_flight = self.in_flight.saturating_sub(1);
        let name = String::from_utf8_lossy(name);
        // A client's default name for a thread tells less than the kernel's name.
        let is_default = matches!(&*name, "" | "Main thread") || name.parse() == Ok(tid);
        if let Some(thread) = self.latest(tid as u32).filter(|_| !is_default) {
            self.target.name_thread(thread, &name);
        }
    }
}

impl Drop for ClientThreadTable {
    fn drop(&mut self) {
        for &fiber in self.fibers.values() {
            self.recording.release(fiber);
        }
    }
}
