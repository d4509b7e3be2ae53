//! The cursor that reads the probes' lanes ahead of the others.

use std::cell::LazyCell;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::nesting::Nesting;
use super::output::{Output, origin_of_part};
use super::progress::{Backlog, Progress};
use super::queue::Queued;
use super::splicer::{MAX_RELEASED, Splicer};
use super::zone_event::ZoneEvent;
use crate::codec::{Columns, Decoder, Encoder, Position};
use crate::store::Store;
use crate::{Batch, Cursor, Event, LaneId, Next, Origin, ProcessId, Recording, Time};

const MS: u64 = 1_000_000;
/// Bounds the memory of the queue, which then holds about 400,000 events. Past it, the oldest are
/// passed on, and a client's zones that still come before them do not nest with them.
const MAX_QUEUE_BYTES: usize = 64 << 20;
/// A full queue passes on this much of its oldest track at a time.
const OVERFLOW_STEP_NS: u64 = 10 * MS;
/// One step reads about this many of the probes' events ahead, so that a reader can pause.
const MAX_READ_AHEAD: usize = 1024;
/// Chunks are sealed within a second, so the lanes of the probes are in order to within this.
const LANE_DISORDER_NS: u64 = 2000 * MS;
/// A live client's events wait at most this long for the capture to catch up with them.
const MAX_CAPTURE_LAG_NS: u64 = 500 * MS;
/// The probes' live events wait this long for a client's earlier ones, unless the client is seen to
/// lag.
const CLIENT_LAG_NS: u64 = 300 * MS;
/// A live reader that never catches up gets the probes' events once it has read this far past them.
const MAX_READER_LEAD_NS: u64 = 5000 * MS;

/// The status says what a reader should do after [`MergedCursor::read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// More can be read at once.
    Busy,
    /// Nothing more can be read until later.
    Idle,
    /// The recording is finished, and all of it has been read.
    Finished,
}

/// Yields what a [`Cursor`] does, but with the zones of a process's lanes in the order of their
/// times on each thread, as long as the probes write zones to some of those lanes, or have opened
/// one that is still empty.
///
/// The probes' events are few, so a second cursor reads them ahead into a queue, from which they
/// are spliced into the client's batches. Each event keeps its lane and its time.
pub struct MergedCursor {
    cursor: Cursor,
    merger: Merger,
    nesting: Option<Nesting>,
    pending: Option<Pending>,
}

/// The rest of a client's batch. Its ids stay valid, since the main cursor does not move meanwhile.
struct Pending {
    head: Batch<'static>,
    columns: Columns,
    wait: Wait,
}

/// What a client's batch waits for.
struct Wait {
    lane: LaneId,
    process: ProcessId,
    /// The time of the batch's last zone event.
    until: Option<Time>,
    /// What is being read for it, and whether that was taken before the capture had come to `until`.
    backlog: Option<(Backlog, bool)>,
}

impl Pending {
    fn new(batch: &Batch, rest: &[Event], wait: Wait) -> Self {
        let mut encoder = Encoder::default();
        rest.iter().for_each(|event| encoder.put_event(event));
        let events = Vec::new();
        Self {
            head: Batch { events, ..*batch },
            columns: encoder.columns,
            wait,
        }
    }
}

/// The part of a merged cursor that works while a batch of the main cursor is borrowed.
struct Merger {
    recording: Recording,
    /// This is `None` once it has read all.
    probes: Option<Cursor>,
    splicer: Splicer,
    /// How many batches of the probes the main cursor has skipped, and `probes` has yet to read.
    owed_batches: usize,
    /// The time that `probes` has come to.
    probes_time: Time,
    progress: Progress,
    /// The lanes that are merged with others. One that has been stays so until its end.
    merged_lanes: HashSet<LaneId>,
    /// When the last batch of each process's client was read, and the time that it had come to.
    clients: HashMap<ProcessId, (Time, Time)>,
    lasts_until_crash: bool,
}

impl Cursor {
    /// Makes a cursor that has not been read yet merge the lanes of zones.
    pub fn merged(self) -> MergedCursor {
        let recording = self.recording().clone();
        let merger = Merger {
            probes: Some(self.probes_only()),
            splicer: Splicer::new(recording.clone()),
            recording,
            owed_batches: 0,
            probes_time: 0,
            progress: Progress::default(),
            merged_lanes: HashSet::default(),
            clients: HashMap::default(),
            lasts_until_crash: false,
        };
        MergedCursor {
            cursor: self,
            merger,
            nesting: None,
            pending: None,
        }
    }
}

impl MergedCursor {
    /// Also mends the zones that cross, so that all zones of a thread nest as if they were of one
    /// lane. The reader must then pair them by thread alone, and some times are no longer true.
    pub fn nested(mut self) -> Self {
        self.nesting = Some(Nesting::default());
        self
    }

    /// Makes the zones that a crashed process left open last until its crash, and not only until
    /// the last event of their lane.
    pub fn with_zones_until_crash(mut self) -> Self {
        self.merger.lasts_until_crash = true;
        self
    }

    /// Reads all that there is now. It does not wait for more of a live recording.
    pub fn read_all(mut self, mut visit: impl FnMut(&Batch)) {
        while self.read(None, &mut visit) == Status::Busy {}
    }

    /// Visits a bounded number of events, and never blocks. With the time `now` of a live
    /// recording, it holds events back for a moment while earlier ones may still come.
    pub fn read(&mut self, now: Option<Time>, visit: &mut dyn FnMut(&Batch)) -> Status {
        let nesting = self.nesting.as_mut();
        let (merger, out) = (&mut self.merger, &mut Output { nesting, visit });
        if merger.relieve_queue(out) {
            return Status::Busy;
        }
        if let Some(pending) = &mut self.pending
            && let Some(status) = merger.catch_up(&mut pending.wait, now, out)
        {
            return status;
        }
        if let Some(Pending {
            head,
            columns,
            wait,
        }) = self.pending.take()
        {
            let events = Decoder::new(&columns, Position::default()).known_events();
            let events = events.collect();
            self.pending = merger.splice(&Batch { events, ..head }, wait, now, out);
            return Status::Busy;
        }
        if merger.owed_batches > 0 {
            merger.owed_batches -= 1;
            merger.read_probes(out);
            return Status::Busy;
        }
        let mut batch = match self.cursor.next(Duration::ZERO) {
            Next::Batch(batch) => batch,
            Next::Idle => return merger.idle(now, self.cursor.idle_version(), out),
            Next::Finished => {
                let is_busy =
                    merger.read_probes(out).is_some() || merger.release(|_| Time::MAX, out);
                return if is_busy {
                    Status::Busy
                } else {
                    Status::Finished
                };
            }
        };
        if batch.source.is_probes() {
            merger.owed_batches += 1;
            return Status::Busy;
        }
        if merger.lasts_until_crash {
            prolong_to_crash(&mut batch, &merger.recording);
        }
        if let Some(now) = now {
            merger.keep_up_with(&batch, now, out);
        }
        let status;
        (status, self.pending) = merger.pass_on(&batch, now, out);
        status
    }
}

impl Merger {
    /// Passes on a batch of the main cursor. Returns what cannot go yet.
    fn pass_on(
        &mut self,
        batch: &Batch,
        now: Option<Time>,
        out: &mut Output,
    ) -> (Status, Option<Pending>) {
        let Some(process) = batch
            .source
            .process()
            .filter(|_| self.recording.has_probes())
        else {
            (out.visit)(batch);
            return (Status::Busy, None);
        };
        let mut wait = Wait {
            lane: batch.lane,
            process,
            until: batch.events.iter().filter_map(zone_time).max(),
            backlog: None,
        };
        match self.catch_up(&mut wait, now, out) {
            Some(status) => (status, Some(Pending::new(batch, &batch.events, wait))),
            None => (Status::Busy, self.splice(batch, wait, now, out)),
        }
    }

    /// Passes on a client's batch that has waited enough. Returns what is left for the next step.
    fn splice(
        &mut self,
        batch: &Batch,
        wait: Wait,
        now: Option<Time>,
        out: &mut Output,
    ) -> Option<Pending> {
        if !self.merged_lanes.contains(&batch.lane) {
            (out.visit)(batch);
            return None;
        }
        if let Some((now, until)) = now.zip(wait.until) {
            self.clients.insert(wait.process, (now, until));
        }
        if let Some(rest) = self.splicer.splice(wait.process, batch, out) {
            return Some(Pending::new(batch, rest, wait));
        }
        if batch.origin == Origin::End {
            self.merged_lanes.remove(&batch.lane);
            self.clients.remove(&wait.process);
        }
        None
    }

    /// Reads the probes' lanes ahead, and decides whether the client's lane is merged. Returns `None`
    /// once their events that may precede the client's batch are queued.
    fn catch_up(&mut self, wait: &mut Wait, now: Option<Time>, out: &mut Output) -> Option<Status> {
        let (process, until) = (wait.process, wait.until.unwrap_or(0));
        if wait.until.is_none() && self.merged_lanes.contains(&wait.lane) {
            return None;
        }
        // The horizon vouches only for what was flushed before it, so one lock covers both.
        let store = self.recording.store();
        let is_early = now.is_some_and(|now| {
            store.horizon < until
                && now.abs_diff(until) < MAX_CAPTURE_LAG_NS
                && store.open_lanes_of(process, true).next().is_some()
        });
        let (backlog, was_early) =
            (wait.backlog).get_or_insert_with(|| (Backlog::new(&store, process), is_early));
        backlog.drop_vanished(&store);
        drop(store);

        let mut room = MAX_READ_AHEAD;
        while !backlog.is_read(&self.progress) && self.may_read_ahead(until) {
            if room == 0 {
                return Some(Status::Busy);
            }
            let Some(events) = self.read_probes(out) else {
                break;
            };
            room = room.saturating_sub(events.max(1));
        }
        if !(self.progress).expects_zones(&self.recording.store(), process, backlog) {
            return None;
        }
        self.merged_lanes.insert(wait.lane);
        if !*was_early {
            return None;
        }
        wait.backlog = None;
        match is_early && !(self.may_read_ahead(until) && self.read_probes(out).is_some()) {
            true => Some(Status::Idle),
            false => Some(Status::Busy),
        }
    }

    fn may_read_ahead(&self, until: Time) -> bool {
        self.splicer.queue().bytes < MAX_QUEUE_BYTES / 2
            || self.probes_time < until.saturating_add(LANE_DISORDER_NS)
    }

    /// Reads one batch of the probes, if there is one, and returns the number of its events.
    fn read_probes(&mut self, out: &mut Output) -> Option<usize> {
        let probes = self
            .probes
            .as_mut()
            .filter(|_| self.recording.has_probes())?;
        let mut batch = match probes.next(Duration::ZERO) {
            Next::Batch(batch) => batch,
            Next::Idle => return None,
            Next::Finished => {
                self.probes = None;
                return None;
            }
        };
        let (lane, source, origin) = (batch.lane, batch.source, batch.origin);
        let count = batch.events.len();
        self.progress.note(&batch, &self.recording);
        if self.lasts_until_crash {
            prolong_to_crash(&mut batch, &self.recording);
        }
        if origin == Origin::Recorded {
            let first = batch.events.iter().find_map(Event::time);
            self.probes_time = first.unwrap_or(self.probes_time);
        }
        let Some(process) = admit(&mut self.merged_lanes, &batch, &self.recording) else {
            out.mended(&batch);
            return Some(count);
        };
        let mut zone_events = Vec::new();
        batch.origin = origin_of_part(origin);
        batch.events.retain(|event| {
            let zone_event = ZoneEvent::new(event);
            zone_event.map(|it| zone_events.push(it)).is_none()
        });
        if !batch.events.is_empty() {
            out.mended(&batch);
        }
        let hold = probes.hold();
        for event in zone_events {
            let _hold = hold.clone();
            self.splicer.push(
                process,
                Queued {
                    lane,
                    origin,
                    event,
                    _hold,
                },
            );
        }
        if origin == Origin::End {
            self.merged_lanes.remove(&lane);
            self.splicer.end_lane(lane, source, out);
        }
        Some(count)
    }

    /// Passes on the oldest events of a queue that is too full, and returns whether it was.
    fn relieve_queue(&mut self, out: &mut Output) -> bool {
        let queue = self.splicer.queue();
        let oldest = (queue.bytes > MAX_QUEUE_BYTES).then(|| queue.fronts().next());
        let Some((time, track)) = oldest.flatten() else {
            return false;
        };
        let limit = time.saturating_add(OVERFLOW_STEP_NS);
        self.splicer.release(track, limit, MAX_RELEASED, out);
        true
    }

    /// Passes on the events of a track that lies far behind a batch of the main cursor.
    fn keep_up_with(&mut self, batch: &Batch, now: Time, out: &mut Output) {
        let oldest = self.splicer.queue().fronts().next();
        if let Some((_, track)) = oldest
            && let Some(time) = batch.events.iter().find_map(Event::time)
        {
            let limit = time.min(now).saturating_sub(MAX_READER_LEAD_NS);
            self.splicer.release(track, limit, MAX_RELEASED, out);
        }
    }

    /// Passes on the events that nothing can precede any more. The main cursor has read all that
    /// the store had at `version`.
    fn idle(&mut self, now: Option<Time>, version: u64, out: &mut Output) -> Status {
        if self.read_probes(out).is_some() {
            return Status::Busy;
        }
        let mut limits = HashMap::default();
        if let Some(now) = now {
            let store = self.recording.store();
            for (_, track) in self.splicer.queue().fronts() {
                if store.version != version {
                    return Status::Busy;
                }
                let client = self.clients.get(&track.process).copied();
                let limit = || complete_until(&store, track.process, client, now);
                limits.entry(track.process).or_insert_with(limit);
            }
        }
        let limit_of = |process| limits.get(&process).copied().unwrap_or(Time::MAX);
        match self.release(limit_of, out) {
            true => Status::Busy,
            false => Status::Idle,
        }
    }

    /// Passes on some of the events up to the limit of their process, and returns whether there
    /// were any.
    fn release(&mut self, limit_of: impl Fn(ProcessId) -> Time, out: &mut Output) -> bool {
        let fronts = self.splicer.queue().fronts();
        let due = fronts.filter(|&(time, track)| time <= limit_of(track.process));
        let mut room = MAX_RELEASED;
        for (_, track) in Vec::from_iter(due.take(room)) {
            room -= (self.splicer).release(track, limit_of(track.process), room, out);
        }
        room < MAX_RELEASED
    }
}

/// Returns the process of a batch of the probes if its lane is merged, from now on or already.
fn admit(
    merged_lanes: &mut HashSet<LaneId>,
    batch: &Batch,
    recording: &Recording,
) -> Option<ProcessId> {
    let process = batch.source.process()?;
    if !merged_lanes.contains(&batch.lane) {
        let store = recording.store();
        let mut lanes = (store.lanes_of(process, true)).chain(store.lanes_of(process, false));
        lanes.find(|&it| it != batch.lane)?;
        merged_lanes.insert(batch.lane);
    }
    Some(process)
}

/// The time up to which a live process's lanes have delivered their zones. `client` says when its
/// client's last batch was read, and which time that had come to.
fn complete_until(
    store: &Store,
    process: ProcessId,
    client: Option<(Time, Time)>,
    now: Time,
) -> Time {
    let mut limit = Time::MAX;
    if store.open_lanes_of(process, true).nth(1).is_some() {
        limit = store.horizon.max(now.saturating_sub(MAX_CAPTURE_LAG_NS));
    }
    if store.open_lanes_of(process, false).next().is_some() {
        let recent = client.filter(|&(read_at, _)| now.saturating_sub(read_at) < CLIENT_LAG_NS);
        let reached = recent.map_or(now, |(_, until)| until.min(now));
        limit = limit.min(reached.saturating_sub(CLIENT_LAG_NS));
    }
    limit
}

#[inline]
fn zone_time(event: &Event) -> Option<Time> {
    match *event {
        Event::ZoneBegin { time, .. } | Event::ZoneEnd { time, .. } => Some(time),
        _ => None,
    }
}

fn prolong_to_crash(batch: &mut Batch, recording: &Recording) {
    if batch.origin != Origin::End {
        return;
    }
    let crashes = LazyCell::new(|| recording.crashes());
    for event in &mut batch.events {
        if let Event::ZoneEnd { time, thread } | Event::FiberLeave { time, thread } = event {
            let process =
                (batch.source.process()).or_else(|| Some(recording.thread(*thread)?.process));
            let crash = crashes.iter().rfind(|crash| Some(crash.process) == process);
            *time = crash.map_or(*time, |crash| crash.time.max(*time));
        }
    }
}
