//! Puts the probes' queued events among a client's, by time.

use std::mem;

use foldhash::HashMap;

use super::output::{Output, origin_of_part};
use super::queue::{Queue, Queued, Track};
use super::zone_event::zone_thread;
use crate::{
    Batch, Event, LaneId, Origin, ProcessId, Recording, Source, ThreadId, ThreadKind, Time,
};

/// A client's clock may differ from the kernel's by this much. In a nested view, a zone that begins
/// no longer than this before the end of a zone that it outlasts is moved to that end.
const CLOCK_ERROR_NS: u64 = 10_000;
/// Bounds the events that are searched for such an end. A crossing that is missed is still mended.
const MAX_LOOKAHEAD: usize = 256;
/// Bounds the events that leave the queue in one step, so that a reader can pause between steps.
pub(super) const MAX_RELEASED: usize = 4096;
/// The kinds of this many threads are remembered.
const MAX_KNOWN_THREADS: usize = 1 << 16;

/// Holds the queue, and decides when an event leaves it for a client's event.
pub(super) struct Splicer {
    recording: Recording,
    queue: Queue,
    /// Whether each thread on which the probes had zones is a fiber.
    is_fiber: HashMap<ThreadId, bool>,
    /// The lanes that have ended, and whose end must follow their queued events.
    ended: HashMap<LaneId, Source>,
}

impl Splicer {
    pub fn new(recording: Recording) -> Self {
        Self {
            recording,
            queue: Queue::default(),
            is_fiber: HashMap::default(),
            ended: HashMap::default(),
        }
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn push(&mut self, process: ProcessId, queued: Queued) {
        if self.is_fiber.len() >= MAX_KNOWN_THREADS {
            self.is_fiber.clear();
        }
        let thread = zone_thread(&queued.event.event()).filter(|&thread| {
            let kind = || self.recording.thread(thread).map(|it| it.kind);
            !*(self.is_fiber.entry(thread)).or_insert_with(|| kind() == Some(ThreadKind::Fiber))
        });
        self.queue.push(Track { process, thread }, queued);
    }

    /// Passes on the end of a lane of the probes, as soon as none of its events is queued.
    pub fn end_lane(&mut self, lane: LaneId, source: Source, out: &mut Output) {
        self.ended.insert(lane, source);
        self.finish_lane(lane, out);
    }

    fn finish_lane(&mut self, lane: LaneId, out: &mut Output) {
        if self.ended.contains_key(&lane)
            && !self.queue.has_lane(lane)
            && let Some(source) = self.ended.remove(&lane)
        {
            out.mended(&Batch {
                lane,
                source,
                origin: Origin::End,
                events: Vec::new(),
            });
        }
    }

    /// Passes on up to `most` of a track's events that are no later than `limit`. Returns how many.
    pub fn release(&mut self, track: Track, limit: Time, most: usize, out: &mut Output) -> usize {
        let due = self.queue.events(track).take_while(|it| it.0 <= limit);
        let count = due.take(most).count();
        let events = Vec::from_iter((0..count).map_while(|_| self.queue.pop(track)));
        out.queued(track.process, &events);
        for queued in events {
            self.finish_lane(queued.lane, out);
        }
        count
    }

    /// Passes on a client's events, each after the queued ones that precede it on its thread.
    /// Returns the client's events that are left for the next step.
    pub fn splice<'a, 'e>(
        &mut self,
        process: ProcessId,
        batch: &'a Batch<'e>,
        out: &mut Output,
    ) -> Option<&'a [Event<'e>]> {
        let (events, mut passed, mut room) = (&batch.events[..], 0, MAX_RELEASED);
        let part = |events: &[Event<'e>], origin| Batch {
            events: events.to_vec(),
            origin,
            ..*batch
        };
        let margin = out.nesting.as_ref().map_or(0, |_| CLOCK_ERROR_NS);
        // Events come in runs of one thread, whose first queued event is looked up once.
        let mut front = None::<(ThreadId, Option<Time>)>;
        for (index, event) in events.iter().enumerate() {
            let (Event::ZoneBegin { time, thread, .. } | Event::ZoneEnd { time, thread }) = *event
            else {
                continue;
            };
            if front.is_none_or(|it| it.0 != thread) {
                let first = self.queue.events(self.track(process, thread)).next();
                front = Some((thread, first.map(|it| it.0)));
            }
            if !matches!(front, Some((_, Some(first))) if first <= time.saturating_add(margin)) {
                continue;
            }
            let track = self.track(process, thread);
            let count = self.count_before(track, &events[index..], margin, room);
            if count == 0 {
                continue;
            }
            let earlier = &events[mem::replace(&mut passed, index)..index];
            if !earlier.is_empty() {
                out.mended(&part(earlier, origin_of_part(batch.origin)));
            }
            room -= self.release(track, Time::MAX, count, out);
            if room == 0 {
                return Some(&events[index..]);
            }
            front = None;
        }
        match passed {
            0 => out.mended(batch),
            _ => out.mended(&part(&events[passed..], batch.origin)),
        }
        None
    }

    fn track(&self, process: ProcessId, thread: ThreadId) -> Track {
        let thread = Some(thread).filter(|it| self.is_fiber.get(it) != Some(&true));
        Track { process, thread }
    }

    /// How many of a track's events go before the first of `client`, up to `most`.
    fn count_before(&self, track: Track, client: &[Event], margin: u64, most: usize) -> usize {
        let (Some(time), Some(thread)) = (client[0].time(), zone_thread(&client[0])) else {
            return 0;
        };
        let is_begin = matches!(client[0], Event::ZoneBegin { .. });
        let client = || edges(thread, client.iter().copied());
        let probes = |rest| {
            edges(
                thread,
                Iterator::map(rest, |it: (Time, &Queued)| it.1.event.event()),
            )
        };
        let (mut rest, mut count) = (self.queue.events(track), 0);
        // At equal times, the client's ends come before the probes' events, and its begins after.
        while count < most
            && let Some((at, queued)) = rest.clone().next()
            && (at < time || (at == time && is_begin))
        {
            let begins_here =
                matches!(queued.event.event(), Event::ZoneBegin { thread: on, .. } if on == thread);
            if begins_here && margin > 0 && crossed_end(probes(rest.clone()), client()).is_some() {
                return count;
            }
            rest.next();
            count += 1;
        }
        if is_begin
            && margin > 0
            && let Some(end) = crossed_end(client(), probes(rest.clone()))
        {
            count += rest.take_while(|it| it.0 <= end).take(most - count).count();
        }
        count
    }
}

/// The begins and ends on one thread, each as its time and as the change in depth.
fn edges<'a>(
    wanted: ThreadId,
    events: impl Iterator<Item = Event<'a>>,
) -> impl Iterator<Item = (Time, i32)> {
    let edge = move |event| match event {
        Event::ZoneBegin { time, thread, .. } if thread == wanted => Some((time, 1)),
        Event::ZoneEnd { time, thread } if thread == wanted => Some((time, -1)),
        _ => None,
    };
    events.take(MAX_LOOKAHEAD).filter_map(edge)
}

/// `own` starts with the begin of a zone. If `other` ends an earlier zone within the clock's error
/// of that begin, and the new zone outlasts that end, returns the time of that end. A zone of which
/// nothing more is known yet is taken to be a long one.
fn crossed_end(
    mut own: impl Iterator<Item = (Time, i32)>,
    other: impl Iterator<Item = (Time, i32)>,
) -> Option<Time> {
    let (start, _) = own.next()?;
    let mut depth = 0;
    let mut soon = other.take_while(|it| it.0 <= start.saturating_add(CLOCK_ERROR_NS));
    let (end, _) = soon.find(|&(_, change)| {
        depth += change;
        depth < 0
    })?;
    let (mut depth, mut is_quiet) = (1, true);
    for (time, change) in own {
        if time > end {
            return Some(end);
        }
        (depth, is_quiet) = (depth + change, false);
        if depth == 0 {
            break;
        }
    }
    is_quiet.then_some(end)
}
