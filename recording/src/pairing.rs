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
    /// Its number in the order in which zones began.
    number: u64,
    inner_ns: u64,
    has_begin: bool,
    is_cut: bool,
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
    /// The part of its length in which no zone that began later was open on its thread. Zones of
    /// other lanes count if the events come from a [`MergedCursor`](crate::MergedCursor).
    pub self_ns: u64,
    /// Whether its begin was recorded, and not restored from a checkpoint.
    pub has_begin: bool,
    /// Whether its end was recorded, and neither cut nor made up at a gap or at the end of the lane.
    pub has_end: bool,
}

/// Turns the events that a cursor yields into whole zones, whatever their source.
///
/// Pass each event to [`add`](Self::add). When the cursor has no more, [`close_all`](Self::close_all)
/// ends the zones that a live recording still has open.
pub struct ZonePairer<T> {
    threads: HashMap<ThreadId, OpenZones<T>>,
    /// The last lane's zones on the last thread are kept apart, since events come in such runs.
    current: Vec<BegunZone<T>>,
    current_key: Option<(LaneId, ThreadId)>,
    /// The zones of the other lanes on that thread.
    others: OpenZones<T>,
    begun: u64,
}

/// The zones that are open on one thread.
struct OpenZones<T> {
    /// No list is empty.
    lanes: Vec<(LaneId, Vec<BegunZone<T>>)>,
    /// Up to this time, each lane's zones have been told what those of other lanes cover.
    counted_until: Time,
}

impl<T> Default for OpenZones<T> {
    fn default() -> Self {
        Self {
            lanes: Vec::new(),
            counted_until: 0,
        }
    }
}

impl<T> OpenZones<T> {
    /// Of the innermost zones of the lanes, only the one that began last was spending time of its
    /// own until `time`.
    #[inline(never)]
    fn count_cover(&mut self, current: &mut [BegunZone<T>], time: Time) {
        let order = |zone: &BegunZone<T>| (zone.start, zone.number);
        let tops = self.lanes.iter().filter_map(|it| it.1.last());
        let Some(last) = tops.chain(current.last()).map(order).max() else {
            return;
        };
        let covered_ns = time.saturating_sub(self.counted_until.max(last.0));
        self.counted_until = self.counted_until.max(time);
        let tops = self.lanes.iter_mut().filter_map(|it| it.1.last_mut());
        for zone in tops
            .chain(current.last_mut())
            .filter(|it| order(it) != last)
        {
            zone.inner_ns = zone.inner_ns.saturating_add(covered_ns);
        }
    }
}

impl<T> Default for ZonePairer<T> {
    fn default() -> Self {
        Self {
            threads: HashMap::default(),
            current: Vec::new(),
            current_key: None,
            others: OpenZones::default(),
            begun: 0,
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
                self.begun += 1;
                let zone = BegunZone {
                    data: make_data(location),
                    start: time,
                    number: self.begun,
                    inner_ns: 0,
                    has_begin: is_recorded,
                    is_cut: false,
                };
                self.select_at((lane, thread), time).push(zone);
                None
            }
            Event::ZoneEnd { time, thread } => close(
                self.select_at((lane, thread), time),
                (lane, thread),
                time,
                is_recorded,
            ),
            Event::ZoneCut { thread } => {
                self.select((lane, thread)).last_mut()?.is_cut = true;
                None
            }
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
        for (thread, mut open) in self.threads.drain() {
            open.count_cover(&mut [], time);
            for (lane, mut zones) in open.lanes {
                let key = (lane, thread);
                closed.extend(std::iter::from_fn(|| close(&mut zones, key, time, false)));
            }
        }
        closed
    }

    #[inline(always)]
    fn select_at(&mut self, key: (LaneId, ThreadId), time: Time) -> &mut Vec<BegunZone<T>> {
        self.select(key);
        if !self.others.lanes.is_empty() {
            self.others.count_cover(&mut self.current, time);
        }
        &mut self.current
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
        let previous = mem::replace(&mut self.current_key, key);
        if let Some((lane, _)) = previous.filter(|_| !self.current.is_empty()) {
            self.others.lanes.push((lane, mem::take(&mut self.current)));
        }
        let [from, to] = [previous, key].map(|key| key.map(|(_, thread)| thread));
        if from != to {
            let next = to.and_then(|thread| self.threads.remove(&thread));
            let left = mem::replace(&mut self.others, next.unwrap_or_default());
            if let Some(thread) = from.filter(|_| !left.lanes.is_empty()) {
                self.threads.insert(thread, left);
            }
        }
        let (lanes, lane) = (&mut self.others.lanes, key.map(|(lane, _)| lane));
        if let Some(index) = lanes.iter().position(|it| Some(it.0) == lane) {
            self.current = lanes.swap_remove(index).1;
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
        has_end: has_end && !zone.is_cut,
    })
}
