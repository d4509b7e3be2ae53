//! Chooses the sampling period: the one that was asked for, unless the kernel's limit calls for a
//! longer one. The recording is told what each sample stands for.

use std::mem;

use tracyd_recording::Time;
use tracyd_sys::host::RateLimit;

/// Measuring the period takes at least this many samples.
const MIN_MEASURED: u64 = 32;
/// A measured period is recorded if it differs from the recorded one by more than one part in this
/// many.
const TOLERANCE_DIVISOR: u64 = 20;

/// The outcome of a review: a new period for the recording, a notice for the user, both or neither.
#[derive(Default)]
pub struct Change {
    /// What samples stand for from now on.
    pub period_ns: Option<u64>,
    pub remark: Option<String>,
}

/// Reviews the kernel's limit about ten times a second, and chooses the sampling period.
pub struct RateController {
    asked_ns: u64,
    timer_ns: u64,
    /// The period that the recording states.
    stated_ns: u64,
    limit: Option<RateLimit>,
    /// These two pass from the beginning of a review to its end.
    is_new_limit: bool,
    lost_samples: u64,
    told: Told,
    /// Whether the real period can be measured. It cannot if time in the kernel gives no samples.
    can_measure: bool,
}

/// What the user has been told of the rate that the kernel's limit allows.
#[derive(PartialEq)]
enum Told {
    Nothing,
    Estimate(u64),
    All,
}

impl RateController {
    pub fn new(asked_ns: u64, timer_ns: u64, can_measure: bool) -> Self {
        Self {
            asked_ns,
            timer_ns,
            stated_ns: timer_ns,
            limit: None,
            is_new_limit: false,
            lost_samples: 0,
            told: Told::Nothing,
            can_measure,
        }
    }

    /// Begins a review. Returns the period that the timers should get, if that is a new one.
    pub fn begin_review(&mut self, lost_samples: u64, limit: Option<RateLimit>) -> Option<u64> {
        self.is_new_limit = mem::replace(&mut self.limit, limit) != limit;
        if self.is_new_limit {
            self.told = Told::Nothing;
        }
        self.lost_samples = lost_samples;
        let shortest = limit.map_or(0, RateLimit::shortest_period_ns);
        Some(self.asked_ns.max(shortest)).filter(|&it| it != self.timer_ns)
    }

    /// Ends the review. `timer_ns` is the period that the timers have got, if they have a new one.
    /// `estimator` is set while the real period is in doubt.
    pub fn end_review(
        &mut self,
        timer_ns: Option<u64>,
        estimator: &mut Option<PeriodEstimator>,
    ) -> Change {
        let (stated_before, is_new_period) = (self.stated_ns, timer_ns.is_some());
        self.timer_ns = timer_ns.unwrap_or(self.timer_ns);
        if is_new_period || self.is_new_limit {
            let is_in_doubt = (self.limit).is_some_and(|limit| limit.may_stop(self.timer_ns));
            *estimator = (is_in_doubt && self.can_measure).then(PeriodEstimator::default);
            self.stated_ns = self.timer_ns;
        }
        let measured = (estimator.as_mut()).and_then(|it| it.period_ns(self.lost_samples));
        if let Some(real) = measured
            && real.abs_diff(self.stated_ns) > self.stated_ns / TOLERANCE_DIVISOR
        {
            self.stated_ns = real.max(self.timer_ns);
        }
        let is_measuring = estimator.is_some() && measured.is_none();
        Change {
            period_ns: (self.stated_ns != stated_before).then_some(self.stated_ns),
            remark: self.remark_on_limit(is_measuring),
        }
    }

    /// Returns a notice once for each limit, and once more if measuring then shows another rate.
    fn remark_on_limit(&mut self, is_measuring: bool) -> Option<String> {
        let limit = self.limit.filter(|_| self.told != Told::All)?;
        let (setting, most) = (RateLimit::SETTING, limit.hertz);
        if !self.can_measure && limit.may_stop(self.timer_ns) {
            self.told = Told::All;
            return Some(format!(
                "{setting} is {most}, so the kernel may hold samples back, and their time shows as unknown; raise it with sysctl"
            ));
        }
        if is_measuring && self.stated_ns < limit.shortest_period_ns() {
            return None;
        }
        let (real, asked) = (hertz(self.stated_ns), hertz(self.asked_ns));
        let is_new = self.told != Told::Estimate(real);
        self.told = if is_measuring {
            Told::Estimate(real)
        } else {
            Told::All
        };
        (is_new && real < asked).then(|| {
            format!(
                "{setting} is {most}, so tracyd samples at {real} Hz, not {asked}; raise it with sysctl"
            )
        })
    }
}

fn hertz(period_ns: u64) -> u64 {
    (1e9 / period_ns as f64).round() as u64
}

/// Measures the real period: the time that followed threads have run, over their samples.
#[derive(Default)]
pub struct PeriodEstimator {
    /// By CPU, when a followed thread was last seen running there, if it still is.
    running_since: Vec<Option<Time>>,
    running_ns: u64,
    samples: u64,
}

impl PeriodEstimator {
    pub fn switch(&mut self, time: Time, cpu: u16, from_followed: bool, to_followed: bool) {
        let cpu = usize::from(cpu);
        if cpu >= self.running_since.len() {
            self.running_since.resize(cpu + 1, None);
        }
        let since = mem::replace(&mut self.running_since[cpu], to_followed.then_some(time));
        self.running_ns += since.filter(|_| from_followed).map_or(0, |it| time - it);
    }

    pub fn sample(&mut self, time: Time, cpu: u16, weight: u64) {
        self.switch(time, cpu, true, true);
        self.samples += weight;
    }

    fn period_ns(&mut self, lost_samples: u64) -> Option<u64> {
        self.samples += lost_samples;
        (self.samples >= MIN_MEASURED).then(|| self.running_ns / self.samples)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    impl RateController {
        fn review(
            &mut self,
            limit: Option<RateLimit>,
            estimator: &mut Option<PeriodEstimator>,
            set_timers: impl FnOnce(u64) -> bool,
        ) -> Change {
            let timer_ns = self.begin_review(0, limit).filter(|&it| set_timers(it));
            self.end_review(timer_ns, estimator)
        }
    }

    #[test]
    fn a_timer_that_the_kernel_holds_back_is_measured() {
        let (mut rate, mut estimator) = (RateController::new(MS, MS, true), None);
        let limit = Some(RateLimit {
            hertz: 250,
            ticks_per_second: 250,
        });
        let first = rate.review(limit, &mut estimator, |_| true);
        assert_eq!(first.period_ns, Some(8 * MS));
        assert!(
            first
                .remark
                .unwrap()
                .contains("is 250, so tracyd samples at 125 Hz")
        );
        let running = estimator.as_mut().unwrap();
        running.switch(0, 1, false, true);
        (1..=50).for_each(|count| running.sample(count * 12 * MS, 1, 1));
        let second = rate.review(limit, &mut estimator, |_| unreachable!());
        assert_eq!(second.period_ns, Some(12 * MS));
        assert!(second.remark.unwrap().contains("at 83 Hz, not 1000"));
    }

    #[test]
    fn a_timer_that_cannot_be_measured_is_named_once() {
        let (mut rate, mut estimator) = (RateController::new(MS, MS, false), None);
        let limit = Some(RateLimit {
            hertz: 500,
            ticks_per_second: 250,
        });
        let [first, second] = [(); 2].map(|()| rate.review(limit, &mut estimator, |_| false));
        assert!(first.remark.unwrap().contains("shows as unknown") && second.remark.is_none());
        assert!(estimator.is_none() && first.period_ns.is_none());
    }
}
