//! Who waits for each lock, and who holds it.

use foldhash::{HashMap, HashSet};
use tracyd_protocol::Item;

use super::context::Context;
use super::model::{Lock, LockAction, LockEvent, Span};
use super::rejection::Checked;

const MAX_THREADS_PER_LOCK: usize = 64;
const UNKNOWN: &str = "the lock was not announced";

/// Checks lock events, and keeps the state of each lock.
#[derive(Default)]
pub struct Locks(HashMap<u32, State>);

#[derive(Default)]
struct State {
    last_time: i64,
    users: HashSet<u32>,
    /// Threads, and whether they wait to share.
    waiting: HashSet<(u32, bool)>,
    sharing: HashSet<u32>,
    owner: u32,
    depth: u8,
}

impl Locks {
    pub fn check(&mut self, cx: &mut Context, item: Item) -> Checked {
        match item {
            Item::LockAnnounce {
                id,
                time,
                location,
                shared,
            } => {
                let earlier = self.0.insert(id, State::default());
                require!(earlier.is_none(), "a lock is announced twice");
                let location = cx.location(Some(location))?;
                let lock = Lock {
                    location: cx.model.locations[location].location.clone(),
                    custom_name: None,
                    shared,
                    lifetime: Span::open(cx.any_time(time)),
                    events: Vec::new(),
                };
                cx.model.locks.insert(id, lock);
            }
            Item::LockTerminate { id, time } => lock(cx, id)?.lifetime.end = Some(cx.time(time)?),
            Item::LockName { id } => lock(cx, id)?.custom_name = Some(cx.slots.single.take()?),
            Item::LockWait {
                thread,
                id,
                time,
                shared,
            } => {
                let state = self.record(cx, id, thread, time, LockAction::Wait, shared)?;
                state.waiting.insert((thread, shared));
            }
            Item::LockObtain {
                thread,
                id,
                time,
                shared,
            } => {
                let state = self.record(cx, id, thread, time, LockAction::Obtain, shared)?;
                let waited = state.waiting.remove(&(thread, shared));
                require!(waited, "a lock is obtained without a wait");
                if shared {
                    require!(state.sharing.insert(thread), "a thread shares a lock twice");
                } else {
                    state.owner = thread;
                    state.depth = (state.depth.checked_add(1)).ok_or("a lock is held too deep")?;
                }
            }
            Item::LockRelease { id, time } => {
                let owner = self.0.get(&id).ok_or(UNKNOWN)?.owner;
                let state = self.record(cx, id, owner, time, LockAction::Release, false)?;
                state.depth = (state.depth.checked_sub(1)).ok_or("a free lock is released")?;
            }
            Item::LockSharedRelease { thread, id, time } => {
                let state = self.record(cx, id, thread, time, LockAction::Release, true)?;
                let shared = state.sharing.remove(&thread);
                require!(shared, "a thread releases a lock that it does not share");
            }
            Item::LockMark {
                thread,
                id,
                location,
            } => {
                let used = self.0.get(&id).ok_or(UNKNOWN)?.users.contains(&thread);
                require!(used, "a thread marks a lock that it never used");
                let location = cx.location(Some(location))?;
                let location = cx.model.locations[location].location.clone();
                let marked = lock(cx, id)?.events.iter_mut().rfind(|event| {
                    event.thread == u64::from(thread) && event.action != LockAction::Release
                });
                if let Some(event) = marked {
                    event.mark = Some(location);
                }
            }
            _ => unreachable!("not an event of a lock"),
        }
        Ok(())
    }

    fn record(
        &mut self,
        cx: &mut Context,
        id: u32,
        thread: u32,
        time: i64,
        action: LockAction,
        shared: bool,
    ) -> Checked<&mut State> {
        let state = self.0.get_mut(&id).ok_or(UNKNOWN)?;
        let time = cx.time(time)?;
        require!(state.last_time <= time, "a lock goes back in time");
        state.last_time = time;
        state.users.insert(thread);
        require!(
            state.users.len() <= MAX_THREADS_PER_LOCK,
            "too many threads use one lock"
        );
        let event = LockEvent {
            time,
            thread: cx.notice(thread)?,
            action,
            shared,
            mark: None,
        };
        cx.model.counts.lock_events += 1;
        let kept = cx.keep_events.then_some(event);
        let lock = lock(cx, id)?;
        require!(lock.shared || !shared, "an exclusive lock is shared");
        lock.events.extend(kept);
        Ok(state)
    }
}

fn lock(cx: &mut Context, id: u32) -> Checked<&mut Lock> {
    Ok(cx.model.locks.get_mut(&id).ok_or(UNKNOWN)?)
}
