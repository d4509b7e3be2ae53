//! Compares the times of the runs on two sides, measure by measure.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::estimate::{Amount, Estimate, Noise, Series, mean};
use super::functions::{Profile, Tally};
use super::roles::ProcessRole;
use super::{Basis, Change, Measure, Run, Verdict};
use crate::Weight;
use crate::functions::Labels;

/// With fewer samples in all runs together, a function is not judged.
const MIN_SAMPLES: f64 = 50.0;
/// Waits and wall time are measured exactly, and are judged once they add up to this.
const MIN_TIMED_NS: f64 = 50e6;
/// Less memory than this is not judged.
const MIN_BYTES: f64 = 256.0 * 1024.0;
/// The chance of a false alarm for the CPU time, and for the wall time, which mostly repeats it.
const FALSE_ALARMS: f64 = 0.01;
const FALSE_WALL_ALARMS: f64 = 0.001;
/// A wait is named if it grew by at least this part of what the wall time did.
const MIN_CAUSE: f64 = 0.2;
const MAX_CAUSES: usize = 3;

/// The runs before and after, at least one of each, which all can be measured in `basis`.
pub(super) struct Comparison<'a> {
    sides: [Vec<&'a Run>; 2],
    basis: Basis,
    weight: &'a Weight,
    noise: Noise,
}

/// A key says what a time was spent on, in terms that hold across recordings.
type Key = (ProcessRole, Arc<str>, Measure);

/// The tallies of one thing, with one for each run of each side.
type Tallies = [Vec<Tally>; 2];

impl<'a> Comparison<'a> {
    pub fn new(sides: [Vec<&'a Run>; 2], basis: Basis, noise_percent: f64) -> Self {
        let [before, after] = (sides.each_ref()).map(|runs| mean(runs.iter().map(|it| it.load())));
        let weight = &sides[0][0].filter.weight;
        Self {
            weight,
            sides,
            basis,
            noise: Noise {
                between_runs: noise_percent / 100.0,
                added_load: if weight.is_time() {
                    after - before
                } else {
                    0.0
                },
                false_alarms: FALSE_ALARMS,
            },
        }
    }

    /// Takes one amount from each run, for one unit of work. `amount` is given the run's side and
    /// index too.
    pub fn series(&self, amount: impl Fn(&Run, usize, usize) -> Amount) -> Series {
        Series([0, 1].map(|side| {
            let per_unit = |(index, run): (usize, &&Run)| {
                amount(run, side, index).per(run.units(self.basis).unwrap_or(1.0))
            };
            self.sides[side].iter().enumerate().map(per_unit).collect()
        }))
    }

    /// All the time in stacks.
    pub fn everything(&self) -> Series {
        self.series(|run, _, _| Amount {
            unknown_ns: run.lost_ns,
            ..run.functions.all.amount
        })
    }

    fn runs(&self) -> impl Iterator<Item = &'a Run> {
        self.sides.iter().flatten().copied()
    }

    fn is_enough<'t>(&self, tallies: impl Iterator<Item = &'t Tally>) -> bool {
        let mut all = Tally::default();
        tallies.for_each(|it| all.add(it));
        match self.weight {
            Weight::Cpu => all.count >= MIN_SAMPLES,
            Weight::OffCpu => all.count >= MIN_SAMPLES || all.amount.ns >= MIN_TIMED_NS,
            Weight::Event(_) => all.amount.ns >= MIN_SAMPLES,
            Weight::Growth(_) | Weight::Heap(_) => all.amount.ns >= MIN_BYTES,
        }
    }

    pub fn functions(&self) -> Vec<Change> {
        // A program that holds no memory or has no events is no reason to record it for longer.
        if self.weight.is_time() && !self.is_enough(self.runs().map(|it| &it.functions.all)) {
            return Vec::new();
        }
        let (whole, joined) = (self.everything(), self.join(|it| &it.functions));
        let estimate = self.noise.estimate(&whole, 1.0);
        let share = self
            .is_enough(self.runs().map(|it| &it.functions.all))
            .into();
        let everything = Change::new(Measure::Everything, "everything".into(), estimate, share);
        let (mut changes, has_roles) = (vec![everything], has_several_roles(&joined));
        for (key, tallies) in &joined {
            let is_same_as_self = key.2 == Measure::FunctionTotal
                && (joined.get(&(key.0.clone(), key.1.clone(), Measure::FunctionSelf)))
                    .is_some_and(|own| counts(own).eq(counts(tallies)));
            if is_same_as_self || !self.is_enough(tallies.iter().flatten()) {
                continue;
            }
            let part = self.series(|run, side, index| Amount {
                unknown_ns: run.unknown_ns(),
                ..tallies[side][index].amount
            });
            let [before, after] = part.typical();
            let share = f64::max(before / estimate.before, after / estimate.after);
            let estimate = match self.weight.is_time() {
                true => self.noise.estimate_part(&part, &whole, share),
                false => self.noise.estimate(&part, share),
            };
            changes.push(change_of(key, has_roles, estimate, share));
        }
        changes
    }

    /// Returns `None` if the basis is a second, where wall time says nothing.
    pub fn wall(&self) -> Option<Change> {
        let total_ns: f64 = self.runs().map(|it| it.wall(self.basis).ns).sum();
        let series = self.series(|run, _, _| run.wall(self.basis));
        let is_known = series.0.iter().flatten().all(|it| it.ns > 0.0);
        (self.basis != Basis::Second && is_known && total_ns >= MIN_TIMED_NS).then(|| {
            let noise = Noise {
                false_alarms: FALSE_WALL_ALARMS,
                ..self.noise
            };
            let estimate = noise.estimate(&series, 1.0);
            Change::new(Measure::Wall, "wall time".into(), estimate, 1.0)
        })
    }

    /// The waits that best explain why `wall` is slower, if more CPU time does not.
    pub fn waits_behind(&self, wall: &Change) -> Vec<Change> {
        let (before, after) = (wall.before_ns as f64, wall.after_ns as f64);
        let [cpu_before, cpu_after] = match *self.weight == Weight::OffCpu {
            true => [0.0; 2],
            false => self.everything().typical(),
        };
        let unexplained = (after - before) - (cpu_after - cpu_before);
        if wall.verdict != Verdict::Slower || unexplained < MIN_CAUSE * (after - before) {
            return Vec::new();
        }
        let joined = self.join(|it| &it.waits);
        let (mut causes, has_roles) = (Vec::new(), has_several_roles(&joined));
        for (key, tallies) in &joined {
            let series = self.series(|_, side, index| tallies[side][index].amount);
            let estimate = self.noise.estimate(&series, 1.0);
            // A parent waits for its child, which is no cause. Nor is an idle thread's wait, which
            // grows in proportion to the run.
            let own = tallies[1]
                .iter()
                .map(|it| 2.0 * it.on_own_threads_ns - it.amount.ns);
            let excess = estimate.after - estimate.before * after / before.max(1.0);
            if estimate.change >= MIN_CAUSE * (after - before) {
                let change = change_of(key, has_roles, estimate, 1.0);
                causes.push((own.sum::<f64>() > 0.0, excess, change));
            }
        }
        causes.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
        causes.into_iter().take(MAX_CAUSES).map(|it| it.2).collect()
    }

    /// Only what all runs have is compared. What is new shows in the functions.
    pub fn timings(&self) -> Vec<Change> {
        let mut shared = Vec::new();
        let mut longest = BTreeMap::new();
        for key in self.sides[0][0].timings.by_name.keys() {
            let of_side = |runs: &Vec<&'a Run>| -> Option<Vec<_>> {
                runs.iter().map(|it| it.timings.by_name.get(key)).collect()
            };
            if let [Some(before), Some(after)] = self.sides.each_ref().map(of_side) {
                let totals = before.iter().chain(&after).map(|it| it.total_ns);
                let total_ns = totals.fold(1, u64::max);
                let longest = longest.entry(key.0).or_insert(0);
                *longest = total_ns.max(*longest);
                let medians = [before, after].map(|all| all.iter().map(|it| it.median).collect());
                shared.push((key, Series(medians), total_ns));
            }
        }
        let change = |((measure, name), series, total_ns): (&(Measure, Arc<str>), Series, u64)| {
            let share = total_ns as f64 / longest[measure] as f64;
            let estimate = self.noise.estimate(&series, share);
            Change::new(*measure, name.clone(), estimate, share)
        };
        shared.into_iter().map(change).collect()
    }

    /// Puts together the tallies that are of the same thing. A run that lacks one has it empty.
    fn join(&self, profile: fn(&Run) -> &Profile) -> BTreeMap<Key, Tallies> {
        let [before, after] = self.sides.each_ref().map(|runs| {
            let profiles = runs.iter().flat_map(|it| [&it.functions, &it.waits]);
            let keys = profiles.flat_map(|it| it.tallies.keys());
            BTreeSet::from_iter(keys.filter_map(|(role, ..)| role.name.as_ref()))
        });
        let (programs, mut joined) = (&before & &after, BTreeMap::new());
        let empty = || (self.sides.each_ref()).map(|runs| vec![Tally::default(); runs.len()]);
        let mut labels = BTreeMap::<_, Labels>::new();
        for (side, runs) in self.sides.iter().enumerate() {
            for run in runs {
                let keys = Vec::from_iter(profile(run).tallies.keys());
                for of_role in keys.chunk_by(|a, b| a.0 == b.0) {
                    let labels = labels.entry(of_role[0].0.among(&programs)).or_default();
                    labels.add_run(side, of_role.iter().map(|it| &it.1));
                }
            }
        }
        for (side, runs) in self.sides.iter().enumerate() {
            for (index, run) in runs.iter().enumerate() {
                for ((role, function, measure), tally) in &profile(run).tallies {
                    let role = role.among(&programs);
                    let key = (role.clone(), labels[&role].label(function), *measure);
                    joined.entry(key).or_insert_with(empty)[side][index].add(tally);
                }
            }
        }
        joined
    }
}

fn counts(tallies: &Tallies) -> impl Iterator<Item = f64> {
    tallies.iter().flatten().map(|it| it.count)
}

fn has_several_roles(joined: &BTreeMap<Key, Tallies>) -> bool {
    joined.keys().next().map(|it| &it.0) != joined.keys().next_back().map(|it| &it.0)
}

fn change_of(key: &Key, has_roles: bool, estimate: Estimate, share: f64) -> Change {
    let (role, name, measure) = key;
    Change {
        process: has_roles.then(|| role.clone()),
        ..Change::new(*measure, name.clone(), estimate, share)
    }
}
