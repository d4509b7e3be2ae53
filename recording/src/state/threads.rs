//! Open zones and entered fibers.

use foldhash::HashMap;

use super::room::{ITEM_BYTES, Room, name_len};
use crate::{Event, LocationId, StackId, ThreadId, Time};

/// Threads with nothing open are remembered up to about this many.
const MAX_IDLE_THREADS: usize = 4096;
const THREAD_BYTES: usize = 4 * ITEM_BYTES;

/// The zones that are open on one thread or fiber, and the fiber that it runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ThreadState {
    /// The time of its last zone or fiber event.
    pub last_time: Time,
    /// Outermost first.
    pub zones: Vec<OpenZone>,
    pub fiber: Option<EnteredFiber>,
    pub group: Option<i32>,
}

impl ThreadState {
    #[inline(always)]
    pub(super) fn trim(&mut self) {
        if self.zones.capacity() > 64 + 4 * self.zones.len() {
            self.zones.shrink_to(2 * self.zones.len());
        }
    }
}

/// A zone that has begun and not ended.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenZone {
    pub time: Time,
    pub location: LocationId,
    pub stack: Option<StackId>,
    pub name: Option<Box<str>>,
    pub color: Option<u32>,
}

impl OpenZone {
    #[inline]
    pub(super) fn new(time: Time, location: LocationId, stack: Option<StackId>) -> Self {
        Self {
            time,
            location,
            stack,
            name: None,
            color: None,
        }
    }
}

/// The fiber that a thread is running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EnteredFiber {
    pub time: Time,
    pub fiber: ThreadId,
    pub group: i32,
}

/// The state of each of a lane's threads.
#[derive(Clone, Default)]
pub(super) struct ThreadStates {
    states: Vec<(ThreadId, ThreadState)>,
    indexes: HashMap<ThreadId, usize>,
    /// Events come in runs of one thread, which this finds without hashing.
    last_index: usize,
    len_after_pruning: usize,
}

impl ThreadStates {
    #[inline]
    fn index(&self, thread: ThreadId) -> Option<usize> {
        match self.states.get(self.last_index) {
            Some((last, _)) if *last == thread => Some(self.last_index),
            _ => self.look_up(thread),
        }
    }

    #[inline(never)]
    fn look_up(&self, thread: ThreadId) -> Option<usize> {
        self.indexes.get(&thread).copied()
    }

    #[inline]
    pub fn get(&self, thread: ThreadId) -> Option<&ThreadState> {
        Some(&self.states[self.index(thread)?].1)
    }

    #[inline]
    pub fn get_mut(&mut self, thread: ThreadId) -> Option<&mut ThreadState> {
        self.last_index = self.index(thread)?;
        Some(&mut self.states[self.last_index].1)
    }

    #[inline]
    fn get_or_add(&mut self, thread: ThreadId, room: &mut Room) -> Option<&mut ThreadState> {
        self.last_index = match self.index(thread) {
            Some(index) => index,
            None => self.add(thread, room)?,
        };
        Some(&mut self.states[self.last_index].1)
    }

    #[cold]
    fn add(&mut self, thread: ThreadId, room: &mut Room) -> Option<usize> {
        let len = self.states.len();
        if len >= self.len_after_pruning + MAX_IDLE_THREADS {
            self.states
                .retain(|(_, state)| !state.zones.is_empty() || state.fiber.is_some());
            self.indexes = self.states.iter().map(|(id, _)| *id).zip(0..).collect();
            self.len_after_pruning = self.states.len();
            room.give_back((len - self.states.len()) * THREAD_BYTES);
        }
        room.take(THREAD_BYTES)?;
        self.indexes.insert(thread, self.states.len());
        self.states.push((thread, ThreadState::default()));
        Some(self.states.len() - 1)
    }

    pub fn sorted(&self) -> impl Iterator<Item = (ThreadId, &ThreadState)> {
        let mut states: Vec<_> = self.states.iter().map(|(id, it)| (*id, it)).collect();
        states.sort_by_key(|&(id, _)| id);
        states.into_iter()
    }

    #[inline(always)]
    pub fn begin(&mut self, thread: ThreadId, zone: OpenZone, room: &mut Room) -> Option<()> {
        let state = self.get_or_add(thread, room)?;
        room.take(ITEM_BYTES)?;
        state.last_time = state.last_time.max(zone.time);
        state.zones.push(zone);
        Some(())
    }

    #[inline(always)]
    pub fn end(&mut self, thread: ThreadId, time: Time, room: &mut Room) -> Option<()> {
        let state = self.get_mut(thread)?;
        room.give_back(ITEM_BYTES + name_len(&state.zones.pop()?.name));
        state.last_time = state.last_time.max(time);
        state.trim();
        Some(())
    }

    fn innermost(&mut self, thread: ThreadId) -> Option<&mut OpenZone> {
        self.get_mut(thread)?.zones.last_mut()
    }

    pub fn apply(&mut self, event: &Event, room: &mut Room) -> Option<()> {
        match *event {
            Event::ZoneText { thread, .. }
            | Event::ZoneValue { thread, .. }
            | Event::ZoneCut { thread } => {
                self.innermost(thread)?;
            }
            Event::ZoneName { thread, name } => {
                room.rename(&mut self.innermost(thread)?.name, name)?;
            }
            Event::ZoneColor { thread, color } => self.innermost(thread)?.color = Some(color),
            Event::FiberEnter {
                time,
                thread,
                fiber,
                group,
            } => {
                let state = self.get_or_add(thread, room)?;
                state.fiber = Some(EnteredFiber { time, fiber, group });
                state.last_time = state.last_time.max(time);
            }
            Event::FiberLeave { time, thread } => {
                let state = self.get_mut(thread)?;
                state.fiber.take()?;
                state.last_time = state.last_time.max(time);
            }
            Event::ThreadGroup { thread, group } => {
                self.get_or_add(thread, room)?.group = Some(group);
            }
            _ => {}
        }
        Some(())
    }

    pub fn reopen(&self, before: &Self, emit: &mut dyn FnMut(Event)) {
        let closed_at = |thread| before.get(thread).map_or(0, |state| state.last_time);
        for (thread, state) in self.sorted() {
            for zone in &state.zones {
                emit(Event::ZoneBegin {
                    time: zone.time.max(closed_at(thread)),
                    thread,
                    location: zone.location,
                    stack: zone.stack,
                });
                if let Some(name) = &zone.name {
                    emit(Event::ZoneName { thread, name });
                }
                if let Some(color) = zone.color {
                    emit(Event::ZoneColor { thread, color });
                }
            }
            if let Some(EnteredFiber { time, fiber, group }) = state.fiber {
                emit(Event::FiberEnter {
                    time: time.max(closed_at(thread)),
                    thread,
                    fiber,
                    group,
                });
            }
            if let Some(group) = state.group {
                emit(Event::ThreadGroup { thread, group });
            }
        }
    }

    pub fn close(&self, earliest: Time, emit: &mut dyn FnMut(Event)) {
        for (thread, state) in self.sorted() {
            let time = state.last_time.max(earliest);
            if state.fiber.is_some() {
                emit(Event::FiberLeave { time, thread });
            }
            for _ in &state.zones {
                emit(Event::ZoneEnd { time, thread });
            }
        }
    }
}
