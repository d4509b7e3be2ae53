//! Converts the ticks of a program's timer to CLOCK_MONOTONIC.
//!
//! A Tracy client's own multiplier comes from one short measurement and drifts by milliseconds an hour.
//! So tracyd reads both clocks whenever data arrives, and interpolates between those anchors.

use std::thread;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use crate::arch::cycle_counter;
use crate::clock::now;

/// Nanoseconds on the clock of [`now`].
type Time = u64;

const SECOND: i64 = 1_000_000_000;

/// This bounds the memory of a long connection. At this count, the older half is thinned out.
const MAX_ANCHORS: usize = 4096;

/// Ticks before the first anchor are converted at a rate that is measured for this share of their
/// age, within the bounds below. Two anchors are good to some nanoseconds.
const AGE_PER_MEASUREMENT: u32 = 200;
const MIN_MEASUREMENT: Duration = Duration::from_millis(1);
const MAX_MEASUREMENT: Duration = Duration::from_millis(500);

fn read(clock: ClockId) -> i64 {
    clock_gettime(clock).map_or(0, |time| time.tv_sec() * SECOND + time.tv_nsec())
}

/// One instant, as read on the client's timer and on tracyd's clock.
#[derive(Clone, Copy, Debug)]
pub struct Anchor {
    pub ticks: i64,
    pub time: Time,
}

/// A clock that a client stamps its events with, and that tracyd can read too.
#[derive(Clone, Copy, Debug)]
pub enum Timer {
    Cycles,
    System { clock: ClockId, offset: i64 },
}

impl Timer {
    /// Finds the timer on which `ticks` were read after `earliest`, if there is one. A stock client
    /// uses the cycle counter or, as its fallback, the raw monotonic clock. `offset` is that of its
    /// time namespace.
    pub fn identify(ticks: i64, tick_ns: f64, earliest: Time, offset: i64) -> Option<Self> {
        let system = |clock, offset| Self::System { clock, offset };
        let timers = [
            Self::Cycles,
            system(ClockId::CLOCK_MONOTONIC_RAW, offset),
            system(ClockId::CLOCK_MONOTONIC, offset),
            system(ClockId::CLOCK_REALTIME, 0),
        ];
        timers.into_iter().find(|timer| {
            let anchor = timer.anchor(1);
            let age = anchor.ticks.saturating_sub(ticks) as f64 * tick_ns;
            let max_age = anchor.time.saturating_sub(earliest) as f64 * 1.1 + SECOND as f64;
            matches!(timer, Self::Cycles) == (tick_ns != 1.0) && (0.0..max_age).contains(&age)
        })
    }

    /// Measures the timer's rate, well enough for the events since `first_ticks`.
    pub fn calibrate(self, first_ticks: i64, tick_ns: f64) -> Clock {
        const TRIES: usize = 200;
        let first = self.anchor(TRIES);
        let age = first.ticks.saturating_sub(first_ticks) as f64 * tick_ns;
        let measurement = Duration::from_nanos(age as u64) / AGE_PER_MEASUREMENT;
        thread::sleep(measurement.clamp(MIN_MEASUREMENT, MAX_MEASUREMENT));
        let last = self.anchor(TRIES);
        Clock::new(last, rate(first, last))
    }

    /// Reads both clocks `tries` times and keeps the quickest reading, since any one may be
    /// interrupted.
    pub fn anchor(self, tries: usize) -> Anchor {
        let reading = |_| {
            let before = now();
            let ticks = match self {
                Self::Cycles => cycle_counter(),
                Self::System { clock, offset } => read(clock).wrapping_add(offset),
            };
            let width = now() - before;
            let time = before + width / 2;
            (width, Anchor { ticks, time })
        };
        let best = (0..tries).map(reading).min_by_key(|&(width, _)| width);
        best.expect("there is at least one try").1
    }
}

fn rate(from: Anchor, to: Anchor) -> f64 {
    (to.time - from.time) as f64 / to.ticks.saturating_sub(from.ticks) as f64
}

/// A mapping from a client's ticks to time, which never decreases.
pub struct Clock {
    /// They rise on both clocks, and there is at least one.
    anchors: Vec<Anchor>,
    /// The nanoseconds in a tick, before the first anchor and after the last.
    outer_rate: f64,
    /// The stretch between two anchors that the last conversion fell into.
    start: Anchor,
    length: u64,
    rate: f64,
}

impl Clock {
    pub fn new(anchor: Anchor, tick_ns: f64) -> Self {
        Self {
            anchors: vec![anchor],
            outer_rate: tick_ns,
            start: anchor,
            length: 0,
            rate: tick_ns,
        }
    }

    /// Adds an anchor. Call it after events have arrived and before they are converted, so that
    /// they lie between anchors.
    pub fn add(&mut self, anchor: Anchor) {
        let last = self.anchors[self.anchors.len() - 1];
        if anchor.ticks <= last.ticks || anchor.time <= last.time {
            return;
        }
        if self.anchors.len() == MAX_ANCHORS {
            let mut index = 0;
            self.anchors.retain(|_| {
                index += 1;
                index % 2 == 1 || index > MAX_ANCHORS / 2
            });
        }
        self.anchors.push(anchor);
    }

    #[inline(always)]
    pub fn convert(&mut self, ticks: i64) -> Time {
        let elapsed = ticks.wrapping_sub(self.start.ticks);
        if elapsed as u64 >= self.length {
            return self.seek(ticks);
        }
        self.start.time + (elapsed as f64 * self.rate) as i64 as u64
    }

    #[cold]
    fn seek(&mut self, ticks: i64) -> Time {
        let next = self.anchors.partition_point(|anchor| anchor.ticks <= ticks);
        self.start = self.anchors[next.saturating_sub(1)];
        (self.length, self.rate) = match self.anchors.get(next) {
            Some(&end) if next > 0 => (end.ticks.abs_diff(self.start.ticks), rate(self.start, end)),
            _ => (0, self.outer_rate),
        };
        let elapsed = ticks.saturating_sub(self.start.ticks) as f64 * self.rate;
        self.start.time.saturating_add_signed(elapsed as i64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use tracyd_test_support::for_all;

    use super::*;

    #[test]
    fn follows_a_drifting_timer_for_an_hour_without_going_back() {
        // A 3 GHz timer against a clock that is slewed by up to 50 ppm, and back, in an hour.
        let truth = |ticks: i64| {
            let ns = ticks as f64 / 3.0;
            (1e12 + ns + 50e-6 * 573e9 * (ns / 573e9).sin()) as Time
        };
        let anchor = |ticks| Anchor {
            ticks,
            time: truth(ticks),
        };
        // The steps between anchors repeat until the hour is over.
        for_all(8, vec(SECOND / 1000..SECOND, 10..1000), |steps| {
            let mut clock = Clock::new(anchor(0), 1.0 / 3.0);
            let (mut ticks, mut previous, mut steps) = (0, 0, steps.iter().cycle());
            while ticks < 3600 * 3 * SECOND {
                let step = steps.next().unwrap();
                clock.add(anchor(ticks + step));
                for event in [ticks, ticks + step / 2, ticks + step - 1] {
                    let time = clock.convert(event);
                    assert!(time >= previous && time.abs_diff(truth(event)) < 100);
                    previous = time;
                }
                ticks += step;
            }
            assert!(clock.anchors.len() <= MAX_ANCHORS);
        });
    }

    #[test]
    fn converts_ticks_from_before_the_calibration() {
        let raw = Timer::System {
            clock: ClockId::CLOCK_MONOTONIC_RAW,
            offset: 0,
        };
        for (timer, tick_ns) in [(Timer::Cycles, 0.4), (raw, 1.0)] {
            let early = timer.anchor(200);
            thread::sleep(Duration::from_millis(300));
            let found = Timer::identify(early.ticks, tick_ns, early.time, 0).unwrap();
            let time = found.calibrate(early.ticks, tick_ns).convert(early.ticks);
            assert!(time.abs_diff(early.time) < 100_000, "{time} {early:?}");
        }
    }

    #[test]
    fn extreme_ticks_saturate() {
        let mut clock = Clock::new(Anchor { ticks: 5, time: 9 }, 1e30);
        assert_eq!(clock.convert(i64::MIN), 0);
        assert!(clock.convert(i64::MAX) >= i64::MAX as Time);
    }
}
