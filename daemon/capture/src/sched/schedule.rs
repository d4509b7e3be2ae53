//! Keeps the record of who runs where consistent, though it starts midway and may have gaps.
//!
//! Only the thread that last switched in on a CPU switches out there, and no thread runs on two.

use foldhash::HashMap;
use tracyd_ebpf::SchedState;
use tracyd_recording::{Event, TaskState, ThreadId, Time};

/// Tracks which thread runs on each CPU, and emits the switches that keep the recording consistent.
#[derive(Default)]
pub struct Schedule {
    running: Vec<Option<ThreadId>>,
    cpus: HashMap<ThreadId, u16>,
    /// Since when each CPU has run the foreign thread that it runs now.
    foreign_since: HashMap<u16, Time>,
    /// The kernel announces a wake-up as it begins, which can be just before its thread has left
    /// the CPU. Such a one counts only if no other follows.
    early_wakeups: HashMap<ThreadId, (u16, Option<ThreadId>)>,
}

impl Schedule {
    pub fn switch(
        &mut self,
        time: Time,
        cpu: u16,
        from: Option<ThreadId>,
        to: Option<ThreadId>,
        state: TaskState,
        out: &mut impl FnMut(Event),
    ) {
        self.assume_running(time, cpu, from, out);
        if let Some(thread) = to.filter(|_| to != from) {
            self.preempt(time, thread, out);
            if let Some((cpu, waker)) = self.take_early_wakeup(Some(thread)) {
                out(Event::Wakeup {
                    time,
                    cpu,
                    thread,
                    waker,
                });
            }
        }
        if matches!(state, TaskState::Ready | TaskState::Dead) {
            self.take_early_wakeup(from);
        }
        self.record(time, cpu, to, state, out);
    }

    pub fn wake(
        &mut self,
        time: Time,
        cpu: u16,
        thread: ThreadId,
        waker: Option<ThreadId>,
        out: &mut impl FnMut(Event),
    ) {
        if self.cpus.contains_key(&thread) {
            self.early_wakeups.insert(thread, (cpu, waker));
        } else {
            self.take_early_wakeup(Some(thread));
            out(Event::Wakeup {
                time,
                cpu,
                thread,
                waker,
            });
        }
    }

    pub fn running_on(&self, cpu: u16) -> Option<ThreadId> {
        self.running.get(usize::from(cpu)).copied().flatten()
    }

    /// Notes that `thread` runs on `cpu`, whether or not a switch brought it there.
    #[inline]
    pub fn assume_running(
        &mut self,
        time: Time,
        cpu: u16,
        thread: Option<ThreadId>,
        out: &mut impl FnMut(Event),
    ) {
        if self.running_on(cpu) == thread {
            return;
        }
        if let Some(thread) = thread {
            self.preempt(time, thread, out);
        }
        self.withdraw_foreign_run(time, cpu, out);
        self.record(time, cpu, thread, TaskState::Ready, out);
    }

    /// A foreign `thread` has been on `cpu` from `since` on, whether or not a switch said so.
    pub fn found_running(
        &mut self,
        time: Time,
        cpu: u16,
        thread: ThreadId,
        since: Time,
        out: &mut impl FnMut(Event),
    ) {
        if self.running_on(cpu) != Some(thread) {
            self.preempt(time, thread, out);
            self.withdraw_foreign_run(time, cpu, out);
            out(Event::FoundRunning {
                time,
                cpu,
                thread: Some(thread),
                since: since.min(time),
            });
            self.record(time, cpu, Some(thread), TaskState::Ready, out);
            self.mark_foreign(time, cpu);
        }
    }

    /// The thread that has just taken `cpu` is outside the session.
    pub fn mark_foreign(&mut self, time: Time, cpu: u16) {
        self.foreign_since.insert(cpu, time);
    }

    /// The switch that ended the run on `cpu` is missing. No sample shows how long a foreign thread
    /// stayed, so it is charged with none of that time.
    fn withdraw_foreign_run(&mut self, time: Time, cpu: u16, out: &mut impl FnMut(Event)) {
        if let Some(since) = self.foreign_since.remove(&cpu) {
            out(Event::FoundRunning {
                time,
                cpu,
                thread: None,
                since,
            });
        }
    }

    /// `thread` has ended. Any CPU that it still seems to hold goes to `successor`.
    pub fn end(
        &mut self,
        time: Time,
        thread: ThreadId,
        successor: Option<ThreadId>,
        out: &mut impl FnMut(Event),
    ) {
        self.take_early_wakeup(Some(thread));
        if let Some(&cpu) = self.cpus.get(&thread) {
            self.record(time, cpu, successor, TaskState::Dead, out);
        }
    }

    fn preempt(&mut self, time: Time, thread: ThreadId, out: &mut impl FnMut(Event)) {
        if let Some(&cpu) = self.cpus.get(&thread) {
            self.withdraw_foreign_run(time, cpu, out);
            self.record(time, cpu, None, TaskState::Ready, out);
        }
    }

    fn take_early_wakeup(&mut self, thread: Option<ThreadId>) -> Option<(u16, Option<ThreadId>)> {
        self.early_wakeups
            .remove(&thread.filter(|_| !self.early_wakeups.is_empty())?)
    }

    fn record(
        &mut self,
        time: Time,
        cpu: u16,
        to: Option<ThreadId>,
        state: TaskState,
        out: &mut impl FnMut(Event),
    ) {
        let index = usize::from(cpu);
        if index >= self.running.len() {
            self.running.resize(index + 1, None);
        }
        let from = std::mem::replace(&mut self.running[index], to);
        if from == to {
            return;
        }
        if let Some(from) = from {
            self.cpus.remove(&from);
            self.foreign_since.remove(&cpu);
        }
        if let Some(to) = to {
            self.cpus.insert(to, cpu);
        }
        out(Event::Switch {
            time,
            cpu,
            from,
            to,
            state,
        });
    }
}

/// Translates the kernel's state bits, which `include/linux/sched.h` defines.
pub fn task_state(SchedState(bits): SchedState) -> TaskState {
    const NO_LOAD: u16 = 0x400;
    match bits.trailing_zeros() {
        0 => TaskState::Sleeping,
        1 if bits & NO_LOAD != 0 => TaskState::Idle,
        1 => TaskState::Uninterruptible,
        2 => TaskState::Stopped,
        3 => TaskState::Traced,
        6 => TaskState::Parked,
        7 => TaskState::Dead,
        _ => TaskState::Ready,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::array::uniform2;
    use proptest::collection::vec;
    use proptest::prelude::Strategy;

    /// The kind of input, its CPU, and two threads, of which either may be the idle task.
    type Input = (u8, u16, [Option<ThreadId>; 2]);

    fn inputs() -> impl Strategy<Value = Vec<Input>> {
        let thread = (0..6u32).prop_map(|id| (id > 0).then_some(ThreadId(id)));
        vec((0..4u8, 0..3u16, uniform2(thread)), 0..400)
    }

    #[test]
    fn any_input_gives_a_consistent_record() {
        let mut switches = 0;
        tracyd_test_support::for_all(120, inputs(), |inputs| switches += check(&inputs));
        assert!(switches > 10_000);
    }

    /// Checks each event against the threads that run, and returns the number of switches.
    fn check(inputs: &[Input]) -> u32 {
        let mut schedule = Schedule::default();
        let mut running = [None; 3];
        let mut switches = 0;
        let out = &mut |event: Event| match event {
            Event::Switch { cpu, from, to, .. } => {
                assert_eq!(running[usize::from(cpu)], from);
                assert!(to.is_none() || !running.contains(&to));
                running[usize::from(cpu)] = to;
                switches += 1;
            }
            Event::Wakeup { thread, .. } => assert!(!running.contains(&Some(thread))),
            other => panic!("{other:?}"),
        };
        for (time, &(kind, cpu, [first, second])) in (0..).zip(inputs) {
            match (kind, first) {
                (0, Some(thread)) => schedule.wake(time, cpu, thread, second, out),
                (1, Some(thread)) => schedule.end(time, thread, None, out),
                (2, _) => schedule.assume_running(time, cpu, first, out),
                _ => schedule.switch(time, cpu, first, second, TaskState::Sleeping, out),
            }
        }
        switches
    }

    #[test]
    fn a_foreign_run_whose_end_is_missing_is_withdrawn() {
        let [own, foreign] = [1, 2].map(|id| Some(ThreadId(id)));
        let mut schedule = Schedule::default();
        let mut corrections = Vec::new();
        let out = &mut |event: Event| {
            if let Event::FoundRunning {
                time,
                thread,
                since,
                ..
            } = event
            {
                corrections.push((since..time, thread));
            }
        };
        for (time, is_reported) in [(10, true), (20, false)] {
            schedule.switch(time, 0, own, foreign, TaskState::Ready, out);
            schedule.mark_foreign(time, 0);
            if is_reported {
                schedule.switch(time + 1, 0, foreign, own, TaskState::Sleeping, out);
            }
            schedule.assume_running(time + 5, 0, own, out);
        }
        assert_eq!(corrections, [(20..25, None)]);
    }

    #[test]
    fn a_wakeup_that_overtakes_the_switch_out_is_kept() {
        let (sleeper, waker) = (ThreadId(1), Some(ThreadId(2)));
        let mut schedule = Schedule::default();
        let mut wakeups = Vec::new();
        let out = &mut |event: Event| {
            if let Event::Wakeup { time, waker, .. } = event {
                wakeups.push((time, waker));
            }
        };
        schedule.assume_running(1, 0, Some(sleeper), out);
        schedule.wake(2, 1, sleeper, waker, out);
        schedule.switch(3, 0, Some(sleeper), None, TaskState::Sleeping, out);
        schedule.switch(4, 0, None, Some(sleeper), TaskState::Ready, out);
        assert_eq!(wakeups, [(4, waker)]);
    }
}
