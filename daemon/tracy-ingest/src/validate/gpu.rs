//! GPU zones, whose times arrive late, in any order, or never.
//!
//! A viewer takes a zone's first time for its start, and a zone without times hides those after it.
//! So each context's events wait in a queue, and a zone leaves it with both its times or not at
//! all. In the lane, each begin and end is followed by its time at once.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use tracyd_recording::{Event, GpuEvent, Hold, LocationId, ThreadId, Time};

use super::checker::Checker;
use super::output::Output;
use super::rule::Rule;

/// A GPU time that a later one has overtaken is awaited for between one and two of these. Its zone
/// is then dropped, and counts as a fault.
const TIMEOUT_NS: Time = 5_000_000_000;

/// This bounds the events that wait in all contexts together. Past it, missing times are given up
/// at once.
const MAX_QUEUED: usize = 1 << 18;
/// This bounds the open zones of all contexts together. Further ones are dropped, and count as a
/// fault.
const MAX_OPEN_ZONES: usize = 1 << 16;

/// The queues of a client's GPU contexts.
#[derive(Default)]
pub struct Gpu {
    contexts: BTreeMap<u8, ValidatedContext>,
    next_expiry: Time,
}

/// The place of an entry among all that a context has ever queued.
type Position = u64;

#[derive(Default)]
struct ValidatedContext {
    number: u8,
    queue: VecDeque<HeldEvent>,
    front: Position,
    awaited: HashMap<u16, Position>,
    /// The begins whose ends have not arrived, by thread.
    open: HashMap<ThreadId, Vec<Position>>,
    open_count: usize,
    /// The begins that have left the queue before their ends. Each has its location, if the lane
    /// took it.
    passed: HashMap<ThreadId, Vec<Option<LocationId>>>,
    newest_timed: Position,
    /// This and the next field are `newest_timed` at the last expiry, and at the one before.
    overtaken: Position,
    overdue: Position,
}

struct HeldEvent {
    event: GpuEvent<'static>,
    timing: Timing,
    /// For a begin, the position of its end.
    end: Option<Position>,
    _ids: Hold,
}

#[derive(Clone, Copy, PartialEq)]
enum Timing {
    Awaited(u16),
    Known(i64),
    Absent,
}

impl Checker<'_, Gpu> {
    pub fn create_context(&mut self, context: u8, event: GpuEvent) {
        let is_valid = matches!(event, GpuEvent::Context { tick_ns, api, .. }
            if tick_ns.is_finite() && tick_ns > 0.0 && api != 0);
        if !is_valid || self.state.contexts.contains_key(&context) {
            self.out.fault(Rule::BadGpuContext, None);
        } else if self.out.lane.push(&Event::Gpu { context, event }) {
            self.state.contexts.entry(context).or_default().number = context;
        }
    }

    /// Names a context, or an annotation.
    pub fn name(&mut self, context: u8, event: GpuEvent) {
        match self.state.contexts.contains_key(&context) {
            true => _ = self.out.lane.push(&Event::Gpu { context, event }),
            false => self.out.fault(Rule::UnknownGpuContext, None),
        }
    }

    /// Returns the only thread that can use the context, if it is bound to one.
    pub fn bound_thread(&self, context: u8) -> Option<ThreadId> {
        self.out.lane.state().gpu(context)?.thread
    }

    /// Takes any event without text, after the context's creation.
    pub fn event(&mut self, number: u8, event: GpuEvent<'static>) {
        let out = &mut *self.out;
        let contexts = self.state.contexts.values();
        let (queued, open) = contexts.fold((0, 0), |(queued, open), context| {
            (queued + context.queue.len(), open + context.open_count)
        });
        let Some(context) = self.state.contexts.get_mut(&number) else {
            return out.fault(Rule::UnknownGpuContext, None);
        };
        let is_calibrated = (out.lane.state().gpu(number)).is_some_and(|state| state.calibrated);
        match event {
            GpuEvent::Time { query, gpu_time } => context.set_time(out, query, gpu_time),
            GpuEvent::Calibration { .. } if !is_calibrated => {
                out.fault(Rule::GpuNotCalibrated, None);
            }
            GpuEvent::ZoneBegin { .. } if open >= MAX_OPEN_ZONES => {
                let what = "open GPU zones";
                out.fault(Rule::TooMany { what }, None);
            }
            _ => context.enqueue(out, event),
        }
        if queued >= MAX_QUEUED {
            context.give_up(out);
        }
        context.release(out);
    }
}

impl Gpu {
    pub fn expire(&mut self, out: &mut Output, now: Time) {
        if now < self.next_expiry {
            return;
        }
        self.next_expiry = now + TIMEOUT_NS;
        for context in self.contexts.values_mut() {
            context.overdue = context.overdue.max(context.overtaken);
            context.overtaken = context.newest_timed;
            context.open.retain(|_, zones| !zones.is_empty());
            context.passed.retain(|_, zones| !zones.is_empty());
            context.release(out);
        }
    }

    pub fn finish(&mut self, out: &mut Output) {
        for context in self.contexts.values_mut() {
            for position in std::mem::take(&mut context.open).into_values().flatten() {
                context.lose(position);
            }
            context.give_up(out);
        }
    }
}

impl ValidatedContext {
    fn back(&self) -> Position {
        self.front + self.queue.len() as Position
    }

    fn entry(&mut self, position: Position) -> Option<&mut HeldEvent> {
        (self.queue).get_mut(position.checked_sub(self.front)? as usize)
    }

    fn lose(&mut self, position: Position) {
        if let Some(entry) = self.entry(position)
            && let Timing::Awaited(query) = std::mem::replace(&mut entry.timing, Timing::Absent)
        {
            self.awaited.remove(&query);
        }
    }

    fn give_up(&mut self, out: &mut Output) {
        self.overdue = self.back();
        self.release(out);
    }

    fn enqueue(&mut self, out: &mut Output, event: GpuEvent<'static>) {
        let position = self.back();
        let ids = out.lane.recording().empty_hold();
        let query = match event {
            GpuEvent::ZoneBegin {
                thread,
                query,
                location,
                stack,
                ..
            } => {
                ids.add(thread);
                ids.add(location);
                stack.inspect(|&stack| ids.add(stack));
                self.open.entry(thread).or_default().push(position);
                self.open_count += 1;
                Some(query)
            }
            GpuEvent::ZoneEnd { thread, query, .. } => {
                let Some(begin) = self.open.get_mut(&thread).and_then(Vec::pop) else {
                    let event = "GPU zone end";
                    return out.unpaired(Rule::NoOpenZone { event }, None);
                };
                self.open_count -= 1;
                if let Some(begin) = self.entry(begin) {
                    begin.end = Some(position);
                }
                Some(query)
            }
            GpuEvent::Annotation { thread, .. } => {
                ids.add(thread);
                None
            }
            _ => None,
        };
        if let Some(query) = query {
            // Once a query is used again, its earlier time can no longer come.
            if let Some(&earlier) = self.awaited.get(&query) {
                self.lose(earlier);
            }
            self.awaited.insert(query, position);
        }
        self.queue.push_back(HeldEvent {
            event,
            timing: query.map_or(Timing::Absent, Timing::Awaited),
            end: None,
            _ids: ids,
        });
    }

    fn set_time(&mut self, out: &mut Output, query: u16, gpu_time: i64) {
        let Some(position) = self.awaited.remove(&query) else {
            return out.unpaired(Rule::GpuTimeUnasked, None);
        };
        self.newest_timed = self.newest_timed.max(position);
        if let Some(entry) = self.entry(position) {
            entry.timing = Timing::Known(gpu_time);
        }
    }

    /// Returns an entry's GPU time or the lack of one, or `None` while it may still come.
    fn settled_time(&mut self, position: Position) -> Option<Option<i64>> {
        let timing = self.entry(position)?.timing;
        match timing {
            Timing::Known(gpu_time) => Some(Some(gpu_time)),
            Timing::Awaited(_) if position >= self.overdue => None,
            _ => Some(None),
        }
    }

    fn release(&mut self, out: &mut Output) {
        while self.release_front(out).is_some() {
            self.lose(self.front);
            self.queue.pop_front();
            self.front += 1;
        }
    }

    /// Writes the first entry to the lane, or returns `None` if it has to wait.
    fn release_front(&mut self, out: &mut Output) -> Option<()> {
        let context = self.number;
        let &HeldEvent { mut event, end, .. } = self.queue.front()?;
        let own_time = self.settled_time(self.front)?;
        let time = match &mut event {
            &mut GpuEvent::ZoneBegin {
                thread,
                query,
                location,
                ..
            } => {
                let is_whole = own_time.is_some()
                    && match end {
                        Some(end) => self.settled_time(end)?.is_some(),
                        // A zone that stays open must not hold back those inside it for ever.
                        None => (self.front < self.overdue).then_some(true)?,
                    };
                let is_shown = is_whole && out.lane.push(&Event::Gpu { context, event });
                let passed = self.passed.entry(thread).or_default();
                passed.push(is_shown.then_some(location));
                if !is_whole {
                    out.fault(Rule::GpuTimeMissing, Some(location));
                }
                own_time.filter(|_| is_shown).map(|time| (query, time))
            }
            GpuEvent::ZoneEnd {
                time,
                thread,
                query,
            } => {
                let Some(location) = self.passed.get_mut(thread).and_then(Vec::pop).flatten()
                else {
                    return Some(());
                };
                let state = out.lane.state().gpu(context)?;
                let (begin, latest) = (*state.innermost(*thread)?, state.last_gpu_time);
                *time = out.in_order(*time, begin.time, "GPU zone");
                if own_time.is_none() {
                    out.fault(Rule::GpuTimeMissing, Some(location));
                }
                let timed = (*query, own_time.unwrap_or(latest));
                out.lane.push(&Event::Gpu { context, event });
                Some(timed)
            }
            _ => {
                out.lane.push(&Event::Gpu { context, event });
                None
            }
        };
        if let Some((query, gpu_time)) = time {
            let event = GpuEvent::Time { query, gpu_time };
            out.lane.push(&Event::Gpu { context, event });
        }
        Some(())
    }
}
