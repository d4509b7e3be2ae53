//! Sets aside the runs that failed.

use serde::Serialize;

use super::{Basis, Run, Side};

const OVERDUE: &str = "the program was still running long after the runs before had exited";

/// A run that failed, or that ended in a way that those of the other side did not.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FailedRun {
    pub side: Side,
    /// The name that the recording was added under.
    pub recording: String,
    /// A phrase such as `game crashed: stack overflow (SIGSEGV)`.
    pub reason: String,
}

/// The runs that can be compared, and those that failed. A run that failed did only a part of its
/// work, which matters unless the work `is_counted` in zones or frames.
pub(super) fn select(
    sides: [&[Run]; 2],
    is_counted: bool,
    noise_percent: f64,
) -> ([Vec<&Run>; 2], Vec<FailedRun>) {
    let endings = sides.map(|runs| Vec::from_iter(runs.iter().map(|it| &it.ending)));
    // A program that hangs has no exit to compare, so it is judged by when it should have had one.
    let lengths = (sides[0].iter()).map(|it| it.units(Basis::Run).map(|_| it.covered.length()));
    let longest = lengths
        .collect::<Option<Vec<_>>>()
        .and_then(|it| it.into_iter().max());
    let limit_ns = longest.map(|ns| ns as f64 * (1.0 + noise_percent / 100.0));
    let is_overdue = |run: &Run| {
        let own_ns = run.covered.length() as f64 * (1.0 - run.load());
        !is_counted && run.ending.main.is_none() && limit_ns.is_some_and(|it| own_ns > it)
    };
    let mut failed_runs = Vec::new();
    let kept = [Side::Before, Side::After].map(|side| {
        let is_comparable = |run: &&Run| {
            let (reason, is_cut_short) = match run.ending.failure(side, &endings) {
                Some(exit) => (exit.text.clone(), exit.time <= run.covered.end),
                None if is_overdue(run) => (OVERDUE.into(), true),
                None => return true,
            };
            failed_runs.push(FailedRun {
                side,
                recording: run.name.clone(),
                reason,
            });
            is_counted || !is_cut_short
        };
        sides[side as usize].iter().filter(is_comparable).collect()
    });
    (kept, failed_runs)
}
