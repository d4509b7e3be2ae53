//! Which threads had each CPU, for as long as some thread has been waiting.

use std::collections::VecDeque;

use foldhash::HashMap;
use tracyd_recording::{Event, Recording, ThreadId, ThreadKind, Time};

use crate::activity::Activities;
use crate::spans::Span;

/// Bounds the runs that are kept of one CPU. The start of a wait that outlasts them has an unknown
/// reason.
const MAX_RUNS: usize = 1 << 18;
/// Old runs are looked for after this many new ones.
const RUNS_PER_SWEEP: usize = 1 << 14;

/// The recent runs on each CPU. Pass each event to `add` after [`Activities`] has had it.
#[derive(Default)]
pub(crate) struct Occupancy {
    /// The start of each run, in order, and its thread if the CPU was not idle.
    by_cpu: HashMap<u16, VecDeque<(Time, Option<ThreadId>)>>,
    runs_since_sweep: usize,
}

impl Occupancy {
    pub fn add(&mut self, event: &Event, recording: &Recording, activities: &Activities) {
        let (cpu, start, thread) = match *event {
            Event::Switch { time, cpu, to, .. } => (cpu, time, to),
            Event::FoundRunning {
                cpu, thread, since, ..
            } => (cpu, since, thread),
            _ => return,
        };
        let runs = self.by_cpu.entry(cpu).or_default();
        let (earliest, before) = runs.back().copied().unwrap_or_default();
        if thread != before {
            runs.push_back((start.max(earliest), thread));
            runs.drain(..runs.len().saturating_sub(MAX_RUNS));
            self.runs_since_sweep += 1;
        }
        if self.runs_since_sweep >= RUNS_PER_SWEEP.max(activities.open_count()) {
            self.sweep(start, recording, activities);
        }
    }

    /// Cuts `span` into the parts that each thread had of the CPU. `None` has what is not known.
    pub fn visit(
        &self,
        cpu: Option<u16>,
        span: Span,
        mut visit: impl FnMut(Option<ThreadId>, u64),
    ) {
        let mut left = span.length();
        if let Some(runs) = cpu.and_then(|cpu| self.by_cpu.get(&cpu)) {
            let first = runs.partition_point(|run| run.0 <= span.start);
            for index in first.saturating_sub(1)..runs.partition_point(|run| run.0 < span.end) {
                let end = runs.get(index + 1).map_or(Time::MAX, |next| next.0);
                let (start, thread) = runs[index];
                if let ns @ 1.. = (Span { start, end }).within(span).length()
                    && thread.is_some()
                {
                    left -= ns;
                    visit(thread, ns);
                }
            }
        }
        if left > 0 {
            visit(None, left);
        }
    }

    fn sweep(&mut self, now: Time, recording: &Recording, activities: &Activities) {
        // A foreign thread that was preempted may never be seen again.
        let is_own = |id| (recording.thread(id)).is_some_and(|it| it.kind != ThreadKind::Foreign);
        let waits = activities.ready_since().filter(|&(id, _)| is_own(id));
        let oldest = waits.map(|(_, since)| since).fold(now, Time::min);
        for runs in self.by_cpu.values_mut() {
            let begun = runs.partition_point(|run| run.0 <= oldest);
            runs.drain(..begun.saturating_sub(1));
        }
        self.runs_since_sweep = 0;
    }
}
