//! Makes each thread's samples add up to the time that it ran, which its switches tell.
//!
//! A thread's own timer starts with the thread, so it never fires in a short one. It may also be
//! barred from the kernel, or find its ring full. The time that is left over is shown as unknown.

use std::ops::Range;

use fastrand::Rng;
use foldhash::HashMap;
use tracyd_recording::Time;

/// The two timers together can be less than two periods short of firing. So running time beyond
/// this many periods will never get a sample.
const PENDING_PERIODS: i64 = 3;
/// The chance of dropping a sample is the surplus of samples over this. A larger number spreads the
/// drops more evenly over a loop's phases, and a smaller one keeps the total closer.
const SURPLUS_DIVISOR: f64 = 16.0;

/// A callback for the time and the thread of each period that has no sample.
pub(super) type OnUnsampled<'a> = &'a mut dyn FnMut(Time, u32);

/// Compares each thread's running time with its samples. Call `advance` before each record.
pub struct CpuTime {
    /// The period that the timers were chosen for, and what a sample stands for now.
    first_period_ns: u64,
    period_ns: u64,
    /// By thread and CPU, as the timers are: the running time that no sample stands for yet.
    unsampled_ns: HashMap<u32, HashMap<u16, i64>>,
    /// By CPU: the thread there, and up to when its time has been counted.
    running: HashMap<u16, (u32, Time)>,
    /// By CPU: until when its switches are missing.
    gaps: HashMap<u16, Time>,
    /// All the time that has been counted, of all threads.
    total_ns: u64,
    /// Before this time no thread runs past its pending periods.
    next_check: Time,
    /// How many samples too many the timers have given, since they run faster than the session's rate.
    surplus: f64,
    random: Rng,
}

impl CpuTime {
    pub(super) fn new(period_ns: u64, random: Rng) -> Self {
        Self {
            first_period_ns: period_ns,
            period_ns,
            unsampled_ns: HashMap::default(),
            running: HashMap::default(),
            gaps: HashMap::default(),
            total_ns: 0,
            next_check: Time::MAX,
            surplus: 0.0,
            random,
        }
    }

    /// Sets the time that a sample stands for, which grows when the kernel throttles the timers.
    pub fn set_period(&mut self, period_ns: u64) {
        self.period_ns = period_ns;
    }

    /// Reports the periods up to `time` that can no longer get a sample, in order of time.
    pub(super) fn advance(&mut self, time: Time, out: OnUnsampled) {
        while self.next_check <= time {
            let deadlines = self.running.keys().map(|&cpu| (self.deadline(cpu), cpu));
            let (deadline, cpu) = deadlines.min().unwrap_or((Time::MAX, 0));
            self.next_check = deadline;
            if deadline <= time
                && let Some(&(tid, _)) = self.running.get(&cpu)
            {
                self.count_until(deadline, cpu);
                *self.unsampled(tid, cpu) -= self.period_ns.cast_signed();
                out(deadline, tid);
            } else {
                break;
            }
        }
    }

    /// Notes that `cpu` runs `tid` from `time` on. `None` means no followed thread.
    pub(super) fn switch(&mut self, time: Time, cpu: u16, tid: Option<u32>) {
        self.gaps.remove(&cpu);
        self.count_until(time, cpu);
        match tid {
            Some(tid) => _ = self.running.insert(cpu, (tid, time)),
            None => _ = self.running.remove(&cpu),
        }
        self.next_check = self.next_check.min(self.deadline(cpu));
    }

    /// Notes that the switches on `cpu` are missing during `gap`, so that only samples count there.
    pub(super) fn lose_track(&mut self, gap: Range<Time>, cpu: u16) {
        self.switch(gap.start, cpu, None);
        self.gaps.insert(cpu, gap.end);
    }

    /// The threads had run for at least `charged_ns` by `time`. Returns the periods that were missed.
    pub(super) fn catch_up(&mut self, time: Time, charged_ns: u64) -> u64 {
        for cpu in Vec::from_iter(self.running.keys().copied()) {
            self.count_until(time, cpu);
        }
        let periods = charged_ns.saturating_sub(self.total_ns) / self.period_ns;
        self.total_ns += periods * self.period_ns;
        periods
    }

    /// A timer of `timer_ns` has fired. Returns whether its sample is kept.
    pub(super) fn sample(&mut self, time: Time, cpu: u16, tid: u32, timer_ns: u64) -> bool {
        let share = timer_ns as f64 / self.first_period_ns as f64;
        let ns = (share * self.period_ns as f64) as i64;
        if self.gaps.get(&cpu).is_some_and(|&end| time < end) {
            self.total_ns += ns.cast_unsigned();
        } else {
            self.switch(time, cpu, Some(tid));
            let unsampled = self.unsampled(tid, cpu);
            // The timer has counted another thread's time, or both timers were running.
            if *unsampled < ns / 4 * 3 {
                return false;
            }
            *unsampled -= ns;
        }
        self.surplus += 1.0 - share;
        let is_kept = self.random.f64() >= self.surplus / SURPLUS_DIVISOR;
        self.surplus -= f64::from(u8::from(!is_kept));
        is_kept
    }

    /// The thread has exited. What is left of a period counts as a whole one with that chance.
    pub(super) fn end(&mut self, time: Time, tid: u32, out: OnUnsampled) {
        let cpus = self.running.iter().filter(|(_, it)| it.0 == tid);
        for cpu in Vec::from_iter(cpus.map(|(&cpu, _)| cpu)) {
            self.switch(time, cpu, None);
        }
        let by_cpu = self.unsampled_ns.remove(&tid).unwrap_or_default();
        let left = by_cpu.values().sum::<i64>().max(0).cast_unsigned();
        let periods = (left + self.random.u64(..self.period_ns)) / self.period_ns;
        (0..periods).for_each(|_| out(time, tid));
    }

    fn unsampled(&mut self, tid: u32, cpu: u16) -> &mut i64 {
        let by_cpu = self.unsampled_ns.entry(tid).or_default();
        by_cpu.entry(cpu).or_default()
    }

    fn count_until(&mut self, time: Time, cpu: u16) {
        if let Some((tid, counted)) = self.running.get_mut(&cpu) {
            let (tid, ran) = (*tid, time.saturating_sub(*counted));
            *counted += ran;
            self.total_ns += ran;
            *self.unsampled(tid, cpu) += ran.cast_signed();
        }
    }

    /// When the thread on `cpu` will have run past its pending periods.
    fn deadline(&self, cpu: u16) -> Time {
        self.running.get(&cpu).map_or(Time::MAX, |&(tid, counted)| {
            let unsampled = self.unsampled_ns.get(&tid).and_then(|it| it.get(&cpu));
            let room = PENDING_PERIODS * self.period_ns.cast_signed() - unsampled.unwrap_or(&0);
            counted + room.max(0).cast_unsigned()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;
    const TIMER: u64 = 900_000;

    /// Runs one thread after another, with timers that fire where `fires` says. Returns the times
    /// of the samples that are kept, and of the unknown ones.
    fn run(threads: u32, each_ns: u64, fires: impl Fn(Time) -> bool) -> [Vec<Time>; 2] {
        let mut cpu_time = CpuTime::new(MS, Rng::with_seed(1));
        let (mut kept, mut unknown) = (Vec::new(), Vec::new());
        for tid in 0..threads {
            let out = &mut |time, of| {
                assert_eq!(of, tid);
                unknown.push(time);
            };
            let start = u64::from(tid) * each_ns;
            let ticks = (start + TIMER..start + each_ns).step_by(TIMER as usize);
            cpu_time.switch(start, 0, Some(tid));
            for time in ticks.filter(|&time| fires(time)) {
                cpu_time.advance(time, out);
                kept.extend(cpu_time.sample(time, 0, tid, TIMER).then_some(time));
            }
            cpu_time.advance(start + each_ns, out);
            cpu_time.end(start + each_ns, tid, out);
        }
        [kept, unknown]
    }

    #[test]
    fn a_faster_timer_is_thinned_to_the_rate() {
        let [kept, unknown] = run(1, 5000 * MS, |_| true);
        assert!(kept.len().abs_diff(5000) <= 4 && unknown.len() <= 1);
    }

    #[test]
    fn threads_too_short_for_a_sample_keep_their_time() {
        let [kept, unknown] = run(4000, MS / 4, |_| true);
        assert!(kept.is_empty() && unknown.len().abs_diff(1000) < 100);
    }

    #[test]
    fn a_stretch_without_samples_is_unknown_at_its_own_time() {
        let gap = 100 * MS..300 * MS;
        let [kept, unknown] = run(1, 400 * MS, |time| !gap.contains(&time));
        let in_gap = unknown.iter().filter(|time| gap.contains(time)).count();
        assert!(kept.len().abs_diff(200) <= 4 && in_gap.abs_diff(200) <= 4);
    }

    #[test]
    fn a_thread_gets_no_sample_for_its_creators_time() {
        let mut cpu_time = CpuTime::new(MS, Rng::with_seed(1));
        cpu_time.switch(0, 0, Some(1));
        assert!(!cpu_time.sample(TIMER / 2, 0, 1, TIMER));
    }
}
