//! Tracks how far each lane of the probes has been read, and whether it has had a zone.

use foldhash::HashMap;

use super::zone_event::ZoneEvent;
use crate::store::Store;
use crate::{Batch, Event, LaneId, Origin, ProcessId, Recording};

/// Lanes that have left the store are not forgotten while there are fewer than this many in all.
const MIN_PRUNED_LANES: usize = 1024;
/// The place of a lane's end, which follows all of its events.
const END: u64 = u64::MAX;

/// What a cursor has read of the probes' lanes.
#[derive(Default)]
pub(super) struct Progress {
    lanes: HashMap<LaneId, LaneProgress>,
    /// How many lanes were left after the last pruning.
    kept: usize,
}

#[derive(Default)]
struct LaneProgress {
    /// This counts the events that were read or lost.
    events: u64,
    has_zones: bool,
}

/// What the probes' lanes of one process had published at one moment. It does not grow, so a reader
/// gets through it however busy the lanes are.
pub(super) struct Backlog {
    /// Each lane that is not known to be read has the number of its events.
    unread: Vec<(LaneId, u64)>,
    /// Whether a lane was open and still empty, which is how its writer announces zones.
    has_empty_lane: bool,
}

impl Backlog {
    pub fn new(store: &Store, process: ProcessId) -> Self {
        let end = |lane| store.tails.get(&lane).map_or(END, |it| it.head.end_event());
        let unread = Vec::from_iter(store.lanes_of(process, true).map(|it| (it, end(it))));
        Self {
            has_empty_lane: unread.iter().any(|it| it.1 == 0),
            unread,
        }
    }

    /// Leaves out the lanes that can no longer be read.
    pub fn drop_vanished(&mut self, store: &Store) {
        self.unread.retain(|it| is_stored(store, it.0));
    }

    pub fn is_read(&mut self, progress: &Progress) -> bool {
        let read = |lane| progress.lanes.get(&lane).map_or(0, |it| it.events);
        while self.unread.pop_if(|it| read(it.0) >= it.1).is_some() {}
        self.unread.is_empty()
    }
}

impl Progress {
    pub fn note(&mut self, batch: &Batch, recording: &Recording) {
        if self.lanes.len() >= MIN_PRUNED_LANES.max(2 * self.kept) {
            let store = recording.store();
            self.lanes.retain(|&lane, _| is_stored(&store, lane));
            self.kept = self.lanes.len();
        }
        let lost = |event: &Event| match *event {
            Event::Loss { count, .. } => count,
            _ => 0,
        };
        let count = match batch.origin {
            Origin::Recorded => batch.events.len() as u64,
            Origin::Gap => batch.events.iter().map(lost).fold(0, u64::saturating_add),
            Origin::End => END,
            _ => 0,
        };
        let lane = self.lanes.entry(batch.lane).or_default();
        lane.events = lane.events.saturating_add(count);
        lane.has_zones =
            lane.has_zones || batch.events.iter().any(|it| ZoneEvent::new(it).is_some());
    }

    /// Whether the probes have had a zone in the process, or had announced some in `backlog`.
    pub fn expects_zones(&self, store: &Store, process: ProcessId, backlog: &Backlog) -> bool {
        let has_zones = |lane| self.lanes.get(&lane).is_some_and(|it| it.has_zones);
        backlog.has_empty_lane || store.lanes_of(process, true).any(has_zones)
    }
}

fn is_stored(store: &Store, lane: LaneId) -> bool {
    store.tails.contains_key(&lane) || store.chunk_buffer.has(lane)
}
