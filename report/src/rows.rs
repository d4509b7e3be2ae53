//! Adds up weighted stacks by function.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::Definition;

use crate::functions::{Call, FunctionTable, Labels, with_place};
use crate::processes::{Grouping, ProcessGroup};
use crate::{WeightedStack, add};

/// Keeps a report short. It lists only so many of the hottest functions, and of the hottest
/// callers.
const MAX_FUNCTIONS: usize = 100;

/// Which function a row is about, and in which group of processes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct FunctionName {
    pub function: Arc<str>,
    /// A native function has these three only if another in the process has its name.
    #[serde(flatten)]
    pub definition: Option<Definition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<Arc<str>>,
    #[serde(flatten)]
    pub process: ProcessGroup,
}

impl FunctionName {
    /// Its name, with the place of its definition unless the name says that already.
    pub(crate) fn label(&self) -> String {
        let plain = || with_place(&self.function, self.definition.as_ref());
        self.label.as_deref().map_or_else(plain, String::from)
    }
}

/// The sum of some weighted stacks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sum {
    pub count: u64,
    pub weight: u64,
    pub variance: f64,
}

impl Sum {
    pub fn add(&mut self, other: Self) {
        add(&mut self.count, other.count);
        add(&mut self.weight, other.weight);
        self.variance += other.variance;
    }

    /// The true weight lies within this distance in about 95% of recordings.
    pub fn error(self) -> u64 {
        (2.0 * self.variance.sqrt()).round() as u64
    }
}

impl From<WeightedStack> for Sum {
    fn from(
        WeightedStack {
            count,
            weight,
            variance,
            ..
        }: WeightedStack,
    ) -> Self {
        Self {
            count,
            weight,
            variance,
        }
    }
}

/// The weight in one function itself, and in it and all that it calls.
#[derive(Clone, Default)]
pub(crate) struct Row {
    pub name: FunctionName,
    pub own: Sum,
    pub total: Sum,
}

/// The weight of each function in each group of processes.
#[derive(Default)]
pub(crate) struct Rows {
    pub names: FunctionTable,
    /// These index `rows`, by the group and the number of the name.
    indexes: HashMap<(usize, usize), usize>,
    /// With each row, the last stack that counted it, since a recursive function counts once.
    rows: Vec<(Row, usize)>,
    /// The same for the weight of each caller and callee.
    calls: HashMap<(usize, usize), (u64, usize)>,
    stacks: usize,
}

impl Rows {
    /// Adds a stack whose functions are of `names`. Returns the index of each one's row.
    pub fn add(&mut self, group: usize, calls: &[Call], sum: Sum) -> Vec<usize> {
        self.stacks += 1;
        let mut callee = None;
        let count = |call: &Call| {
            let row = self.count((group, call.function), callee, sum);
            *callee.insert(row)
        };
        calls.iter().map(count).collect()
    }

    /// Returns the row's index.
    fn count(&mut self, key: (usize, usize), callee: Option<usize>, sum: Sum) -> usize {
        let index = *self.indexes.entry(key).or_insert_with(|| {
            self.rows.push(Default::default());
            self.rows.len() - 1
        });
        let (row, counted_in) = &mut self.rows[index];
        if callee.is_none() {
            row.own.add(sum);
        }
        if std::mem::replace(counted_in, self.stacks) != self.stacks {
            row.total.add(sum);
        }
        if let Some(callee) = callee.filter(|&it| it != index) {
            let (total, counted_in) = self.calls.entry((index, callee)).or_default();
            if std::mem::replace(counted_in, self.stacks) != self.stacks {
                add(total, sum.weight);
            }
        }
        index
    }

    /// All rows with their names, by their indexes.
    pub fn named(&self, grouping: &Grouping) -> Vec<Row> {
        let mut rows = Vec::from_iter(self.rows.iter().map(|(it, _)| it.clone()));
        let mut keys = Vec::from_iter(self.indexes.iter().map(|(&key, &index)| (key, index)));
        keys.sort_unstable();
        for of_group in keys.chunk_by(|a, b| a.0.0 == b.0.0) {
            let labels = Labels::of(of_group.iter().map(|it| &self.names.functions[it.0.1]));
            for &((group, number), index) in of_group {
                let (name, identity) = (&mut rows[index].name, &self.names.functions[number]);
                name.function = identity.name.clone();
                name.process = grouping.groups[group].clone();
                if identity.module.is_none() {
                    name.definition = identity.definition.clone();
                } else if labels.has_namesake(identity) {
                    name.definition = identity.definition.clone();
                    name.module = identity.module.clone();
                    name.label = Some(labels.label(identity));
                }
            }
        }
        rows
    }

    /// The hottest functions and the hottest callers.
    pub fn finish<T: From<Row>>(self, grouping: &Grouping) -> [Vec<T>; 2] {
        let mut rows = self.named(grouping);
        let callers = branching(&rows, self.calls.into_iter().map(|(pair, it)| (pair, it.0)));
        rows.sort_by_key(|it| Reverse((it.own.weight, it.total.weight)));
        [rows, callers].map(|it| it.into_iter().take(MAX_FUNCTIONS).map(T::from).collect())
    }
}

/// The functions that call others, by their total. One that only hands its weight to another caller,
/// as the many between a thread's entry and its loop do, tells nothing more than that one.
fn branching(rows: &[Row], calls: impl Iterator<Item = ((usize, usize), u64)>) -> Vec<Row> {
    let calls_others = |it: &Row| u128::from(it.own.weight) * 2 < it.total.weight.into();
    let mut is_listed: Vec<_> = rows.iter().map(calls_others).collect();
    for ((caller, callee), weight) in calls {
        let is_all =
            |row: usize| u128::from(weight) * 100 >= u128::from(rows[row].total.weight) * 98;
        is_listed[caller] &= !(is_all(caller) && is_all(callee) && calls_others(&rows[callee]));
    }
    let listed = rows
        .iter()
        .zip(is_listed)
        .filter(|&(_, is_listed)| is_listed);
    let mut callers: Vec<_> = listed.map(|(row, _)| row.clone()).collect();
    callers.sort_by_key(|it| Reverse(it.total.weight));
    callers
}
