//! Announced locks, with their waiters and holders.

use std::collections::BTreeMap;

use super::room::{ITEM_BYTES, Room, name_len};
use crate::{LocationId, LockEvent, ThreadId, Time};

/// Bounds the search through a lock's waiters, and through its holds, recursive ones included. A
/// further wait or hold is refused, and counted as lost.
pub const MAX_LOCK_USERS: usize = 4096;

/// The state of one announced lock.
#[derive(Clone, Debug, PartialEq)]
pub struct LockState {
    pub announced: Time,
    pub location: LocationId,
    pub shared: bool,
    pub name: Option<Box<str>>,
    pub last_time: Time,
    pub waiters: Vec<LockUser>,
    /// A thread is here once for each time that it has obtained the lock.
    pub holders: Vec<LockUser>,
}

/// A thread that waits for a lock or holds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LockUser {
    pub time: Time,
    pub thread: ThreadId,
    pub shared: bool,
}

impl LockUser {
    fn new(time: Time, thread: ThreadId, shared: bool) -> Self {
        Self {
            time,
            thread,
            shared,
        }
    }

    fn wait(self, time: Time) -> LockEvent<'static> {
        let Self { thread, shared, .. } = self;
        LockEvent::Wait {
            time,
            thread,
            shared,
        }
    }

    fn obtain(self, time: Time) -> LockEvent<'static> {
        let Self { thread, shared, .. } = self;
        LockEvent::Obtain {
            time,
            thread,
            shared,
        }
    }

    fn release(self, time: Time) -> LockEvent<'static> {
        let Self { thread, shared, .. } = self;
        LockEvent::Release {
            time,
            thread,
            shared,
        }
    }

    fn join(self, users: &mut Vec<Self>, room: &mut Room) -> Option<()> {
        (users.len() < MAX_LOCK_USERS).then_some(())?;
        room.take(ITEM_BYTES)?;
        users.push(self);
        Some(())
    }

    fn leave(self, users: &mut Vec<Self>, room: &mut Room) -> Option<()> {
        let is_self = |user: &Self| (user.thread, user.shared) == (self.thread, self.shared);
        users.remove(users.iter().rposition(is_self)?);
        users.shrink_to(4 + 2 * users.len());
        room.give_back(ITEM_BYTES);
        Some(())
    }
}

pub(super) fn apply(
    locks: &mut BTreeMap<u32, LockState>,
    lock: u32,
    event: LockEvent,
    room: &mut Room,
) -> Option<()> {
    match event {
        LockEvent::Announce {
            time,
            location,
            shared,
        } if !locks.contains_key(&lock) => {
            room.take(ITEM_BYTES)?;
            let state = LockState {
                announced: time,
                location,
                shared,
                name: None,
                last_time: time,
                waiters: Vec::new(),
                holders: Vec::new(),
            };
            locks.insert(lock, state);
        }
        LockEvent::Terminate { .. } => {
            let state = locks.remove(&lock)?;
            let items = 1 + state.waiters.len() + state.holders.len();
            room.give_back(items * ITEM_BYTES + name_len(&state.name));
        }
        _ => locks.get_mut(&lock)?.apply(event, room)?,
    }
    Some(())
}

impl LockState {
    fn apply(&mut self, event: LockEvent, room: &mut Room) -> Option<()> {
        match event {
            LockEvent::Announce { .. } | LockEvent::Terminate { .. } => return None,
            LockEvent::Name { name } => room.rename(&mut self.name, name)?,
            LockEvent::Mark { .. } => {}
            LockEvent::Wait {
                time,
                thread,
                shared,
            } => LockUser::new(time, thread, shared).join(&mut self.waiters, room)?,
            LockEvent::Obtain {
                time,
                thread,
                shared,
            } => {
                let user = LockUser::new(time, thread, shared);
                user.join(&mut self.holders, room)?;
                // A successful `try_lock` has no wait.
                user.leave(&mut self.waiters, room);
            }
            LockEvent::Release {
                time,
                thread,
                shared,
            } => LockUser::new(time, thread, shared).leave(&mut self.holders, room)?,
        }
        self.last_time = self.last_time.max(event.time().unwrap_or(0));
        Some(())
    }

    /// Whether both stem from one announcement, and not only share a number.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        let identity = |lock: &Self| (lock.announced, lock.location, lock.shared);
        identity(self) == identity(other)
    }

    pub(super) fn reopen(&self, before: Option<&Self>, emit: &mut dyn FnMut(LockEvent)) {
        if before.is_none() {
            emit(LockEvent::Announce {
                time: self.announced,
                location: self.location,
                shared: self.shared,
            });
        }
        if let Some(name) = &self.name
            && before.is_none_or(|before| before.name != self.name)
        {
            emit(LockEvent::Name { name });
        }
        let mut time = before.map_or(self.announced, |before| before.last_time);
        for holder in &self.holders {
            time = time.max(holder.time);
            emit(holder.wait(time));
            emit(holder.obtain(time));
        }
        for waiter in &self.waiters {
            time = time.max(waiter.time);
            emit(waiter.wait(time));
        }
    }

    pub(super) fn close(&self, earliest: Time, emit: &mut dyn FnMut(LockEvent)) {
        let time = self.last_time.max(earliest);
        for holder in self.holders.iter().rev() {
            emit(holder.release(time));
        }
        // Only obtaining the lock ends a wait.
        for waiter in &self.waiters {
            emit(waiter.obtain(time));
            emit(waiter.release(time));
        }
    }
}
