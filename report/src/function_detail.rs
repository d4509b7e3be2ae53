//! One function's callers, callees and lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;
use tracyd_recording::Recording;

use crate::functions::{Call, FunctionTable, Identity, Labels};
use crate::names::{address_of, frame_lines};
use crate::{NoMatch, Scope, Weight, add};

/// Keeps a report short. Each list has only so many of its heaviest entries.
const MAX_ENTRIES: usize = 100;

/// Where the weight of the functions of one name came from, and where it went.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FunctionDetail {
    /// The labels of the functions that the name stands for.
    pub functions: Vec<Arc<str>>,
    #[serde(flatten)]
    pub weight: Weight,
    /// The weight of all stacks within the filter.
    pub all: u64,
    #[serde(rename = "self")]
    pub own: u64,
    pub total: u64,
    pub callers: Vec<Neighbour>,
    pub callees: Vec<Neighbour>,
    pub lines: Vec<LineShare>,
}

/// A direct caller or callee, with the weight of the stacks that have that call.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Neighbour {
    pub function: Arc<str>,
    pub total: u64,
}

/// The weight on one line of a function, without and with what the line calls.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LineShare {
    /// Code without a line has its module and offset here, and a `line` of 0.
    pub file: Arc<str>,
    pub line: u32,
    #[serde(rename = "self")]
    pub own: u64,
    pub total: u64,
}

impl FunctionDetail {
    /// `name` is a function's name or label, or else the end of a qualified name.
    pub fn of(scope: &Scope, name: &str) -> Result<Self, NoMatch> {
        let (recording, weight) = (scope.recording, &scope.filter.weight);
        let (stacks, mut table) = (scope.stacks_of_first_pool(), FunctionTable::default());
        for it in &stacks {
            table.calls_of(recording, weight, it.stack);
        }
        let labels = labels(&table.functions);
        let chosen = choose(&table.functions, &labels, name)?;

        let (mut all, mut own, mut total) = (0, 0, 0);
        let (mut callers, mut callees) = (BTreeMap::new(), BTreeMap::new());
        let mut lines = BTreeMap::<_, (u64, u64)>::new();
        for it in &stacks {
            add(&mut all, it.weight);
            let calls = table.calls_of(recording, weight, it.stack);
            let depths = (0..calls.len()).filter(|&depth| chosen.contains(&calls[depth].function));
            let depths = Vec::from_iter(depths);
            let Some(&innermost) = depths.first() else {
                continue;
            };
            add(&mut total, it.weight);
            if innermost == 0 {
                add(&mut own, it.weight);
                add(
                    &mut lines.entry(place(recording, calls[0])).or_default().0,
                    it.weight,
                );
            }
            // The sets make a recursive function count once for each stack.
            for (sums, step) in [(&mut callers, 1), (&mut callees, -1)] {
                let next = depths
                    .iter()
                    .filter_map(|it| calls.get(it.checked_add_signed(step)?));
                for function in BTreeSet::from_iter(next.map(|it| it.function)) {
                    add(sums.entry(function).or_default(), it.weight);
                }
            }
            for place in BTreeSet::from_iter(depths.iter().map(|&it| place(recording, calls[it]))) {
                add(&mut lines.entry(place).or_default().1, it.weight);
            }
        }

        let neighbours = |sums: BTreeMap<usize, u64>| {
            let named = sums.into_iter().map(|(number, total)| Neighbour {
                function: labels[number].clone(),
                total,
            });
            heaviest(named.collect(), |it| it.total)
        };
        let lines = lines
            .into_iter()
            .map(|((file, line), (own, total))| LineShare {
                file,
                line,
                own,
                total,
            });
        Ok(Self {
            functions: chosen
                .iter()
                .take(MAX_ENTRIES)
                .map(|&it| labels[it].clone())
                .collect(),
            weight: weight.clone(),
            all,
            own,
            total,
            callers: neighbours(callers),
            callees: neighbours(callees),
            lines: heaviest(lines.collect(), |it| it.total),
        })
    }
}

fn labels(functions: &[Identity]) -> Vec<Arc<str>> {
    let labels = Labels::of(functions);
    functions.iter().map(|it| labels.label(it)).collect()
}

fn choose(
    functions: &[Identity],
    labels: &[Arc<str>],
    name: &str,
) -> Result<BTreeSet<usize>, NoMatch> {
    let all_that = |matches: &dyn Fn(usize) -> bool| {
        Some(BTreeSet::from_iter(
            (0..functions.len()).filter(|&it| matches(it)),
        ))
        .filter(|it| !it.is_empty())
    };
    // A report prints a script's function with the place of its definition.
    let is_printed = |it: &Identity| it.module.is_none() && it.label_with_place() == name;
    let is_end = |it: &Identity| {
        it.name
            .strip_suffix(name)
            .is_some_and(|it| it.ends_with([':', '.']))
    };
    all_that(&|it| {
        *functions[it].name == *name || *labels[it] == *name || is_printed(&functions[it])
    })
    .or_else(|| all_that(&|it| is_end(&functions[it])))
    .ok_or_else(|| {
        NoMatch::among(
            "function",
            name,
            functions.iter().map(|it| it.name.to_string()).collect(),
        )
    })
}

/// The file and the line at which a call stands, or its address if it has no line.
pub(crate) fn place(recording: &Recording, call: Call) -> (Arc<str>, u32) {
    let Some((frame, index)) = call.frame else {
        return Default::default();
    };
    match frame_lines(recording, frame).swap_remove(index) {
        line if line.line > 0 => (line.file, line.line),
        _ => (address_of(recording, frame), 0),
    }
}

fn heaviest<T>(mut items: Vec<T>, weight: impl Fn(&T) -> u64) -> Vec<T> {
    items.sort_by_key(|it| Reverse(weight(it)));
    items.truncate(MAX_ENTRIES);
    items
}
