//! Pairs the begins and ends of zones, for every reader that needs whole zones.

use std::mem;

use foldhash::HashMap;

use crate::cursor::Origin;
use crate::dictionary::{LaneId, LocationId, ThreadId, Time};
use crate::event::Event;

/// A zone whose end has not come yet. `T` is what the reader keeps about it.
pub struct BegunZone<T> {
    pub data: T,
    pub start: Time,
    inner_ns: u64,
    has_begin: bool,
}

/// A zone that has ended. `T` is what the reader kept about it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PairedZone<T> {
    pub data: T,
    pub lane: LaneId,
    /// The thread or the fiber that it belongs to.
    pub thread: ThreadId,
    pub start: Time,
    /// This is never before `start`.
    pub end: Time,
    /// The part of its length that lies outside the zones of the same lane within it.
    pub self_ns: u64,
    /// Whether its begin was recorded, and not restored from a checkpoint.
    pub has_begin: bool,
    /// Whether its end was recorded, and not made up at a gap or at the end of the lane.
    pub has_end: bool,
}

/// Turns the events that a cursor yields into whole zones, whatever their source.
///
/// Pass each event to [`add`](Self::add). When the cursor has no more, [`close_all`](Self::close_all)
/// ends the zones that a live recording still has open.
pub struct ZonePairer<T> {
    open: HashMap<(LaneId, ThreadId), Vec<BegunZone<T>>>,
    /// The last thread's zones are kept outside `open`, since events come in runs of one thread.
    current: Vec<BegunZone<T>>,
    current_key: Option<(LaneId, ThreadId)>,
}

impl<T> Default for ZonePairer<T> {
    fn default() -> Self {
        Self {
            open: HashMap::default(),
            current: Vec::new(),
            current_key: None,
        }
    }
}

impl<T> ZonePairer<T> {
    /// Returns the zone that the event ends, if it ends one. For a begin, `make_data` gives what is
    /// to be kept about the zone.
    #[inline(always)]
    pub fn add(
        &mut self,
        lane: LaneId,
        origin: Origin,
        event: &Event,
        make_data: impl FnOnce(LocationId) -> T,
    ) -> Option<PairedZone<T>> {
        let is_recorded = origin == Origin::Recorded;
        match *event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                ..
            } => {
                let zone = BegunZone {
                    data: make_data(location),
                    start: time,
                    inner_ns: 0,
                    has_begin: is_recorded,
                };
                self.select((lane, thread)).push(zone);
                None
            }
            Event::ZoneEnd { time, thread } => close(
                self.select((lane, thread)),
                (lane, thread),
                time,
                is_recorded,
            ),
            _ => None,
        }
    }

    /// The zones that are open on a thread, outermost first.
    pub fn open_zones(&mut self, lane: LaneId, thread: ThreadId) -> &mut [BegunZone<T>] {
        self.select((lane, thread))
    }

    /// What is kept about the zone to which a name, a text or a value of this thread belongs.
    pub fn innermost(&mut self, lane: LaneId, thread: ThreadId) -> Option<&mut T> {
        Some(&mut self.select((lane, thread)).last_mut()?.data)
    }

    /// Ends all open zones at `time`, each thread's innermost first.
    pub fn close_all(&mut self, time: Time) -> Vec<PairedZone<T>> {
        self.switch_to(None);
        let mut closed = Vec::new();
        for (key, mut open) in self.open.drain() {
            closed.extend(std::iter::from_fn(|| close(&mut open, key, time, false)));
        }
        closed
    }

    #[inline(always)]
    fn select(&mut self, key: (LaneId, ThreadId)) -> &mut Vec<BegunZone<T>> {
        if self.current_key != Some(key) {
            self.switch_to(Some(key));
        }
        &mut self.current
    }

    #[inline(never)]
    fn switch_to(&mut self, key: Option<(LaneId, ThreadId)>) {
        let next = key.and_then(|key| self.open.remove(&key));
        let open = mem::replace(&mut self.current, next.unwrap_or_default());
        if let Some(previous) = mem::replace(&mut self.current_key, key)
            && !open.is_empty()
        {
            self.open.insert(previous, open);
        }
    }
}

#[inline(always)]
fn close<T>(
    open: &mut Vec<BegunZone<T>>,
    (lane, thread): (LaneId, ThreadId),
    time: Time,
    has_end: bool,
) -> Option<PairedZone<T>> {
    let zone = open.pop()?;
    let length = time.saturating_sub(zone.start);
    if let Some(outer) = open.last_mut() {
        outer.inner_ns = outer.inner_ns.saturating_add(length);
    }
    Some(PairedZone {
        data: zone.data,
        lane,
        thread,
        start: zone.start,
        end: zone.start + length,
        self_ns: length.saturating_sub(zone.inner_ns),
        has_begin: zone.has_begin,
        has_end,
    })
}
