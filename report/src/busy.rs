//! The longest times for which each thread was busy between two waits.

use std::mem;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use tracyd_recording::{Event, LaneId, Origin, StackId, TaskState, ThreadId, Time};

use crate::activity::{Activity, Stretch, Waker};
use crate::functions::FunctionTable;
use crate::histogram::Histogram;
use crate::hot_path::{HotPath, StackTimes};
use crate::names::thread_name;
use crate::spans::Span;
use crate::variety::{Family, keep_varied};
use crate::waits::tid;
use crate::{Percentiles, ProcessGroup, Scope, add};

/// Bounds the size of a report, and the memory for threads that have exited.
/// `busy_threads_omitted` counts the other threads.
const MAX_THREADS: usize = 100;
/// Bounds the stretches whose samples are kept for one thread. The shorter ones are only counted.
const MAX_LONGEST: usize = 5;

/// The busy stretches of one thread that waits at times.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BusyThread {
    pub process: Arc<str>,
    pub pid: u32,
    /// It is set in a recording of several hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Arc<str>>,
    pub thread: Arc<str>,
    pub tid: u32,
    /// The number of whole stretches, and their lengths.
    pub count: u64,
    #[serde(flatten)]
    pub lengths: Percentiles,
    /// The longest first, whether they are whole or not.
    pub longest: Vec<BusyStretch>,
}

/// A busy stretch lasts from a thread's wake-up until it blocks again. A preemption does not end it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BusyStretch {
    /// Both times count from the start of the session.
    pub start_ns: u64,
    pub end_ns: u64,
    pub total_ns: u64,
    pub running_ns: u64,
    pub ready_ns: u64,
    pub begins_at: Edge,
    pub ends_at: Edge,
    pub hot_path: HotPath,
}

impl BusyStretch {
    /// Whether all of it is known, from one wait to the next.
    pub fn is_whole(&self) -> bool {
        (self.begins_at, self.ends_at) == (Edge::Wait, Edge::Wait)
    }
}

/// An edge is what begins or ends the known part of a busy stretch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Edge {
    Wait,
    /// The thread was created, or the recording of it began.
    #[default]
    FirstSeen,
    Exit,
    RecordingEnd,
    /// Switches are missing.
    Gap,
    Filter,
}

/// The sums of one busy stretch within the filter.
#[derive(Default)]
struct Tally {
    span: Option<Span>,
    running_ns: u64,
    ready_ns: u64,
    begins_at: Edge,
    ends_at: Edge,
    /// Whether the filter has left out some of the time since the start of `span`.
    is_filtered: bool,
    samples: StackTimes,
}

impl Tally {
    fn total_ns(&self) -> u64 {
        self.running_ns.saturating_add(self.ready_ns)
    }

    /// `ns` is the part of the stretch that passes the filter.
    fn extend(&mut self, scope: &Scope, stretch: &Stretch, ns: u64) {
        let (start, end) = (stretch.start, stretch.end);
        let (all, mut part) = (Span { start, end }, Span { start, end });
        if ns < all.length() {
            part = scope.extent(stretch.thread, all);
            if self.span.is_none() && (ns == 0 || part.start > start) {
                self.begins_at = Edge::Filter;
            }
            self.is_filtered |= self.span.is_some() || (ns > 0 && ns < end - part.start);
        }
        if ns == 0 {
            return;
        }
        self.span.get_or_insert(part).end = part.end;
        match stretch.activity {
            Activity::Running => add(&mut self.running_ns, ns),
            _ => add(&mut self.ready_ns, ns),
        }
    }
}

#[derive(Default)]
struct ThreadTally {
    current: Tally,
    /// The samples since the thread's last scheduling event. They count only if it ran.
    recent_samples: Option<StackTimes>,
    has_waited: bool,
    lengths: Histogram,
    longest: Vec<Tally>,
}

impl ThreadTally {
    /// Ends the current stretch at `edge`, and lets the next one begin at `next`.
    fn close(&mut self, edge: Edge, next: Edge) {
        let mut tally = mem::take(&mut self.current);
        self.current.begins_at = next;
        let ns @ 1.. = tally.total_ns() else { return };
        tally.ends_at = if tally.is_filtered {
            Edge::Filter
        } else {
            edge
        };
        if (tally.begins_at, tally.ends_at) == (Edge::Wait, Edge::Wait) {
            self.lengths.add(ns);
        }
        if (self.longest.get(MAX_LONGEST - 1)).is_none_or(|it| it.total_ns() < ns) {
            self.longest.truncate(MAX_LONGEST - 1);
            let place = self.longest.partition_point(|it| it.total_ns() >= ns);
            self.longest.insert(place, tally);
        }
    }
}

/// A thread whose last stretch has ended.
struct Finished {
    thread: ThreadId,
    family: Family,
    count: u64,
    lengths: Percentiles,
    longest: Vec<Tally>,
}

/// Joins the stretches of [`Activities`](crate::activity::Activities) into busy stretches.
///
/// Pass each scheduling event to `before`, then the stretches that it ends to `add`, and then the
/// event to `after`. The caller holds the ids of the threads and stacks.
pub(crate) struct BusyStretches<'a> {
    scope: &'a Scope<'a>,
    threads: HashMap<ThreadId, ThreadTally>,
    finished: Vec<Finished>,
    finished_count: u64,
    switches_lane: Option<LaneId>,
    /// The CPUs whose switches are missing now, and when the last such gap ended.
    cpus_in_gap: HashSet<u16>,
    last_gap_end: Time,
}

impl<'a> BusyStretches<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        Self {
            scope,
            threads: HashMap::default(),
            finished: Vec::new(),
            finished_count: 0,
            switches_lane: None,
            cpus_in_gap: HashSet::default(),
            last_gap_end: 0,
        }
    }

    /// The sample must pass the filter.
    pub fn add_sample(&mut self, thread: ThreadId, stack: StackId, ns: u64) {
        let samples = &mut self.threads.entry(thread).or_default().recent_samples;
        samples.get_or_insert_default().add(stack, ns);
    }

    pub fn before(&mut self, lane: LaneId, event: &Event) {
        match *event {
            Event::SwitchGap { cpu, .. } => _ = self.cpus_in_gap.insert(cpu),
            Event::Switch { time, cpu, .. } => {
                self.switches_lane = Some(lane);
                if !self.cpus_in_gap.is_empty() && self.cpus_in_gap.remove(&cpu) {
                    self.last_gap_end = time;
                }
            }
            _ => {}
        }
    }

    /// `ns` is the part of the stretch that passes the filter.
    pub fn add(&mut self, stretch: &Stretch, ns: u64) {
        if ns == 0 && !self.scope.has_thread(stretch.thread) {
            return;
        }
        // A thread that seemed to be off the CPUs may have run and blocked on the one with the gap.
        let meets_gap = !self.cpus_in_gap.is_empty() || stretch.start < self.last_gap_end;
        let thread = self.threads.entry(stretch.thread).or_default();
        let samples = thread.recent_samples.take();
        match stretch.activity {
            Activity::Blocked(block) => {
                let is_end_unsure = meets_gap && block.waker == Waker::Unseen;
                thread.has_waited = true;
                thread.close(
                    Edge::Wait,
                    if is_end_unsure { Edge::Gap } else { Edge::Wait },
                );
            }
            Activity::Ready(_) if meets_gap => thread.close(Edge::Gap, Edge::Gap),
            Activity::Ready(_) => thread.current.extend(self.scope, stretch, ns),
            Activity::Running => {
                thread.current.extend(self.scope, stretch, ns);
                if let Some(samples) = samples {
                    thread.current.samples.merge(samples);
                }
            }
        }
    }

    pub fn after(&mut self, lane: LaneId, origin: Origin, event: &Event) {
        match *event {
            Event::Switch {
                from: Some(thread),
                state: TaskState::Dead,
                ..
            } => self.finish_thread(thread, Edge::Exit),
            Event::Loss { .. } if origin == Origin::Gap && self.switches_lane == Some(lane) => {
                for thread in self.threads.values_mut() {
                    thread.recent_samples = None;
                    thread.close(Edge::Gap, Edge::Gap);
                }
            }
            _ => {}
        }
    }

    /// Returns the threads, longest stretch first, and how many were left out.
    pub fn finish(mut self) -> (Vec<BusyThread>, u64) {
        let mut living = Vec::from_iter(self.threads.keys().copied());
        living.sort_unstable();
        for thread in living {
            self.finish_thread(thread, Edge::RecordingEnd);
        }
        self.drop_shortest();
        let omitted = self.finished_count - self.finished.len() as u64;
        let (recording, mut names) = (self.scope.recording, FunctionTable::default());
        let offset = |time: Time| time.saturating_sub(recording.info().start);
        let mut stretch = |it: Tally| BusyStretch {
            start_ns: it.span.map_or(0, |span| offset(span.start)),
            end_ns: it.span.map_or(0, |span| offset(span.end)),
            total_ns: it.total_ns(),
            running_ns: it.running_ns,
            ready_ns: it.ready_ns,
            begins_at: it.begins_at,
            ends_at: it.ends_at,
            hot_path: it.samples.hot_path(recording, &mut names),
        };
        let threads = self.finished.into_iter().map(|it| {
            let process = ProcessGroup::of_thread(recording, it.thread);
            BusyThread {
                process: process.name,
                pid: process.pid,
                host: process.host,
                thread: thread_name(recording, it.thread),
                tid: tid(recording, it.thread),
                count: it.count,
                lengths: it.lengths,
                longest: it.longest.into_iter().map(&mut stretch).collect(),
            }
        });
        (threads.collect(), omitted)
    }

    fn finish_thread(&mut self, thread: ThreadId, edge: Edge) {
        let Some(mut tally) = self.threads.remove(&thread) else {
            return;
        };
        tally.close(edge, edge);
        if !tally.has_waited || tally.longest.is_empty() {
            return;
        }
        let recording = self.scope.recording;
        let process = ProcessGroup::of_thread(recording, thread);
        self.finished_count += 1;
        self.finished.push(Finished {
            thread,
            family: Family::of(&process.name, &thread_name(recording, thread)),
            count: tally.lengths.count,
            lengths: tally.lengths.percentiles(),
            longest: tally.longest,
        });
        if self.finished.len() >= 2 * MAX_THREADS {
            self.drop_shortest();
        }
    }

    fn drop_shortest(&mut self) {
        let length = |it: &Finished| it.longest.first().map_or(0, Tally::total_ns);
        keep_varied(
            &mut self.finished,
            MAX_THREADS,
            |it| it.family.clone(),
            length,
        );
    }
}
