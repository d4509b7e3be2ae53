//! Tells the user once if the probes have had to thin out a good part of the samples.

/// The user is told from this many ticks on, if they are also this part of all.
const MIN_SKIPPED_TICKS: u64 = 500;
const MIN_SKIPPED_DIVISOR: u64 = 4;

/// Counts the ticks of the timers, and those that the probes have passed over.
#[derive(Default)]
pub struct ThinningCount {
    ticks: u64,
    skipped: u64,
    is_told: bool,
}

impl ThinningCount {
    /// Counts a sample that stands for `weight` ticks.
    pub fn add(&mut self, weight: u64) {
        self.ticks += weight;
        self.skipped += weight.saturating_sub(1);
    }

    pub fn take_remark(&mut self) -> Option<String> {
        let is_much = self.skipped >= MIN_SKIPPED_TICKS.max(self.ticks / MIN_SKIPPED_DIVISOR);
        (is_much && !std::mem::replace(&mut self.is_told, true)).then(|| {
            "tracyd is falling behind, so it drops wait stacks and keeps fewer samples until it \
             keeps up; times stay right. A lower -F avoids this"
                .into()
        })
    }
}
