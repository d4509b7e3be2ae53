//! Pairs the hits of two USDT probes into zones.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Event, Lane, LocationId, ThreadId, Time};

use super::plan::Subject;

/// This bounds the memory for starts whose ends never come. A further one cuts the innermost.
const MAX_DEPTH: usize = 10_000;

/// The zones of one pair in one program. They have a lane of their own, since they may cross the
/// zones of functions and of other pairs.
pub struct UsdtZones {
    pub lane: Lane,
    pub subject: Arc<Subject>,
    location: LocationId,
    open: HashMap<ThreadId, Vec<OpenZone>>,
}

struct OpenZone {
    /// The address of the probe that began it, and the stack pointer there.
    address: u64,
    sp: u64,
    /// It was still open at this time.
    last_seen: Time,
    /// When an exception or a `longjmp` left the function that began it.
    left_at: Option<Time>,
}

/// When a zone has ended.
enum ZoneEnd {
    At(Time),
    /// It is only known to have been open until then.
    After(Time),
}

impl OpenZone {
    /// The end of a zone whose second probe has not come.
    fn unseen_end(&self) -> ZoneEnd {
        self.left_at
            .map_or(ZoneEnd::After(self.last_seen), ZoneEnd::At)
    }
}

impl UsdtZones {
    pub fn new(mut lane: Lane, subject: Arc<Subject>) -> Self {
        Self {
            location: lane.intern_location(&subject.location),
            lane,
            subject,
            open: HashMap::default(),
        }
    }

    pub fn start(&mut self, time: Time, thread: ThreadId, address: u64, sp: u64) {
        // Only a deeper call can reach the same probe again while its zone is open. A failed query,
        // for one, never reaches its second probe.
        let is_abandoned =
            |it: &OpenZone| it.left_at.is_some() || (it.address == address && it.sp <= sp);
        while (self.open.get(&thread))
            .is_some_and(|it| it.len() >= MAX_DEPTH || it.last().is_some_and(is_abandoned))
        {
            self.end(thread, OpenZone::unseen_end);
        }
        let begin = Event::ZoneBegin {
            time,
            thread,
            location: self.location,
            stack: None,
        };
        if self.lane.push(&begin) {
            self.open.entry(thread).or_default().push(OpenZone {
                address,
                sp,
                last_seen: time,
                left_at: None,
            });
        }
    }

    pub fn done(&mut self, time: Time, thread: ThreadId) {
        // An inner zone that was left has no second probe of its own.
        let is_inner_left = |open: &Vec<OpenZone>| {
            matches!(
                open[..],
                [
                    ..,
                    _,
                    OpenZone {
                        left_at: Some(_),
                        ..
                    }
                ]
            )
        };
        while self.open.get(&thread).is_some_and(is_inner_left) {
            self.end(thread, OpenZone::unseen_end);
        }
        self.end(thread, |_| ZoneEnd::At(time));
    }

    /// An exception or a `longjmp` has come to this stack pointer. A zone stays open all the same,
    /// since its second probe may still come.
    pub fn land(&mut self, time: Time, thread: ThreadId, sp: u64) {
        for zone in self
            .open
            .get_mut(&thread)
            .into_iter()
            .flatten()
            .filter(|it| it.sp <= sp)
        {
            zone.left_at.get_or_insert(time);
        }
    }

    /// Ends the thread's zones, which were open until `time` or, without one, for an unknown time.
    pub fn end_thread(&mut self, time: Option<Time>, thread: ThreadId) {
        while self.open.contains_key(&thread) {
            self.end(thread, |zone| match (zone.left_at, time) {
                (None, Some(time)) => ZoneEnd::After(time),
                _ => zone.unseen_end(),
            });
        }
    }

    /// Does the same for all threads.
    pub fn end_all(&mut self, time: Option<Time>) {
        for thread in Vec::from_iter(self.open.keys().copied()) {
            self.end_thread(time, thread);
        }
    }

    /// Ends the innermost zone.
    fn end(&mut self, thread: ThreadId, end: impl FnOnce(&OpenZone) -> ZoneEnd) {
        let Some(zones) = self.open.get_mut(&thread) else {
            return;
        };
        let Some(zone) = zones.pop() else { return };
        let end = end(&zone);
        let (ZoneEnd::At(time) | ZoneEnd::After(time)) = end;
        let time = time.max(zone.last_seen);
        match zones.last_mut() {
            Some(outer) => outer.last_seen = time,
            None => _ = self.open.remove(&thread),
        }
        if matches!(end, ZoneEnd::After(_)) {
            self.lane.push(&Event::ZoneCut { thread });
        }
        self.lane.push(&Event::ZoneEnd { time, thread });
    }
}
