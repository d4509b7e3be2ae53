//! What got slower or faster between two recordings.
//!
//! Two runs of one program differ by more than the chance of sampling, since the machine itself is
//! faster at some times than at others. So functions are judged against those that did not change,
//! and zones without the time that they waited for a CPU. docs/report.md has the reasoning.

mod functions;
mod machine;
mod pair;
mod timings;

use std::sync::Arc;

use serde::Serialize;

use self::functions::Paths;
use self::timings::Timings;
use crate::{Filter, Scope};

/// How much a shared machine's speed differs between runs, unless the user knows better.
pub const DEFAULT_NOISE_PERCENT: f64 = 15.0;
/// The chance that sampling alone makes anything in an unchanged program look slower.
const FALSE_ALARMS: f64 = 0.005;
/// A change of less than this part of all the time is never flagged.
const LEAST_IMPACT: f64 = 0.01;
/// The most changes within the noise that are listed.
const MAX_UNCLEAR: usize = 100;

/// Serialises to the output of `tracyd diff --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diff {
    pub filter: Filter,
    pub basis: Basis,
    /// All the time in stacks, for one unit of the basis.
    pub before_ns: u64,
    pub after_ns: u64,
    /// How much the functions that did not change on their own moved together.
    pub common_percent: f64,
    /// The slower, then the faster, then the unclear.
    pub changes: Vec<Change>,
}

/// The unit of work that the times of functions are divided by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Zone,
    Frame,
    Run,
    Second,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub measure: Measure,
    pub name: Arc<str>,
    /// For zones and frames, the median.
    pub before_ns: u64,
    pub after_ns: u64,
    /// Without the part that `common_percent` explains.
    pub change_percent: f64,
    /// The largest change that noise could explain.
    pub noise_percent: f64,
    pub verdict: Verdict,
    /// The time at stake, by which changes are sorted.
    #[serde(skip)]
    weight: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Everything,
    FunctionSelf,
    FunctionTotal,
    Zone,
    GpuZone,
    Frame,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Slower,
    Faster,
    Unclear,
}

/// The logarithm of a ratio, and how far noise could move it.
#[derive(Clone, Copy)]
struct Shift {
    value: f64,
    margin: f64,
}

impl Change {
    /// `share` is its part of all the time before or after, whichever is more.
    fn new(
        measure: Measure,
        name: Arc<str>,
        [before, after]: [f64; 2],
        shift: Shift,
        share: f64,
    ) -> Self {
        let impact = share * -(-shift.value.abs()).exp_m1();
        let verdict = match shift.value > 0.0 {
            _ if shift.value.abs() <= shift.margin || impact < LEAST_IMPACT => Verdict::Unclear,
            true => Verdict::Slower,
            false => Verdict::Faster,
        };
        Self {
            measure,
            name,
            before_ns: before.round() as u64,
            after_ns: after.round() as u64,
            change_percent: percent(shift.value),
            noise_percent: percent(shift.margin),
            verdict,
            weight: if verdict == Verdict::Unclear {
                share
            } else {
                shift.value.abs() * share.sqrt()
            },
        }
    }
}

impl Diff {
    /// `noise_percent` is how much the machine's speed may differ between the two runs.
    pub fn between(before: &Scope, after: &Scope, noise_percent: f64) -> Self {
        let noise = (noise_percent / 100.0).ln_1p().max(f64::EPSILON);
        let [before, after] = &[before, after].map(Scope::where_all_is_held);
        let timings = [before, after].map(Timings::of);
        let [first, second] = &timings;
        let has_both = |amount: fn(&Timings) -> u64| amount(first) > 0 && amount(second) > 0;
        let (basis, units) = if has_both(|it| it.chosen_zones) {
            (
                Basis::Zone,
                [first, second].map(|it| it.chosen_zones as f64),
            )
        } else if has_both(|it| it.main_frames) {
            (
                Basis::Frame,
                [first, second].map(|it| it.main_frames as f64),
            )
        } else if first.ran_to_exit && second.ran_to_exit {
            (Basis::Run, [1.0; 2])
        } else {
            (
                Basis::Second,
                [before, after].map(|it| it.covered().length().max(1) as f64 / 1e9),
            )
        };
        let contention = first.contention.max(second.contention);
        let paths = Paths::of([before, after], units);
        let (common, mut changes) = paths.compare(noise, contention);
        if !before.filter.off_cpu {
            changes.extend(timings::compare(&timings, common, noise, contention));
        }

        changes.sort_by(|a, b| {
            a.verdict
                .cmp(&b.verdict)
                .then(b.weight.total_cmp(&a.weight))
        });
        changes
            .truncate(changes.partition_point(|it| it.verdict != Verdict::Unclear) + MAX_UNCLEAR);
        let [before_ns, after_ns] = paths.totals().map(|ns| ns.round() as u64);
        Self {
            filter: before.filter.clone(),
            basis,
            before_ns,
            after_ns,
            common_percent: percent(common.value),
            changes,
        }
    }

    /// What got slower beyond the noise, and by more than `percent`.
    pub fn regressions(&self, percent: f64) -> impl Iterator<Item = &Change> {
        (self.changes.iter())
            .filter(move |it| it.verdict == Verdict::Slower && it.change_percent > percent)
    }
}

fn percent(shift: f64) -> f64 {
    (shift.exp_m1() * 1e4).round() / 100.0
}

/// How many standard deviations none of so many tests passes by chance. This follows the normal
/// quantile to within 0.15 for up to a million tests.
fn deviations(tests: usize) -> f64 {
    (2.0 * (tests.max(1) as f64 / FALSE_ALARMS).ln()).sqrt() - 0.6
}
