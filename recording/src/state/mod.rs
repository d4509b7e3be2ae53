//! What is open on a lane, and the events that reopen or close it.

mod gpu;
mod locks;
mod room;
mod settings;
mod threads;

use std::collections::BTreeMap;

pub use gpu::{GpuState, MAX_OPEN_GPU_ZONES, OpenGpuZone};
pub use locks::{LockState, LockUser, MAX_LOCK_USERS};
pub use room::MAX_STATE_BYTES;
pub use threads::{EnteredFiber, OpenZone, ThreadState};

use crate::{
    CompactZoneEvent, Event, FrameMark, GpuEvent, LockEvent, NameId, TaskState, ThreadId, Time,
};
use room::{ITEM_BYTES, Room};
use settings::Settings;
use threads::ThreadStates;

/// A section that has been entered and not left.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenSection {
    pub time: Time,
    pub category: u16,
    pub text: Box<str>,
}

/// The last mark of one set of frames.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameSetState {
    pub last_time: Time,
    pub last_mark: FrameMark,
}

/// Follows a lane's events. It checks that they nest and pair, but not their times.
#[derive(Clone, Default)]
pub struct LaneState {
    threads: ThreadStates,
    locks: BTreeMap<u32, LockState>,
    gpus: BTreeMap<u8, GpuState>,
    sections: BTreeMap<u32, OpenSection>,
    frame_sets: BTreeMap<Option<NameId>, FrameSetState>,
    /// For each CPU, this has the thread that runs there, and since when.
    running: Vec<Option<(ThreadId, Time)>>,
    settings: Settings,
    last_time: Time,
    room: Room,
}

impl LaneState {
    /// Threads with nothing open are forgotten once there are thousands.
    pub fn thread(&self, thread: ThreadId) -> Option<&ThreadState> {
        self.threads.get(thread)
    }

    pub fn threads(&self) -> impl Iterator<Item = (ThreadId, &ThreadState)> {
        self.threads.sorted()
    }

    pub fn lock(&self, lock: u32) -> Option<&LockState> {
        self.locks.get(&lock)
    }

    pub fn locks(&self) -> impl Iterator<Item = (u32, &LockState)> {
        self.locks.iter().map(|(&lock, state)| (lock, state))
    }

    pub fn gpu(&self, context: u8) -> Option<&GpuState> {
        self.gpus.get(&context)
    }

    pub fn section(&self, section: u32) -> Option<&OpenSection> {
        self.sections.get(&section)
    }

    pub fn frame_set(&self, set: Option<NameId>) -> Option<&FrameSetState> {
        self.frame_sets.get(&set)
    }

    pub fn running(&self, cpu: u16) -> Option<ThreadId> {
        let (thread, _) = (*self.running.get(usize::from(cpu))?)?;
        Some(thread)
    }

    /// The latest time of any event so far.
    pub fn last_time(&self) -> Time {
        self.last_time
    }

    /// Whether an event that opens something may be refused for lack of room.
    /// The last 128 KiB take no locks or sections.
    pub fn is_full(&self) -> bool {
        self.room.used + (128 << 10) > MAX_STATE_BYTES
    }

    /// Returns false, and changes nothing that is open, for an event that does not fit: it needs
    /// something that is not open, opens something twice, or passes a limit.
    #[inline(always)]
    pub fn apply(&mut self, event: &Event) -> bool {
        // Zones come by the million, so they skip the large match.
        let (applied, time) = match *event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                stack,
            } => {
                let zone = OpenZone::new(time, location, stack);
                (self.threads.begin(thread, zone, &mut self.room), time)
            }
            Event::ZoneEnd { time, thread } => {
                (self.threads.end(thread, time, &mut self.room), time)
            }
            _ => (self.apply_other(event), event.time().unwrap_or(0)),
        };
        if applied.is_some() {
            self.last_time = self.last_time.max(time);
        }
        applied.is_some()
    }

    /// Applies up to `most` begins and ends from `next`, and returns how many zones began and
    /// ended.
    #[inline(always)]
    pub(crate) fn apply_compact_zones(
        &mut self,
        thread: ThreadId,
        most: usize,
        mut next: impl FnMut(usize, Time) -> Option<CompactZoneEvent>,
    ) -> (u64, u64) {
        let Some(state) = self.threads.get_mut(thread) else {
            return (0, 0);
        };
        let most = most.min((MAX_STATE_BYTES - self.room.used) / ITEM_BYTES);
        let (depth, mut last_time, mut applied) = (state.zones.len(), state.last_time, 0);
        while applied < most
            && let Some(CompactZoneEvent { time, location }) = next(state.zones.len(), last_time)
        {
            if let Some(location) = location {
                state.zones.push(OpenZone::new(time, location, None));
            } else if let Some(name) = state.zones.pop().expect("a zone is open").name {
                self.room.give_back(name.len());
            }
            (last_time, applied) = (last_time.max(time), applied + 1);
        }
        state.last_time = last_time;
        state.trim();
        self.last_time = self.last_time.max(last_time);
        self.room.used = self.room.used + state.zones.len() * ITEM_BYTES - depth * ITEM_BYTES;
        let begun = (applied + state.zones.len() - depth) / 2;
        (begun as u64, (applied - begun) as u64)
    }

    fn apply_other(&mut self, event: &Event) -> Option<()> {
        let room = &mut self.room;
        match *event {
            Event::Sample { .. } | Event::Wakeup { .. } | Event::WaitStack { .. } => {}
            Event::Switch { time, cpu, to, .. } => {
                let cpu = usize::from(cpu);
                if cpu >= self.running.len() {
                    room.exchange(self.running.len() * ITEM_BYTES, (cpu + 1) * ITEM_BYTES)?;
                    self.running.resize(cpu + 1, None);
                }
                self.running[cpu] = to.map(|thread| (thread, time));
            }
            Event::Frame { time, set, mark } => {
                match (self.frame_sets.get(&set).map(|set| set.last_mark), mark) {
                    (Some(FrameMark::Start), FrameMark::End) => {}
                    (Some(FrameMark::Start), _) | (_, FrameMark::End) => return None,
                    (None, _) => room.take(ITEM_BYTES)?,
                    _ => {}
                }
                let (last_time, last_mark) = (time, mark);
                let state = FrameSetState {
                    last_time,
                    last_mark,
                };
                self.frame_sets.insert(set, state);
            }
            Event::SectionEnter {
                time,
                section,
                category,
                text,
            } => {
                if self.sections.contains_key(&section) {
                    return None;
                }
                room.take(ITEM_BYTES + text.len())?;
                let text = text.into();
                let open = OpenSection {
                    time,
                    category,
                    text,
                };
                self.sections.insert(section, open);
            }
            Event::SectionLeave { section, .. } => {
                room.give_back(ITEM_BYTES + self.sections.remove(&section)?.text.len());
            }
            Event::Lock { lock, event } => locks::apply(&mut self.locks, lock, event, room)?,
            Event::Gpu { context, event } => gpu::apply(&mut self.gpus, context, event, room)?,
            _ => {
                self.threads.apply(event, room)?;
                self.settings.apply(event, room)?;
            }
        }
        Some(())
    }

    /// Emits the events that lead to this state from `before`, once that has been [closed].
    /// What `before` has announced is not announced again, and nothing reopens before it closed.
    ///
    /// [closed]: Self::close
    pub(crate) fn reopen(&self, before: &Self, emit: &mut dyn FnMut(Event)) {
        for (&lock, old) in &before.locks {
            if !self.locks.get(&lock).is_some_and(|new| new.is_same(old)) {
                let time = old.last_time;
                let event = LockEvent::Terminate { time };
                emit(Event::Lock { lock, event });
            }
        }
        self.settings.reopen(&before.settings, emit);
        self.threads.reopen(&before.threads, emit);
        for (&lock, state) in &self.locks {
            let old = before.locks.get(&lock).filter(|old| state.is_same(old));
            state.reopen(old, &mut |event| emit(Event::Lock { lock, event }));
        }
        for (&context, state) in &self.gpus {
            let old = before.gpus.get(&context);
            state.reopen(old, &mut |event| emit(Event::Gpu { context, event }));
        }
        for (&section, open) in &self.sections {
            emit(Event::SectionEnter {
                time: open.time,
                section,
                category: open.category,
                text: &open.text,
            });
        }
        for (set, time) in self.started_frames() {
            let mark = FrameMark::Start;
            emit(Event::Frame { time, set, mark });
        }
        let mut running: Vec<_> = self.running_threads().collect();
        running.sort_by_key(|&(_, _, since)| since);
        for (cpu, thread, since) in running {
            emit(Event::Switch {
                time: since.max(before.last_time),
                cpu,
                from: None,
                to: Some(thread),
                state: TaskState::Ready,
            });
        }
    }

    /// Emits the events that close all that is open, each at `earliest` or at its own last event.
    /// Locks and GPU contexts stay announced.
    pub(crate) fn close(&self, earliest: Time, emit: &mut dyn FnMut(Event)) {
        self.threads.close(earliest, emit);
        for (&lock, state) in &self.locks {
            state.close(earliest, &mut |event| emit(Event::Lock { lock, event }));
        }
        for (&context, state) in &self.gpus {
            let emit = &mut |event: GpuEvent| emit(Event::Gpu { context, event });
            state.close(earliest, emit);
        }
        for (&section, open) in &self.sections {
            let time = open.time.max(earliest);
            emit(Event::SectionLeave { time, section });
        }
        for (set, start) in self.started_frames() {
            let (time, mark) = (start.max(earliest), FrameMark::End);
            emit(Event::Frame { time, set, mark });
        }
        for (cpu, thread, _) in self.running_threads() {
            emit(Event::Switch {
                time: self.last_time.max(earliest),
                cpu,
                from: Some(thread),
                to: None,
                state: TaskState::Ready,
            });
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.room.used
    }

    fn started_frames(&self) -> impl Iterator<Item = (Option<NameId>, Time)> {
        let sets = self.frame_sets.iter();
        sets.filter(|(_, state)| state.last_mark == FrameMark::Start)
            .map(|(&set, state)| (set, state.last_time))
    }

    fn running_threads(&self) -> impl Iterator<Item = (u16, ThreadId, Time)> {
        (0..=u16::MAX)
            .zip(&self.running)
            .filter_map(|(cpu, slot)| slot.map(|(thread, since)| (cpu, thread, since)))
    }
}
