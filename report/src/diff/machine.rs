//! Tells the machine's change of speed from the program's.
//!
//! A recording does not say how fast its machine was. But a change to a program is local, and a
//! change of speed moves all call paths at once.

use std::collections::{BTreeMap, BTreeSet};

use super::pair::Pair;
use super::{DEFAULT_NOISE_PERCENT, Shift};

/// The most call paths whose change is tried as the common one.
const MAX_CANDIDATES: usize = 200;
/// The most of the machine's noise that treats two functions differently even at the same time.
const UNEVEN_PART: f64 = 1.0 / 3.0;
/// What has this share of the samples is as good as the whole program.
const NEARLY_ALL: f64 = 0.9;
/// Any change of speed is likelier than this many separate changes to the program of one size.
const MAX_SURPRISE: f64 = 1.5;
/// The standard deviation of a normal distribution, over its median deviation.
const DEVIATION_PER_MEDIAN: f64 = 1.48;

/// A call path's functions, and its time.
pub(super) type Witness<'a> = (&'a [usize], Pair);

pub(super) struct Machine {
    /// What the unchanged paths have in common.
    pub shift: Shift,
    /// How far one of them may depart from that.
    pub uneven: f64,
}

impl Machine {
    /// `witnesses` come with the most sampled first. `margin` is a path's, given `uneven`.
    pub fn estimate(
        witnesses: &[Witness],
        noise: f64,
        z: f64,
        margin: &dyn Fn(&Pair, f64) -> f64,
    ) -> Self {
        let least_uneven = UNEVEN_PART * noise.min((DEFAULT_NOISE_PERCENT / 100.0).ln_1p());
        let shift_of = |(_, pair): &Witness| Shift {
            value: pair.shift(),
            margin: margin(pair, least_uneven),
        };
        let shifts = Vec::from_iter(witnesses.iter().map(shift_of));
        let best = simplest_explanation(witnesses, &shifts, noise);

        let mut unchanged = Pair::default();
        for ((_, pair), shift) in witnesses.iter().zip(&shifts) {
            if departure(shift, best) < 1.0 {
                unchanged.add(pair);
            }
        }
        let (value, margin) = match z * unchanged.variance().sqrt() {
            margin if margin < noise => (unchanged.shift(), margin),
            _ => (0.0, noise),
        };
        let most_uneven = UNEVEN_PART * noise.max(value.abs());
        Self {
            shift: Shift { value, margin },
            uneven: (z * scatter(witnesses, value)).clamp(least_uneven, most_uneven),
        }
    }
}

/// From 0 for a path that moved by `common`, to 1 for one that cannot have.
fn departure(shift: &Shift, common: f64) -> f64 {
    ((shift.value - common) / shift.margin).powi(2).min(1.0)
}

/// The common shift that leaves the fewest changes to the program. Each path that departs from it
/// is one, except that one function may account for all the paths through it.
fn simplest_explanation(witnesses: &[Witness], shifts: &[Shift], noise: f64) -> f64 {
    let most = NEARLY_ALL * witnesses.iter().map(|it| it.1.samples()).sum::<f64>();
    let mut functions = BTreeMap::<usize, (Pair, Vec<usize>)>::new();
    for (index, (path, pair)) in witnesses.iter().enumerate() {
        for &function in BTreeSet::from_iter(*path) {
            let (total, members) = functions.entry(function).or_default();
            total.add(pair);
            members.push(index);
        }
    }
    let suspect = |(total, members): (Pair, Vec<usize>)| {
        let left = members
            .iter()
            .map(|&it| departure(&shifts[it], total.shift()));
        (1.0 + left.sum::<f64>(), members)
    };
    let suspects = functions.into_values().filter(|it| it.0.samples() < most);
    let suspects = Vec::from_iter(suspects.map(suspect));

    // A shared machine is now and then far beyond its usual noise. It takes several paths to tell.
    let is_one_path = witnesses.first().is_some_and(|it| it.1.samples() >= most);
    let surprise = |common: f64| match (common / noise).powi(2) {
        square if is_one_path => square,
        square => (square.ln_1p() / 2.0).min(MAX_SURPRISE),
    };
    let cost = |common: f64| {
        let departures = Vec::from_iter(shifts.iter().map(|it| departure(it, common)));
        let savings = suspects
            .iter()
            .map(|(cost, members)| members.iter().map(|&it| departures[it]).sum::<f64>() - cost);
        departures.iter().sum::<f64>() - savings.fold(0.0, f64::max) + surprise(common)
    };
    let candidates = shifts.iter().take(MAX_CANDIDATES).map(|it| it.value);
    let costs = candidates.chain([0.0]).map(|it| (cost(it), it));
    costs
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map_or(0.0, |it| it.1)
}

/// How far a typical path lies from `common`, beyond what sampling explains.
fn scatter(witnesses: &[Witness], common: f64) -> f64 {
    let excess = |pair: &Pair| ((pair.shift() - common).powi(2) - pair.variance()).max(0.0);
    let weigh = |(_, pair): &Witness| (excess(pair), pair.samples().sqrt());
    let mut excesses = Vec::from_iter(witnesses.iter().map(weigh));
    excesses.sort_by(|a, b| a.0.total_cmp(&b.0));
    // The farthest may be the change that is looked for.
    excesses.pop();
    let mut left = excesses.iter().map(|it| it.1).sum::<f64>() / 2.0;
    let median = excesses.iter().find(|(_, weight)| {
        left -= weight;
        left <= 0.0
    });
    median.map_or(0.0, |it| DEVIATION_PER_MEDIAN * it.0.sqrt())
}
