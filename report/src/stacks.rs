//! A recording's stacks with their weights, for all that adds them up.

use std::sync::Arc;

use tracyd_recording::{Event, Recording, Source, Stack, StackEnd, StackId, ThreadId, Time};

use crate::activity::{Activity, Stretch, Waker, read_stretches};
use crate::thinning::{Blocked, Thinning};
use crate::{Scope, read_all};

/// One sample, one wait, or several waits that had no stack of their own.
#[derive(Clone, Copy, Debug)]
pub struct WeightedStack {
    pub thread: ThreadId,
    /// `None` for waits that no stack stands for.
    pub stack: Option<StackId>,
    /// Of the sample, or the begin of the (first) wait.
    pub time: Time,
    pub count: u64,
    /// The CPU time that the sample stands for, or the blocked time within the filter.
    pub total_ns: u64,
    /// [`Waker::Unseen`] for a sample.
    pub waker: Waker,
}

impl From<Blocked> for WeightedStack {
    fn from(wait: Blocked) -> Self {
        Self {
            thread: wait.thread,
            stack: wait.stack,
            time: wait.time,
            count: wait.count,
            total_ns: wait.total_ns,
            waker: wait.waker,
        }
    }
}

/// One that the file has lost is empty and cut.
pub(crate) fn stack_of(recording: &Recording, id: StackId) -> Stack {
    recording.stack(id).unwrap_or_else(|| Stack {
        frames: Arc::default(),
        end: StackEnd::UnreadableStack,
    })
}

impl Scope<'_> {
    /// Visits the samples, whose times add up to the report's `samples.total_ns`. With `off_cpu`
    /// it visits the waits, whose times add up to the `blocked_ns` of the report's threads.
    ///
    /// The ids of a recording that was opened from a file stay valid afterwards.
    pub fn visit_stacks(&self, mut visit: impl FnMut(WeightedStack)) {
        if self.filter.off_cpu {
            return self.visit_waits(visit);
        }
        let recording = self.recording;
        let mut total_ns = recording.info().sampling_period_ns;
        read_all(
            recording.cursor().only(|it| it == Source::Kernel),
            |batch| {
                for event in &batch.events {
                    match *event {
                        Event::SamplingPeriod { period_ns, .. } => total_ns = period_ns,
                        Event::Sample {
                            time,
                            thread,
                            stack,
                        } if self.has(thread, time) => visit(WeightedStack {
                            thread,
                            stack: Some(stack),
                            time,
                            count: 1,
                            total_ns,
                            waker: Waker::Unseen,
                        }),
                        _ => {}
                    }
                }
            },
        );
    }

    fn visit_waits(&self, mut visit: impl FnMut(WeightedStack)) {
        let mut thinning = Thinning::default();
        let on_stretch = |stretch: Stretch| {
            if let Activity::Blocked(block) = stretch.activity
                && let total_ns @ 1.. = self.overlap(stretch.thread, stretch.start, stretch.end)
                && let Some(wait) = thinning.add(&stretch, block, total_ns)
            {
                visit(wait.into());
            }
        };
        read_stretches(self.recording, |_| {}, on_stretch);
        thinning.finish(|wait| visit(wait.into()));
    }
}
