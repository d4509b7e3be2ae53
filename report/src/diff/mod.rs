//! What got slower or faster between two sets of recordings.
//!
//! Each recording is reduced to a [`Run`]. Then each time is judged by how much it varies among
//! the runs of one side, or by an assumed noise if there is only one pair. docs/guide/diff.md has
//! the reasoning.

mod change;
mod compare;
mod ending;
mod estimate;
mod functions;
mod roles;
mod run;
mod schedule;
mod selection;
mod timings;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use self::change::percent;
pub use self::change::{Basis, Change, Measure, Side, Verdict};
use self::compare::Comparison;
use self::ending::Status;
use self::estimate::Amount;
pub use self::roles::ProcessRole;
pub use self::run::Run;
pub use self::selection::FailedRun;
use self::selection::select;
use crate::{Filter, Scope, Weight};

/// How much longer unchanged code may take in one run than in another. Code that waits for memory
/// comes close to this on a shared machine.
pub const DEFAULT_NOISE_PERCENT: f64 = 60.0;
/// The same for memory and for counts of events, which do not depend on the machine's speed.
const COUNT_NOISE_PERCENT: f64 = 10.0;
/// Keeps the output short. Of the changes within the noise, only so many of the largest are listed.
const MAX_UNCLEAR: usize = 100;

/// The result of a comparison. It serialises to the output of `tracyd diff --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diff {
    pub filter: Filter,
    pub basis: Basis,
    /// All the weight in stacks, for one unit of the basis. Every `_ns` is in the unit of the filter's weight.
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
    /// The zones that lack some calls in any run. Only their single calls are compared.
    pub calls_missing: BTreeSet<Arc<str>>,
    /// The units of work of each run on each side, or `None` for a run that was not compared.
    #[serde(skip)]
    pub(crate) units: [Vec<Option<f64>>; 2],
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

impl Diff {
    /// The noise to assume for a weight, unless the user knows better.
    pub fn default_noise_percent(weight: &Weight) -> f64 {
        let is_timed = |name: &str| name.contains("cycles") || name.contains("-clock");
        match weight {
            Weight::Cpu | Weight::OffCpu => DEFAULT_NOISE_PERCENT,
            Weight::Event(name) if is_timed(name) => DEFAULT_NOISE_PERCENT,
            _ => COUNT_NOISE_PERCENT,
        }
    }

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
        let filter = all().next().map(|it| it.filter.clone()).unwrap_or_default();
        let is_held = filter.weight.is_held();
        let unit = [Basis::Zone, Basis::Frame]
            .into_iter()
            .find(|it| !is_held && has_all(it));
        let (sides, failed_runs) = select([before, after], unit.is_some(), noise_percent);
        let is_whole = sides
            .iter()
            .flatten()
            .all(|it| it.units(Basis::Run).is_some());
        let mut diff = Self {
            filter,
            basis: unit.unwrap_or(if is_whole || is_held {
                Basis::Run
            } else {
                Basis::Second
            }),
            before_ns: 0,
            after_ns: 0,
            before: Runs::of(&sides[0]),
            after: Runs::of(&sides[1]),
            common_percent: 0.0,
            changes: Vec::new(),
            waits: Vec::new(),
            failed_runs,
            calls_missing: (sides.iter().flatten())
                .flat_map(|it| it.timings.calls_missing.iter().cloned())
                .collect(),
            units: Default::default(),
        };
        diff.units = [0, 1].map(|side| {
            let is_compared = |run: &&Run| sides[side].iter().any(|it| std::ptr::eq(*it, *run));
            let runs = [before, after][side].iter();
            runs.map(|run| Some(run).filter(is_compared)?.units(diff.basis))
                .collect()
        });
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

        // The time within a zone that lacks calls is too low, unless it is taken for each call.
        let lacks_calls = |zone: &str| self.calls_missing.contains(zone);
        let is_too_low =
            self.basis != Basis::Zone && self.filter.zone.as_deref().is_some_and(lacks_calls);
        let mut changes = if is_too_low {
            Vec::new()
        } else {
            comparison.functions()
        };
        let is_unchanged =
            |it: &&Change| it.measure == Measure::FunctionSelf && it.verdict == Verdict::Unclear;
        let unchanged = || changes.iter().filter(is_unchanged);
        let before: f64 = unchanged().map(|it| it.before_ns as f64).sum();
        let after: f64 = unchanged().map(|it| it.after_ns as f64).sum();
        self.common_percent = percent(after - before, before);

        if let Some(wall) = comparison.wall().filter(|_| self.filter.weight.is_time()) {
            let delays = typical(&|it| -it.wall(self.basis).delay_ns);
            let sides = [
                (&mut self.before, wall.before_ns),
                (&mut self.after, wall.after_ns),
            ];
            for ((runs, own_ns), delay_ns) in sides.into_iter().zip(delays) {
                (runs.wall_ns, runs.delay_ns) = (own_ns.saturating_add(delay_ns), delay_ns);
            }
            if !is_too_low {
                self.waits = comparison.waits_behind(&wall);
            }
            changes.push(wall);
        }
        if self.filter.weight == Weight::Cpu {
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
