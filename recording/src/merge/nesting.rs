//! Mends zones that cross, for views that can show only a stack of zones on each thread.

use std::mem;

use foldhash::HashMap;

use super::zone_event::{ZoneEvent, zone_thread};
use crate::{Batch, Event, LaneId, ThreadId, Time};

/// Bounds the memory for the texts of zones that are not the innermost. A note tells that further
/// ones are left out.
const MAX_DEFERRED_BYTES: usize = 16 << 20;
const TEXTS_LEFT_OUT: &str = "some texts of zones are left out, since too many came while a zone of another source was open within them";
/// Bounds the zones that are prolonged at one time. Further ones cut the zones within them instead.
const MAX_PROLONGED: usize = 1 << 16;
/// Threads with nothing open are remembered up to about this many.
const MAX_IDLE_THREADS: usize = 4096;

/// Of two zones that cross, the one of the higher rank keeps its end. A client's zones rank above
/// the probes', and then a later lane's above an earlier one's.
type Rank = (bool, LaneId);

/// Turns the merged events of several lanes into events that nest as if they were of one lane.
///
/// Each begin gives one begin and one end. If a zone ends while zones that began later are open,
/// those of a lower rank are cut short, and it is prolonged to the end of the others. What a lane
/// says of its innermost zone is deferred until that zone is the innermost of all.
#[derive(Default)]
pub(super) struct Nesting {
    stacks: HashMap<ThreadId, Stack>,
    /// The zones that are open as each lane sees it, each as its index in the stack and its number.
    open: HashMap<(LaneId, ThreadId), Vec<(usize, u64)>>,
    len_after_pruning: usize,
    begun: u64,
    usage: Usage,
}

/// What all stacks together use of their limits.
#[derive(Default)]
struct Usage {
    deferred_bytes: usize,
    prolonged: usize,
    has_left_out_texts: bool,
}

/// The zones that are open on one thread as the reader sees it.
#[derive(Default)]
struct Stack {
    zones: Vec<Zone>,
    /// The deferred events of zones that began before their lane was merged. They lie below all.
    below: Vec<ZoneEvent>,
    time: Time,
}

struct Zone {
    number: u64,
    rank: Rank,
    has_ended: bool,
    deferred: Vec<ZoneEvent>,
}

impl Nesting {
    /// Returns the mended events. Those that were deferred borrow their texts from `released`.
    pub fn mend<'a>(
        &mut self,
        batch: &Batch<'a>,
        released: &'a mut Vec<ZoneEvent>,
    ) -> Vec<Event<'a>> {
        self.prune();
        let mut out = Mended {
            events: Vec::with_capacity(batch.events.len()),
            released,
            places: Vec::new(),
        };
        for event in &batch.events {
            match zone_thread(event) {
                Some(thread) => self.add(batch, thread, *event, &mut out),
                None => out.events.push(*event),
            }
        }
        let released: &'a [ZoneEvent] = out.released;
        for (place, deferred) in out.places.into_iter().zip(released) {
            out.events[place] = deferred.event();
        }
        out.events
    }

    fn add<'a>(
        &mut self,
        batch: &Batch,
        thread: ThreadId,
        mut event: Event<'a>,
        out: &mut Mended<'a>,
    ) {
        let stack = self.stacks.entry(thread).or_default();
        let open = self.open.entry((batch.lane, thread)).or_default();
        let rank = (!batch.source.is_probes(), batch.lane);
        if let Event::ZoneBegin { time, .. } = &mut event {
            stack.time = stack.time.max(*time);
            *time = stack.time;
            self.begun += 1;
            open.push((stack.zones.len(), self.begun));
            stack.zones.push(Zone {
                number: self.begun,
                rank,
                has_ended: false,
                deferred: Vec::new(),
            });
            return out.events.push(event);
        }
        let own = match event {
            Event::ZoneEnd { .. } => open.pop(),
            _ => open.last().copied(),
        };
        let was_cut = |(index, number): (usize, u64)| {
            stack.zones.get(index).is_none_or(|it| it.number != number)
        };
        if own.is_some_and(was_cut) {
            return;
        }
        let (index, usage) = (own.map(|it| it.0), &mut self.usage);
        match event {
            Event::ZoneEnd { time, .. } => {
                // An end that the cursor made up is no reason to cut another zone.
                let rank = (!batch.is_synthetic()).then_some(rank);
                stack.end(index, rank, (time, thread), usage, out);
            }
            Event::ZoneCut { .. } => {}
            _ if index == stack.zones.len().checked_sub(1) => out.events.push(event),
            _ => stack.defer(index, &event, usage, out),
        }
    }

    fn prune(&mut self) {
        if self.open.len() >= 2 * self.len_after_pruning + MAX_IDLE_THREADS {
            self.open.retain(|_, zones| !zones.is_empty());
            self.stacks.retain(|_, stack| !stack.zones.is_empty());
            self.len_after_pruning = self.open.len();
        }
    }
}

impl Stack {
    /// Ends the zone at `index`, or with `None`, one that lies below all.
    fn end(
        &mut self,
        index: Option<usize>,
        rank: Option<Rank>,
        (time, thread): (Time, ThreadId),
        usage: &mut Usage,
        out: &mut Mended,
    ) {
        self.time = self.time.max(time);
        let time = self.time;
        let end = Event::ZoneEnd { time, thread };
        match index {
            Some(index) => {
                self.zones[index].has_ended = true;
                usage.prolonged += 1;
            }
            None => self.below.push(ZoneEvent::Plain(end)),
        }
        while let Some(top) = self.zones.last() {
            let is_within = Some(self.zones.len() - 1) > index;
            let yields = Some(top.rank) < rank || usage.prolonged > MAX_PROLONGED;
            if !(top.has_ended || (is_within && yields)) {
                break;
            }
            usage.prolonged -= usize::from(top.has_ended);
            self.zones.pop();
            out.events.push(end);
            if let Some(next) = self.zones.last_mut() {
                out.release(&mut next.deferred, end, usage);
            }
        }
        if self.zones.is_empty() {
            out.release(&mut self.below, end, usage);
        }
    }

    fn defer(&mut self, index: Option<usize>, event: &Event, usage: &mut Usage, out: &mut Mended) {
        let has_room = usage.deferred_bytes < MAX_DEFERRED_BYTES;
        if let Some(event) = has_room.then(|| ZoneEvent::new(event)).flatten() {
            usage.deferred_bytes += event.bytes();
            match index {
                Some(index) => self.zones[index].deferred.push(event),
                None => self.below.push(event),
            }
        } else if !mem::replace(&mut usage.has_left_out_texts, true) {
            let (time, text) = (self.time, TEXTS_LEFT_OUT);
            out.events.push(Event::Note { time, text });
        }
    }
}

/// The events that one batch is mended to.
struct Mended<'a> {
    events: Vec<Event<'a>>,
    released: &'a mut Vec<ZoneEvent>,
    /// The index in `events` at which each of `released` belongs.
    places: Vec<usize>,
}

impl Mended<'_> {
    /// Adds deferred events. An end among them gets the time of `end`.
    #[inline]
    fn release(&mut self, deferred: &mut Vec<ZoneEvent>, end: Event<'static>, usage: &mut Usage) {
        if deferred.is_empty() {
            return;
        }
        for event in mem::take(deferred) {
            if !matches!(event, ZoneEvent::Plain(Event::ZoneEnd { .. })) {
                usage.deferred_bytes -= event.bytes();
                self.places.push(self.events.len());
                self.released.push(event);
            }
            self.events.push(end);
        }
    }
}
