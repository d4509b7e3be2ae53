//! A reader that checks what a cursor promises, without the help of `LaneState`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tracyd_recording::*;

/// The event, and what its main ids stand for.
pub fn describe(recording: &Recording, event: &Event) -> String {
    let meaning = match *event {
        Event::Sample { thread, stack, .. } => {
            let frames = recording.stack(stack).map(|it| it.frames);
            let frames = frames.iter().flat_map(|frames| frames.iter());
            let frames: Vec<_> = frames.map(|&it| recording.frame(it)).collect();
            format!("{:?} {frames:?}", recording.thread(thread))
        }
        Event::ZoneBegin { location, .. } => format!("{:?}", recording.location(location)),
        Event::Plot { plot, .. } => format!("{:?}", recording.name(plot)),
        _ => String::new(),
    };
    format!("{event:?}\t{meaning}")
}

#[derive(Default)]
pub struct LaneLog {
    pub recorded: Vec<String>,
    pub ended: bool,
    /// How many things are open under each subject.
    open: BTreeMap<String, u32>,
    times: BTreeMap<String, Time>,
    announced: BTreeSet<String>,
    bound_contexts: BTreeSet<u8>,
    running: BTreeMap<u16, ThreadId>,
}

impl LaneLog {
    fn advance(&mut self, subject: &str, time: Time) {
        let last = self.times.insert(subject.into(), time).unwrap_or(0);
        assert!(last <= time, "{subject} goes back from {last} to {time}");
    }

    fn open(&mut self, subject: String, most: u32) {
        let count = self.open.entry(subject.clone()).or_default();
        *count += 1;
        assert!(*count <= most, "{subject} is open already");
    }

    fn close(&mut self, subject: String) {
        let count = self.open.entry(subject.clone()).or_default();
        assert!(*count > 0, "{subject} is not open");
        *count -= 1;
    }

    fn check(&mut self, event: &Event) {
        match *event {
            Event::ZoneBegin { time, thread, .. } => {
                self.advance(&format!("{thread:?}"), time);
                self.open(format!("zone {thread:?}"), u32::MAX);
            }
            Event::ZoneEnd { time, thread } => {
                self.advance(&format!("{thread:?}"), time);
                self.close(format!("zone {thread:?}"));
            }
            Event::FiberEnter { thread, .. } => _ = self.open.insert(format!("{thread:?}"), 1),
            Event::FiberLeave { thread, .. } => self.close(format!("{thread:?}")),
            Event::SectionEnter { section, .. } => self.open(format!("section {section}"), 1),
            Event::SectionLeave { section, .. } => self.close(format!("section {section}")),
            Event::Frame { time, set, mark } => {
                let subject = format!("frame {set:?}");
                self.advance(&subject, time);
                match mark {
                    FrameMark::Start => self.open(subject, 1),
                    FrameMark::End => self.close(subject),
                    FrameMark::Boundary => {}
                }
            }
            Event::Switch {
                time,
                cpu,
                from,
                to,
                ..
            } => {
                self.advance("switches", time);
                assert_eq!(self.running.remove(&cpu), from);
                self.running.extend(to.map(|thread| (cpu, thread)));
            }
            Event::Lock { lock, event } => self.check_lock(format!("lock {lock}"), event),
            Event::Gpu { context, event } => self.check_gpu(context, event),
            _ => {}
        }
    }

    fn check_lock(&mut self, lock: String, event: LockEvent) {
        let is_new = self.announced.insert(lock.clone());
        assert_eq!(is_new, matches!(event, LockEvent::Announce { .. }));
        event.time().inspect(|&time| self.advance(&lock, time));
        match event {
            LockEvent::Terminate { .. } => {
                self.announced.remove(&lock);
                self.open.retain(|subject, _| !subject.starts_with(&lock));
            }
            LockEvent::Wait { thread, .. } => self.open(format!("{lock} wait {thread:?}"), 2),
            LockEvent::Obtain { thread, .. } => {
                self.open.remove(&format!("{lock} wait {thread:?}"));
                self.open(lock, 1);
            }
            LockEvent::Release { .. } => self.close(lock),
            _ => {}
        }
    }

    fn check_gpu(&mut self, context: u8, event: GpuEvent) {
        let is_new = self.announced.insert(format!("gpu {context}"));
        assert_eq!(is_new, matches!(event, GpuEvent::Context { .. }));
        let is_bound = self.bound_contexts.contains(&context);
        let zone = |thread| format!("gpu {context} {:?}", (!is_bound).then_some(thread));
        let busy = |query| format!("query {context} {query}");
        match event {
            GpuEvent::Context { thread, .. } => self.bound_contexts.extend(thread.map(|_| context)),
            GpuEvent::ZoneBegin { thread, query, .. } => {
                self.open(zone(thread), u32::MAX);
                self.open(busy(query), 1);
            }
            GpuEvent::ZoneEnd { thread, query, .. } => {
                self.close(zone(thread));
                self.open(busy(query), 1);
            }
            GpuEvent::Time { query, .. } => self.close(busy(query)),
            _ => {}
        }
    }
}

pub struct Reading {
    recording: Recording,
    cursor: Cursor,
    pub lanes: BTreeMap<LaneId, LaneLog>,
    pub missed: BTreeMap<Loss, u64>,
    pub finished: bool,
}

impl Reading {
    pub fn new(recording: &Recording) -> Self {
        Self {
            recording: recording.clone(),
            cursor: recording.cursor(),
            lanes: BTreeMap::new(),
            missed: BTreeMap::new(),
            finished: false,
        }
    }

    pub fn all(recording: &Recording) -> Self {
        let mut reading = Self::new(recording);
        reading.read(usize::MAX);
        reading
    }

    /// Stops early when there is nothing more for now.
    pub fn read(&mut self, batches: usize) {
        for _ in 0..batches {
            let batch = match self.cursor.next(Duration::ZERO) {
                Next::Batch(batch) => batch,
                Next::Idle => return,
                Next::Finished => return self.finish(),
            };
            let lane = self.lanes.entry(batch.lane).or_default();
            assert!(!lane.ended, "a batch follows the lane's end");
            lane.ended = batch.origin == Origin::End;
            for event in &batch.events {
                lane.check(event);
                if !batch.is_synthetic() {
                    lane.recorded.push(describe(&self.recording, event));
                } else if let Event::Loss { cause, count, .. } = *event {
                    *self.missed.entry(cause).or_default() += count;
                }
            }
        }
    }

    fn finish(&mut self) {
        self.finished = true;
        for (&id, lane) in &self.lanes {
            assert!(lane.ended || id == VANISHED_LANES, "{id:?} has no end");
            assert_eq!(lane.open.iter().find(|(_, count)| **count > 0), None);
            assert!(lane.running.is_empty());
        }
    }

    pub fn recorded(&self, lane: LaneId) -> &[String] {
        self.lanes.get(&lane).map_or(&[], |lane| &lane.recorded)
    }

    /// The events that were read, and those that were counted as missed.
    pub fn accounted(&self) -> usize {
        let read: usize = self.lanes.values().map(|lane| lane.recorded.len()).sum();
        read + self.missed.values().sum::<u64>() as usize
    }
}

pub fn is_subsequence<T: PartialEq>(
    part: impl IntoIterator<Item = T>,
    whole: impl IntoIterator<Item = T>,
) -> bool {
    let mut whole = whole.into_iter();
    part.into_iter().all(|item| whole.any(|it| it == item))
}
