//! Records samples of CPU time, of memory and of perf events.

use std::sync::Arc;

use tracyd_ebpf::{StackCopy, TaskKey, Weighted};
use tracyd_recording::{
    self as recorded, Event, SampleKind, StackEnd, StackId, ThreadId, ThreadKind,
};

use super::Dispatcher;
use crate::resources::recorder::SampledAt;

impl Dispatcher {
    /// Whether a heap sample has come within the last second.
    pub fn is_allocating(&self) -> bool {
        self.last_allocation + 1_000_000_000 > self.timeline.time
    }

    /// Records `count` sampling periods of CPU time whose thread is unknown.
    pub fn add_unattributed_samples(&mut self, count: u64) {
        if count == 0 {
            return;
        }
        let recording = self.timeline.lane.recording();
        let thread = *self.unknown_thread.get_or_insert_with(|| {
            let name = Arc::<str>::from("[unknown]");
            recording.add_thread(recorded::Thread {
                process: recording.add_process(recorded::Process::new(0, name.clone())),
                tid: 0,
                name,
                kind: ThreadKind::Profiled,
            })
        });
        self.timeline.unknown_samples(thread, count);
    }

    /// Records `weight` periods of CPU time, with their thread and its stack as far as those are known.
    pub(super) fn sample(
        &mut self,
        cpu: u16,
        unwound: Option<(ThreadId, Option<StackId>)>,
        weight: u64,
    ) {
        if let Some(estimator) = &mut self.estimator {
            estimator.sample(self.timeline.time, cpu, weight);
        }
        self.thinning.add(weight);
        match unwound {
            Some((thread, Some(stack))) => self.timeline.sample(cpu, thread, stack, weight),
            Some((thread, None)) => {
                self.lost_samples += weight;
                self.timeline.unknown_samples(thread, weight);
            }
            None => self.stray_samples += weight,
        }
    }

    /// Records a sample of memory or of a perf event. One without a stack still counts.
    pub(super) fn weighted_sample(
        &mut self,
        cpu: u16,
        task: TaskKey,
        copy: Option<&StackCopy>,
        kernel: &[u64],
        what: Weighted,
    ) {
        let stack = copy.and_then(|copy| self.unwind(cpu, task, copy, kernel)?.1);
        let Some(thread) = self.tasks.threads.get(&task) else {
            return;
        };
        // Before its exec, the child of `run` is a copy of tracyd.
        let process = self
            .tasks
            .processes
            .get(&thread.pid)
            .filter(|it| !it.is_held);
        let Some((process, resources)) = process.zip(self.tasks.resources.as_mut()) else {
            return;
        };
        let (time, thread, lane) = (self.timeline.time, thread.id, &mut self.timeline.lane);
        let stack = stack.unwrap_or_else(|| lane.intern_stack(&[], StackEnd::Unknown));
        let at = SampledAt {
            time,
            cpu,
            process: process.id,
            thread,
            stack,
        };
        match what {
            Weighted::Growth { range, bytes } => resources.add_growth(at, range, bytes),
            Weighted::Heap(message) => {
                self.last_allocation = time;
                resources.add_allocation(at, &message);
            }
            Weighted::PerfEvent {
                index,
                count: weight,
            } => {
                if let Some(&name) = self.event_names.get(index) {
                    let (kind, cpu) = (SampleKind::PerfEvent { name }, Some(cpu));
                    lane.push(&Event::Sample {
                        time,
                        thread,
                        stack,
                        kind,
                        weight,
                        cpu,
                    });
                }
            }
        }
    }
}
