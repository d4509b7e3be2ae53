//! Estimates how much a time changed between two sets of runs, and how much of that may be noise.

use std::ops::AddAssign;

/// A few runs may agree by luck. So their spread is pooled with an assumed one, which has this many
/// degrees of freedom, and whose standard deviation is this part of `--noise`.
const PRIOR_DEGREES: f64 = 2.0;
const PRIOR_PART: f64 = 1.0 / 15.0;
/// Tasks that compete for CPUs also compete for caches. This part of `--noise` is how much slower
/// code may run on a fully loaded machine than on an idle one.
const LOAD_PART: f64 = 0.5;
/// A small part of a program may well double in one run, as when its page faults get slow. So one
/// pair shows no change that is smaller than this part of `--noise`, of the whole program's time.
const WHOLE_PART: f64 = 1.0 / 6.0;
/// One run in this many counts as no slower than the next, since a disturbance only adds time.
const RUNS_PER_OUTLIER: usize = 5;

/// One time in one run, in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Amount {
    pub ns: f64,
    /// The variance of the measurement, as from the chance of sampling.
    pub variance: f64,
    /// A further variance to assume between runs, where there are too few to show theirs.
    pub assumed_variance: f64,
    /// The true time may be longer by this much, which was not attributed.
    pub unknown_ns: f64,
    /// How much waiting for a CPU may have added to it. It is negative where that may have
    /// shortened it, as it does a sleep until a deadline.
    pub delay_ns: f64,
}

impl Amount {
    /// Divides the amount among so many units of work.
    pub fn per(self, units: f64) -> Self {
        Self {
            ns: self.ns / units,
            variance: self.variance / units.powi(2),
            assumed_variance: self.assumed_variance / units.powi(2),
            unknown_ns: self.unknown_ns / units,
            delay_ns: self.delay_ns / units,
        }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.ns += other.ns;
        self.variance += other.variance;
        self.assumed_variance += other.assumed_variance;
        self.unknown_ns += other.unknown_ns;
        self.delay_ns += other.delay_ns;
    }
}

/// One time in each run before, and in each run after. Neither side is empty.
pub(super) struct Series(pub [Vec<Amount>; 2]);

impl Series {
    /// The time of a typical run on each side.
    pub fn typical(&self) -> [f64; 2] {
        self.summaries(|it| it.ns).map(|it| it.mean)
    }

    /// Whether there are enough runs to show how they vary.
    pub fn has_spread(&self) -> bool {
        self.degrees_of_freedom() > 0.0
    }

    fn degrees_of_freedom(&self) -> f64 {
        (self.0[0].len() + self.0[1].len()) as f64 - 2.0
    }

    fn summaries(&self, value: fn(&Amount) -> f64) -> [Summary; 2] {
        (self.0.each_ref()).map(|runs| Summary::winsorized(runs.iter().map(value).collect()))
    }

    fn means(&self, value: fn(&Amount) -> f64) -> [f64; 2] {
        self.0.each_ref().map(|runs| mean(runs.iter().map(value)))
    }

    /// The standard error of the difference of the sides' means, if runs have this variance.
    fn standard_error(&self, variance: f64) -> f64 {
        let weights = self.0.iter().map(|runs| 1.0 / runs.len() as f64);
        (variance * weights.sum::<f64>()).sqrt()
    }

    /// How much waiting for a CPU may have added to the runs after, more than to those before.
    /// What lies within the spread of the runs is part of their noise already.
    fn added_delay(&self) -> f64 {
        let [before, after] = self.summaries(|it| it.delay_ns);
        let variance = (before.squares + after.squares) / self.degrees_of_freedom().max(1.0);
        let (added, chance) = (
            after.mean - before.mean,
            2.0 * self.standard_error(variance),
        );
        (added.abs() - chance).max(0.0).copysign(added)
    }
}

/// The mean of some values, and the sum of their squared deviations from it.
struct Summary {
    mean: f64,
    squares: f64,
}

impl Summary {
    /// Lowers the highest values to the next one, and makes up for the spread that this hides.
    fn winsorized(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let kept = values.len() - values.len() / RUNS_PER_OUTLIER;
        let highest = values[kept - 1];
        values[kept..].fill(highest);
        let mean = mean(values.iter().copied());
        let squares: f64 = values.iter().map(|it| (it - mean).powi(2)).sum();
        Self {
            mean,
            squares: squares * (values.len() as f64 / kept as f64).powi(2),
        }
    }
}

/// The change of one time, in nanoseconds.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub before: f64,
    pub after: f64,
    /// The part of the difference that is the program's. It never has the other sign.
    pub change: f64,
    /// The largest change in that direction that noise could explain.
    pub margin: f64,
}

impl Estimate {
    pub fn is_beyond_noise(&self) -> bool {
        self.change.abs() > self.margin
    }
}

/// What is known of the noise of a comparison, besides the spread of each time.
#[derive(Clone, Copy)]
pub(super) struct Noise {
    /// By what part unchanged code may take longer in one run than in another.
    pub between_runs: f64,
    /// The part of their wall time that the runs after lost to waiting for a CPU, less that before.
    pub added_load: f64,
    /// The chance that noise alone makes a time look slower, if that time is all of the program's.
    /// A part of the program gets its share of this, so that many small parts raise no more alarms.
    pub false_alarms: f64,
}

impl Noise {
    /// `share` is the part of the whole program that the time has.
    pub fn estimate(self, series: &Series, share: f64) -> Estimate {
        let [before, after] = series.typical();
        let (change, least) = (after - before, before.min(after));
        let toward_change = |amount: f64| (amount * change.signum()).max(0.0);
        let load = LOAD_PART * self.between_runs * toward_change(self.added_load) * least;
        // What is unknown of the faster side may all belong to this time.
        let unknown = series.means(|it| it.unknown_ns)[usize::from(change < 0.0)];
        let random = self.random_margin(series, share.clamp(1e-6, 1.0));
        Estimate {
            before,
            after,
            change,
            margin: random.hypot(load) + unknown + toward_change(series.added_delay()),
        }
    }

    /// The same for a part of the time `whole`. The rest of that shows how fast the machine was in
    /// each run, which may bring out a change that the spread of the times themselves hides.
    pub fn estimate_part(self, part: &Series, whole: &Series, share: f64) -> Estimate {
        let plain = self.estimate(part, share);
        if plain.is_beyond_noise() || !part.has_spread() {
            return plain;
        }
        let rest = Series([0, 1].map(|side| {
            let rest = |(whole, part): (&Amount, &Amount)| Amount {
                ns: whole.ns - part.ns,
                ..*whole
            };
            whole.0[side].iter().zip(&part.0[side]).map(rest).collect()
        }));
        if rest.0.iter().flatten().any(|it| it.ns <= 0.0) {
            return plain;
        }
        // A rest that changed by more than the machine can explain is no measure of the machine.
        let reference = self.estimate(&rest, 1.0);
        if reference.is_beyond_noise() {
            return plain;
        }
        let at_speed_of_before = Series([0, 1].map(|side| {
            let scale = |(part, rest): (&Amount, &Amount)| part.per(rest.ns / reference.before);
            part.0[side].iter().zip(&rest.0[side]).map(scale).collect()
        }));
        let relative = self.estimate(&at_speed_of_before, share);
        // The rest may have got a little faster on its own. So that never adds to the change, and
        // it takes at most half off the margin.
        let change = (relative.change.max(plain.change.min(0.0))).min(plain.change.max(0.0));
        let hidden = (relative.change - change).abs();
        let corrected = Estimate {
            change,
            margin: (relative.margin - hidden).max(relative.margin / 2.0),
            ..plain
        };
        match corrected.is_beyond_noise() {
            true => corrected,
            false => plain,
        }
    }

    /// The change that runs of an unchanged program seldom exceed.
    fn random_margin(self, series: &Series, share: f64) -> f64 {
        let [before, after] = series.summaries(|it| it.ns);
        let probability = self.false_alarms * share;
        if !series.has_spread() {
            let variances = series.means(|it| it.variance + it.assumed_variance);
            let measurement = normal_quantile(probability) * (variances[0] + variances[1]).sqrt();
            let (own, whole) = (
                before.mean.min(after.mean),
                before.mean.max(after.mean) / share,
            );
            return measurement.hypot(self.between_runs * own.hypot(WHOLE_PART * whole));
        }
        let assumed = PRIOR_PART * self.between_runs * (before.mean + after.mean) / 2.0;
        let prior = mean(series.means(|it| it.variance)).max(assumed.powi(2));
        let degrees = series.degrees_of_freedom() + PRIOR_DEGREES;
        let variance = (before.squares + after.squares + PRIOR_DEGREES * prior) / degrees;
        student_quantile(probability, degrees) * series.standard_error(variance)
    }
}

/// Returns zero if there are no values.
pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let add = |(sum, count), value| (sum + value, count + 1.0);
    let (sum, count) = values.into_iter().fold((0.0, 0.0), add);
    sum / f64::max(count, 1.0)
}

/// What a standard normal variable exceeds with this probability: Abramowitz and Stegun, 26.2.22.
fn normal_quantile(probability: f64) -> f64 {
    let root = (-2.0 * probability.ln()).sqrt();
    root - (2.30753 + 0.27061 * root) / (1.0 + 0.99229 * root + 0.04481 * root * root)
}

/// The same for Student's t, by Peizer and Pratt's approximation.
fn student_quantile(probability: f64, degrees: f64) -> f64 {
    let scale = (degrees - 5.0 / 6.0) / (degrees - 2.0 / 3.0 + 0.1 / degrees).powi(2);
    (degrees * (normal_quantile(probability).powi(2) * scale).exp_m1()).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_agree_with_the_tables() {
        assert!((normal_quantile(0.005) - 2.576).abs() < 0.005);
        for (probability, degrees, expected) in [
            (0.005, 3.0, 5.841),
            (0.0005, 4.0, 8.610),
            (0.005, 10.0, 3.169),
            (0.0005, 40.0, 3.551),
        ] {
            let found = student_quantile(probability, degrees);
            assert!((found / expected - 1.0).abs() < 0.05, "{found}");
        }
    }
}
