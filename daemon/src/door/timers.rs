//! The sampling timers of one session, which never stay in phase with a program's loop.
//!
//! Each CPU has two timers. A thread divides the sampling rate between them anew and at random every
//! few dozen samples. Their rates always add up to the same, so every sample has the same weight.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tracyd_recording::Time;

use crate::host;
use crate::linux::{self, perf};

/// The mean time between two divisions of the rate, in periods and at least in nanoseconds. A timer
/// that happens to be in phase with a loop stays so for this long.
const INTERVAL_PERIODS: u64 = 32;
const SHORTEST_INTERVAL_NS: u64 = 32_000_000;
/// The most ticks that are made up for, so that a long stall causes no burst.
const MAX_OWED_TICKS: f64 = 4.0;

/// They stop when this is dropped.
pub(super) struct Timers {
    shared: Arc<Mutex<Shared>>,
    shortest_period_ns: u64,
    /// Tells the thread that its deadline has changed. Dropping it ends the thread.
    changes: Sender<()>,
}

struct Shared {
    by_cpu: BTreeMap<u32, [OwnedFd; 2]>,
    jitter: Jitter,
}

impl Timers {
    /// No CPU has any yet.
    pub fn start(period_ns: u64) -> io::Result<Self> {
        let shared = Arc::new(Mutex::new(Shared {
            by_cpu: BTreeMap::new(),
            jitter: Jitter::new(host::allowed_period(period_ns), linux::now(), Rng::new()),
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
        let [first, second] =
            (shared.jitter.timers).map(|timer| perf::open_timer(cpu, timer.period_ns, probe));
        shared.by_cpu.insert(cpu, [first?, second?]);
        Ok(())
    }

    /// It never becomes shorter than the one that they were started with.
    pub fn set_period(&self, period_ns: u64) -> nix::Result<()> {
        let mut shared = self.shared.lock().unwrap();
        let period_ns = period_ns.max(self.shortest_period_ns);
        shared.jitter = Jitter::new(period_ns, linux::now(), Rng::new());
        let _ = self.changes.send(());
        let [first, second] = shared.jitter.timers;
        shared.restart(0, first.period_ns)?;
        shared.restart(1, second.period_ns)
    }
}

impl Drop for Timers {
    fn drop(&mut self) {
        self.shared.lock().unwrap().by_cpu.clear();
    }
}

impl Shared {
    fn restart(&self, timer: usize, period_ns: u64) -> nix::Result<()> {
        (self.by_cpu.values()).try_for_each(|it| perf::set_period(it[timer].as_fd(), period_ns))
    }
}

fn keep_jittering(shared: &Mutex<Shared>, changed: &Receiver<()>) {
    linux::process::favour_this_thread();
    loop {
        let pause = {
            let mut shared = shared.lock().unwrap();
            if shared.jitter.deadline <= linux::now() {
                let (timer, period_ns) = shared.jitter.next_period();
                // The kernel refuses only a period that no timer could have been opened with.
                let _ = shared.restart(timer, period_ns);
                shared.jitter.restarted(linux::now(), period_ns);
            }
            shared.jitter.deadline.saturating_sub(linux::now())
        };
        if changed.recv_timeout(Duration::from_nanos(pause)) == Err(RecvTimeoutError::Disconnected)
        {
            return;
        }
    }
}

/// Chooses the periods of the two timers, and when each gets its next.
///
/// At each `deadline`, restart the timer that `next_period` names, and then call `restarted`. A
/// restart forfeits the time since the timer's last tick, so the deadlines lie right at a tick.
struct Jitter {
    period_ns: u64,
    timers: [Timer; 2],
    /// The timer that is restarted next.
    due: usize,
    deadline: Time,
    /// The first timer's part of the rate.
    share: f64,
    /// How far the timers are behind the rate, up to `counted_until`.
    owed_ticks: f64,
    counted_until: Time,
    random: Rng,
}

#[derive(Clone, Copy)]
struct Timer {
    started: Time,
    period_ns: u64,
}

impl Jitter {
    fn new(period_ns: u64, now: Time, random: Rng) -> Self {
        let timer = Timer {
            started: now,
            period_ns,
        };
        let mut jitter = Self {
            period_ns,
            timers: [timer; 2],
            due: 0,
            deadline: now,
            share: 0.0,
            owed_ticks: 0.0,
            counted_until: now,
            random,
        };
        jitter.draw_share();
        jitter.timers = [0, 1].map(|index| Timer {
            period_ns: jitter.period_of(index),
            ..timer
        });
        jitter.plan(now);
        jitter
    }

    /// The timer that is due, and its new period.
    fn next_period(&mut self) -> (usize, u64) {
        if self.due == 0 {
            self.draw_share();
        }
        (self.due, self.period_of(self.due))
    }

    fn restarted(&mut self, now: Time, period_ns: u64) {
        let ticks = |ns: u64, period_ns: u64| ns as f64 / period_ns as f64;
        let elapsed = now - std::mem::replace(&mut self.counted_until, now);
        let given: f64 = (self.timers.iter().map(|it| ticks(elapsed, it.period_ns))).sum();
        let started = now;
        let old = std::mem::replace(&mut self.timers[self.due], Timer { started, period_ns });
        let forfeited = ticks(now - old.started, old.period_ns).fract();
        let owed = self.owed_ticks + ticks(elapsed, self.period_ns) - given + forfeited;
        self.owed_ticks = owed.clamp(-MAX_OWED_TICKS, MAX_OWED_TICKS);
        self.due = 1 - self.due;
        self.plan(now);
    }

    fn draw_share(&mut self) {
        self.share = 0.25 + self.random.f64() / 2.0;
    }

    fn interval_ns(&self) -> u64 {
        (self.period_ns.saturating_mul(INTERVAL_PERIODS)).max(SHORTEST_INTERVAL_NS)
    }

    fn period_of(&self, timer: usize) -> u64 {
        // What is owed is spread over a few intervals, in case the next restart comes late.
        let making_up = self.owed_ticks / 4.0 / self.interval_ns() as f64;
        let rate = 1.0 / self.period_ns as f64 + making_up;
        (1.0 / (rate * [self.share, 1.0 - self.share][timer])) as u64
    }

    /// The second timer follows the first at its very next tick.
    fn plan(&mut self, now: Time) {
        let interval = self.interval_ns();
        let pause = match self.due {
            0 => interval / 2 + self.random.u64(..interval),
            _ => 0,
        };
        let Timer { started, period_ns } = self.timers[self.due];
        let ticks = (now - started).saturating_add(pause) / period_ns + 1;
        self.deadline = started.saturating_add(ticks.saturating_mul(period_ns));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// The ticks of ten seconds, where each restart comes up to `latency_ns` late.
    fn ticks(seed: u64, period_ns: u64, latency_ns: u64) -> Vec<Time> {
        let (mut jitter, mut ticks) = (Jitter::new(period_ns, 0, Rng::with_seed(seed)), Vec::new());
        let mut random = Rng::with_seed(!seed);
        while jitter.deadline < 11_000 * MS {
            let now = jitter.deadline + random.u64(..=latency_ns);
            let (timer, next_period) = jitter.next_period();
            let Timer { started, period_ns } = jitter.timers[timer];
            ticks.extend((started + period_ns..=now).step_by(period_ns as usize));
            jitter.restarted(now, next_period);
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
            assert!(
                latency_ns > 5 * MS || worst <= Some(7),
                "{in_each_100_ms:?}"
            );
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
