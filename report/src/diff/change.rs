//! One compared time, and the terms in which it is stated.

use std::sync::Arc;

use serde::Serialize;

use super::estimate::Estimate;
use super::roles::ProcessRole;

/// A change of less than this part of all the time is never flagged.
const MIN_IMPACT: f64 = 0.01;

/// A time that is new counts as having grown by this factor, since JSON has no infinity.
const MAX_GROWTH: f64 = 1000.0;

/// The recordings from before the change, or those from after it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Before,
    After,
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

impl Basis {
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Zone => "zone",
            Self::Frame => "frame",
            Self::Run => "run",
            Self::Second => "second",
        }
    }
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
    pub(super) weight: f64,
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
    pub(super) fn new(measure: Measure, name: Arc<str>, estimate: Estimate, share: f64) -> Self {
        let Estimate { before, after, .. } = estimate;
        let relative = estimate.change.abs() / before.max(after).max(1.0);
        let verdict = match estimate.change > 0.0 {
            _ if !estimate.is_beyond_noise() || share * relative < MIN_IMPACT => Verdict::Unclear,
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

/// Returns a percentage with two decimals.
pub(super) fn percent(part: f64, whole: f64) -> f64 {
    (part / whole.max(1.0) * 1e4).round() / 100.0
}
