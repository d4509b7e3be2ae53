//! Keeps inherited timers from staying in phase with a program's loop.
//!
//! The period of an inherited event cannot be changed. So each thread has two timers with random
//! periods, which take turns of random length. Each turn moves the other timer's phase.

use std::ops::Range;

use fastrand::Rng;
use tracyd_recording::Time;
use tracyd_sys::host;

/// By how much each timer's rate exceeds the session's, in thousandths. Loops of a round length
/// drift against either within one turn.
const EXCESSES: [Range<u64>; 2] = [40..80, 100..140];
/// A turn lasts this many periods on average, and at least `MIN_TURN_NS`.
const TURN_PERIODS: u64 = 32;
const MIN_TURN_NS: u64 = 32_000_000;
/// The kernel visits every thread for a change of turn, so turns last this many times as long as
/// the changes take.
const TURN_TO_CHANGE: u64 = 100;

/// Which of the two timers runs, and until when.
pub(super) struct Alternation {
    pub periods_ns: [u64; 2],
    pub running: usize,
    pub turn_ends: Time,
    turn_ns: u64,
    random: Rng,
}

impl Alternation {
    pub fn new(period_ns: u64) -> Self {
        let mut random = Rng::new();
        let faster = |excess| period_ns.saturating_mul(1000) / (1000 + random.u64(excess));
        Self {
            periods_ns: EXCESSES.map(faster),
            running: 0,
            turn_ends: 0,
            turn_ns: period_ns.saturating_mul(TURN_PERIODS).max(MIN_TURN_NS),
            random,
        }
    }

    /// Lengthens `period_ns`, if need be, so that the kernel allows the faster timer too.
    pub fn allowed_period(period_ns: u64) -> u64 {
        let shortest = host::allowed_period(0);
        period_ns.max(shortest * (1000 + EXCESSES[1].end) / 1000)
    }

    /// Notes that the other timer has taken over, which took `cost_ns` of CPU time.
    pub fn changed(&mut self, now: Time, cost_ns: u64) {
        let mean = self.turn_ns.max(cost_ns * TURN_TO_CHANGE);
        self.running = 1 - self.running;
        self.turn_ends = now + mean / 2 + self.random.u64(..mean);
    }
}
