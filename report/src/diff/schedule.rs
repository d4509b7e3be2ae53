//! When a run's threads ran and waited, and how long it would have taken with enough CPUs.

use foldhash::HashMap;
use tracyd_recording::{Event, ThreadId, Time};

use crate::Scope;
use crate::activity::{Activity, Stretch, read_stretches};
use crate::names::{is_tracy_thread, thread_name};
use crate::spans::Span;

/// Shorter stretches off the CPU are not taken out of zones, which bounds how many are kept.
const MIN_STRETCH_NS: u64 = 20_000;
/// A run is cut into this many slices, to see which threads wanted a CPU at the same time.
const SLICES: usize = 4096;

/// The scheduling of the threads that a comparison covers.
#[derive(Default)]
pub(super) struct Schedule {
    pub threads: HashMap<ThreadId, ThreadSchedule>,
    /// When a thread first wanted a CPU. `tracyd run` holds its program until it is ready to record.
    pub start: Option<Time>,
    /// When the last thread ended, or else the recording.
    pub end: Time,
    /// How much waiting for a CPU made the run longer.
    pub delay_ns: f64,
    /// Of the time that threads wanted a CPU, the part in which they had none.
    pub contention: f64,
}

/// The time that one thread spent off the CPU.
#[derive(Default)]
pub(super) struct ThreadSchedule {
    /// This is false for a thread that the filter leaves out, or that belongs to a Tracy client.
    pub is_compared: bool,
    pub ready: Stretches,
    pub blocked: Stretches,
}

impl Schedule {
    /// Passes each of the kernel's events to `on_event`.
    pub fn read(scope: &Scope, on_event: impl FnMut(&Event)) -> Self {
        let (mut found, mut demand) = (Self::default(), Demand::over(scope.covered()));
        let has_zones = scope.recording.totals().zones > 0;
        read_stretches(scope.recording, on_event, |stretch: Stretch| {
            let thread = found.threads.entry(stretch.thread);
            let thread = thread.or_insert_with(|| ThreadSchedule {
                is_compared: is_compared(scope, stretch.thread),
                ..ThreadSchedule::default()
            });
            let Stretch { start, end, .. } = stretch;
            let span = Span { start, end };
            if !thread.is_compared {
                return;
            }
            found.end = found.end.max(end);
            let is_ready = match stretch.activity {
                Activity::Blocked { .. } => return thread.blocked.push(span, has_zones),
                Activity::Ready { .. } => true,
                Activity::Running => false,
            };
            if is_ready {
                thread.ready.push(span, has_zones);
            }
            demand.add(span, is_ready);
            found.start = Some(found.start.map_or(start, |it| it.min(start)));
        });
        (found.delay_ns, found.contention) = (demand.delay_ns(), demand.contention());
        found
    }
}

/// What a Tracy client's threads do depends on its server, not on the program.
pub(super) fn is_compared(scope: &Scope, thread: ThreadId) -> bool {
    let is_chosen = !scope.filter.threads.is_empty();
    scope.has_thread(thread)
        && (is_chosen || !is_tracy_thread(&thread_name(scope.recording, thread)))
}

/// One thread's stretches of one activity.
#[derive(Default)]
pub(super) struct Stretches {
    pub total_ns: f64,
    /// The stretches are in order, each with the total time of those before it.
    kept: Vec<(Span, u64)>,
}

impl Stretches {
    fn push(&mut self, span: Span, is_wanted: bool) {
        self.total_ns += span.length() as f64;
        if is_wanted && span.length() >= MIN_STRETCH_NS {
            self.kept.push((span, self.before(Time::MAX)));
        }
    }

    fn before(&self, time: Time) -> u64 {
        let begun = &self.kept[..self.kept.partition_point(|(span, _)| span.start < time)];
        begun.last().map_or(0, |(span, earlier)| {
            earlier.saturating_add(span.end.min(time).saturating_sub(span.start))
        })
    }

    /// Returns the time between two moments. It is known only in a recording that has zones.
    pub fn between(&self, start: Time, end: Time) -> u64 {
        self.before(end).saturating_sub(self.before(start))
    }
}

/// The time that all threads together ran, and waited for a CPU, in each slice of a run.
struct Demand {
    covered: Span,
    slice_ns: u64,
    slices: Vec<[f64; 2]>,
}

impl Demand {
    fn over(covered: Span) -> Self {
        Self {
            covered,
            slice_ns: covered.length() / SLICES as u64 + 1,
            slices: vec![[0.0; 2]; SLICES],
        }
    }

    fn add(&mut self, span: Span, is_ready: bool) {
        let span = span.within(self.covered);
        let (mut offset, mut left) = (span.start - self.covered.start, span.length());
        while left > 0 {
            let ns = left.min(self.slice_ns - offset % self.slice_ns);
            self.slices[(offset / self.slice_ns) as usize][usize::from(is_ready)] += ns as f64;
            (offset, left) = (offset + ns, left - ns);
        }
    }

    /// While one of four threads that want a CPU has none, the run loses a quarter of its time.
    /// This needs no wakers, so it holds for threads that poll, and without the probes.
    fn delay_ns(&self) -> f64 {
        let delay = |&[running, ready]: &[f64; 2]| {
            let threads = (running + ready) / self.slice_ns as f64;
            ready / threads.max(1.0)
        };
        self.slices.iter().map(delay).sum()
    }

    fn contention(&self) -> f64 {
        let [running, ready] = [0, 1].map(|it| self.slices.iter().map(|all| all[it]).sum::<f64>());
        ready / (running + ready).max(1.0)
    }
}
