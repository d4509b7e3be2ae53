//! What each version's windows make of the samples, in nanoseconds.
//!
//! The rules are those of `TracyView_FlameGraph.cpp`, `TracyView_Samples.cpp` and
//! `TracyTimelineItemThread.cpp` in Tracy's source.

use std::collections::BTreeMap;

use super::model::{Frame, Model, Run, Stack, Thread};

/// The protocols of Tracy 0.12 and 0.13. Their flame graph draws wait stacks as samples, and leaves
/// out frames without a symbol. Earlier versions have no flame graph.
const FIRST_FLAME_GRAPHS: [u32; 2] = [74, 76];

/// A function in the flame graph or the statistics. The viewer tells them apart by their symbols.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Function {
    pub name: String,
    pub image: String,
    symbol: u64,
}

impl Function {
    fn of(frame: &Frame) -> Self {
        Self {
            name: frame.function.clone(),
            image: frame.image.clone(),
            symbol: frame.symbol,
        }
    }
}

impl Model {
    /// Whether this viewer's flame graph takes each wait stack for a sample of CPU time.
    pub fn draws_waits_as_samples(&self) -> bool {
        FIRST_FLAME_GRAPHS.contains(&self.protocol)
    }

    /// The self time of each path of the flame graph, outermost function first.
    pub fn flame_graph(&self) -> BTreeMap<Vec<Function>, i64> {
        let is_early = self.draws_waits_as_samples();
        let waits = self.threads.values().flat_map(|it| &it.wait_stacks);
        let mut paths = BTreeMap::new();
        for sample in self.samples().chain(waits.filter(|_| is_early)) {
            let frames = sample
                .stack
                .frames()
                .filter(|it| it.symbol != 0 || !is_early);
            let mut path = Vec::from_iter(frames.map(Function::of));
            path.reverse();
            if !path.is_empty() {
                *paths.entry(path).or_default() += self.welcome.sampling_period;
            }
        }
        paths
    }

    /// The self time of each row of the statistics. No version counts wait stacks there.
    pub fn statistics(&self) -> BTreeMap<Function, i64> {
        let mut rows = BTreeMap::new();
        for leaf in self.samples().filter_map(|it| it.stack.frames().next()) {
            *rows.entry(Function::of(leaf)).or_default() += self.welcome.sampling_period;
        }
        rows
    }
}

impl Thread {
    /// The stack that the timeline shows for the wait between two runs.
    pub fn stack_of_wait(&self, before: &Run, after: &Run) -> Option<&Stack> {
        let at = |time| (self.samples.iter().chain(&self.wait_stacks)).find(|it| it.time == time);
        let sample = at(after.time.start).or_else(|| at(before.time.end?))?;
        Some(&sample.stack)
    }
}
