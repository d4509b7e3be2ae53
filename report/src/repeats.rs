//! Weighs samples by time for the readers that can only count them.

/// Bounds the copies of one sample, since a file may claim any period. A real rate falls by less.
/// Past it, the sample weighs less than it should.
const MAX_COPIES: u64 = 1024;

/// Turns times into numbers of samples that each stand for one unit. What is left of one time goes
/// to the next, so the sum of all stays within half a unit.
pub struct SampleRepeats {
    unit_ns: u64,
    carried_ns: u64,
}

impl SampleRepeats {
    pub fn new(unit_ns: u64) -> Self {
        Self {
            unit_ns: unit_ns.max(1),
            carried_ns: unit_ns / 2,
        }
    }

    /// How often to repeat a sample that stands for `period_ns`. It may be never.
    pub fn copies(&mut self, period_ns: u64) -> u64 {
        self.units(period_ns).min(MAX_COPIES)
    }

    /// Works like [`copies`](Self::copies) without a limit, for a caller that has bounded the sum
    /// of all times.
    pub(crate) fn units(&mut self, ns: u64) -> u64 {
        let ns = ns.saturating_add(self.carried_ns);
        self.carried_ns = ns % self.unit_ns;
        ns / self.unit_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fractions_are_carried_and_copies_are_bounded() {
        let mut repeats = SampleRepeats::new(100);
        let copies = [100, 400, 150, 150, 30, 30, 40, u64::MAX].map(|ns| repeats.copies(ns));
        assert_eq!(copies, [1, 4, 2, 1, 0, 1, 0, MAX_COPIES]);
    }
}
