//! A recording's stacks with their weights, for all that adds them up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{
    Event, Recording, SampleKind, Source, Stack, StackEnd, StackId, ThreadId, Time,
};

use crate::activity::{Activity, Block, Stretch, Waker, read_stretches};
use crate::memory::MemoryProfile;
use crate::spans::Span;
use crate::thinning::{Blocked, Stratum, Thinning, stratum};
use crate::{ClientPool, Scope, Weight, add, read_all};

/// One sample, one wait, several waits that had no stack of their own, or the memory of one call path.
#[derive(Clone, Copy, Debug)]
pub struct WeightedStack {
    pub thread: ThreadId,
    /// This is `None` for waits that no stack stands for, and for a client's allocations without one.
    pub stack: Option<StackId>,
    /// The pool of a client's allocations. Those may repeat sampled ones, so they are kept apart.
    pub pool: Option<ClientPool>,
    /// The time of the first sample, or the begin of the first wait.
    pub time: Time,
    pub count: u64,
    /// What it stands for, in the unit of the filter's weight.
    pub weight: u64,
    /// The variance of `weight` that comes from the chance of sampling.
    pub variance: f64,
    /// A sample has [`Waker::Unseen`].
    pub waker: Waker,
}

impl From<Blocked> for WeightedStack {
    fn from(wait: Blocked) -> Self {
        Self {
            thread: wait.thread,
            stack: wait.stack,
            time: wait.time,
            count: wait.count,
            pool: None,
            weight: wait.total_ns,
            variance: 0.0,
            waker: wait.waker,
        }
    }
}

/// The blocked time within a filter, and how the waits without a stack are to be given stacks.
pub(crate) struct WaitShares {
    pub total_ns: u128,
    shares: HashMap<Stratum, BinaryHeap<Reverse<StackShare>>>,
}

/// A stack's estimated part of the waits without a stack, and how much of that it has been given.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StackShare {
    /// The ratio of the two times, in fixed point. Shares are ordered by it.
    progress: u128,
    stack: Option<StackId>,
    due_ns: u64,
    given_ns: u64,
}

impl StackShare {
    fn give(&mut self, ns: u64) {
        add(&mut self.given_ns, ns);
        self.progress = (u128::from(self.given_ns) << 64) / u128::from(self.due_ns.max(1));
    }
}

/// Returns the stack, or an empty and unreadable one if the file has lost it.
pub(crate) fn stack_of(recording: &Recording, id: StackId) -> Stack {
    recording.stack(id).unwrap_or_else(|| Stack {
        frames: Arc::default(),
        end: StackEnd::UnreadableStack,
    })
}

impl Scope<'_> {
    /// Visits the stacks of the filter's weight. CPU times add up to the report's `samples.total_ns`,
    /// and blocked times to the `blocked_ns` of its threads.
    ///
    /// The ids of a recording that was opened from a file stay valid afterwards.
    pub fn visit_stacks(&self, visit: impl FnMut(WeightedStack)) {
        match self.filter.weight {
            Weight::Cpu | Weight::Event(_) => self.visit_samples(visit),
            Weight::OffCpu => self.visit_waits(visit),
            Weight::Growth(view) | Weight::Heap(view) => {
                MemoryProfile::read(self).stacks(view).for_each(visit)
            }
        }
    }

    /// Has one item for each thread, stack and pool, in that order.
    pub(crate) fn summed_stacks(&self) -> Vec<WeightedStack> {
        let mut sums = BTreeMap::new();
        self.visit_stacks(|it| {
            let more = |sum: &mut WeightedStack| {
                add(&mut sum.count, it.count);
                add(&mut sum.weight, it.weight);
                sum.variance += it.variance;
            };
            sums.entry((it.thread, it.stack, it.pool))
                .and_modify(more)
                .or_insert(it);
        });
        sums.into_values().collect()
    }

    /// The same for only the pool that a report lists first, since pools may overlap.
    pub(crate) fn stacks_of_first_pool(&self) -> Vec<WeightedStack> {
        let Some(view) = self.filter.weight.view() else {
            return self.summed_stacks();
        };
        let memory = MemoryProfile::read(self);
        let pool = memory.pools()[0];
        memory.stacks(view).filter(|it| it.pool == pool).collect()
    }

    fn visit_samples(&self, mut visit: impl FnMut(WeightedStack)) {
        let (recording, mut is_wanted) = (self.recording, HashMap::default());
        let mut period = recording.info().sampling_period_ns;
        read_all(
            recording.cursor().only(|it| it == Source::Kernel),
            |batch| {
                for event in &batch.events {
                    if let Event::SamplingPeriod { period_ns, .. } = *event {
                        period = period_ns;
                    }
                    let Event::Sample {
                        time,
                        thread,
                        stack,
                        kind,
                        weight,
                        ..
                    } = *event
                    else {
                        continue;
                    };
                    let weight = match (kind, &self.filter.weight) {
                        (SampleKind::CpuTime, Weight::Cpu) => period.saturating_mul(weight),
                        (SampleKind::PerfEvent { name }, Weight::Event(wanted))
                            if *is_wanted.entry(name).or_insert_with(|| {
                                recording.name(name).is_some_and(|it| *it == **wanted)
                            }) =>
                        {
                            weight
                        }
                        _ => continue,
                    };
                    if self.has(thread, time) {
                        visit(WeightedStack {
                            thread,
                            stack: Some(stack),
                            pool: None,
                            time,
                            count: 1,
                            weight,
                            variance: weight as f64 * weight.saturating_sub(1) as f64,
                            waker: Waker::Unseen,
                        });
                    }
                }
            },
        );
    }

    /// Reads the recording once, to add up the blocked time and to share it among the stacks.
    pub(crate) fn wait_shares(&self) -> WaitShares {
        let (mut thinning, mut total_ns) = (Thinning::default(), 0);
        self.visit_blocks(|stretch, block, ns| {
            total_ns += u128::from(ns);
            thinning.add(stretch, block, ns);
        });
        let mut shares = HashMap::<Stratum, BinaryHeap<Reverse<StackShare>>>::default();
        thinning.finish(|it| {
            let of_stratum = shares.entry((it.thread, it.waker, it.class)).or_default();
            of_stratum.push(Reverse(StackShare {
                progress: 0,
                stack: it.stack,
                due_ns: it.total_ns,
                given_ns: 0,
            }));
        });
        WaitShares { total_ns, shares }
    }

    /// Visits every wait with its stack, its span and its time within the filter. One whose stack
    /// was not taken gets one of those that stand for it, so that each stack has about the time
    /// that [`visit_stacks`](Self::visit_stacks) gives it.
    pub(crate) fn visit_each_wait(
        &self,
        WaitShares { mut shares, .. }: WaitShares,
        mut visit: impl FnMut(ThreadId, Option<StackId>, Span, u64),
    ) {
        self.visit_blocks(|stretch, block, ns| {
            let is_thinned = block.stack.is_none() && !block.was_found;
            let shares = is_thinned.then(|| shares.get_mut(&stratum(stretch, block)));
            let furthest_behind = shares.flatten().and_then(BinaryHeap::peek_mut);
            let stack = furthest_behind.map_or(block.stack, |mut it| {
                it.0.give(ns);
                it.0.stack
            });
            let Stretch { start, end, .. } = *stretch;
            visit(
                stretch.thread,
                stack,
                Span { start, end }.within(self.range),
                ns,
            );
        });
    }

    fn visit_waits(&self, mut visit: impl FnMut(WeightedStack)) {
        let mut thinning = Thinning::default();
        self.visit_blocks(|stretch, block, ns| {
            if let Some(wait) = thinning.add(stretch, block, ns) {
                visit(wait.into());
            }
        });
        thinning.finish(|wait| visit(wait.into()));
    }

    /// Visits the stretches in which threads were blocked, each with its time within the filter.
    fn visit_blocks(&self, mut visit: impl FnMut(&Stretch, Block, u64)) {
        let on_stretch = |stretch: Stretch| {
            if let Activity::Blocked(block) = stretch.activity
                && let ns @ 1.. = self.overlap(stretch.thread, stretch.start, stretch.end)
            {
                visit(&stretch, block, ns);
            }
        };
        read_stretches(self.recording, |_| {}, on_stretch);
    }
}
