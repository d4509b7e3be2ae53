//! The kernel's lane of the recording, and the moment that it has reached.

use foldhash::HashMap;
use tracyd_recording::{
    Event, Lane, Loss, SampleKind, StackEnd, StackId, TaskState, ThreadId, Time,
};

use super::schedule::Schedule;

/// Writes the kernel's events to the recording, each at the current `time`.
pub struct Timeline {
    pub lane: Lane,
    pub time: Time,
    /// Without context switches, only samples show that a thread runs.
    pub has_switches: bool,
    schedule: Schedule,
    /// By CPU: until when its switches are missing.
    gaps: HashMap<u16, Time>,
    /// Switches that must have happened, and that no record told of.
    pub missed_switches: u64,
}

impl Timeline {
    pub fn new(lane: Lane, time: Time) -> Self {
        Self {
            has_switches: !lane.recording().info().sampled.without_switches,
            lane,
            time,
            schedule: Schedule::default(),
            gaps: HashMap::default(),
            missed_switches: 0,
        }
    }

    pub fn push(&mut self, event: Event) {
        self.lane.push(&event);
    }

    pub fn note(&mut self, text: &str) {
        let time = self.time;
        self.push(Event::Note { time, text });
    }

    pub fn lose(&mut self, cause: Loss, count: u64) {
        if count > 0 {
            self.push(Event::Loss {
                time: self.time,
                cause,
                count,
            });
        }
    }

    /// Records `weight` periods of the thread's CPU time.
    pub fn sample(&mut self, cpu: u16, thread: ThreadId, stack: StackId, weight: u64) {
        // Within a gap, nothing would end the run that a sample began.
        if self.has_switches && self.gaps.get(&cpu).is_none_or(|&end| end <= self.time) {
            (self.schedule).assume_running(self.time, cpu, Some(thread), &mut to(&mut self.lane));
        }
        self.push(Event::Sample {
            time: self.time,
            thread,
            stack,
            kind: SampleKind::CpuTime,
            weight,
            cpu: Some(cpu),
        });
    }

    /// Records `count` periods of the thread's CPU time, of which no stack is known.
    pub fn unknown_samples(&mut self, thread: ThreadId, count: u64) {
        let (time, stack) = (self.time, self.lane.intern_stack(&[], StackEnd::Unknown));
        (0..count).for_each(|_| self.push(Event::cpu_sample(time, thread, stack, None)));
    }

    /// The ring for the switches on `cpu` was full from this moment on. It has room again by now.
    pub fn lose_track(&mut self, cpu: u16) {
        let time = self.time;
        (self.schedule).assume_running(time, cpu, None, &mut to(&mut self.lane));
        self.push(Event::SwitchGap { time, cpu });
        self.gaps.insert(cpu, tracyd_sys::now());
    }

    /// A foreign thread has been on `cpu` from `since` on.
    pub fn found_running(&mut self, cpu: u16, thread: ThreadId, since: Time) {
        (self.schedule).found_running(self.time, cpu, thread, since, &mut to(&mut self.lane));
    }

    /// The thread that has just taken `cpu` is outside the session.
    pub fn mark_foreign(&mut self, cpu: u16) {
        self.schedule.mark_foreign(self.time, cpu);
    }

    /// Records where a thread blocked. Call it right after the thread's switch, at the same time.
    pub fn wait(&mut self, thread: ThreadId, stack: StackId, weight: u32) {
        self.push(Event::WaitStack {
            time: self.time,
            thread,
            stack,
            weight,
        });
    }

    pub fn is_running(&self, cpu: u16, thread: ThreadId) -> bool {
        self.schedule.running_on(cpu) == Some(thread)
    }

    pub fn switch(
        &mut self,
        cpu: u16,
        from: Option<ThreadId>,
        next: Option<ThreadId>,
        state: TaskState,
    ) {
        if !self.gaps.is_empty() {
            self.gaps.remove(&cpu);
        }
        self.schedule
            .switch(self.time, cpu, from, next, state, &mut to(&mut self.lane));
    }

    pub fn wake(&mut self, cpu: u16, thread: ThreadId, waker: Option<ThreadId>) {
        self.schedule
            .wake(self.time, cpu, thread, waker, &mut to(&mut self.lane));
    }

    pub fn end_thread(&mut self, thread: ThreadId, successor: Option<ThreadId>) {
        self.schedule
            .end(self.time, thread, successor, &mut to(&mut self.lane));
    }
}

fn to(lane: &mut Lane) -> impl FnMut(Event) {
    |event| _ = lane.push(&event)
}
