//! What got slower or faster between two sets of recordings.
//!
//! Each recording is reduced to a [`Run`]. Then each time is judged by how much it varies among
//! the runs of one side, or by an assumed noise if there is only one pair. docs/diff.md has the
//! reasoning.

mod compare;
mod ending;
mod estimate;
mod functions;
mod roles;
mod run;
mod schedule;
mod selection;
mod timings;

use std::sync::Arc;

use serde::Serialize;

use self::compare::Comparison;
use self::ending::Status;
use self::estimate::{Amount, Estimate};
pub use self::roles::ProcessRole;
pub use self::run::Run;
pub use self::selection::FailedRun;
use self::selection::select;
use crate::{Filter, Scope};

/// How much longer unchanged code may take in one run than in another. Code that waits for memory
/// comes close to this on a shared machine.
pub const DEFAULT_NOISE_PERCENT: f64 = 60.0;
/// A change of less than this part of all the time is never flagged.
const LEAST_IMPACT: f64 = 0.01;
/// Keeps the output short. Of the changes within the noise, only so many of the largest are listed.
const MAX_UNCLEAR: usize = 100;
/// A time that is new counts as having grown by this factor, since JSON has no infinity.
const MAX_GROWTH: f64 = 1000.0;

/// The result of a comparison. It serialises to the output of `tracyd diff --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diff {
    pub filter: Filter,
    pub basis: Basis,
    /// All the time in stacks, for one unit of the basis.
    pub before_ns: u64,
    pub after_ns: u64,
    pub before: Runs,
    pub after: Runs,
    /// How much the functions that did not change on their own moved together.
    pub common_percent: f64,
    /// The slower come first, then the faster, and then the unclear.
    pub changes: Vec<Change>,
    /// If the wall time is slower, the waits that grew with it. The likeliest cause comes first.
    pub waits: Vec<Change>,
    pub failed_runs: Vec<FailedRun>,
}

/// The recordings from before the change, or those from after it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Before,
    After,
}

/// The runs of one side that were compared. The times are a typical run's, for one unit of work.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Runs {
    pub count: usize,
    /// How many runs had a program that ended, in a recording that does not say how.
    pub without_status: usize,
    /// All the wall time, and the part of it that was lost to waiting for a CPU.
    pub wall_ns: u64,
    pub delay_ns: u64,
    /// The time that has no stack.
    pub unknown_ns: u64,
    /// Whether that is most of the time of some run.
    pub is_mostly_unknown: bool,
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

/// One time, before and after. The percentages are of `before_ns`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub measure: Measure,
    pub name: Arc<str>,
    /// Functions and waits have this if there are several processes.
    pub process: Option<ProcessRole>,
    /// The time in a typical run. For zones and frames, it is that run's median.
    pub before_ns: u64,
    pub after_ns: u64,
    /// The change from `before_ns` to `after_ns`.
    pub measured_percent: f64,
    /// The same change, without any part that is put down to the machine's speed.
    pub change_percent: f64,
    /// The largest change in that direction that noise could explain.
    pub noise_percent: f64,
    pub verdict: Verdict,
    /// The time at stake, by which changes are sorted.
    #[serde(skip)]
    weight: f64,
}

/// The kind of time that a [`Change`] is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Everything,
    Wall,
    FunctionSelf,
    FunctionTotal,
    Wait,
    Zone,
    GpuZone,
    Frame,
}

/// Whether a [`Change`] is beyond its noise, and in which direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Slower,
    Faster,
    Unclear,
}

impl Change {
    /// `share` is its part of all the time before or after, whichever is more.
    fn new(measure: Measure, name: Arc<str>, estimate: Estimate, share: f64) -> Self {
        let Estimate { before, after, .. } = estimate;
        let relative = estimate.change.abs() / before.max(after).max(1.0);
        let verdict = match estimate.change > 0.0 {
            _ if !estimate.is_beyond_noise() || share * relative < LEAST_IMPACT => Verdict::Unclear,
            true => Verdict::Slower,
            false => Verdict::Faster,
        };
        let percent = |ns| percent(ns, before.max(after / MAX_GROWTH));
        Self {
            measure,
            name,
            process: None,
            before_ns: before.round() as u64,
            after_ns: after.round() as u64,
            measured_percent: percent(after - before),
            change_percent: percent(estimate.change),
            noise_percent: percent(estimate.margin),
            verdict,
            weight: match verdict {
                Verdict::Unclear => share,
                _ => relative * share.sqrt(),
            },
        }
    }
}

impl Diff {
    /// Compares one pair of recordings.
    pub fn between(before: &Scope, after: &Scope, noise_percent: f64) -> Self {
        let [before, after] = [("before", before), ("after", after)];
        let [before, after] = [before, after].map(|(name, scope)| [Run::read(name, scope)]);
        Self::of(&before, &after, noise_percent)
    }

    /// All runs must have been read with one filter. `noise_percent` is how much longer unchanged
    /// code may take in one run than in another.
    pub fn of(before: &[Run], after: &[Run], noise_percent: f64) -> Self {
        let all = || before.iter().chain(after);
        let has_all = |basis: &Basis| all().all(|it| it.units(*basis).is_some());
        let unit = [Basis::Zone, Basis::Frame].into_iter().find(has_all);
        let (sides, failed_runs) = select([before, after], unit.is_some(), noise_percent);
        let is_whole = sides
            .iter()
            .flatten()
            .all(|it| it.units(Basis::Run).is_some());
        let mut diff = Self {
            filter: all().next().map(|it| it.filter.clone()).unwrap_or_default(),
            basis: unit.unwrap_or(if is_whole { Basis::Run } else { Basis::Second }),
            before_ns: 0,
            after_ns: 0,
            before: Runs::of(&sides[0]),
            after: Runs::of(&sides[1]),
            common_percent: 0.0,
            changes: Vec::new(),
            waits: Vec::new(),
            failed_runs,
        };
        if sides.iter().all(|runs| !runs.is_empty()) {
            diff.compare(&Comparison::new(sides, diff.basis, noise_percent));
        }
        diff
    }

    fn compare(&mut self, comparison: &Comparison) {
        let typical = |ns: &dyn Fn(&Run) -> f64| {
            let series = comparison.series(|run, _, _| Amount {
                ns: ns(run),
                ..Amount::default()
            });
            series.typical().map(|ns| ns.round() as u64)
        };
        [self.before_ns, self.after_ns] = typical(&|it| it.functions.all.amount.ns);
        [self.before.unknown_ns, self.after.unknown_ns] = typical(&Run::unknown_ns);

        let mut changes = comparison.functions();
        let is_unchanged =
            |it: &&Change| it.measure == Measure::FunctionSelf && it.verdict == Verdict::Unclear;
        let unchanged = || changes.iter().filter(is_unchanged);
        let before: f64 = unchanged().map(|it| it.before_ns as f64).sum();
        let after: f64 = unchanged().map(|it| it.after_ns as f64).sum();
        self.common_percent = percent(after - before, before);

        if let Some(wall) = comparison.wall() {
            let delays = typical(&|it| -it.wall(self.basis).delay_ns);
            let sides = [
                (&mut self.before, wall.before_ns),
                (&mut self.after, wall.after_ns),
            ];
            for ((runs, own_ns), delay_ns) in sides.into_iter().zip(delays) {
                (runs.wall_ns, runs.delay_ns) = (own_ns.saturating_add(delay_ns), delay_ns);
            }
            self.waits = comparison.waits_behind(&wall);
            changes.push(wall);
        }
        if !self.filter.off_cpu {
            changes.extend(comparison.timings());
        }
        // A run that broke off may have left out its hardest frames.
        if self.has_failed_after() {
            changes.retain(|it| it.verdict != Verdict::Faster);
        }
        changes.sort_by(|a, b| (a.verdict.cmp(&b.verdict)).then(b.weight.total_cmp(&a.weight)));
        let flagged = changes.partition_point(|it| it.verdict != Verdict::Unclear);
        changes.truncate(flagged + MAX_UNCLEAR);
        self.changes = changes;
    }

    pub(crate) fn has_failed_after(&self) -> bool {
        self.failed_runs.iter().any(|it| it.side == Side::After)
    }

    /// What got slower beyond the noise, and by more than `percent`.
    pub fn regressions(&self, percent: f64) -> impl Iterator<Item = &Change> {
        (self.changes.iter())
            .filter(move |it| it.verdict == Verdict::Slower && it.change_percent > percent)
    }
}

impl Runs {
    fn of(runs: &[&Run]) -> Self {
        let statuses = runs.iter().map(|it| it.ending.status());
        Self {
            count: runs.len(),
            without_status: statuses.filter(|&it| it == Some(Status::Unknown)).count(),
            is_mostly_unknown: runs.iter().any(|it| it.is_mostly_unknown()),
            ..Self::default()
        }
    }
}

/// Returns a percentage with two decimals.
fn percent(part: f64, whole: f64) -> f64 {
    (part / whole.max(1.0) * 1e4).round() / 100.0
}
