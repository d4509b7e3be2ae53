//! Passes a worker the records of mappings and names that are its session's.
//!
//! perf's rings hold those of every process, so the service keeps them. The worker sends one byte
//! to ask, and gets an [`AnswerHeader`] and all of its records up to that moment. So they arrive no
//! later than the samples that need them.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use nix::poll::{PollFd, PollFlags, poll};
use perf_event_open_sys::bindings::{PERF_RECORD_COMM, PERF_RECORD_LOST, PERF_RECORD_MMAP2};
use tracyd_ebpf::{Ids, Members};
use tracyd_sys::perf::{self, Ring};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::credentials::has_other_credentials;

/// The rings are read this often even if the worker does not ask, since ids get reused.
const MAX_PAUSE_MS: u16 = 100;
/// This bounds the bytes that wait in the service for a slow worker. Further records are counted as
/// lost, and the worker then reads the mappings from `/proc`.
const MAX_BACKLOG: usize = 4 << 20;

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct AnswerHeader {
    /// The size of the records that follow.
    bytes: u32,
    /// The number of records that found the backlog full.
    lost: u32,
    /// How full the fullest ring was, from 0 to 1.
    fullness: f32,
}

/// The service's end, which filters the records for one worker. Dropping it ends its thread.
pub struct SidebandRouter {
    filter: Arc<Mutex<Filter>>,
    socket: UnixStream,
}

struct Filter {
    rings: BTreeMap<u32, Ring>,
    members: Members,
    only: Option<Ids>,
    head: AnswerHeader,
    backlog: Vec<u8>,
}

impl SidebandRouter {
    /// Takes each CPU's perf event. Also returns the socket for a [`RoutedSideband`].
    pub fn start(
        events: impl Iterator<Item = (u32, OwnedFd)>,
        members: Members,
        only: Option<Ids>,
    ) -> io::Result<(Self, OwnedFd)> {
        let (socket, theirs) = UnixStream::pair()?;
        let filter = Arc::new(Mutex::new(Filter {
            rings: BTreeMap::new(),
            members,
            only,
            head: AnswerHeader::default(),
            backlog: Vec::new(),
        }));
        let (ours, of_thread) = (socket.try_clone()?, filter.clone());
        let router = Self { filter, socket };
        let mut cpus = 0u32;
        for (cpu, event) in events {
            router.set_event(cpu, event)?;
            cpus += 1;
        }
        (&ours).write_all(cpus.as_bytes())?;
        ours.set_nonblocking(true)?;
        thread::Builder::new()
            .name("sideband".into())
            .spawn(move || answer(ours, &of_thread))?;
        Ok((router, theirs.into()))
    }

    /// Replaces the CPU's earlier event, if it had one.
    pub fn set_event(&self, cpu: u32, event: OwnedFd) -> io::Result<()> {
        let refused = |error| io::Error::other(format!("{} ({error})", perf::RING_REFUSED));
        let ring = Ring::map(event).map_err(refused)?;
        let mut filter = self.filter.lock().unwrap();
        filter.collect();
        filter.rings.insert(cpu, ring);
        Ok(())
    }
}

impl Drop for SidebandRouter {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Answers the worker until the socket closes. It never waits long for the worker.
fn answer(mut socket: UnixStream, filter: &Mutex<Filter>) {
    tracyd_sys::process::favour_this_thread();
    let mut unsent = Vec::new();
    loop {
        let wanted = match unsent.is_empty() {
            true => PollFlags::POLLIN,
            false => PollFlags::POLLOUT,
        };
        let is_ready = poll(&mut [PollFd::new(socket.as_fd(), wanted)], MAX_PAUSE_MS) == Ok(1);
        let mut filter = filter.lock().unwrap();
        filter.collect();
        if is_ready && unsent.is_empty() {
            if socket.read_exact(&mut [0]).is_err() {
                return;
            }
            unsent = filter.take();
        }
        if !unsent.is_empty() {
            match socket.write(&unsent) {
                Ok(sent) => drop(unsent.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => return,
            }
        }
    }
}

impl Filter {
    fn collect(&mut self) {
        let mut bytes = Vec::new();
        for ring in self.rings.values_mut() {
            self.head.fullness = self.head.fullness.max(ring.drain_into(&mut bytes));
        }
        // An exec maps a privileged program before the probes notice that it is one.
        let is_member = |pid| {
            self.members.contains(pid)
                && !(self.only).is_some_and(|user| has_other_credentials(pid, user))
                // The probes may have dropped it, and it may have exited, since the first check.
                && self.members.contains(pid)
        };
        let mut verdicts = HashMap::new();
        for (header, body) in perf::split(&bytes) {
            let is_passed = match (header.kind, u32::read_from_prefix(body)) {
                (PERF_RECORD_LOST, _) => true,
                (PERF_RECORD_MMAP2 | PERF_RECORD_COMM, Ok((pid, _))) => {
                    *verdicts.entry(pid).or_insert_with(|| is_member(pid))
                }
                _ => false,
            };
            if is_passed && self.backlog.len() < MAX_BACKLOG {
                self.backlog.extend(header.as_bytes());
                self.backlog.extend(body);
            } else if is_passed {
                self.head.lost = self.head.lost.saturating_add(1);
            }
        }
    }

    fn take(&mut self) -> Vec<u8> {
        self.head.bytes = self.backlog.len() as u32;
        [
            mem::take(&mut self.head).as_bytes(),
            &mem::take(&mut self.backlog),
        ]
        .concat()
    }
}

/// The worker's end, which asks the service for its records.
pub struct RoutedSideband {
    /// The number of CPUs that had a perf event at the start.
    pub cpus: usize,
    socket: UnixStream,
    /// The start of an answer that is still owed.
    partial: Option<Vec<u8>>,
    /// Capture has gone on without that answer.
    is_late: bool,
    records: Vec<u8>,
    fullness: f32,
    lost: u64,
}

impl RoutedSideband {
    pub fn open(socket: OwnedFd) -> io::Result<Self> {
        let (mut socket, mut cpus) = (UnixStream::from(socket), 0u32);
        socket.read_exact(cpus.as_mut_bytes())?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            cpus: cpus as usize,
            socket,
            partial: None,
            is_late: false,
            records: Vec::new(),
            fullness: 0.0,
            lost: 0,
        })
    }

    /// Asks for all records up to now, unless the service still owes an answer. It never blocks.
    pub fn ask(&mut self) {
        if self.is_late && self.receive() {
            // Samples have been unwound without these.
            self.lost += perf::split(&self.records).count() as u64;
        }
        if self.partial.is_none() {
            self.is_late = false;
            self.partial = self.socket.write_all(&[0]).ok().map(|()| Vec::new());
        }
    }

    /// Whether the answer to the last [`ask`](Self::ask) has yet to come. It never blocks.
    pub fn is_awaited(&mut self) -> bool {
        !self.is_late && self.partial.is_some() && !self.receive()
    }

    /// Appends the records that have come to `bytes`, and returns how full the fullest ring was.
    pub fn drain_into(&mut self, bytes: &mut Vec<u8>) -> f32 {
        self.is_late = self.partial.is_some();
        bytes.append(&mut self.records);
        mem::take(&mut self.fullness)
    }

    /// Returns how many records were dropped or came too late, since the last call.
    pub fn take_lost(&mut self) -> u64 {
        mem::take(&mut self.lost)
    }

    /// Reads what has come of the owed answer. Returns whether no more is to come.
    fn receive(&mut self) -> bool {
        let Some(answer) = &mut self.partial else {
            return true;
        };
        let outcome = (&self.socket).read_to_end(answer);
        match AnswerHeader::read_from_prefix(answer) {
            Ok((head, records)) if records.len() == head.bytes as usize => {
                self.records.extend(records);
                self.lost += u64::from(head.lost);
                self.fullness = head.fullness;
            }
            _ if outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) => return false,
            // The service has gone.
            _ => {}
        }
        self.partial = None;
        true
    }
}

impl AsFd for RoutedSideband {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use tracyd_ebpf::Config;
    use tracyd_test_support::Sandbox;

    use super::*;
    use crate::{Broker, LocalBroker};

    #[test]
    fn a_worker_gets_the_records_of_an_exited_child_and_none_of_an_outsider() {
        let sandbox = Sandbox::enter();
        sandbox
            .spawn("sh", &["-c", "cp /bin/true member; cp /bin/true outsider"])
            .success();
        let parent = sandbox.spawn("sh", &["-c", "read line; ./member; :"]);
        let (broker, mut ring_fds) = LocalBroker::open(None, &Config::default()).unwrap();
        let _router = broker.router(&mut ring_fds, None).unwrap();
        let mut routed = RoutedSideband::open(ring_fds.sideband.pop().unwrap()).unwrap();
        broker.follow(&[parent.pid()]).unwrap();
        sandbox.spawn("sh", &["-c", "./outsider"]).success();
        parent.send_line("");
        parent.success();
        let mut bytes = Vec::new();
        routed.ask();
        tracyd_test_support::wait_for("the answer", || (!routed.is_awaited()).then_some(()));
        routed.drain_into(&mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        assert!(text.contains("/member") && !text.contains("outsider"));
        assert!(ring_fds.sideband.is_empty());
    }
}
