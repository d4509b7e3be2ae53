//! Why a zone or a frame takes as long as it does.

mod frames;
mod tally;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Recording, ThreadId, ThreadKind};

pub(crate) use self::frames::MarkedFrames;
pub use self::tally::{Breakdown, Excess, Part, Share};
use self::tally::{GroupTally, GroupTotals, fill};
use crate::histogram::Histogram;
use crate::names::thread_name;
use crate::spans::{Span, Spans};
use crate::waits::tid;
use crate::{NoMatch, Percentiles, ProcessGroup, Scope, add};

/// Bounds the instances that are explained one by one, since each has a tally of its own.
pub const MAX_SLOWEST: usize = 100;
const SLOWEST_ZONES: usize = 3;
/// An instance under this part of the slow ones' mean is not one of them. Many calls that an
/// interrupt delayed a little would otherwise water down the one that took a thousand times as long.
const SLOW_DIVISOR: u64 = 10;
/// Bounds the passes over the instances that leave those out. Any that remain count as slow.
const MAX_SLOW_PASSES: usize = 8;

/// The groups of instances. Each of the slowest also has one of its own, from `SINGLES` up.
const ALL: usize = 0;
const TYPICAL: usize = 1;
const SLOW: usize = 2;
const SINGLES: usize = 3;

/// An explanation says where the time of a zone or of frames went, and how the slow ones differ.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Explanation {
    /// The name of the zone or the frame set. It is empty for main frames.
    pub name: Arc<str>,
    #[serde(flatten)]
    pub lengths: Percentiles,
    pub all: Breakdown,
    /// The typical instances are the middle half by length.
    pub typical: Breakdown,
    /// The slow instances are those far above the typical ones or, if there are none, the slowest
    /// twentieth. Those that are short beside the other slow ones are left out.
    pub slow: Breakdown,
    /// The slowest first.
    pub slowest: Vec<Instance>,
}

/// An instance is one slow frame, or one slow pass through a zone.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Instance {
    /// A frame's number in the viewer, or from 1 among the zones of the thread.
    pub number: u64,
    /// This counts from the start of the session, and is negative if a client buffered the instance
    /// before.
    pub start_ns: i64,
    pub process: Arc<str>,
    pub pid: u32,
    /// It is set in a recording of several hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Arc<str>>,
    pub thread: Arc<str>,
    pub tid: u32,
    /// Whether `thread` is a fiber, whose time is known only while a thread runs it.
    pub on_fiber: bool,
    #[serde(flatten)]
    pub time: Breakdown,
    pub waited_for: Option<WaitedFor>,
}

/// The thread that ended the longest wait, and what it did during that wait.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WaitedFor {
    pub thread: Arc<str>,
    pub tid: u32,
    #[serde(flatten)]
    pub time: Breakdown,
}

impl Explanation {
    /// Returns `None` unless the filter names a zone.
    pub fn of_zone(scope: &Scope) -> Option<Self> {
        Self::of_slowest_zones(scope, SLOWEST_ZONES)
    }

    pub(crate) fn of_slowest_zones(scope: &Scope, slowest: usize) -> Option<Self> {
        let (name, spans) = scope
            .filter
            .zone
            .as_deref()
            .zip(scope.zone_spans.as_ref())?;
        let subject = Subject {
            name: name.into(),
            is_zone: true,
            spans,
            first_number: 1,
        };
        Some(subject.explain(scope, slowest))
    }

    /// Explains at most [`MAX_SLOWEST`] frames one by one.
    pub fn of_frames(scope: &Scope, set: Option<&str>, slowest: usize) -> Result<Self, NoMatch> {
        Ok(Self::of_marked(
            scope,
            &MarkedFrames::find(scope, set)?,
            slowest,
        ))
    }

    pub(crate) fn of_marked(scope: &Scope, frames: &MarkedFrames, slowest: usize) -> Self {
        let subject = Subject {
            name: frames.name.clone(),
            is_zone: false,
            spans: &Spans::on_thread(frames.thread, frames.spans.clone()),
            first_number: frames.first_number,
        };
        subject.explain(scope, slowest.min(MAX_SLOWEST))
    }
}

struct Subject<'a> {
    name: Arc<str>,
    is_zone: bool,
    spans: &'a Spans,
    first_number: u64,
}

impl Subject<'_> {
    fn instances(&self, scope: &Scope) -> impl Iterator<Item = (ThreadId, usize, Span)> {
        let owners = self
            .spans
            .by_owner
            .iter()
            .filter(|&(&it, _)| scope.has_thread(it));
        let all = owners
            .flat_map(|(&owner, spans)| (0..).zip(spans).map(move |(at, &span)| (owner, at, span)));
        all.filter(|(.., span)| scope.has_time(span.start))
    }

    fn explain(&self, scope: &Scope, wanted: usize) -> Explanation {
        let recording = scope.recording;
        let (mut lengths, mut longest) = (Histogram::default(), BinaryHeap::new());
        for (owner, index, span) in self.instances(scope) {
            lengths.add(span.length());
            longest.push((Reverse(span.length()), owner, index));
            if longest.len() > wanted {
                longest.pop();
            }
        }
        let longest = longest.into_sorted_vec().into_iter();
        let longest: Vec<_> = longest.map(|(_, owner, index)| (owner, index)).collect();
        let singles: HashMap<_, _> = longest.iter().copied().zip(SINGLES..).collect();
        let mut classes = Classes::of(&lengths);
        classes.narrow_slow(|| self.instances(scope).map(|(.., span)| span.length()));
        let groups = |owner, index: usize| {
            let span = self.spans.of(owner)[index];
            let groups = [
                Some(ALL),
                classes.group(span.length()),
                singles.get(&(owner, index)).copied(),
            ];
            let counts = scope.has_thread(owner) && scope.has_time(span.start);
            groups.into_iter().flatten().filter(move |_| counts)
        };

        let mut tallies: Vec<_> = (0..SINGLES + longest.len())
            .map(|_| GroupTally::default())
            .collect();
        for (owner, index, span) in self.instances(scope) {
            for group in groups(owner, index) {
                tallies[group].count += 1;
                add(&mut tallies[group].total_ns, span.length());
            }
        }
        let groups_of = |thread, time, visit: &mut dyn FnMut(usize, Span)| {
            self.spans.visit(thread, time, |owner, index, part| {
                groups(owner, index).for_each(|group| visit(group, part));
            });
        };
        let totals = fill(
            recording,
            tallies,
            &groups_of,
            self.is_zone.then_some(&*self.name),
        );

        let compared = |group: &GroupTotals| group.breakdown(recording, Some(&totals[TYPICAL]));
        let singles = totals[SINGLES..]
            .iter()
            .zip(waited_for(recording, &totals[SINGLES..]));
        let slowest =
            longest
                .into_iter()
                .zip(singles)
                .map(|((owner, index), (single, waited_for))| {
                    let process = ProcessGroup::of_thread(recording, owner);
                    Instance {
                        number: self.first_number + index as u64,
                        start_ns: self.spans.of(owner)[index]
                            .start
                            .wrapping_sub(recording.info().start)
                            as i64,
                        process: process.name,
                        pid: process.pid,
                        host: process.host,
                        thread: thread_name(recording, owner),
                        tid: tid(recording, owner),
                        on_fiber: recording
                            .thread(owner)
                            .is_some_and(|it| it.kind == ThreadKind::Fiber),
                        time: compared(single),
                        waited_for,
                    }
                });
        Explanation {
            name: self.name.clone(),
            lengths: lengths.percentiles(),
            all: totals[ALL].breakdown(recording, None),
            typical: totals[TYPICAL].breakdown(recording, None),
            slow: compared(&totals[SLOW]),
            slowest: slowest.collect(),
        }
    }
}

struct Classes {
    typical: (u64, u64),
    slow_from: u64,
}

impl Classes {
    fn of(lengths: &Histogram) -> Self {
        let [low, median, high, top] = [0.25, 0.5, 0.75, 0.95].map(|it| lengths.quantile(it));
        // Of two or three, the slowest must not count as typical.
        let high = if lengths.count < 4 { median } else { high };
        let slack = lengths.error(high);
        let far = high
            .saturating_add((high - low).saturating_mul(3))
            .max(median.saturating_add(median / 2));
        Self {
            typical: (low.saturating_sub(slack), high.saturating_add(slack)),
            slow_from: if lengths.percentiles().max_ns >= far {
                far
            } else {
                top
            },
        }
    }

    fn narrow_slow<I: Iterator<Item = u64>>(&mut self, lengths: impl Fn() -> I) {
        for _ in 0..MAX_SLOW_PASSES {
            let (mut count, mut total_ns) = (0, 0);
            for length in lengths().filter(|&it| self.group(it) == Some(SLOW)) {
                count += 1;
                add(&mut total_ns, length);
            }
            let least = total_ns / u64::max(count, 1) / SLOW_DIVISOR;
            if least <= self.slow_from {
                return;
            }
            self.slow_from = least;
        }
    }

    fn group(&self, length: u64) -> Option<usize> {
        match length <= self.typical.1 {
            true => (length >= self.typical.0).then_some(TYPICAL),
            false => (length >= self.slow_from).then_some(SLOW),
        }
    }
}

fn waited_for(recording: &Recording, singles: &[GroupTotals]) -> Vec<Option<WaitedFor>> {
    if singles.iter().all(|it| it.handoff.is_none()) {
        return vec![None; singles.len()];
    }
    let mut by_waker: HashMap<_, Vec<_>> = HashMap::default();
    let mut tallies = Vec::new();
    for (group, single) in singles.iter().enumerate() {
        tallies.push(GroupTally::default());
        if let Some((waker, wait)) = single.handoff {
            (tallies[group].count, tallies[group].total_ns) = (1, wait.length());
            by_waker.entry(waker).or_default().push((group, wait));
        }
    }
    let groups_of = |thread, time: Span, visit: &mut dyn FnMut(usize, Span)| {
        for &(group, wait) in by_waker.get(&thread).into_iter().flatten() {
            if time.within(wait).length() > 0 {
                visit(group, time.within(wait));
            }
        }
    };
    let totals = fill(recording, tallies, &groups_of, None);
    let found = singles.iter().zip(totals).map(|(single, totals)| {
        single.handoff.map(|(waker, _)| WaitedFor {
            thread: thread_name(recording, waker),
            tid: tid(recording, waker),
            time: totals.breakdown(recording, None),
        })
    });
    found.collect()
}
