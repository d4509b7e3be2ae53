//! The sampling timers of one session, which never stay in phase with a program's loop.
//!
//! Each CPU has two timers. A thread divides the sampling rate between them anew and at random every
//! few dozen samples. Their rates always add up to the same, so every sample has the same weight.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use fastrand::Rng;
use tracing::debug;
use tracyd_sys::{host, perf, process};

/// The mean time between two divisions of the rate, in periods and at least in nanoseconds. A timer
/// that happens to be in phase with a loop stays so for this long.
const INTERVAL_PERIODS: u64 = 32;
const MIN_INTERVAL_NS: u64 = 32_000_000;
/// A worker may ask for any period, and the sums here must not overflow.
const MAX_PERIOD_NS: u64 = 1 << 40;
/// How many ticks of the first timer are tried as the moment of a restart.
const CANDIDATE_TICKS: u64 = 12;
/// No more missed ticks than this are made up for, so that a long stall causes no burst.
const MAX_OWED_TICKS: f64 = 8.0;

/// The two sampling timers of each CPU, which stop when this is dropped.
pub(super) struct Timers {
    shared: Arc<Mutex<TimerState>>,
    shortest_period_ns: u64,
    /// Tells the thread that its deadline has changed. Dropping it ends the thread.
    changes: Sender<()>,
}

struct TimerState {
    by_cpu: BTreeMap<u32, [OwnedFd; 2]>,
    jitter: Jitter,
}

impl Timers {
    /// Starts the thread that varies the periods. `open_cpu` adds the timers.
    pub fn start(period_ns: u64) -> io::Result<Self> {
        let shared = Arc::new(Mutex::new(TimerState {
            by_cpu: BTreeMap::new(),
            jitter: Jitter::new(
                host::allowed_period(period_ns),
                tracyd_sys::now(),
                Rng::new(),
            ),
        }));
        let ((changes, changed), of_thread) = (mpsc::channel(), shared.clone());
        thread::Builder::new()
            .name("timers".into())
            .spawn(move || keep_jittering(&of_thread, &changed))?;
        Ok(Self {
            shared,
            shortest_period_ns: period_ns,
            changes,
        })
    }

    pub fn open_cpu(&self, cpu: u32, probe: BorrowedFd) -> nix::Result<()> {
        let mut shared = self.shared.lock().unwrap();
        let open = |period_ns| perf::open_timer(cpu, period_ns, probe);
        let [first, second] = shared.jitter.periods_ns.map(open);
        shared.by_cpu.insert(cpu, [first?, second?]);
        Ok(())
    }

    /// The period never becomes shorter than the first one, or absurdly long.
    pub fn set_period(&self, period_ns: u64) -> nix::Result<()> {
        let mut shared = self.shared.lock().unwrap();
        let period_ns = period_ns.clamp(self.shortest_period_ns, MAX_PERIOD_NS);
        shared.jitter = Jitter::new(period_ns, tracyd_sys::now(), Rng::new());
        let _ = self.changes.send(());
        shared.restart()
    }
}

impl Drop for Timers {
    fn drop(&mut self) {
        self.shared.lock().unwrap().by_cpu.clear();
    }
}

impl TimerState {
    fn restart(&mut self) -> nix::Result<()> {
        let periods_ns = self.jitter.draw_periods();
        let mut timers = (self.by_cpu.values()).flat_map(|pair| pair.iter().zip(periods_ns));
        let outcome = timers.try_for_each(|(timer, ns)| perf::set_period(timer.as_fd(), ns));
        self.jitter.restarted(tracyd_sys::now(), periods_ns);
        outcome
    }
}

fn keep_jittering(shared: &Mutex<TimerState>, changed: &Receiver<()>) {
    process::favour_this_thread();
    loop {
        let pause = {
            let mut shared = shared.lock().unwrap();
            if shared.jitter.deadline <= tracyd_sys::now() {
                // The kernel refuses only a period that no timer could have been opened with.
                if let Err(error) = shared.restart() {
                    debug!("cannot restart the sampling timers: {error}");
                }
            }
            shared.jitter.deadline.saturating_sub(tracyd_sys::now())
        };
        if changed.recv_timeout(Duration::from_nanos(pause)) == Err(RecvTimeoutError::Disconnected)
        {
            return;
        }
    }
}

/// Chooses the periods of the two timers, and when they get their next.
///
/// At each `deadline`, restart the timers with `draw_periods`, and then call `restarted`. A restart
/// forfeits the time since a timer's last tick, so the deadlines lie where both have just ticked.
struct Jitter {
    period_ns: u64,
    periods_ns: [u64; 2],
    started: u64,
    deadline: u64,
    /// The number of ticks by which the timers were behind the rate when they started.
    owed_ticks: f64,
    random: Rng,
}

impl Jitter {
    fn new(period_ns: u64, now: u64, random: Rng) -> Self {
        let mut jitter = Self {
            period_ns,
            periods_ns: [period_ns; 2],
            started: now,
            deadline: now,
            owed_ticks: 0.0,
            random,
        };
        let periods_ns = jitter.draw_periods();
        jitter.restarted(now, periods_ns);
        jitter
    }

    fn draw_periods(&mut self) -> [u64; 2] {
        // What is owed is spread over a few intervals, in case the next restart comes late.
        let making_up = self.owed_ticks / 4.0 / self.interval_ns() as f64;
        let rate = 1.0 / self.period_ns as f64 + making_up;
        let share = 0.25 + self.random.f64() / 2.0;
        [share, 1.0 - share].map(|share| (1.0 / (rate * share)) as u64)
    }

    fn restarted(&mut self, now: u64, periods_ns: [u64; 2]) {
        let elapsed = now - self.started;
        let ticks: u64 = self.periods_ns.iter().map(|period| elapsed / period).sum();
        let owed = self.owed_ticks + elapsed as f64 / self.period_ns as f64 - ticks as f64;
        self.owed_ticks = owed.clamp(-MAX_OWED_TICKS, MAX_OWED_TICKS);
        (self.started, self.periods_ns) = (now, periods_ns);

        let ([first, second], interval) = (periods_ns, self.interval_ns());
        let earliest = (interval / 4 + self.random.u64(..interval * 3 / 4)) / first + 1;
        let candidates = (earliest..earliest + CANDIDATE_TICKS).map(|tick| tick * first);
        self.deadline = now + candidates.min_by_key(|ns| ns % second).unwrap_or(interval);
    }

    fn interval_ns(&self) -> u64 {
        (self.period_ns * INTERVAL_PERIODS).max(MIN_INTERVAL_NS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// The ticks of ten seconds, where each restart comes up to `latency_ns` late.
    fn ticks(seed: u64, period_ns: u64, latency_ns: u64) -> Vec<u64> {
        let (mut jitter, mut ticks) = (Jitter::new(period_ns, 0, Rng::with_seed(seed)), Vec::new());
        let mut random = Rng::with_seed(!seed);
        while jitter.deadline < 11_000 * MS {
            let now = jitter.deadline + random.u64(..=latency_ns);
            for period_ns in jitter.periods_ns {
                ticks.extend((jitter.started + period_ns..=now).step_by(period_ns as usize));
            }
            let periods_ns = jitter.draw_periods();
            jitter.restarted(now, periods_ns);
        }
        ticks.retain(|&time| time < 10_000 * MS);
        ticks
    }

    #[test]
    fn the_rate_holds_however_late_the_restarts_come() {
        for (seed, latency_ns) in [(1, 0), (2, MS / 10), (3, 5 * MS), (4, 100 * MS)] {
            let ticks = ticks(seed, MS, latency_ns);
            assert!(ticks.len().abs_diff(10_000) <= 10, "{}", ticks.len());
            let mut in_each_100_ms = [0u32; 100];
            for time in ticks {
                in_each_100_ms[(time / MS / 100) as usize] += 1;
            }
            let worst = in_each_100_ms.map(|it| it.abs_diff(100)).into_iter().max();
            assert!(worst <= Some(7), "{in_each_100_ms:?}");
        }
    }

    #[test]
    fn each_part_of_any_loop_gets_its_share() {
        let round = [250_000, MS / 2, MS, 2 * MS, 3 * MS, 4 * MS, 10 * MS];
        let others = [1_003_009, 16_666_667, 2_666_667, 1_451_247];
        for (seed, loop_ns) in (1..).zip(round.into_iter().chain(others)) {
            let mut tenths = [0u32; 10];
            for time in ticks(seed, MS, MS / 10) {
                tenths[(time % loop_ns * 10 / loop_ns) as usize] += 1;
            }
            // Independent samples would have a standard deviation of 30.
            let is_fair = tenths.iter().all(|it| it.abs_diff(1000) < 130);
            assert!(is_fair, "{loop_ns} ns: {tenths:?}");
        }
    }
}
