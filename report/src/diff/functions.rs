//! Compares the time in functions, against the call paths that did not change.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Recording, StackId};

use super::{Change, Measure, Shift, deviations};
use crate::Scope;
use crate::callers::is_kernel;
use crate::names::{Names, is_tracy_thread, thread_name};
use crate::stacks::stack_of;

/// With fewer samples in both recordings together, a function is not judged.
const LEAST_SAMPLES: f64 = 50.0;
/// The most call paths whose change is tried as the common one.
const MAX_CANDIDATES: usize = 200;
/// A run is cut into this many parts, to see which functions run at the same times.
const SLICES: usize = 8;
/// The part of the machine's noise that treats two functions differently even at the same time.
const UNEVEN_PART: f64 = 1.0 / 3.0;

/// Time in one recording, for one unit of work.
#[derive(Clone, Copy, Default)]
struct Amount {
    slices: [f64; SLICES],
    /// The variance of the total if each sample fell by chance.
    variance: f64,
    /// The same for only the first of the samples that follow each other on one path.
    entry_variance: f64,
}

impl Amount {
    fn total(&self) -> f64 {
        self.slices.iter().sum()
    }

    /// Samples come at a steady beat, so in a long call chance decides only about its two ends.
    /// A tenth remains for calls that differ in their work.
    fn sampling_variance(&self) -> f64 {
        self.variance
            .min(2.0 * self.entry_variance + self.variance / 10.0)
    }
}

/// Before and after.
#[derive(Clone, Copy, Default)]
struct Pair([Amount; 2]);

impl Pair {
    fn add(&mut self, other: &Self) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            own.variance += other.variance;
            own.entry_variance += other.entry_variance;
            own.slices
                .iter_mut()
                .zip(other.slices)
                .for_each(|(own, more)| *own += more);
        }
    }

    fn totals(&self) -> [f64; 2] {
        self.0.each_ref().map(Amount::total)
    }

    /// The variance of `shift`, if nothing changed.
    fn variance(&self) -> f64 {
        self.relative(Amount::sampling_variance)
    }

    fn relative(&self, variance: fn(&Amount) -> f64) -> f64 {
        let [before, after] = self.totals();
        match before + after > 0.0 {
            true => self.0.iter().map(variance).sum::<f64>() / ((before + after) / 2.0).powi(2),
            false => f64::INFINITY,
        }
    }

    /// How many samples of equal weight would be as certain.
    fn samples(&self) -> f64 {
        4.0 / self.relative(|it| it.variance)
    }

    fn shift(&self) -> f64 {
        let [before, after] = self.totals();
        let half_a_sample = (before + after) / self.samples() / 2.0;
        ((after + half_a_sample) / (before + half_a_sample)).ln()
    }

    /// From 0 if it runs whenever `all` does, towards 1 if it has a short phase of its own.
    fn apartness(&self, all: &Self) -> f64 {
        let sides = self
            .0
            .iter()
            .zip(&all.0)
            .filter(|(own, _)| own.total() > 0.0);
        let distances = sides.map(|(own, all)| {
            let slices = own.slices.iter().zip(all.slices);
            slices
                .map(|(a, b)| (a / own.total() - b / all.total()).abs())
                .sum::<f64>()
                / 2.0
        });
        distances.fold(0.0, f64::max)
    }
}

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
        });
    }

    fn index(&mut self, recording: &Recording, stack: Option<StackId>) -> usize {
        let frames = stack
            .map(|id| stack_of(recording, id).frames)
            .unwrap_or_default();
        // Interrupts land anywhere, so the kernel's time goes to the function that it served.
        let user = frames.iter().skip_while(|&&it| is_kernel(recording, it));
        let path = user.flat_map(|&it| self.names.of_frame(recording, it).to_vec());
        *self.indexes.entry(path.collect()).or_insert_with(|| {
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
    pub fn compare(&self, noise: f64, wait_noise: f64) -> (Shift, Vec<Change>) {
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
        let margin = |pair: &Pair| {
            let machine = (noise * UNEVEN_PART).hypot(noise * pair.apartness(&self.all));
            (z * pair.variance().sqrt())
                .hypot(machine)
                .hypot(wait_noise)
        };
        let common = self.common_shift(noise, z, &margin);
        let all = self.all.totals();
        let change = |(name, (measure, pair)): (&Arc<str>, (Measure, &Pair))| {
            let shift = Shift {
                value: pair.shift() - common.value,
                margin: margin(pair).hypot(common.margin),
            };
            let [before, after] = pair.totals();
            let share = (before / all[0]).max(after / all[1]);
            Change::new(measure, name.clone(), [before, after], shift, share)
        };
        let mut changes: Vec<_> = judged.into_iter().map(change).collect();
        if self.all.samples() >= LEAST_SAMPLES {
            let margin = (z * self.all.variance().sqrt())
                .hypot(2.0 * noise)
                .hypot(wait_noise);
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

    /// The shift that needs the least explaining: each path that departs from it costs as much as a
    /// machine that was off by all of `noise`.
    fn common_shift(&self, noise: f64, z: f64, margin: &dyn Fn(&Pair) -> f64) -> Shift {
        let (mut groups, mut small) = (Vec::new(), BTreeMap::<_, Pair>::new());
        for (path, pair) in self.paths() {
            match pair.samples() >= 4.0 * LEAST_SAMPLES {
                true => groups.push(*pair),
                false => small.entry(path.first()).or_default().add(pair),
            }
        }
        groups.extend(small.into_values().filter(|it| it.samples() > 0.0));
        groups.sort_by(|a, b| b.samples().total_cmp(&a.samples()));
        let shifts: Vec<_> = groups
            .iter()
            .map(|it| Shift {
                value: it.shift(),
                margin: margin(it),
            })
            .collect();
        let departure =
            |shift: &Shift, common: f64| ((shift.value - common) / shift.margin).powi(2);
        let cost = |common: f64| {
            let paths = shifts.iter().map(|it| departure(it, common).min(1.0));
            paths.sum::<f64>() + (common / noise).powi(2)
        };
        let candidates = shifts
            .iter()
            .take(MAX_CANDIDATES)
            .map(|it| it.value)
            .chain([0.0]);
        let costs = candidates.map(|common| (cost(common), common));
        let best = costs
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(0.0, |it| it.1);

        let mut unchanged = Pair::default();
        let agreeing = groups
            .iter()
            .zip(&shifts)
            .filter(|(_, it)| departure(it, best) < 1.0);
        agreeing.for_each(|(pair, _)| unchanged.add(pair));
        match z * unchanged.variance().sqrt() {
            margin if margin < noise => Shift {
                value: unchanged.shift(),
                margin,
            },
            _ => Shift {
                value: 0.0,
                margin: noise,
            },
        }
    }
}
