//! Stretches of time on threads, such as all the instances of one zone.

use std::cmp::Reverse;

use foldhash::HashMap;
use tracyd_recording::{Event, LaneId, Recording, Source, ThreadId, Time};

use crate::named_zones::{NamedZone, NamedZones};
use crate::{NoMatch, read_all};

/// A span is the time from `start` up to, but without, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub start: Time,
    pub end: Time,
}

impl Span {
    pub fn instant(time: Time) -> Self {
        Self {
            start: time,
            end: time.saturating_add(1),
        }
    }

    pub fn length(self) -> u64 {
        self.end.saturating_sub(self.start)
    }

    pub fn within(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        let end = self.end.min(other.end).max(start);
        Self { start, end }
    }

    /// The parts of ordered, disjoint `spans` that lie in this one, each with its index.
    pub fn parts(self, spans: &[Self]) -> impl Iterator<Item = (usize, Self)> {
        let first = spans.partition_point(|span| span.end <= self.start);
        let touching = spans[first..]
            .iter()
            .take_while(move |it| it.start < self.end);
        (first..).zip(touching.map(move |span| span.within(self)))
    }
}

/// Spans on threads and fibers, with the times at which threads ran those fibers.
#[derive(Clone, Default)]
pub(crate) struct Spans {
    /// Each thread's or fiber's spans are ordered and disjoint.
    pub by_owner: HashMap<ThreadId, Vec<Span>>,
    /// Each lane has its own fibers, whose runs on a thread may overlap those of another lane's.
    fiber_runs: HashMap<ThreadId, HashMap<LaneId, FiberRuns>>,
}

/// When one thread ran a fiber, and which.
type FiberRuns = (Vec<Span>, Vec<ThreadId>);

impl Spans {
    pub fn on_thread(thread: ThreadId, spans: Vec<Span>) -> Self {
        Self {
            by_owner: HashMap::from_iter([(thread, spans)]),
            ..Self::default()
        }
    }

    /// Finds all instances of a zone. One that lies in another of the same name is left out.
    pub fn of_zone(recording: &Recording, name: &str) -> Result<Self, NoMatch> {
        let Self {
            mut by_owner,
            mut fiber_runs,
        } = Self::default();
        let mut by_lane = HashMap::<_, Vec<Span>>::default();
        let mut named_zones = NamedZones::default();
        let wanted = named_zones.names.number(name.into());
        let mut keep = |zone: NamedZone| {
            if zone.data == wanted {
                let spans = by_lane.entry((zone.thread, zone.lane)).or_default();
                while spans.pop_if(|inner| inner.end > zone.start).is_some() {}
                spans.push(Span {
                    start: zone.start,
                    end: zone.end,
                });
            }
        };
        let mut entered = HashMap::default();
        let cursor = recording.cursor().only(Source::may_have_zones);
        read_all(cursor, |batch| {
            for event in &batch.events {
                let (left, thread, end) = match *event {
                    Event::FiberEnter {
                        time,
                        thread,
                        fiber,
                        ..
                    } => (
                        entered.insert((batch.lane, thread), (fiber, time)),
                        thread,
                        time,
                    ),
                    Event::FiberLeave { time, thread } => {
                        (entered.remove(&(batch.lane, thread)), thread, time)
                    }
                    _ => {
                        let closed = named_zones.add(recording, batch.lane, batch.origin, event);
                        closed.into_iter().for_each(&mut keep);
                        continue;
                    }
                };
                if let Some((fiber, start)) = left {
                    let (runs, fibers) = (fiber_runs.entry(thread).or_default())
                        .entry(batch.lane)
                        .or_default();
                    runs.push(Span { start, end });
                    fibers.push(fiber);
                }
            }
        });
        named_zones
            .close_all(recording.end_time())
            .into_iter()
            .for_each(keep);
        for ((thread, _), spans) in by_lane {
            merge(by_owner.entry(thread).or_default(), spans);
        }
        if by_owner.is_empty() {
            let others = named_zones
                .names
                .texts
                .iter()
                .skip(1)
                .map(|it| it.to_string());
            return Err(NoMatch::among("zone", name, others.collect()));
        }
        Ok(Self {
            by_owner,
            fiber_runs,
        })
    }

    pub fn of(&self, owner: ThreadId) -> &[Span] {
        self.by_owner.get(&owner).map_or(&[], Vec::as_slice)
    }

    /// Visits the owner, the index and the part of each span that the thread was in during `time`,
    /// on its own or through a fiber.
    pub fn visit(
        &self,
        thread: ThreadId,
        time: Span,
        mut visit: impl FnMut(ThreadId, usize, Span),
    ) {
        let mut visit_owner = |owner, time: Span| {
            for (index, part) in time.parts(self.of(owner)) {
                visit(owner, index, part);
            }
        };
        visit_owner(thread, time);
        for (runs, fibers) in self
            .fiber_runs
            .get(&thread)
            .into_iter()
            .flat_map(HashMap::values)
        {
            time.parts(runs)
                .for_each(|(run, part)| visit_owner(fibers[run], part));
        }
    }
}

/// Adds the spans of another lane, and leaves out each span that begins within an earlier one.
fn merge(spans: &mut Vec<Span>, more: Vec<Span>) {
    if spans.is_empty() {
        *spans = more;
        return;
    }
    spans.extend(more);
    spans.sort_by_key(|span| (span.start, Reverse(span.end)));
    spans.dedup_by(|later, earlier| later.start < earlier.end);
}
