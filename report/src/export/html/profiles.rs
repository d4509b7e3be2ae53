//! Makes the call tree of each weight that a recording has, with its sums by slice of time.

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{StackId, ThreadId};

use super::slices::{Grid, Series, SeriesData, Timing};
use super::tree::{CallTree, TreeOptions, TreeStack, shown};
use crate::idle::IdleWaits;
use crate::memory::MemoryProfile;
use crate::spans::Span;
use crate::{MemoryView, Report, Scope, ThreadTimes, Unit, Weight, WeightedStack};

/// The tree of CPU time gets this many nodes and entries at the page's full detail.
const NODES: usize = 30_000;
const ENTRIES: usize = 200_000;

/// One tab of the flame graph, as the page gets it.
#[derive(Serialize)]
pub(super) struct ProfileData {
    pub title: String,
    pub unit: Unit,
    #[serde(flatten)]
    pub tree: CallTree,
    /// The weights by time, with nodes as their keys. A comparison has none.
    pub series: Option<SeriesData>,
    /// In a comparison, the weights before the change and those after it.
    pub sides: Option<[Vec<u64>; 2]>,
}

/// A profile whose slices may still be joined.
pub(super) struct SlicedProfile<'a> {
    pub weight: Weight,
    pub tree: CallTree,
    pub series: Series<'a, 1>,
}

/// Returns the weights that the page offers. `chosen` is always among them.
pub(super) fn weights(report: &Report, chosen: &Weight) -> Vec<Weight> {
    use MemoryView::*;
    let sampled = &report.session.sampled;
    let mut weights = vec![Weight::Cpu, Weight::OffCpu];
    weights.extend(sampled.growth.then_some(Weight::Growth(Kept)));
    if sampled.heap || report.counts.allocations > 0 {
        weights.extend([End, Peak, Total].map(Weight::Heap));
    }
    weights.extend(
        sampled
            .events
            .iter()
            .take(tracyd_common::perf_event::MAX_EVENTS)
            .cloned()
            .map(Weight::Event),
    );
    if !weights.contains(chosen) {
        weights.push(chosen.clone());
    }
    weights
}

impl<'a> SlicedProfile<'a> {
    /// `divisor` makes the profile smaller.
    pub fn read(
        scope: &Scope,
        grid: &'a Grid,
        threads: &HashMap<ThreadId, ThreadTimes>,
        names_processes: bool,
        divisor: usize,
    ) -> Self {
        let weight = scope.filter.weight.clone();
        let divisor = divisor * if weight == Weight::Cpu { 1 } else { 4 };
        let options = TreeOptions {
            most_nodes: NODES / divisor,
            names_processes,
        };
        let (stacks, pool) = match weight.view() {
            Some(view) => memory_stacks(scope, view),
            None => (timed_stacks(scope, threads), None),
        };
        let tree = CallTree::of(scope.recording, &weight, stacks, &options);

        let timing = if weight.is_held() {
            Timing::Held
        } else {
            Timing::Spread
        };
        let mut series = Series::new(grid, timing, ENTRIES / divisor);
        let mut add = |thread: ThreadId, stack: Option<StackId>, span: Span, weight: u64| {
            tree.leaves
                .get(&(thread, stack))
                .inspect(|&&node| series.add(span, node, [weight]));
        };
        match weight {
            Weight::Cpu | Weight::Event(_) => {
                scope.visit_stacks(|it| add(it.thread, it.stack, Span::instant(it.time), it.weight))
            }
            Weight::OffCpu => scope.visit_each_wait(scope.wait_shares(), add),
            Weight::Growth(_) | Weight::Heap(_) => {
                drop(MemoryProfile::visit_lifetimes(scope, |it| {
                    if it.pool == pool {
                        let span = if timing == Timing::Held {
                            it.span
                        } else {
                            Span::instant(it.span.start)
                        };
                        add(it.thread, it.stack, span, it.bytes);
                    }
                }))
            }
        }
        Self {
            weight,
            tree,
            series,
        }
    }

    pub fn finish(self, level: u32) -> ProfileData {
        ProfileData {
            title: shown(&self.weight.title()),
            unit: self.weight.unit(),
            tree: self.tree,
            series: Some(self.series.finish(level)),
            sides: None,
        }
    }
}

fn timed_stacks(scope: &Scope, threads: &HashMap<ThreadId, ThreadTimes>) -> Vec<TreeStack> {
    let stacks = scope.summed_stacks();
    let mut idle = IdleWaits::new(
        scope.recording,
        threads,
        stacks.iter().map(|it| (it.thread, it.stack)),
    );
    let may_be_idle = scope.filter.is_off_cpu() && scope.filter.threads.is_empty();
    let judged = stacks.into_iter().map(|it| TreeStack {
        is_idle: may_be_idle && idle.is_idle(it.thread, it.stack),
        ..it.into()
    });
    judged.collect()
}

/// Returns every stack of the first pool that ever took memory, and that pool.
fn memory_stacks(scope: &Scope, view: MemoryView) -> (Vec<TreeStack>, Option<crate::ClientPool>) {
    /// Memory that was given back matters this many times less.
    const PAST_DIVISOR: u64 = 100;
    let memory = MemoryProfile::read(scope);
    let pool = memory.pools()[0];
    let of_pool = |view| memory.stacks(view).filter(move |it| it.pool == pool);
    let weights = HashMap::from_iter(of_pool(view).map(|it| ((it.thread, it.stack), it.weight)));
    let stacks = of_pool(MemoryView::Total).map(|it| {
        let weight = weights.get(&(it.thread, it.stack)).copied().unwrap_or(0);
        TreeStack {
            importance: weight.max(it.weight / PAST_DIVISOR),
            ..WeightedStack { weight, ..it }.into()
        }
    });
    (stacks.collect(), pool)
}
