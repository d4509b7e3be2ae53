//! How long threads ran, queued for a CPU and were blocked, and on what.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use tracyd_recording::{Event, Hold, LaneId, Origin, Recording, StackId, ThreadId, ThreadKind};

use crate::activity::{Activities, Activity, Stretch};
use crate::busy::{BusyStretches, BusyThread};
use crate::idle::IdleWaits;
use crate::names::UNKNOWN;
use crate::waits::{WaitKey, WaitTotal, Waits, tid};
use crate::{ProcessGroup, Scope, Wait, add};

/// Bounds the size of a report. It lists the longest groups of waits, and `waits_omitted` counts
/// the others.
const MAX_WAITS: usize = 1000;

/// How long one thread ran, waited for a CPU and was blocked.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ThreadTimes {
    pub process: Arc<str>,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Arc<str>>,
    pub tid: u32,
    pub name: Arc<str>,
    pub samples: u64,
    /// How often it left a CPU.
    pub switches: u64,
    /// For a thread without switches, this is the time of its samples.
    pub running_ns: u64,
    pub ready_ns: u64,
    pub blocked_ns: u64,
    /// The part of `blocked_ns` whose stacks are estimated.
    pub estimated_ns: u64,
}

/// The lists of a report that come from scheduling events.
pub(crate) struct SchedulingLists {
    pub threads: Vec<ThreadTimes>,
    pub waits: Vec<Wait>,
    pub waits_omitted: u64,
    pub busy_stretches: Vec<BusyThread>,
    pub busy_threads_omitted: u64,
}

/// Adds up the scheduling events of a report, by thread, by wait and by busy stretch.
pub(crate) struct Scheduling<'a> {
    activities: Activities,
    totals: ThreadTotals<'a>,
    held_stacks: HashSet<StackId>,
    sampled_ns: HashMap<ThreadId, u64>,
}

struct ThreadTotals<'a> {
    scope: &'a Scope<'a>,
    threads: HashMap<ThreadId, ThreadTimes>,
    waits: Waits,
    busy: BusyStretches<'a>,
    hold: Hold,
}

impl ThreadTotals<'_> {
    fn of(&mut self, thread: ThreadId) -> &mut ThreadTimes {
        self.threads.entry(thread).or_insert_with(|| {
            self.hold.add(thread);
            ThreadTimes::default()
        })
    }

    fn add(&mut self, stretch: Stretch) {
        let ns = (self.scope).overlap(stretch.thread, stretch.start, stretch.end);
        self.busy.add(&stretch, ns);
        if ns == 0 {
            return;
        }
        let times = self.of(stretch.thread);
        match stretch.activity {
            Activity::Running => add(&mut times.running_ns, ns),
            Activity::Ready(_) => add(&mut times.ready_ns, ns),
            Activity::Blocked(block) => {
                add(&mut times.blocked_ns, ns);
                self.waits.add(&stretch, block, ns);
            }
        }
    }
}

impl<'a> Scheduling<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        let totals = ThreadTotals {
            scope,
            threads: HashMap::default(),
            waits: Waits::default(),
            busy: BusyStretches::new(scope),
            hold: scope.recording.empty_hold(),
        };
        Self {
            activities: Activities::default(),
            totals,
            held_stacks: HashSet::default(),
            sampled_ns: HashMap::default(),
        }
    }

    /// Lists the thread, whether or not it is ever switched.
    pub fn note_thread(&mut self, thread: ThreadId) {
        self.totals.of(thread);
    }

    /// The sample must pass the filter, and the caller holds its ids.
    pub fn add_sample(&mut self, thread: ThreadId, stack: StackId, ns: u64) {
        add(self.sampled_ns.entry(thread).or_default(), ns);
        self.totals.busy.add_sample(thread, stack, ns);
    }

    pub fn add(&mut self, lane: LaneId, origin: Origin, event: &Event) {
        match *event {
            Event::Switch { time, from, to, .. } => {
                to.into_iter().for_each(|thread| self.note_thread(thread));
                if let Some(thread) = from {
                    let counts = origin == Origin::Recorded && self.totals.scope.has(thread, time);
                    self.totals.of(thread).switches += u64::from(counts);
                }
            }
            Event::ThreadStart { thread, .. } => self.note_thread(thread),
            Event::Wakeup { thread, waker, .. } => {
                waker
                    .into_iter()
                    .chain([thread])
                    .for_each(|it| self.note_thread(it));
            }
            Event::WaitStack { stack, .. } if self.held_stacks.insert(stack) => {
                self.totals.hold.add(stack);
            }
            _ => {}
        }
        self.totals.busy.before(lane, event);
        (self.activities).add(lane, origin, event, &mut |it| self.totals.add(it));
        self.totals.busy.after(lane, origin, event);
    }

    pub fn finish(mut self, samples: &HashMap<ThreadId, u64>) -> SchedulingLists {
        let (scope, recording) = (self.totals.scope, self.totals.scope.recording);
        self.activities
            .finish(recording, &mut |it| self.totals.add(it));
        for (&thread, &count) in samples {
            let times = self.totals.of(thread);
            if *times == ThreadTimes::default() {
                times.running_ns = self.sampled_ns.get(&thread).copied().unwrap_or(0);
            }
            times.samples = count;
        }
        let waits = std::mem::take(&mut self.totals.waits).finish();
        for &((thread, ..), total) in &waits {
            add(&mut self.totals.of(thread).estimated_ns, total.estimated_ns);
        }

        let waits_omitted = waits.len().saturating_sub(MAX_WAITS) as u64;
        let waits = longest(recording, &self.totals.threads, waits);

        let is_listed = |(id, times): &(ThreadId, ThreadTimes)| {
            let is_profiled = recording
                .thread(*id)
                .is_none_or(|it| it.kind == ThreadKind::Profiled);
            is_profiled && (scope.is_whole || *times != ThreadTimes::default())
        };
        let mut threads: Vec<_> = self.totals.threads.drain().filter(is_listed).collect();
        threads.sort_unstable_by_key(|&(id, _)| id);
        let threads = threads.into_iter().map(|(id, times)| {
            let thread = recording.thread(id);
            let process = ProcessGroup::of_thread(recording, id);
            ThreadTimes {
                process: process.name,
                pid: process.pid,
                host: process.host,
                tid: tid(recording, id),
                name: thread.map_or_else(|| UNKNOWN.into(), |thread| thread.name),
                ..times
            }
        });

        let (busy_stretches, busy_threads_omitted) = self.totals.busy.finish();
        SchedulingLists {
            threads: threads.collect(),
            waits,
            waits_omitted,
            busy_stretches,
            busy_threads_omitted,
        }
    }
}

/// Lists the longest waits. Where not all have room, the idle ones go first.
fn longest(
    recording: &Recording,
    threads: &HashMap<ThreadId, ThreadTimes>,
    waits: Vec<(WaitKey, WaitTotal)>,
) -> Vec<Wait> {
    let mut judge = IdleWaits::new(
        recording,
        threads,
        waits.iter().map(|&((thread, _, stack), _)| (thread, stack)),
    );
    let mut waits = Vec::from_iter(
        waits
            .into_iter()
            .map(|(key, total)| (judge.is_idle(key.0, key.2), key, total)),
    );
    waits.sort_by_key(|it| it.0);
    waits.truncate(MAX_WAITS);
    waits.sort_by_key(|&(_, key, total)| (Reverse(total.total_ns), key));
    let wait = |(idle, key, total)| Wait {
        idle,
        ..Wait::new(recording, key, total)
    };
    waits.into_iter().map(wait).collect()
}
