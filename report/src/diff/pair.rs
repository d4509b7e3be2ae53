//! Sampled time before and after, and how certain it is.

/// A run is cut into this many parts, to see which functions run at the same times.
pub(super) const SLICES: usize = 8;

/// Time in one recording, for one unit of work.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub slices: [f64; SLICES],
    /// The variance of the total if each sample fell by chance.
    pub variance: f64,
    /// The same for only the first of the samples that follow each other on one path.
    pub entry_variance: f64,
    /// The blocked time that no timer or device ended, but another thread.
    pub on_others: f64,
}

impl Amount {
    fn total(&self) -> f64 {
        self.slices.iter().sum()
    }

    /// Samples come at a steady beat, so in a long call chance decides only about its two ends.
    /// A tenth remains for calls that differ in their work.
    fn sampling_variance(&self) -> f64 {
        self.variance
            .min(2.0 * self.entry_variance + self.variance / 10.0)
    }
}

/// Before and after.
#[derive(Clone, Copy, Default)]
pub(super) struct Pair(pub [Amount; 2]);

impl Pair {
    pub fn add(&mut self, other: &Self) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            own.variance += other.variance;
            own.entry_variance += other.entry_variance;
            own.on_others += other.on_others;
            own.slices
                .iter_mut()
                .zip(other.slices)
                .for_each(|(own, more)| *own += more);
        }
    }

    pub fn totals(&self) -> [f64; 2] {
        self.0.each_ref().map(Amount::total)
    }

    /// The variance of `shift`, if nothing changed.
    pub fn variance(&self) -> f64 {
        self.relative(Amount::sampling_variance)
    }

    fn relative(&self, variance: fn(&Amount) -> f64) -> f64 {
        let [before, after] = self.totals();
        match before + after > 0.0 {
            true => self.0.iter().map(variance).sum::<f64>() / ((before + after) / 2.0).powi(2),
            false => f64::INFINITY,
        }
    }

    /// How many samples of equal weight would be as certain.
    pub fn samples(&self) -> f64 {
        4.0 / self.relative(|it| it.variance)
    }

    pub fn shift(&self) -> f64 {
        let [before, after] = self.totals();
        let half_a_sample = (before + after) / self.samples() / 2.0;
        ((after + half_a_sample) / (before + half_a_sample)).ln()
    }

    /// The share of its time that depends on how soon other threads get a CPU.
    pub fn exposure(&self) -> f64 {
        let shares = self.0.iter().map(|it| it.on_others / it.total().max(1.0));
        shares.fold(0.0, f64::max)
    }

    /// From 0 if it runs whenever `all` does, towards 1 if it has a short phase of its own.
    pub fn apartness(&self, all: &Self) -> f64 {
        let sides = self
            .0
            .iter()
            .zip(&all.0)
            .filter(|(own, _)| own.total() > 0.0);
        let distances = sides.map(|(own, all)| {
            let slices = own.slices.iter().zip(all.slices);
            slices
                .map(|(a, b)| (a / own.total() - b / all.total()).abs())
                .sum::<f64>()
                / 2.0
        });
        distances.fold(0.0, f64::max)
    }
}
