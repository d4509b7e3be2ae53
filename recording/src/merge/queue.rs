//! Keeps the probes' zone events until it is their turn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::zone_event::ZoneEvent;
use crate::{Hold, LaneId, Origin, ProcessId, ThreadId, Time};

/// What the queue spends on an event, beside the event itself.
const EVENT_OVERHEAD: usize = 96;

/// A track is a sequence of events whose order must be kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Track {
    pub process: ProcessId,
    /// `None` stands for all fibers of the process and all switches between them. They share a
    /// track, since a fiber's zones must stay in order with the switches of any thread that runs it.
    pub thread: Option<ThreadId>,
}

/// An event in the queue.
pub(super) struct Queued {
    pub lane: LaneId,
    pub origin: Origin,
    pub event: ZoneEvent,
    /// This keeps the event's ids valid.
    pub _hold: Option<Arc<Hold>>,
}

/// An event's place on its track is its time, and then its number in the order of arrival.
type Place = (Time, u64);

/// Sorts the events of each track by time, without changing the order within a lane.
#[derive(Default)]
pub(super) struct Queue {
    tracks: HashMap<Track, BTreeMap<Place, Queued>>,
    /// The time of each track's first event.
    fronts: BTreeSet<(Time, Track)>,
    /// The place of each lane's last event on each track.
    backs: BTreeMap<(LaneId, Option<ThreadId>), Place>,
    arrivals: u64,
    pub bytes: usize,
}

impl Queue {
    pub fn push(&mut self, track: Track, queued: Queued) {
        self.arrivals += 1;
        self.bytes += EVENT_OVERHEAD + queued.event.bytes();
        let back = self.backs.entry((queued.lane, track.thread)).or_default();
        let time = queued.event.event().time().unwrap_or(0).max(back.0);
        *back = (time, self.arrivals);
        let events = self.tracks.entry(track).or_default();
        let front = events.first_key_value().map(|(place, _)| place.0);
        if front.is_none_or(|front| time < front) {
            self.fronts.remove(&(front.unwrap_or(time), track));
            self.fronts.insert((time, track));
        }
        events.insert(*back, queued);
    }

    pub fn pop(&mut self, track: Track) -> Option<Queued> {
        let events = self.tracks.get_mut(&track)?;
        let (place, queued) = events.pop_first()?;
        self.fronts.remove(&(place.0, track));
        match events.first_key_value() {
            Some((next, _)) => _ = self.fronts.insert((next.0, track)),
            None => _ = self.tracks.remove(&track),
        }
        if self.backs.get(&(queued.lane, track.thread)) == Some(&place) {
            self.backs.remove(&(queued.lane, track.thread));
        }
        self.bytes -= EVENT_OVERHEAD + queued.event.bytes();
        Some(queued)
    }

    /// A track's events in order, each with the time by which it is sorted.
    pub fn events(&self, track: Track) -> impl Iterator<Item = (Time, &Queued)> + Clone {
        let events = self.tracks.get(&track).into_iter().flatten();
        events.map(|(place, queued)| (place.0, queued))
    }

    /// Each track with the time of its first event, the oldest first.
    pub fn fronts(&self) -> impl Iterator<Item = (Time, Track)> {
        self.fronts.iter().copied()
    }

    pub fn has_lane(&self, lane: LaneId) -> bool {
        let next = self.backs.range((lane, None)..).next();
        next.is_some_and(|(key, _)| key.0 == lane)
    }
}
