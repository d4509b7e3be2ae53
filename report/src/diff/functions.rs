//! Compares the time in functions, against the call paths that did not change.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Recording, StackId};

use super::machine::{Machine, Witness};
use super::pair::{Pair, SLICES};
use super::{Change, Measure, Shift, deviations};
use crate::callers::is_kernel;
use crate::names::{Names, TRUNCATED, is_tracy_thread, thread_name};
use crate::stacks::stack_of;
use crate::{Scope, Waker};

/// With fewer samples in both recordings together, a function is not judged.
const LEAST_SAMPLES: f64 = 50.0;
/// The most functions of one stack that are compared, from the innermost on.
const MAX_PATH: usize = 8192;

#[derive(Default)]
pub(super) struct Paths {
    names: Names,
    /// Into `pairs`, by the numbers of a path's functions, innermost first.
    indexes: BTreeMap<Vec<usize>, usize>,
    pairs: Vec<Pair>,
    all: Pair,
}

impl Paths {
    pub fn of(scopes: [&Scope; 2], units: [f64; 2]) -> Self {
        let mut found = Self::default();
        for (side, scope) in scopes.into_iter().enumerate() {
            found.read(scope, side, units[side]);
        }
        found.pairs.iter().for_each(|pair| found.all.add(pair));
        found
    }

    fn read(&mut self, scope: &Scope, side: usize, units: f64) {
        let (recording, covered) = (scope.recording, scope.covered());
        let slice_ns = covered.length() / SLICES as u64 + 1;
        // What a Tracy client's threads do depends on its server, not on the program.
        let is_own = |thread| {
            !(scope.filter.threads.is_empty() && is_tracy_thread(&thread_name(recording, thread)))
        };
        let (mut indexes, mut threads) = (HashMap::default(), HashMap::default());
        self.names.forget_ids();
        scope.visit_stacks(|it| {
            let (true, last) = threads
                .entry(it.thread)
                .or_insert_with(|| (is_own(it.thread), None))
            else {
                return;
            };
            let index = *indexes
                .entry(it.stack)
                .or_insert_with(|| self.index(recording, it.stack));
            let follows = last.replace((index, it.time)).is_some_and(|(path, time)| {
                path == index && it.time.abs_diff(time) / 3 < it.total_ns / 2
            });
            let (amount, ns) = (&mut self.pairs[index].0[side], it.total_ns as f64 / units);
            let slice = it.time.saturating_sub(covered.start) / slice_ns;
            let variance = ns * ns / it.count.max(1) as f64;
            amount.slices[(slice as usize).min(SLICES - 1)] += ns;
            amount.variance += variance;
            if scope.filter.off_cpu || !follows {
                amount.entry_variance += variance;
            }
            if scope.filter.off_cpu && it.waker != Waker::Interrupt {
                amount.on_others += ns;
            }
        });
    }

    fn index(&mut self, recording: &Recording, stack: Option<StackId>) -> usize {
        let frames = stack
            .map(|id| stack_of(recording, id).frames)
            .unwrap_or_default();
        // Interrupts land anywhere, so the kernel's time goes to the function that it served.
        let user = frames.iter().skip_while(|&&it| is_kernel(recording, it));
        let path = user.flat_map(|&it| self.names.of_frame(recording, it).to_vec());
        let mut path: Vec<_> = path.take(MAX_PATH + 1).collect();
        if let Some(rest) = path.get_mut(MAX_PATH) {
            *rest = self.names.number(TRUNCATED.into());
        }
        *self.indexes.entry(path).or_insert_with(|| {
            self.pairs.push(Pair::default());
            self.pairs.len() - 1
        })
    }

    fn paths(&self) -> impl Iterator<Item = (&Vec<usize>, &Pair)> {
        self.indexes
            .iter()
            .map(|(path, &index)| (path, &self.pairs[index]))
    }

    pub fn totals(&self) -> [f64; 2] {
        self.all.totals()
    }

    /// Returns also the shift that unchanged functions have in common.
    pub fn compare(&self, noise: f64, contention: f64) -> (Shift, Vec<Change>) {
        // With each function's self and total time, the last path that counted it.
        let mut functions = vec![(Pair::default(), Pair::default(), 0); self.names.texts.len()];
        for ((path, pair), number) in self.paths().zip(1..) {
            path.iter()
                .take(1)
                .for_each(|&leaf| functions[leaf].0.add(pair));
            for &function in path {
                let (_, total, counted_in) = &mut functions[function];
                if std::mem::replace(counted_in, number) != number {
                    total.add(pair);
                }
            }
        }
        let mut judged = Vec::new();
        for ((own, total, _), name) in functions.iter().zip(&self.names.texts) {
            let is_leaf = own.totals() == total.totals();
            let measures = [
                (Measure::FunctionSelf, own),
                (Measure::FunctionTotal, total),
            ];
            let measures = measures.into_iter().take(if is_leaf { 1 } else { 2 });
            judged.extend(
                measures
                    .filter(|it| it.1.samples() >= LEAST_SAMPLES)
                    .map(|it| (name, it)),
            );
        }

        let z = deviations(judged.len());
        let margin = |pair: &Pair, uneven: f64| {
            let machine = uneven.hypot(noise * pair.apartness(&self.all));
            (z * pair.variance().sqrt())
                .hypot(machine)
                .hypot(contention * pair.exposure())
        };
        let machine = Machine::estimate(&self.witnesses(), noise, z, &margin);
        let common = machine.shift;
        let all = self.all.totals();
        let change = |(name, (measure, pair)): (&Arc<str>, (Measure, &Pair))| {
            let shift = Shift {
                value: pair.shift() - common.value,
                margin: margin(pair, machine.uneven).hypot(common.margin),
            };
            let [before, after] = pair.totals();
            let share = (before / all[0]).max(after / all[1]);
            Change::new(measure, name.clone(), [before, after], shift, share)
        };
        let mut changes: Vec<_> = judged.into_iter().map(change).collect();
        if self.all.samples() >= LEAST_SAMPLES {
            let margin = (z * self.all.variance().sqrt())
                .hypot(2.0 * noise)
                .hypot(contention * self.all.exposure());
            let shift = Shift {
                value: self.all.shift(),
                margin,
            };
            changes.push(Change::new(
                Measure::Everything,
                "everything".into(),
                all,
                shift,
                1.0,
            ));
        }
        (common, changes)
    }

    /// The paths, with those that have few samples joined by their innermost function.
    fn witnesses(&self) -> Vec<Witness<'_>> {
        let (mut groups, mut small) = (Vec::new(), BTreeMap::<_, Pair>::new());
        for (path, pair) in self.paths() {
            match pair.samples() >= 4.0 * LEAST_SAMPLES {
                true => groups.push((&path[..], *pair)),
                false => (small.entry(path.get(..1).unwrap_or_default()).or_default()).add(pair),
            }
        }
        groups.extend(small.into_iter().filter(|it| it.1.samples() > 0.0));
        groups.sort_by(|a, b| b.1.samples().total_cmp(&a.1.samples()));
        groups
    }
}
