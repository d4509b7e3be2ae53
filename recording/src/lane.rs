//! The writing end: one source's events, cut into chunks.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::chunk::{Body, Chunk, ChunkHead, Content};
use crate::codec::{Columns, Encoder, Field};
use crate::entry::Entry;
use crate::fingerprint::{Fingerprint, Fingerprinter};
use crate::interner::Entries;
use crate::key::{EntryKind, Key};
use crate::store::{Store, Tail};
use crate::{
    CompactZoneEvent, Event, FaultTotal, Frame, FrameMark, GpuEvent, Hold, LaneId, LaneState,
    Location, LocationId, Loss, ModuleId, NameId, Recording, SampleKind, Source, SourceFrame,
    StackEnd, StackId, ThreadId, Time, Totals,
};

/// With the delay of a flush and of the write, a killed daemon loses under a second.
const MAX_CHUNK_AGE: Duration = Duration::from_millis(800);
/// Keeps the text or pixels of one event within a block. A larger event is dropped, and counted as
/// [`Loss::ClientEvents`].
pub const MAX_EVENT_BYTES: usize = 16 << 20;
/// A compact zone event takes up to 16 bytes, so a run of them overfills a chunk by a sixteenth at
/// most.
const RUNS_PER_CHUNK: usize = 256;
/// A damaged file may claim any gap, and the sums of a lane's events must not overflow.
const MAX_MISSING_EVENTS: u64 = 1 << 48;
/// This holds the dictionary's entries for about 80,000 stacks of 44 frames.
const MAX_CACHE_BYTES: u64 = 32 << 20;
/// Bounds the names and locations that a program can make a lane keep for its whole life. Past it,
/// the `try_` methods refuse new ones.
const MAX_LASTING_BYTES: u64 = 32 << 20;
const MAX_CACHE_AGE: Duration = Duration::from_secs(60);

/// Appends one source's events. Dropping it ends the lane.
///
/// # How long an id is valid
///
/// | From | Until |
/// |---|---|
/// | [`Recording::add_thread`] and its like | [`Recording::release`] |
/// | [`intern_location`](Self::intern_location), [`intern_name`](Self::intern_name), and their `try_` forms | the lane is dropped |
/// | the lane's other `intern` methods | the second [`flush`](Self::flush) from then |
///
/// Beyond that, an id lasts while a chunk, the lane's state or a [`Hold`] refers to it.
pub struct Lane {
    recording: Recording,
    state: LaneState,
    draft: Draft,
    /// These count only what has not been published yet.
    totals: Totals,
    faults: Vec<FaultTotal>,
    refused: u64,
    lasting: KeySet,
    lasting_bytes: u64,
    cache: Cache,
    previous_cache: Option<KeySet>,
    fingerprinter: Fingerprinter,
}

/// A set of ids, each of which is held once.
struct KeySet {
    keys: HashSet<Key>,
    hold: Arc<Hold>,
}

impl KeySet {
    fn new(recording: &Recording) -> Self {
        Self {
            keys: HashSet::default(),
            hold: Arc::new(Hold::new(&recording.shared.interner)),
        }
    }

    fn add(&mut self, entries: &mut Entries, key: impl Into<Key>) {
        let key = key.into();
        if self.keys.insert(key) {
            self.hold.add_locked(entries, [key]);
        }
    }
}

/// What the lane interned lately, so that repeats take no lock.
struct Cache {
    stacks: HashMap<Fingerprint, StackId>,
    locations: HashMap<Location, LocationId>,
    held: KeySet,
    bytes: u64,
    since: Instant,
}

impl Cache {
    fn new(recording: &Recording) -> Self {
        Self {
            stacks: HashMap::default(),
            locations: HashMap::default(),
            held: KeySet::new(recording),
            bytes: 0,
            since: Instant::now(),
        }
    }
}

/// The chunk being written.
struct Draft {
    head: ChunkHead,
    events: Encoder,
    held: KeySet,
    /// Stacks come at a high rate and are held by the cache, so they are held here in batches.
    stacks_to_hold: Vec<Key>,
    interned_bytes: u64,
    full_at: usize,
    first_published: Option<Instant>,
}

impl Draft {
    fn new(recording: &Recording, head: ChunkHead, state: &LaneState) -> (Self, Tail) {
        let mut checkpoint = Encoder::default();
        head.source.put(&mut checkpoint);
        checkpoint.columns.fields.clear();
        state.reopen(&LaneState::default(), &mut |it| checkpoint.put_event(&it));
        let mut held = KeySet::new(recording);
        let mut entries = recording.shared.interner.lock();
        for key in checkpoint.keys {
            held.add(&mut entries, key);
        }
        drop(entries);
        let draft = Self {
            head,
            events: Encoder::default(),
            held,
            stacks_to_hold: Vec::new(),
            interned_bytes: 0,
            full_at: recording.chunk_bytes().max(2 * checkpoint.columns.len()),
            first_published: None,
        };
        let tail = Tail {
            head,
            content: Content {
                checkpoint: checkpoint.columns,
                ..Content::default()
            },
            hold: draft.held.hold.clone(),
        };
        (draft, tail)
    }
}

impl Recording {
    /// Opens a new lane, through which one source appends its events.
    pub fn lane(&self, source: Source) -> Lane {
        Lane::new(self.clone(), source)
    }

    /// Adds a remark of tracyd's own, which reports list and the timeline shows.
    pub fn note(&self, time: Time, text: &str) {
        self.lane(Source::Daemon).push(&Event::Note { time, text });
    }
}

impl Lane {
    fn new(recording: Recording, source: Source) -> Self {
        recording.note_source(source);
        let mut store = recording.store();
        store.last_lane += 1;
        let head = ChunkHead {
            sequence: 0,
            lane: LaneId(store.last_lane),
            source,
            first_event: 0,
            events: 0,
            start: 0,
            ends_lane: false,
        };
        let state = LaneState::default();
        let (draft, tail) = Draft::new(&recording, head, &state);
        if !store.finished {
            store.tails.insert(head.lane, tail);
        }
        drop(store);
        Self {
            state,
            draft,
            totals: Totals::default(),
            faults: Vec::new(),
            refused: 0,
            lasting: KeySet::new(&recording),
            lasting_bytes: 0,
            cache: Cache::new(&recording),
            previous_cache: None,
            fingerprinter: Fingerprinter::default(),
            recording,
        }
    }

    pub fn id(&self) -> LaneId {
        self.draft.head.lane
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    /// What is open after the events pushed so far.
    #[inline]
    pub fn state(&self) -> &LaneState {
        &self.state
    }

    /// Returns false for an event that is too large or that [`LaneState::apply`] refuses. It is
    /// dropped, and counted as [`Loss::ClientEvents`].
    pub fn push(&mut self, event: &Event) -> bool {
        // Zones come by the million, so each gets a copy of `append` that has no other case.
        match event {
            Event::ZoneBegin { .. } => self.append(event),
            Event::ZoneEnd { .. } => self.append(event),
            _ => self.append_any(event),
        }
    }

    #[inline(never)]
    fn append_any(&mut self, event: &Event) -> bool {
        self.append(event)
    }

    #[inline(always)]
    fn append(&mut self, event: &Event) -> bool {
        if is_oversized(event) || !self.state.apply(event) {
            self.refused += 1;
            return false;
        }
        self.draft.events.put_event(event);
        self.draft.head.events += 1;
        match *event {
            Event::Sample {
                kind: SampleKind::CpuTime,
                ..
            } => self.totals.samples += 1,
            Event::ZoneBegin { .. } => self.totals.zones += 1,
            Event::Gpu {
                event: GpuEvent::ZoneBegin { .. },
                ..
            } => self.totals.gpu_zones += 1,
            Event::Frame { mark, .. } if mark != FrameMark::End => self.totals.frames += 1,
            Event::Message { .. } => self.totals.messages += 1,
            Event::Crash { .. } => self.totals.crashes += 1,
            Event::Loss { cause, count, .. } => self.totals.add_loss(cause, count),
            Event::Fault {
                rule,
                location,
                count,
                ..
            } => self.count_fault(rule, location, count),
            _ => {}
        }
        self.settle();
        true
    }

    /// Appends the begins and ends that `next` gives on one thread, at a fraction of the cost of
    /// [`push`](Self::push). `next` learns the thread's depth and its last time, and must end no
    /// zone at depth 0. The lane may stop asking at any time, and never asks unless the last zone
    /// was this thread's.
    #[inline(always)]
    pub fn push_compact_zones(
        &mut self,
        thread: ThreadId,
        mut next: impl FnMut(usize, Time) -> Option<CompactZoneEvent>,
    ) {
        let draft = &mut self.draft;
        if draft.events.zone_thread != Some(thread) {
            return;
        }
        let most = draft.full_at / RUNS_PER_CHUNK;
        let (begun, ended) = self
            .state
            .apply_compact_zones(thread, most, |depth, last_time| {
                let compact = next(depth, last_time)?;
                draft.events.put_compact_zone(compact);
                Some(compact)
            });
        draft.head.events += begun + ended;
        self.totals.zones += begun;
        self.settle();
    }

    #[inline(always)]
    fn settle(&mut self) {
        if !self.draft.events.keys.is_empty() {
            self.hold_new_keys();
        }
        if self.draft.events.columns.len() + self.draft.interned_bytes as usize / 8
            >= self.draft.full_at
        {
            self.seal(false);
        }
    }

    /// Lets readers see what has been pushed. Call it every 10 to 20 ms, also when idle.
    pub fn flush(&mut self) {
        self.report_refused();
        let age = self.draft.first_published.map(|first| first.elapsed());
        if age.is_some_and(|age| age >= MAX_CHUNK_AGE) {
            self.seal(false);
        } else if self.draft.head.events > 0 {
            self.publish();
        }
        self.previous_cache = None;
        let limit = MAX_CACHE_BYTES.min(self.recording.shared.buffer_bytes / 8);
        if self.cache.bytes > limit || self.cache.since.elapsed() > MAX_CACHE_AGE {
            let full = mem::replace(&mut self.cache, Cache::new(&self.recording));
            self.previous_cache = Some(full.held);
        }
    }

    /// What [`intern_stack`](Self::intern_stack) would give, if the lane has met the stack lately.
    /// It takes no lock, so many threads may ask at once.
    pub fn recent_stack(&self, frames: &[Frame], end: StackEnd) -> Option<StackId> {
        self.cache
            .stacks
            .get(&self.fingerprinter.of(frames, end))
            .copied()
    }

    /// Returns the id of a stack, whose `frames` are innermost first.
    pub fn intern_stack(&mut self, frames: &[Frame], end: StackEnd) -> StackId {
        let fingerprint = self.fingerprinter.of(frames, end);
        if let Some(&id) = self.cache.stacks.get(&fingerprint) {
            return id;
        }
        let id = self.intern(false, |entries| entries.intern_stack(frames, end));
        self.cache.bytes += size_of::<(Fingerprint, StackId)>() as u64;
        self.cache.stacks.insert(fingerprint, id);
        id
    }

    /// Interns a location that the source caches, such as a static zone's.
    pub fn intern_location(&mut self, location: &Location) -> LocationId {
        self.intern(true, |entries| entries.intern_location(location))
    }

    /// Interns a location that the program makes up as it runs, of which there may be any number.
    pub fn intern_transient_location(&mut self, location: &Location) -> LocationId {
        if let Some(&id) = self.cache.locations.get(location) {
            return id;
        }
        let id = self.intern(false, |entries| entries.intern_location(location));
        self.cache.locations.insert(location.clone(), id);
        id
    }

    pub fn intern_name(&mut self, name: &str) -> NameId {
        self.intern(true, |entries| entries.intern_name(name))
    }

    /// Interns a location that the program chose. Returns `None` for a new one when the lane keeps
    /// too many.
    pub fn try_intern_location(&mut self, location: &Location) -> Option<LocationId> {
        self.intern_if_room(|entries| entries.intern_location(location))
    }

    /// Does for a name what [`try_intern_location`](Self::try_intern_location) does for a location.
    pub fn try_intern_name(&mut self, name: &str) -> Option<NameId> {
        self.intern_if_room(|entries| entries.intern_name(name))
    }

    fn intern_if_room<Id>(&mut self, intern: impl FnOnce(&mut Entries) -> Id) -> Option<Id>
    where
        Id: Copy + Into<Key>,
    {
        let id = self.intern(false, intern);
        if !self.lasting.keys.contains(&id.into()) {
            (self.lasting_bytes < MAX_LASTING_BYTES).then_some(())?;
            let mut entries = self.recording.shared.interner.lock();
            self.lasting_bytes += entries.get(id).map_or(0, Entry::bytes);
            self.lasting.add(&mut entries, id);
        }
        Some(id)
    }

    /// Returns a named frame of a [`ModuleKind::Script`] module, to put in a stack.
    pub fn script_frame(&mut self, module: ModuleId, source: &SourceFrame) -> Frame {
        let mut frame = Frame { module, offset: 0 };
        self.intern(false, |entries| {
            entries.intern_script_frame(&mut frame, source, 0)
        });
        frame
    }

    fn intern<Id>(&mut self, lasting: bool, intern: impl FnOnce(&mut Entries) -> Id) -> Id
    where
        Id: Copy + Into<Key>,
    {
        let mut entries = self.recording.shared.interner.lock();
        let before = entries.bytes;
        let id = intern(&mut entries);
        let added = entries.bytes - before;
        self.draft.interned_bytes += added;
        if lasting {
            self.lasting.add(&mut entries, id);
        } else {
            self.cache.bytes += added;
            self.cache.held.add(&mut entries, id);
        }
        id
    }

    #[cold]
    fn hold_new_keys(&mut self) {
        let draft = &mut self.draft;
        for key in draft.events.keys.drain(..) {
            if !draft.held.keys.insert(key) {
                continue;
            }
            match key.kind {
                EntryKind::Stack => draft.stacks_to_hold.push(key),
                _ => draft.held.hold.add(key),
            }
        }
    }

    fn count_fault(&mut self, rule: NameId, location: Option<LocationId>, count: u64) {
        self.totals.faults = self.totals.faults.saturating_add(count);
        let process = self.draft.head.source.process();
        let recording = &self.recording;
        let fault = FaultTotal {
            process,
            pid: (process.and_then(|id| recording.process(id))).map_or(0, |it| it.pid),
            rule: recording.name(rule).unwrap_or_default(),
            location: location.and_then(|id| recording.location(id)),
            count,
        };
        fault.add_to(&mut self.faults);
    }

    fn report_refused(&mut self) {
        if self.refused > 0 {
            let loss = Event::Loss {
                time: self.state.last_time().max(self.recording.info().start),
                cause: Loss::ClientEvents,
                count: mem::take(&mut self.refused),
            };
            self.push(&loss);
        }
    }

    pub(crate) fn publish(&mut self) {
        let draft = &mut self.draft;
        draft.first_published.get_or_insert_with(Instant::now);
        draft.head.start = (draft.events.columns.first_time()).unwrap_or(draft.head.start);
        let shared = &self.recording.shared;
        if !draft.stacks_to_hold.is_empty() {
            let stacks = draft.stacks_to_hold.drain(..);
            (draft.held.hold).add_locked(&mut shared.interner.lock(), stacks);
        }
        let mut guard = self.recording.store();
        let store: &mut Store = &mut guard;
        let Some(tail) = store.tails.get_mut(&draft.head.lane) else {
            return;
        };
        if tail.head.events == draft.head.events {
            return;
        }
        self.totals.events = draft.head.events - tail.head.events;
        tail.head = draft.head;
        let (old, new) = (&mut tail.content.events, &draft.events.columns);
        old.fields.extend(&new.fields[old.fields.len()..]);
        old.times.extend(&new.times[old.times.len()..]);
        let progress = &mut store.progress;
        progress.totals.add(mem::take(&mut self.totals));
        progress.end_time = progress.end_time.max(self.state.last_time());
        for fault in self.faults.drain(..) {
            fault.add_to(&mut store.faults);
        }
        store.version += 1;
        shared.changed.notify_all();
    }

    /// Changes what is open, as an event would that is missing from the lane.
    pub(crate) fn apply_missing(&mut self, event: &Event) {
        self.state.apply(event);
    }

    /// Ends the chunk. The next one begins after so many missing events, with what is open now.
    pub(crate) fn end_chunk(&mut self, missing: u64) {
        self.report_refused();
        if self.draft.head.events > 0 || missing > 0 {
            self.seal_before_gap(false, missing);
        }
    }

    #[cold]
    fn seal(&mut self, ends_lane: bool) {
        self.seal_before_gap(ends_lane, 0);
    }

    fn seal_before_gap(&mut self, ends_lane: bool, missing: u64) {
        self.publish();
        let head = ChunkHead {
            ends_lane,
            ..self.draft.head
        };
        let next_head = ChunkHead {
            first_event: head
                .end_event()
                .saturating_add(missing.min(MAX_MISSING_EVENTS)),
            events: 0,
            start: self.state.last_time(),
            ..head
        };
        let (mut next, mut next_tail) = Draft::new(&self.recording, next_head, &self.state);
        for columns in [&mut next.events.columns, &mut next_tail.content.events] {
            *columns = Columns::with_room_for(&self.draft.events.columns);
        }
        let draft = mem::replace(&mut self.draft, next);
        let copy_checkpoint = |tail: &Tail| tail.content.checkpoint.clone();
        let checkpoint = (self.recording.store().tails.get(&head.lane)).map(copy_checkpoint);
        let Some(checkpoint) = checkpoint else {
            return;
        };
        let events = draft.events.columns;
        let chunk = Chunk {
            head,
            body: Body::Memory {
                bytes: Content { checkpoint, events }.compress(),
                hold: draft.held.hold,
            },
            interned_bytes: draft.interned_bytes,
        };

        let shared = &self.recording.shared;
        let mut store = self.recording.store();
        if store.tails.remove(&head.lane).is_none() {
            return;
        }
        if !ends_lane {
            store.tails.insert(head.lane, next_tail);
        }
        if head.end_event() > 0 {
            store.add(chunk);
            store.evict_to(shared.buffer_bytes, &shared.interner);
            store.version += 1;
            shared.changed.notify_all();
            shared.sealed.notify_all();
        }
    }
}

#[inline(always)]
fn is_oversized(event: &Event) -> bool {
    match *event {
        Event::FrameImage { pixels, .. } => pixels.len() > MAX_EVENT_BYTES,
        Event::ZoneText { text, .. }
        | Event::Message { text, .. }
        | Event::AppInfo { text, .. }
        | Event::Note { text, .. } => text.len() > MAX_EVENT_BYTES,
        _ => false,
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.report_refused();
        self.seal(true);
    }
}
