//! The functions and call paths that have most of some weight other than time.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tracyd_recording::Recording;

use crate::memory::MemoryProfile;
use crate::processes::{Grouping, process_of};
use crate::rows::{FunctionName, Row, Rows, Sum};
use crate::{Callers, FrameLine, MemoryView, Scope, Weight, WeightedStack};

/// A profile lists so many call paths. They are made of the heaviest `MAX_PATH_STACKS` stacks.
const MAX_PATHS: usize = 20;
const MAX_PATH_STACKS: usize = 10_000;
/// A report has profiles of the sampled heap and of a client's largest pools, up to this many in all.
const MAX_POOLS: usize = 8;

/// Where the memory or the occurrences of an event went.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Profile {
    #[serde(flatten)]
    pub weight: Weight,
    /// The pool of a Tracy client that it covers. Without one, it is made of tracyd's samples.
    pub pool: Option<Arc<str>>,
    pub total: u64,
    /// The true total lies within this distance in about 95% of recordings.
    pub error: u64,
    /// For memory, a function's own share includes the allocator and the standard library that it calls.
    pub functions: Vec<FunctionShare>,
    pub callers: Vec<FunctionShare>,
    pub paths: Vec<CallPath>,
}

/// One function's part of a [`Profile`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FunctionShare {
    #[serde(flatten)]
    pub name: FunctionName,
    #[serde(rename = "self")]
    pub own: u64,
    #[serde(rename = "self_error")]
    pub own_error: u64,
    pub total: u64,
    pub total_error: u64,
    /// The number of blocks or samples in `own`. That of blocks is an estimate.
    pub count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions_per_cycle: Option<f64>,
}

impl From<Row> for FunctionShare {
    fn from(Row { name, own, total }: Row) -> Self {
        Self {
            name,
            own: own.weight,
            own_error: own.error(),
            total: total.weight,
            total_error: total.error(),
            count: own.count,
            instructions_per_cycle: None,
        }
    }
}

/// The stacks that have the same few innermost functions of the program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallPath {
    pub total: u64,
    pub error: u64,
    /// Innermost first.
    pub frames: Vec<FrameLine>,
}

impl Profile {
    /// Returns the profiles of the scope's weight. Memory has one for each view, with the chosen
    /// one first, and for each pool.
    pub(crate) fn all(scope: &Scope) -> Vec<Self> {
        use MemoryView::*;
        let (weight, chosen, others): (fn(_) -> _, _, &[_]) = match scope.filter.weight {
            Weight::Cpu | Weight::OffCpu => return Vec::new(),
            Weight::Event(_) => return vec![Self::of_event(scope)],
            Weight::Growth(view) => (Weight::Growth, view, &[]),
            Weight::Heap(view) => (Weight::Heap, view, &[End, Peak, Total]),
        };
        let memory = MemoryProfile::read(scope);
        let mut profiles = Vec::new();
        for pool in memory.pools().into_iter().take(MAX_POOLS) {
            for &view in [&chosen]
                .into_iter()
                .chain(others.iter().filter(|&&it| it != chosen))
            {
                let stacks = memory.stacks(view).filter(|it| it.pool == pool);
                profiles.push(Self {
                    pool: pool.map(|it| it.label(scope.recording)),
                    ..Self::of(scope.recording, weight(view), stacks.collect())
                });
            }
        }
        profiles
    }

    /// Counts of cycles and of instructions each get the ratio of the two, if the recording has both.
    fn of_event(scope: &Scope) -> Self {
        let read = |scope: &Scope| {
            Self::of(
                scope.recording,
                scope.filter.weight.clone(),
                scope.summed_stacks(),
            )
        };
        let mut profile = read(scope);
        let pair =
            cycles_and_instructions(scope.recording).filter(|it| it.contains(&scope.filter.weight));
        if let Some(pair) = pair {
            let has_cycles = pair[0] == scope.filter.weight;
            let other = read(&scope.weighing(pair[usize::from(has_cycles)].clone()));
            for function in &mut profile.functions {
                let twin = other.functions.iter().find(|it| it.name == function.name);
                let counts = twin.map(|it| {
                    if has_cycles {
                        (it.own, function.own)
                    } else {
                        (function.own, it.own)
                    }
                });
                function.instructions_per_cycle = counts.and_then(ratio);
            }
        }
        profile
    }

    pub(crate) fn of(
        recording: &Recording,
        weight: Weight,
        mut stacks: Vec<WeightedStack>,
    ) -> Self {
        stacks.sort_by_key(|it| Reverse(it.weight));
        let grouping =
            Grouping::of_threads(recording, stacks.iter().map(|it| (it.thread, it.weight)));
        let (mut rows, mut all) = (Rows::default(), Sum::default());
        for &it in &stacks {
            let calls = rows.names.calls_of(recording, &weight, it.stack);
            rows.add(
                grouping.index(process_of(recording, it.thread)),
                &calls,
                it.into(),
            );
            all.add(it.into());
        }
        let [functions, callers] = rows.finish(&grouping);
        let paths = call_paths(recording, weight.view().is_some(), &stacks);
        Self {
            weight,
            pool: None,
            total: all.weight,
            error: all.error(),
            functions,
            callers,
            paths,
        }
    }
}

/// `stacks` are the heaviest first.
fn call_paths(recording: &Recording, is_memory: bool, stacks: &[WeightedStack]) -> Vec<CallPath> {
    let (mut paths, mut indexes) = (Vec::<(Vec<FrameLine>, Sum)>::new(), HashMap::default());
    for &it in stacks
        .iter()
        .take(MAX_PATH_STACKS)
        .filter(|it| it.stack.is_some())
    {
        let callers = Callers::of(recording, it.stack);
        let outline = if is_memory {
            callers.own_outline()
        } else {
            &callers.outline
        };
        let frames = Vec::from_iter(outline.iter().map(|&index| callers.frames[index].clone()));
        let index = *indexes.entry(frames).or_insert_with_key(|frames| {
            paths.push((frames.clone(), Sum::default()));
            paths.len() - 1
        });
        paths[index].1.add(it.into());
    }
    paths.retain(|it| !it.0.is_empty());
    paths.sort_by_key(|it| Reverse(it.1.weight));
    let path = |(frames, sum): (_, Sum)| CallPath {
        total: sum.weight,
        error: sum.error(),
        frames,
    };
    paths.into_iter().take(MAX_PATHS).map(path).collect()
}

/// The two events, if the recording has both with the same modifier.
fn cycles_and_instructions(recording: &Recording) -> Option<[Weight; 2]> {
    let events = &recording.info().sampled.events;
    let pairs =
        ["", ":u", ":k"].map(|it| ["cycles", "instructions"].map(|name| format!("{name}{it}")));
    let pair = pairs
        .into_iter()
        .find(|pair| pair.iter().all(|it| events.contains(it)))?;
    Some(pair.map(Weight::Event))
}

/// The instructions per cycle of all the code within the filter.
pub(crate) fn instructions_per_cycle(scope: &Scope) -> Option<f64> {
    let [cycles, instructions] = cycles_and_instructions(scope.recording)?.map(|weight| {
        let mut sum = Sum::default();
        scope.weighing(weight).visit_stacks(|it| sum.add(it.into()));
        sum.weight
    });
    ratio((instructions, cycles))
}

fn ratio((instructions, cycles): (u64, u64)) -> Option<f64> {
    (instructions > 0 && cycles > 0)
        .then(|| (instructions as f64 / cycles as f64 * 100.0).round() / 100.0)
}
