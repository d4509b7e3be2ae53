//! Finds the stretches of a stack that repeat.

/// Bounds the work for each frame. A recursion with more frames in one round is not collapsed.
const MAX_PERIOD: usize = 64;
const MIN_ROUNDS: usize = 3;
/// Fewer frames than this are quicker read than explained.
const MIN_HIDDEN: usize = 4;

/// A stretch of `period` frames from `start`, which occurs `rounds` times in a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Repetition {
    pub start: usize,
    pub period: usize,
    pub rounds: usize,
}

impl Repetition {
    pub fn len(self) -> usize {
        self.period * self.rounds
    }
}

/// Covers `frames` in order. A frame that is no part of a recursion is a run of its own.
pub(super) fn runs<T: PartialEq>(frames: &[T]) -> impl Iterator<Item = Repetition> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let rest = frames.get(start..).filter(|rest| !rest.is_empty())?;
        let run_of = |period| {
            let pairs = rest.iter().zip(&rest[period..]);
            let repeated = pairs.take_while(|(inner, outer)| inner == outer).count();
            Repetition {
                start,
                period,
                rounds: 1 + repeated / period,
            }
        };
        // No scan goes much further than the run that wins, which keeps the whole linear.
        let longest = (1..=MAX_PERIOD.min(rest.len() / MIN_ROUNDS))
            .map(run_of)
            .filter(|run| run.rounds >= MIN_ROUNDS && run.len() - run.period >= MIN_HIDDEN)
            .rev()
            .max_by_key(|run| run.len());
        let run = longest.unwrap_or(Repetition {
            start,
            period: 1,
            rounds: 1,
        });
        start += run.len();
        Some(run)
    })
}
