//! The reading end, which makes a valid sequence of each lane whatever is missing from it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::chunk::{Chunk, ChunkHead, Content};
use crate::codec::{Columns, Decoder, Encoder, Position};
use crate::envelope::{Decoded, Skipped};
use crate::store::{Store, Tail};
use crate::{Event, Hold, LaneId, LaneState, Loss, Recording, Source, Time, wait_while};

/// A batch has at most this many events, so that it stays in the processor's cache.
const MAX_BATCH_EVENTS: u64 = 512;
/// Bounds the memory that a file can claim for open zones and locks, over all lanes. Past it,
/// chunks count as damaged, and are skipped with a warning.
const MAX_CURSOR_BYTES: usize = 512 << 20;
/// This lane carries the count of the events of lanes that were evicted whole. No source writes it.
pub const VANISHED_LANES: LaneId = LaneId(0);

/// This is what a cursor yields when it is asked for more events.
pub enum Next<'a> {
    Batch(Batch<'a>),
    /// Nothing new came within the time-out.
    Idle,
    /// The recording is finished, and all of it has been read.
    Finished,
}

/// Consecutive events of one lane. Their ids stay valid until the cursor moves on.
#[derive(Debug)]
pub struct Batch<'a> {
    pub lane: LaneId,
    pub source: Source,
    pub origin: Origin,
    pub events: Vec<Event<'a>>,
}

impl Batch<'_> {
    /// Whether the cursor made these events up, so that they must not be counted.
    pub fn is_synthetic(&self) -> bool {
        self.origin != Origin::Recorded
    }
}

/// The origin says whether a batch was recorded, or why the cursor made it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Recorded,
    /// Closes what was open before events went missing, and tells of the loss.
    Gap,
    /// Opens what was open where reading starts or resumes.
    Checkpoint,
    /// Counts what the cursor skipped because only a later release knows it. It is no gap: all
    /// that is open stays open.
    Skipped,
    /// Closes what is still open. It is the lane's last batch, and may be empty.
    End,
}

/// Reads a recording from its oldest chunk on, and follows it while it grows.
///
/// Lanes take turns, within about a second of each other. Within a lane, all nests and pairs as
/// [`LaneState::apply`] demands, and each event is either yielded or counted in a loss.
pub struct Cursor {
    recording: Recording,
    wants: Option<Arc<dyn Fn(Source) -> bool + Send + Sync>>,
    lanes: BTreeMap<LaneId, LaneReader>,
    /// The size of all the lanes' states together.
    state_bytes: usize,
    steps: VecDeque<Step>,
    /// The last batch borrows its events from this run.
    run: PendingEvents,
    next_sequence: u64,
    /// The lanes' unsealed chunks take turns, so that a busy lane cannot hide the others.
    last_tail: LaneId,
    /// These two follow the counts in [`Store`], as far as this cursor has accounted for them.
    ended_events: u64,
    vanished_lanes: u64,
    idle_version: u64,
}

/// A cursor's progress on one lane.
struct LaneReader {
    source: Source,
    state: LaneState,
    /// How many of the lane's events have been yielded or counted as lost.
    next_event: u64,
    /// The position of the next event within its chunk.
    position: Position,
    /// The cause under which events are counted if they do not fit `state`.
    cause: Loss,
    /// This keeps the ids in `state` valid.
    hold: Option<Arc<Hold>>,
}

/// Work that is due, each part once the earlier ones have changed the lane's state.
enum Step {
    Read(ChunkHead, Content, Option<Arc<Hold>>),
    Yield(PendingEvents),
    End(LaneId),
}

/// Encoded events of one lane that are still to be yielded.
struct PendingEvents {
    lane: LaneId,
    source: Source,
    origin: Origin,
    columns: Columns,
    position: Position,
    remaining: u64,
    /// How many recorded events could not be decoded or did not fit.
    dropped: u64,
    skipped: Skipped,
    hold: Option<Arc<Hold>>,
}

impl PendingEvents {
    fn synthetic(
        lane: LaneId,
        source: Source,
        origin: Origin,
        make: impl FnOnce(&mut dyn FnMut(Event)),
    ) -> Self {
        let (mut encoder, mut remaining) = (Encoder::default(), 0);
        make(&mut |event| {
            encoder.put_event(&event);
            remaining += 1;
        });
        Self {
            lane,
            source,
            origin,
            columns: encoder.columns,
            position: Position::default(),
            remaining,
            dropped: 0,
            skipped: Skipped::default(),
            hold: None,
        }
    }
}

impl Recording {
    /// Makes a cursor that starts at the oldest events that are kept.
    pub fn cursor(&self) -> Cursor {
        Cursor::new(self.clone())
    }
}

impl Cursor {
    fn new(recording: Recording) -> Self {
        Self {
            recording,
            wants: None,
            lanes: BTreeMap::new(),
            state_bytes: 0,
            steps: VecDeque::new(),
            run: PendingEvents::synthetic(VANISHED_LANES, Source::Daemon, Origin::Gap, |_| {}),
            next_sequence: 0,
            last_tail: VANISHED_LANES,
            ended_events: 0,
            vanished_lanes: 0,
            idle_version: 0,
        }
    }

    /// Skips the lanes of other sources, and [`VANISHED_LANES`].
    pub fn only(mut self, wants: impl Fn(Source) -> bool + Send + Sync + 'static) -> Self {
        self.wants = Some(Arc::new(wants));
        self
    }

    /// Makes a new cursor for the probes' lanes among those that this one reads.
    pub(crate) fn probes_only(&self) -> Self {
        let wants = self.wants.clone();
        let is_wanted = move |source| wants.as_ref().is_none_or(|wants| wants(source));
        (self.recording.cursor()).only(move |source| source.is_probes() && is_wanted(source))
    }

    pub(crate) fn recording(&self) -> &Recording {
        &self.recording
    }

    /// The store's version when the cursor last found nothing to read.
    pub(crate) fn idle_version(&self) -> u64 {
        self.idle_version
    }

    /// What keeps the ids of the last batch valid after the cursor has moved on.
    pub(crate) fn hold(&self) -> Option<Arc<Hold>> {
        let of_lane = || self.lanes.get(&self.run.lane)?.hold.clone();
        self.run.hold.clone().or_else(of_lane)
    }

    /// What is open on a lane after the batches so far.
    pub fn state(&self, lane: LaneId) -> Option<&LaneState> {
        self.lanes.get(&lane).map(|reader| &reader.state)
    }

    /// Waits up to `timeout` for more events.
    pub fn next(&mut self, timeout: Duration) -> Next<'_> {
        let started = Instant::now();
        while self.run.remaining == 0 {
            if self.run.skipped != Skipped::default() {
                self.report_skipped();
            }
            if self.run.dropped > 0 {
                self.report_dropped();
                continue;
            }
            match self.steps.pop_front() {
                Some(Step::Read(head, content, hold)) => self.read(head, content, hold),
                Some(Step::Yield(run)) => self.run = run,
                Some(Step::End(lane)) if self.end(lane) => break,
                Some(Step::End(_)) => {}
                None => {
                    if let Some(next) = self.fetch(timeout.saturating_sub(started.elapsed())) {
                        return next;
                    }
                }
            }
        }
        Next::Batch(self.decode())
    }

    fn decode(&mut self) -> Batch<'_> {
        let run = &mut self.run;
        let count = match run.origin {
            Origin::End => run.remaining,
            _ => run.remaining.min(MAX_BATCH_EVENTS),
        };
        run.remaining -= count;
        (self.recording.shared.events_read).fetch_add(count, Ordering::Relaxed);
        let mut events = Vec::with_capacity(count as usize);
        let mut reader = self.lanes.get_mut(&run.lane);
        self.state_bytes -= reader.as_ref().map_or(0, |it| it.state.bytes());
        let mut decoder = Decoder::new(&run.columns, run.position);
        let (mut left, unknown_before) = (count, run.skipped.unknown);
        while left > 0 {
            if decoder.is_at_compact_zone()
                && let Some(reader) = &mut reader
                && let taken @ 1.. =
                    take_compact_zones(&mut decoder, &mut reader.state, left, &mut events)
            {
                left -= taken;
                continue;
            }
            let Some(decoded) = decoder.take_event() else {
                run.dropped += mem::take(&mut run.remaining);
                break;
            };
            left -= 1;
            let event = match decoded {
                Decoded::Whole(event) => Some(event),
                other => run.skipped.count(other),
            };
            if let Some(event) = event
                && reader.as_mut().is_none_or(|it| it.state.apply(&event))
            {
                events.push(event);
            }
        }
        self.state_bytes += reader.as_ref().map_or(0, |it| it.state.bytes());
        let position = decoder.position_in(&run.columns);
        if let (Origin::Recorded, Some(reader)) = (run.origin, reader) {
            run.dropped += count - events.len() as u64 - (run.skipped.unknown - unknown_before);
            reader.position = Position {
                fields: reader.position.fields + position.fields - run.position.fields,
                times: reader.position.times + position.times - run.position.times,
                ..position
            };
        }
        run.position = position;
        Batch {
            lane: run.lane,
            source: run.source,
            origin: run.origin,
            events,
        }
    }

    fn report_dropped(&mut self) {
        let (lane, count) = (self.run.lane, mem::take(&mut self.run.dropped));
        if let Some(reader) = self.lanes.get(&lane) {
            let (time, cause) = (self.loss_time(reader.state.last_time()), reader.cause);
            if cause == Loss::Damage {
                self.recording.store().report_unreadable_chunk();
            }
            self.run = PendingEvents::synthetic(lane, reader.source, Origin::Gap, |emit| {
                emit(Event::Loss { time, cause, count });
            });
        }
    }

    #[cold]
    fn report_skipped(&mut self) {
        let Skipped { unknown, partial } = mem::take(&mut self.run.skipped);
        let PendingEvents { lane, source, .. } = self.run;
        let time = self.loss_time(self.state(lane).map_or(0, LaneState::last_time));
        self.recording.store().warn_once(
            "some events are unknown to this tracyd, in whole or in part; use a newer tracyd",
        );
        let counts = [
            (Loss::UnknownEvents, unknown),
            (Loss::PartlyUnknownEvents, partial),
        ];
        let losses = PendingEvents::synthetic(lane, source, Origin::Skipped, |emit| {
            for (cause, count) in counts.into_iter().filter(|&(_, count)| count > 0) {
                emit(Event::Loss { time, cause, count });
            }
        });
        self.steps.push_front(Step::Yield(losses));
    }

    fn loss_time(&self, time: Time) -> Time {
        time.max(self.recording.info().start)
    }

    /// Queues a chunk's events, after a gap and a checkpoint if events are missing before them.
    /// `content` has only the events that the cursor has not seen.
    fn read(&mut self, head: ChunkHead, content: Content, hold: Option<Arc<Hold>>) {
        let ChunkHead { lane, source, .. } = head;
        let time = self.loss_time(head.start);
        let reader = self.lanes.entry(lane).or_insert_with(|| {
            let state = LaneState::default();
            self.state_bytes += state.bytes();
            LaneReader {
                source,
                state,
                next_event: 0,
                position: Position::default(),
                cause: Loss::Damage,
                hold: None,
            }
        });
        let source = reader.source;
        let previous_hold = mem::replace(&mut reader.hold, hold);
        if head.first_event >= reader.next_event {
            reader.position = Position::default();
        }
        let missed = head.first_event.saturating_sub(reader.next_event);
        let recorded = PendingEvents {
            lane,
            source,
            origin: Origin::Recorded,
            columns: content.events,
            position: Position {
                fields: 0,
                times: 0,
                ..reader.position
            },
            remaining: head.end_event().saturating_sub(reader.next_event) - missed,
            dropped: 0,
            skipped: Skipped::default(),
            hold: None,
        };
        self.steps.push_front(Step::Yield(recorded));
        if missed > 0 {
            reader.cause = self.recording.store().cause_of_gap(reader.next_event == 0);
            let (cause, count) = (reader.cause, missed);
            let mut resumed = LaneState::default();
            for event in Decoder::new(&content.checkpoint, Position::default()).known_events() {
                resumed.apply(&event);
            }
            let checkpoint = PendingEvents::synthetic(lane, source, Origin::Checkpoint, |emit| {
                resumed.reopen(&reader.state, emit);
            });
            self.steps.push_front(Step::Yield(checkpoint));
            self.run = PendingEvents::synthetic(lane, source, Origin::Gap, |emit| {
                reader.state.close(0, emit);
                emit(Event::Loss { time, cause, count });
            });
            self.run.hold = previous_hold;
        }
        reader.next_event = reader.next_event.max(head.end_event());
    }

    fn end(&mut self, lane: LaneId) -> bool {
        let Some(reader) = self.lanes.remove(&lane) else {
            return false;
        };
        self.state_bytes -= reader.state.bytes();
        self.ended_events = self.ended_events.saturating_add(reader.next_event);
        self.run = PendingEvents::synthetic(lane, reader.source, Origin::End, |emit| {
            reader.state.close(reader.state.last_time(), emit);
        });
        self.run.hold = reader.hold;
        true
    }

    fn is_wanted(&self, head: &ChunkHead) -> bool {
        self.wants.as_ref().is_none_or(|wants| wants(head.source))
    }

    /// Where the lane's reader stands within this chunk.
    fn position_in(&self, head: &ChunkHead) -> Position {
        let reader = self.lanes.get(&head.lane);
        let within = reader.filter(|reader| reader.next_event > head.first_event);
        within.map_or(Position::default(), |reader| reader.position)
    }

    /// Queues more steps, or tells why there are none.
    fn fetch(&mut self, timeout: Duration) -> Option<Next<'static>> {
        let recording = self.recording.clone();
        let store = recording.store();
        let chunk =
            (store.chunk_buffer.from(self.next_sequence)).find(|it| self.is_wanted(&it.head));
        if self.vanished_lanes != store.vanished_lanes || (store.finished && chunk.is_none()) {
            self.vanished_lanes = store.vanished_lanes;
            let has_more = |lane: &LaneId| {
                store.tails.contains_key(lane) || (chunk.is_some() && store.chunk_buffer.has(*lane))
            };
            let gone = self.lanes.keys().filter(|lane| !has_more(lane));
            self.steps.extend(gone.map(|&lane| Step::End(lane)));
        }
        if let Some(chunk) = chunk.cloned() {
            drop(store);
            self.queue_chunk(&chunk);
            return None;
        }
        self.next_sequence = self.next_sequence.max(store.next_sequence);
        if !self.steps.is_empty() || self.queue_vanished(&store) || self.queue_tail(&store) {
            return None;
        }
        if store.finished {
            return Some(Next::Finished);
        }
        let version = store.version;
        self.idle_version = version;
        let changed = &recording.shared.changed;
        let store = wait_while(changed, store, timeout, |store| store.version == version);
        (store.version == version).then_some(Next::Idle)
    }

    fn queue_chunk(&mut self, chunk: &Chunk) {
        let head = chunk.head;
        self.next_sequence = head.sequence + 1;
        let has_room = self.state_bytes < MAX_CURSOR_BYTES;
        match has_room.then(|| chunk.content()).flatten() {
            Some(mut content) => {
                if head.first_event < self.lanes.get(&head.lane).map_or(0, |it| it.next_event) {
                    content.events = content.events.after(self.position_in(&head));
                }
                let read = Step::Read(head, content, chunk.hold());
                self.steps.push_back(read);
            }
            None => self.recording.store().report_unreadable_chunk(),
        }
        if head.ends_lane {
            self.steps.push_back(Step::End(head.lane));
        }
    }

    fn queue_vanished(&mut self, store: &Store) -> bool {
        if self.wants.is_some() || self.ended_events >= store.ended_events {
            return false;
        }
        let loss = Event::Loss {
            time: store.progress.end_time,
            cause: store.cause_of_gap(true),
            count: store.ended_events - self.ended_events,
        };
        self.ended_events = store.ended_events;
        self.run = PendingEvents::synthetic(VANISHED_LANES, Source::Daemon, Origin::Gap, |emit| {
            emit(loss);
        });
        true
    }

    fn queue_tail(&mut self, store: &Store) -> bool {
        let read_up_to = |lane| self.lanes.get(&lane).map_or(0, |it| it.next_event);
        let has_unread = |tail: &&Tail| {
            self.is_wanted(&tail.head) && tail.head.end_event() > read_up_to(tail.head.lane)
        };
        let later = store.tails.range(self.last_tail..).skip(1);
        let mut in_turn = later.chain(&store.tails).map(|(_, tail)| tail);
        let Some(tail) = in_turn.find(has_unread) else {
            return false;
        };
        let content = Content {
            checkpoint: match tail.head.first_event > read_up_to(tail.head.lane) {
                true => tail.content.checkpoint.clone(),
                false => Columns::default(),
            },
            events: tail.content.events.after(self.position_in(&tail.head)),
        };
        self.last_tail = tail.head.lane;
        let hold = Some(tail.hold.clone());
        self.steps.push_back(Step::Read(tail.head, content, hold));
        true
    }
}

/// Decodes up to `most` events that have a short form and fit `state`. Returns how many.
#[inline(never)]
fn take_compact_zones(
    decoder: &mut Decoder,
    state: &mut LaneState,
    most: u64,
    events: &mut Vec<Event>,
) -> u64 {
    let Some(thread) = decoder.zone_thread else {
        return 0;
    };
    let mut place = *decoder;
    let (begun, ended) = state.apply_compact_zones(thread, most as usize, |depth, _| {
        let (compact, next) = place.split_compact_zone()?;
        (compact.location.is_some() || depth > 0).then_some(())?;
        events.push(compact.on(thread));
        place = next;
        Some(compact)
    });
    *decoder = place;
    begun + ended
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn a_full_cursor_skips_chunks_and_warns() {
        let recording = Recording::new(crate::SessionInfo::default(), 1 << 20);
        recording
            .lane(Source::Daemon)
            .push(&Event::Note { time: 1, text: "x" });
        recording.finish().unwrap();
        let mut cursor = recording.cursor();
        cursor.state_bytes = MAX_CURSOR_BYTES;
        while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
            assert!(batch.is_synthetic());
        }
        assert!(recording.warnings()[0].contains("skipped"));
    }
}
