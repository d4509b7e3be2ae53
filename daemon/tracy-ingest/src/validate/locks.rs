//! A lock is announced, and then waited for, obtained and released in the order of time.

use foldhash::HashMap;
use tracyd_recording::{Event, LocationId, LockEvent, LockState, LockUser, ThreadId, Time};

use super::checker::Checker;
use super::output::Output;
use super::rule::Rule;

/// A viewer counts the holds of a lock in one byte. Further holds are dropped, and count as a
/// fault.
const MAX_RECURSION: usize = 255;

/// The locks that a client has announced.
#[derive(Default)]
pub struct Locks {
    announced: HashMap<u32, Lock>,
    last_number: u32,
}

struct Lock {
    /// Its number in the lane, which is never used twice.
    number: u32,
    /// Releases that are still to come, of holds that the lane does not have.
    spare_releases: u64,
    spare_shared_releases: u64,
}

impl Lock {
    fn state<'o>(&self, out: &'o Output) -> &'o LockState {
        let state = out.lane.state().lock(self.number);
        state.expect("only locks that the lane took are kept")
    }

    fn push(&self, out: &mut Output, event: LockEvent) -> bool {
        let lock = self.number;
        out.lane.push(&Event::Lock { lock, event })
    }

    fn spare(&mut self, shared: bool) -> &mut u64 {
        match shared {
            true => &mut self.spare_shared_releases,
            false => &mut self.spare_releases,
        }
    }

    fn wait(&self, out: &mut Output, time: Time, thread: ThreadId, shared: bool) -> bool {
        let wait = LockEvent::Wait {
            time,
            thread,
            shared,
        };
        has(&self.state(out).waiters, thread, shared) || self.push(out, wait)
    }

    fn release(&self, out: &mut Output, time: Time, thread: ThreadId, shared: bool) {
        let release = LockEvent::Release {
            time,
            thread,
            shared,
        };
        self.push(out, release);
    }

    /// Returns the thread that holds it exclusively, and how often.
    fn owner(&self, out: &Output) -> Option<(ThreadId, usize)> {
        let mut holds = self.state(out).holders.iter().filter(|hold| !hold.shared);
        Some((holds.next()?.thread, 1 + holds.count()))
    }
}

fn has(users: &[LockUser], thread: ThreadId, shared: bool) -> bool {
    (users.iter()).any(|user| (user.thread, user.shared) == (thread, shared))
}

impl Locks {
    fn find(&mut self, out: &mut Output, id: u32) -> Option<&mut Lock> {
        let lock = self.announced.get_mut(&id);
        if lock.is_none() {
            // An on-demand client repeats the last events of a lock that ends while it connects.
            out.unpaired(Rule::UnknownLock, None);
        }
        lock
    }

    /// Returns the lock of a timed event, if it allows the event, and the time that the event gets.
    fn admit(
        &mut self,
        out: &mut Output,
        id: u32,
        time: Time,
        shared: bool,
    ) -> Option<(&mut Lock, Time)> {
        let lock = self.find(out, id)?;
        let state = lock.state(out);
        if shared && !state.shared {
            out.fault(Rule::LockNotShared, Some(state.location));
            return None;
        }
        let time = out.in_order(time, state.last_time, "lock");
        Some((lock, time))
    }
}

impl Checker<'_, Locks> {
    pub fn announce(&mut self, id: u32, time: Time, location: LocationId, shared: bool) {
        let locks = &mut *self.state;
        if locks.announced.contains_key(&id) {
            // An on-demand client repeats the locks that are announced while it connects.
            return self.out.unpaired(Rule::LockAnnouncedTwice, Some(location));
        }
        let lock = Lock {
            number: locks.last_number,
            spare_releases: 0,
            spare_shared_releases: 0,
        };
        let announce = LockEvent::Announce {
            time,
            location,
            shared,
        };
        if self.out.has_room_for("locks") && lock.push(self.out, announce) {
            locks.last_number = locks.last_number.wrapping_add(1);
            locks.announced.insert(id, lock);
        }
    }

    pub fn terminate(&mut self, id: u32, time: Time) {
        if let Some((lock, time)) = self.state.admit(self.out, id, time, false) {
            lock.push(self.out, LockEvent::Terminate { time });
            self.state.announced.remove(&id);
        }
    }

    pub fn name(&mut self, id: u32, name: &str) {
        if let Some(lock) = self.state.find(self.out, id) {
            lock.push(self.out, LockEvent::Name { name });
        }
    }

    pub fn wait(&mut self, id: u32, time: Time, thread: ThreadId, shared: bool) {
        if let Some((lock, time)) = self.state.admit(self.out, id, time, shared) {
            lock.wait(self.out, time, thread, shared);
        }
    }

    pub fn obtain(&mut self, id: u32, time: Time, thread: ThreadId, shared: bool) {
        let out = &mut *self.out;
        let Some((lock, time)) = self.state.admit(out, id, time, shared) else {
            return;
        };
        let is_countable = match lock.owner(out) {
            _ if shared => !has(&lock.state(out).holders, thread, shared),
            Some((owner, holds)) if owner == thread => holds < MAX_RECURSION,
            // Before Tracy 0.15 a release is logged after the unlock, so the next holder can
            // overtake it.
            Some((owner, holds)) => {
                (0..holds).for_each(|_| lock.release(out, time, owner, false));
                lock.spare_releases += holds as u64;
                true
            }
            None => true,
        };
        if !is_countable {
            let (what, location) = ("holds of one lock by one thread", lock.state(out).location);
            out.fault(Rule::TooMany { what }, Some(location));
        }
        let obtain = LockEvent::Obtain {
            time,
            thread,
            shared,
        };
        // A successful `try_lock` has no wait, which a viewer insists on.
        if !(is_countable && lock.wait(out, time, thread, shared) && lock.push(out, obtain)) {
            *lock.spare(shared) += 1;
        }
    }

    /// Only a shared release names its thread.
    pub fn release(&mut self, id: u32, time: Time, reader: Option<ThreadId>) {
        let (out, shared) = (&mut *self.out, reader.is_some());
        let Some((lock, time)) = self.state.admit(out, id, time, shared) else {
            return;
        };
        let holder = match reader {
            Some(thread) => reader.filter(|_| has(&lock.state(out).holders, thread, shared)),
            None if lock.spare_releases > 0 => None,
            None => lock.owner(out).map(|(owner, _)| owner),
        };
        if let Some(thread) = holder {
            lock.release(out, time, thread, shared);
        } else if let Some(fewer) = lock.spare(shared).checked_sub(1) {
            *lock.spare(shared) = fewer;
        } else {
            let location = Some(lock.state(out).location);
            out.unpaired(Rule::LockNotHeld { event: "release" }, location);
        }
    }

    /// `thread` is `None` for one that has had no event yet.
    pub fn mark(&mut self, id: u32, thread: Option<ThreadId>, location: LocationId) {
        let out = &mut *self.out;
        let Some(lock) = self.state.find(out, id) else {
            return;
        };
        let state = lock.state(out);
        let mut users = state.holders.iter().chain(&state.waiters);
        match thread.filter(|&thread| users.any(|user| user.thread == thread)) {
            Some(thread) => _ = lock.push(out, LockEvent::Mark { thread, location }),
            None => out.unpaired(Rule::LockNotHeld { event: "mark" }, Some(location)),
        }
    }
}
