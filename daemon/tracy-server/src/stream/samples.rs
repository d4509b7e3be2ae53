//! Samples and wait stacks. The viewer can only count them, so each is sent as often as its weight
//! demands.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use tracyd_protocol::{Item, Version};
use tracyd_recording::{StackId, ThreadId, Time};
use tracyd_report::SampleRepeats;

use super::omissions::Omission;
use super::output::Ticks;
use super::threads::TrackId;
use super::timeline::Timeline;

/// Copies of wait stacks stand for waits that have none, so the switches bound them, whatever a
/// file claims. Further copies are counted. Weights are estimates, which is why the bound is
/// generous.
const WAIT_COPIES_PER_SWITCH: u64 = 2;
const SPARE_WAIT_COPIES: u64 = 4096;

/// Turns samples and wait stacks into copies, and keeps those until the output has room.
pub struct SampleQueue {
    /// The time that the viewer takes each sample for.
    unit_ns: u64,
    /// The sampling period that holds now.
    pub period_ns: u64,
    repeats: HashMap<TrackId, SampleRepeats>,
    wait_copies_left: u64,
    /// The copies that wait for room. Their stacks are valid only until the cursor moves on.
    due: VecDeque<Copies>,
}

/// One stack at evenly spaced times.
struct Copies {
    thread: ThreadId,
    track: TrackId,
    stack: StackId,
    is_wait: bool,
    time: Ticks,
    step: Ticks,
    count: Ticks,
}

impl SampleQueue {
    pub fn new(unit_ns: u64) -> Self {
        Self {
            unit_ns,
            period_ns: unit_ns,
            repeats: HashMap::default(),
            wait_copies_left: SPARE_WAIT_COPIES,
            due: VecDeque::new(),
        }
    }

    pub fn sample(
        &mut self,
        time: Time,
        thread: ThreadId,
        stack: StackId,
        weight: u64,
        t: &mut Timeline,
    ) -> Option<()> {
        let (time, track) = (place(time, t)?, t.actor(thread));
        let count = self.copies(track, self.period_ns.saturating_mul(weight)) as Ticks;
        (count > 0).then_some(())?;
        // The copies lie in the time for which the sample stands, as far as the thread's run
        // reaches.
        let since = t.threads[track].run_start.max(t.threads[track].sample_time);
        let step = ((time - since) / count).clamp(1, self.unit_ns as Ticks);
        self.add(thread, stack, false, (time, step, count), t)
    }

    pub fn count_switch(&mut self) {
        self.wait_copies_left += WAIT_COPIES_PER_SWITCH;
    }

    /// The viewer shows a stack as a wait's own if it has the time of the switch. The other copies
    /// lie within the run before, where they only count.
    pub fn wait(
        &mut self,
        time: Time,
        thread: ThreadId,
        stack: StackId,
        weight: u32,
        t: &mut Timeline,
    ) -> Option<()> {
        if (Version::V74..Version::V82).contains(&t.out.writer.version()) {
            return t.out.omit(Omission::OldWaitStacks);
        }
        let (time, track) = (place(time, t)?, t.actor(thread));
        let since = t.threads[track].run_start.max(t.threads[track].sample_time);
        let wanted = u64::from(weight.saturating_sub(1));
        let room = (time - since - 1).max(0) as u64;
        let copies = wanted.min(room).min(self.wait_copies_left);
        self.wait_copies_left -= copies;
        if copies < wanted {
            t.out.omissions.add(Omission::WaitCopies, wanted - copies);
        }
        self.add(thread, stack, true, (time, 1, copies as Ticks + 1), t)
    }

    /// Sends one copy, and returns whether one was due.
    pub fn send_next(&mut self, t: &mut Timeline) -> bool {
        let Some(copies) = self.due.front_mut() else {
            return false;
        };
        let (track, at_switch) = (copies.track, copies.is_wait);
        let process = t.threads.other_process(copies.thread, track, &t.recording);
        let context = (t.stacks).sample_context(process, at_switch, &t.recording, &t.out);
        (t.stacks).send(copies.stack, context, &t.recording, &mut t.out);
        t.out.send(Item::CallstackSample {
            time: copies.time,
            thread: t.threads[track].tid,
            at_switch,
        });
        t.threads.introduced(track, &mut t.out);
        (copies.time, copies.count) = (copies.time + copies.step, copies.count - 1);
        self.due.pop_front_if(|it| it.count == 0);
        true
    }

    fn copies(&mut self, track: TrackId, ns: u64) -> u64 {
        let unit_ns = self.unit_ns;
        if ns == unit_ns {
            return 1;
        }
        let repeats = self.repeats.entry(track).or_insert_with(|| {
            // With the same start, many short threads would all be rounded the same way.
            let mut repeats = SampleRepeats::new(unit_ns);
            repeats.copies(FixedState::default().hash_one(track) % unit_ns);
            repeats
        });
        repeats.copies(ns)
    }

    /// The last copy is at `last`, unless the thread's earlier ones leave no room.
    fn add(
        &mut self,
        thread: ThreadId,
        stack: StackId,
        is_wait: bool,
        (last, step, count): (Ticks, Ticks, Ticks),
        t: &mut Timeline,
    ) -> Option<()> {
        let track = t.actor(thread);
        let (latest, length) = (&mut t.threads[track].sample_time, step * (count - 1));
        // The viewer would merge two stacks of the same time.
        let time = (last - length).max(*latest + 1).max(t.out.clamp(0));
        if t.out.is_past_end((time + length) as Time) {
            return t.out.omit(Omission::TooLate);
        }
        *latest = time + length;
        self.due.push_back(Copies {
            thread,
            track,
            stack,
            is_wait,
            time,
            step,
            count,
        });
        Some(())
    }
}

/// A sample is never moved to the timeline's start.
fn place(time: Time, t: &mut Timeline) -> Option<Ticks> {
    t.out.place(time).filter(|&placed| placed as Time == time)
}
