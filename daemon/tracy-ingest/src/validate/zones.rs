//! Zones nest on their thread, or on the fiber that it runs.

use foldhash::HashMap;
use tracyd_recording::{CompactZoneEvent, Event, LocationId, OpenZone, StackId, ThreadId, Time};

use super::checker::Checker;
use super::rule::Rule;

/// This many of a thread's zones are remembered to have been ended with their parents. The late end
/// of a forgotten one counts as a further fault.
const MAX_ENDED_EARLY: usize = 256;

/// The thread of a zone event, and the number by which the C API names the zone. That is 0 in C++.
#[derive(Clone, Copy, Debug)]
pub struct Actor {
    pub thread: ThreadId,
    pub zone: u32,
}

/// The state that checking zones needs beyond the lane's own.
#[derive(Default)]
pub struct Zones {
    /// Only threads with numbered or skipped zones have a ledger.
    ledgers: HashMap<ThreadId, Ledger>,
    uses_fibers: bool,
    /// Some fibers were not entered, and leaving them is no fault.
    has_refused_fibers: bool,
}

#[derive(Default)]
struct Ledger {
    /// The number of each open zone, outermost first.
    open: Vec<u32>,
    /// The zones that were ended with their parents. Their own ends are still to come, and are no
    /// new fault.
    ended_early: Vec<u32>,
    /// The number of innermost zones that the lane had no room for.
    skipped: u64,
}

impl Zones {
    pub fn forget_idle_threads(&mut self) {
        self.ledgers.retain(|_, ledger| {
            !ledger.open.is_empty() || !ledger.ended_early.is_empty() || ledger.skipped > 0
        });
    }
}

impl Checker<'_, Zones> {
    /// Writes a thread's zone begins and ends for as long as no rule concerns them, and returns
    /// where it stopped. `read` gives the event at a place, the number of its zone, and the next
    /// place.
    #[inline(always)]
    pub fn push_valid<Place: Copy>(
        &mut self,
        thread: ThreadId,
        mut place: Place,
        mut read: impl FnMut(Place) -> Option<(CompactZoneEvent, u32, Place)>,
    ) -> Place {
        let (thread, depth, _) = self.track(thread);
        let mut numbers = match self.state.ledgers.get_mut(&thread) {
            Some(ledger) if ledger.skipped > 0 || ledger.open.len() != depth => return place,
            ledger => ledger.map(|ledger| &mut ledger.open),
        };
        self.out.lane.push_compact_zones(thread, |depth, previous| {
            let (edge, zone, next) = read(place).filter(|(edge, ..)| edge.time >= previous)?;
            match (&mut numbers, edge.location) {
                (None, location) => {
                    (zone == 0 && (location.is_some() || depth > 0)).then_some(())?
                }
                (Some(numbers), Some(_)) => numbers.push(zone),
                (Some(numbers), None) => _ = numbers.pop_if(|innermost| *innermost == zone)?,
            }
            place = next;
            Some(edge)
        });
        place
    }

    #[inline(always)]
    pub fn begin(
        &mut self,
        time: Time,
        actor: Actor,
        location: LocationId,
        stack: Option<StackId>,
    ) {
        let (thread, depth, previous) = self.track(actor.thread);
        let begin = Event::ZoneBegin {
            time: self.out.in_order(time, previous, "thread"),
            thread,
            location,
            stack,
        };
        let is_plain = actor.zone == 0 && !self.state.ledgers.contains_key(&thread);
        if is_plain && self.out.lane.push(&begin) {
            return;
        }
        let ledger = self.state.ledgers.entry(thread).or_default();
        if !is_plain && ledger.skipped == 0 && self.out.lane.push(&begin) {
            ledger.open.resize(depth, 0);
            ledger.open.push(actor.zone);
        } else {
            ledger.skipped += 1;
            self.out.fault(Rule::TooMany { what: "open zones" }, None);
        }
    }

    #[inline(always)]
    pub fn end(&mut self, time: Time, actor: Actor) {
        let (thread, depth, previous) = self.track(actor.thread);
        let time = self.out.in_order(time, previous, "thread");
        let is_plain = actor.zone == 0 && !self.state.ledgers.contains_key(&thread);
        if is_plain && depth > 0 {
            self.out.lane.push(&Event::ZoneEnd { time, thread });
        } else {
            self.end_numbered_zone(time, thread, depth, actor.zone);
        }
    }

    fn end_numbered_zone(&mut self, time: Time, thread: ThreadId, depth: usize, zone: u32) {
        let ledger = self.state.ledgers.entry(thread).or_default();
        if ledger.skipped > 0 {
            ledger.skipped -= 1;
            return;
        }
        ledger.open.resize(depth, 0);
        if ledger.open.pop_if(|innermost| *innermost == zone).is_some() {
            self.out.lane.push(&Event::ZoneEnd { time, thread });
            return;
        }
        if let Some(index) = ledger.ended_early.iter().position(|&ended| ended == zone) {
            ledger.ended_early.remove(index);
            return;
        }
        let Some(level) = ledger.open.iter().rposition(|&open| open == zone) else {
            let (event, innermost) = ("zone end", self.innermost(thread));
            return self.out.unpaired(Rule::NoOpenZone { event }, innermost);
        };

        ledger
            .ended_early
            .extend(ledger.open.drain(level..).skip(1));
        let excess = ledger.ended_early.len().saturating_sub(MAX_ENDED_EARLY);
        ledger.ended_early.drain(..excess);
        let recording = self.out.lane.recording();
        let place = recording.location(self.open_zones(thread)[level].location);
        let parent = place.map(|it| {
            if it.name.is_empty() {
                it.function
            } else {
                it.name
            }
        });
        let parent = parent.unwrap_or_default();
        for _ in level + 1..depth {
            let (parent, child) = (parent.clone(), self.innermost(thread));
            self.out.fault(Rule::ZoneOutlivesParent { parent }, child);
            self.out.lane.push(&Event::ZoneEnd { time, thread });
        }
        self.out.lane.push(&Event::ZoneEnd { time, thread });
    }

    /// Adds text, a name, a value or a colour to the innermost zone. `actor` is `None` for a
    /// thread that has had no event yet.
    pub fn detail<'a>(
        &mut self,
        event: &'static str,
        actor: Option<Actor>,
        detail: impl FnOnce(ThreadId) -> Event<'a>,
    ) {
        let Some(actor) = actor else {
            return self.out.unpaired(Rule::NoOpenZone { event }, None);
        };
        let (thread, depth, _) = self.track(actor.thread);
        let ledger = self.state.ledgers.get(&thread);
        let innermost = ledger.and_then(|ledger| ledger.open.get(depth.checked_sub(1)?));
        if ledger.is_some_and(|it| it.skipped > 0 || it.ended_early.contains(&actor.zone))
            && innermost != Some(&actor.zone)
        {
            return;
        }
        if depth == 0 {
            self.out.unpaired(Rule::NoOpenZone { event }, None);
        } else if actor.zone != 0 && innermost != Some(&actor.zone) {
            let innermost = self.innermost(thread);
            self.out.fault(Rule::NotInnermostZone { event }, innermost);
        } else {
            self.out.lane.push(&detail(thread));
        }
    }

    pub fn fiber_enter(&mut self, time: Time, thread: ThreadId, fiber: ThreadId, group: i32) {
        self.state.uses_fibers = true;
        let time = self.after_last_event(time, thread);
        self.out.lane.push(&Event::FiberEnter {
            time,
            thread,
            fiber,
            group,
        });
    }

    /// The zones of a fiber that there is no room for go to its thread.
    pub fn fiber_refused(&mut self, time: Time, thread: ThreadId) {
        self.state.has_refused_fibers = true;
        self.out.fault(Rule::TooMany { what: "fibers" }, None);
        self.fiber_leave(time, thread);
    }

    pub fn fiber_leave(&mut self, time: Time, thread: ThreadId) {
        if self.track(thread).0 == thread {
            if !self.state.has_refused_fibers {
                self.out.unpaired(Rule::FiberNotEntered, None);
            }
            return;
        }
        let time = self.after_last_event(time, thread);
        self.out.lane.push(&Event::FiberLeave { time, thread });
    }

    pub(super) fn close_all(&mut self, now: Time) {
        let threads = self.out.lane.state().threads();
        let open = threads.map(|(thread, state)| (thread, state.zones.len(), state.last_time));
        for (thread, depth, previous) in open.collect::<Vec<_>>() {
            let time = now.max(previous);
            for _ in 0..depth {
                self.out.lane.push(&Event::ZoneEnd { time, thread });
            }
        }
    }

    /// Returns the thread or fiber that the thread's zones go to now, how many are open there, and
    /// the time of its last event.
    #[inline(always)]
    fn track(&self, thread: ThreadId) -> (ThreadId, usize, Time) {
        let lane = self.out.lane.state();
        let (mut track, mut state) = (thread, lane.thread(thread));
        if self.state.uses_fibers
            && let Some(entered) = state.and_then(|state| state.fiber)
        {
            (track, state) = (entered.fiber, lane.thread(entered.fiber));
        }
        state.map_or((track, 0, 0), |it| (track, it.zones.len(), it.last_time))
    }

    fn after_last_event(&mut self, time: Time, thread: ThreadId) -> Time {
        let state = self.out.lane.state().thread(thread);
        let previous = state.map_or(0, |state| state.last_time);
        self.out.in_order(time, previous, "thread")
    }

    fn open_zones(&self, thread: ThreadId) -> &[OpenZone] {
        let state = self.out.lane.state().thread(thread);
        state.map_or(&[], |state| &state.zones)
    }

    fn innermost(&self, thread: ThreadId) -> Option<LocationId> {
        Some(self.open_zones(thread).last()?.location)
    }
}
