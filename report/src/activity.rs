//! Turns switches and wake-ups into stretches of running, waiting for a CPU and being blocked.

use foldhash::HashMap;
use tracyd_recording::{
    Event, LaneId, Origin, Recording, Source, StackId, TaskState, ThreadId, Time,
};

use crate::read_all;

/// The waker is whatever ended a thread's wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Waker {
    Unseen,
    Interrupt,
    Thread(ThreadId),
}

/// An activity is what a thread does between two scheduling events.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Activity {
    Running,
    /// The thread waits in the queue of this CPU, if that is known.
    Ready(Option<u16>),
    Blocked(Block),
}

/// The details of one wait in which a thread was blocked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub waker: Waker,
    pub stack: Option<StackId>,
    /// How many waits `stack` stands for.
    pub weight: u32,
    /// It began before the recording, so no other wait's stack stands for it.
    pub was_found: bool,
}

/// A stretch is a span of time in which one thread has one activity.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stretch {
    pub thread: ThreadId,
    pub start: Time,
    pub end: Time,
    pub activity: Activity,
}

/// Visits the stretches of all threads, and passes each of the kernel's events to `on_event`.
pub(crate) fn read_stretches(
    recording: &Recording,
    mut on_event: impl FnMut(&Event),
    mut visit: impl FnMut(Stretch),
) {
    let mut activities = Activities::default();
    read_all(
        recording.cursor().only(|it| it == Source::Kernel),
        |batch| {
            for event in &batch.events {
                on_event(event);
                activities.add(batch.lane, batch.origin, event, &mut visit);
            }
        },
    );
    activities.finish(recording, &mut visit);
}

fn off_cpu(state: TaskState, was_found: bool, cpu: Option<u16>) -> Option<Activity> {
    match state {
        TaskState::Ready => Some(Activity::Ready(cpu)),
        TaskState::Dead => None,
        _ => Some(Activity::Blocked(Block {
            waker: Waker::Unseen,
            stack: None,
            weight: 0,
            was_found,
        })),
    }
}

/// Yields each thread's stretches in order, each when it ends.
#[derive(Default)]
pub(crate) struct Activities {
    open: HashMap<ThreadId, (LaneId, Time, Activity)>,
    /// The time of each lane's last change.
    last_times: HashMap<LaneId, Time>,
    /// The moments from which each CPU's switches were missing.
    gaps: HashMap<u16, Vec<Time>>,
}

impl Activities {
    pub fn add(
        &mut self,
        lane: LaneId,
        origin: Origin,
        event: &Event,
        visit: &mut impl FnMut(Stretch),
    ) {
        match *event {
            Event::ThreadStart {
                time,
                thread,
                state,
            } => self.change(lane, thread, time, off_cpu(state, true, None), visit),
            Event::Switch {
                time,
                cpu,
                from,
                to,
                state,
                ..
            } => {
                if let Some(thread) = from {
                    let next =
                        off_cpu(state, false, Some(cpu)).filter(|_| origin == Origin::Recorded);
                    self.change(lane, thread, time, next, visit);
                }
                if let Some(thread) = to {
                    self.leave_queue(thread, cpu);
                    self.change(lane, thread, time, Some(Activity::Running), visit);
                }
            }
            Event::Wakeup {
                time,
                thread,
                waker,
                ..
            } => {
                match self.activity(thread) {
                    Some(Activity::Blocked(block)) => {
                        block.waker = waker.map_or(Waker::Interrupt, Waker::Thread);
                    }
                    Some(_) => return,
                    None => {}
                }
                self.change(lane, thread, time, Some(Activity::Ready(None)), visit);
            }
            Event::Migration {
                time,
                thread,
                from_cpu,
                to_cpu,
            } if self.leave_queue(thread, from_cpu) => {
                let next = Activity::Ready(Some(to_cpu));
                self.change(lane, thread, time, Some(next), visit);
            }
            Event::SwitchGap { time, cpu } => self.gaps.entry(cpu).or_default().push(time),
            Event::WaitStack {
                thread,
                stack,
                weight,
                ..
            } => {
                if let Some(Activity::Blocked(block)) = self.activity(thread) {
                    (block.stack, block.weight) = (Some(stack), weight.max(1));
                }
            }
            // What the lane's threads did while its events are missing is not guessed.
            Event::Loss { .. } if origin == Origin::Gap => {
                if let Some(time) = self.last_times.remove(&lane) {
                    self.stop(time, |it| it == lane, visit);
                }
            }
            _ => {}
        }
    }

    pub fn finish(&mut self, recording: &Recording, visit: &mut impl FnMut(Stretch)) {
        self.stop(recording.end_time(), |_| true, visit);
    }

    /// How many threads have a stretch that has not ended.
    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// The threads that have such a stretch, each with its stack if it is blocked.
    pub fn open_stacks(&self) -> impl Iterator<Item = (ThreadId, Option<StackId>)> {
        self.open
            .iter()
            .map(|(&thread, (_, _, activity))| match activity {
                Activity::Blocked(block) => (thread, block.stack),
                _ => (thread, None),
            })
    }

    /// Forgets the other threads, and all but the last gap of each CPU, so that a reader can go on for ever.
    pub fn retain(&mut self, is_kept: impl Fn(ThreadId) -> bool) {
        self.open.retain(|&thread, _| is_kept(thread));
        self.gaps
            .values_mut()
            .for_each(|it| drop(it.drain(..it.len().saturating_sub(1))));
    }

    /// The threads that wait for a CPU, and since when.
    pub fn ready_since(&self) -> impl Iterator<Item = (ThreadId, Time)> {
        let ready = (self.open.iter()).filter(|(_, it)| matches!(it.2, Activity::Ready(_)));
        ready.map(|(&thread, &(_, since, _))| (thread, since))
    }

    /// Returns whether the thread was waiting for a CPU. A wake-up does not say which, but the end
    /// of the wait does. If it began on another, the moment of the move is missing.
    fn leave_queue(&mut self, thread: ThreadId, cpu: u16) -> bool {
        let Some((_, start, Activity::Ready(queue))) = self.open.get_mut(&thread) else {
            return false;
        };
        let last_gap = queue.and_then(|it| self.gaps.get(&it)?.last());
        if last_gap.is_none_or(|gap| gap < start) {
            *queue = queue.is_none_or(|began| began == cpu).then_some(cpu);
        }
        true
    }

    fn activity(&mut self, thread: ThreadId) -> Option<&mut Activity> {
        self.open.get_mut(&thread).map(|(_, _, activity)| activity)
    }

    fn change(
        &mut self,
        lane: LaneId,
        thread: ThreadId,
        time: Time,
        next: Option<Activity>,
        visit: &mut impl FnMut(Stretch),
    ) {
        self.last_times.insert(lane, time);
        let previous = match next {
            Some(next) => self.open.insert(thread, (lane, time, next)),
            None => self.open.remove(&thread),
        };
        if let Some((_, start, activity)) = previous {
            visit(self.stretch(thread, start, time, activity));
        }
    }

    fn stop(
        &mut self,
        time: Time,
        is_on: impl Fn(LaneId) -> bool,
        visit: &mut impl FnMut(Stretch),
    ) {
        let stopped = self.open.extract_if(|_, (lane, ..)| is_on(*lane));
        for (thread, (_, start, activity)) in Vec::from_iter(stopped) {
            visit(self.stretch(thread, start, time, activity));
        }
    }

    /// A wait for a CPU counts only until that CPU's switches went missing.
    fn stretch(&self, thread: ThreadId, start: Time, end: Time, activity: Activity) -> Stretch {
        let gaps = match activity {
            Activity::Ready(Some(cpu)) => self.gaps.get(&cpu),
            _ => None,
        };
        let gap = gaps.and_then(|all| all.get(all.partition_point(|&it| it < start)));
        Stretch {
            thread,
            start,
            end: gap.map_or(end, |&it| it.min(end)).max(start),
            activity,
        }
    }
}
