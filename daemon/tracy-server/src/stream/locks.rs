//! The locks of one lane.

use foldhash::HashMap;
use tracyd_protocol::Item;
use tracyd_recording::LockEvent;

use super::omissions::Omission;
use super::output::{Output, Ticks};
use super::threads::TrackId;
use super::timeline::Timeline;

/// The viewer takes 64 threads for each lock. The last stands for all that come later: it shows
/// when they hold the lock, but their waits are only counted.
const MAX_NAMED_USERS: usize = 63;
/// How deep the viewer lets a lock be held.
const MAX_HOLDS: u32 = u8::MAX as u32;

/// The locks of one lane, as the viewer knows them.
#[derive(Default)]
pub struct Locks(HashMap<u32, Lock>);

struct Lock {
    id: u32,
    allows_sharing: bool,
    latest: Ticks,
    holds: u32,
    users: Vec<User>,
}

#[derive(Default)]
struct User {
    tid: u32,
    /// Whether it waits for the exclusive hold, and whether for a shared one.
    is_waiting: [bool; 2],
    shared_holds: u32,
}

impl Locks {
    pub fn handle(&mut self, key: u32, event: LockEvent, t: &mut Timeline) -> Option<()> {
        if let LockEvent::Announce {
            time,
            location,
            shared,
        } = event
        {
            let (id, time) = (t.issued.locks.checked_add(1)?, t.out.clamp(time));
            t.issued.locks = id;
            let location = t.names.place_by_id(location, &t.recording, &mut t.out);
            t.out.send(Item::LockAnnounce {
                id,
                time,
                location,
                shared,
            });
            self.0.insert(
                key,
                Lock {
                    id,
                    allows_sharing: shared,
                    latest: time,
                    holds: 0,
                    users: Vec::new(),
                },
            );
            return Some(());
        }

        let lock = t.out.paired(self.0.get_mut(&key))?;
        let id = lock.id;
        match event {
            LockEvent::Announce { .. } => {}
            LockEvent::Name { name } => t.out.send_with_text(name, Item::LockName { id }),
            LockEvent::Terminate { time } => {
                lock.advance(t.out.clamp(time));
                t.out.send(Item::LockTerminate {
                    id,
                    time: lock.latest,
                });
                self.0.remove(&key);
            }
            LockEvent::Mark { thread, location } => {
                let thread = t.actor_tid(thread);
                let user = lock.find(thread).filter(|&user| user < MAX_NAMED_USERS);
                user.or_else(|| t.out.omit(Omission::LockUsers))?;
                let location = t.names.place_by_id(location, &t.recording, &mut t.out);
                t.out.send(Item::LockMark {
                    thread,
                    id,
                    location,
                });
            }
            LockEvent::Wait {
                time,
                thread,
                shared,
            } => {
                lock.advance(t.out.place(time)?);
                let tid = t.actor_tid(thread);
                if lock.find(tid).is_none() && lock.users.len() >= MAX_NAMED_USERS {
                    return t.out.omit(Omission::LockUsers);
                }
                let user = lock.admit(tid, shared, t)?;
                lock.wait(user, shared, &mut t.out);
            }
            LockEvent::Obtain {
                time,
                thread,
                shared,
            } => {
                lock.advance(t.out.place(time)?);
                let user = lock.admit(t.actor_tid(thread), shared, t)?;
                lock.obtain(user, shared, &mut t.out);
            }
            LockEvent::Release {
                time,
                shared: false,
                ..
            } => {
                lock.advance(t.out.place(time)?);
                lock.holds = t.out.paired(lock.holds.checked_sub(1))?;
                if lock.holds < MAX_HOLDS {
                    t.out.send(Item::LockRelease {
                        id,
                        time: lock.latest,
                    });
                }
            }
            LockEvent::Release {
                time,
                thread,
                shared: true,
            } => {
                lock.advance(t.out.place(time)?);
                let user = lock.find(t.actor_tid(thread)).unwrap_or(MAX_NAMED_USERS);
                let user = t.out.paired(
                    lock.users
                        .get_mut(user)
                        .filter(|user| user.shared_holds > 0),
                )?;
                user.shared_holds -= 1;
                if user.shared_holds == 0 {
                    t.out.send(Item::LockSharedRelease {
                        thread: user.tid,
                        id,
                        time: lock.latest,
                    });
                }
            }
        }
        Some(())
    }
}

impl Lock {
    fn advance(&mut self, time: Ticks) {
        self.latest = self.latest.max(time);
    }

    fn find(&self, tid: u32) -> Option<usize> {
        self.users.iter().position(|user| user.tid == tid)
    }

    /// The user that `tid` goes by.
    fn admit(&mut self, tid: u32, shared: bool, t: &mut Timeline) -> Option<usize> {
        t.out
            .paired((self.allows_sharing || !shared).then_some(()))?;
        let is_full = self.users.len() >= MAX_NAMED_USERS;
        let tid = if is_full && self.find(tid).is_none() {
            t.threads[TrackId::LOCK_USERS].tid
        } else {
            tid
        };
        self.find(tid).or_else(|| {
            self.users.push(User {
                tid,
                ..User::default()
            });
            Some(self.users.len() - 1)
        })
    }

    fn wait(&mut self, user: usize, shared: bool, out: &mut Output) {
        let user = &mut self.users[user];
        user.is_waiting[usize::from(shared)] = true;
        out.send(Item::LockWait {
            thread: user.tid,
            id: self.id,
            time: self.latest,
            shared,
        });
    }

    fn obtain(&mut self, index: usize, shared: bool, out: &mut Output) {
        let (holds, limit) = if shared {
            (&mut self.users[index].shared_holds, 1)
        } else {
            (&mut self.holds, MAX_HOLDS)
        };
        *holds = holds.saturating_add(1);
        if *holds > limit {
            return;
        }
        if !self.users[index].is_waiting[usize::from(shared)] {
            self.wait(index, shared, out);
        }
        let user = &mut self.users[index];
        user.is_waiting[usize::from(shared)] = false;
        out.send(Item::LockObtain {
            thread: user.tid,
            id: self.id,
            time: self.latest,
            shared,
        });
    }
}
