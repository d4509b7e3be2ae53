//! Bounds the crashes that wait in the crash monitor for their names and for the store.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_capture::Identity;

/// Each waiting crash holds its stacks in memory. These limits let one crash loop leave room for
/// other programs, and one user for others. Further crashes are counted in the log.
const MAX_PER_PROGRAM: usize = 1000;
const MAX_PER_USER: usize = 1500;
const MAX_TOTAL: usize = 4000;

/// A place in the backlog, which is taken for as long as this is held.
pub type Ticket = Arc<()>;

/// The counts of the waiting crashes, by user and program.
#[derive(Default)]
pub struct Backlog {
    programs: HashMap<(u32, String), Ticket>,
    refused: u64,
}

impl Backlog {
    pub fn admit(&mut self, identity: &Identity) -> Option<Ticket> {
        let waiting = |ticket: &Ticket| Arc::strong_count(ticket) - 1;
        self.programs.retain(|_, ticket| waiting(ticket) > 0);
        let total: usize = self.programs.values().map(waiting).sum();
        let own = (self.programs.iter()).filter(|((uid, _), _)| *uid == identity.real_uid);
        let own: usize = own.map(|(_, ticket)| waiting(ticket)).sum();
        let key = (identity.real_uid, identity.exe.clone());
        let ticket = self.programs.entry(key).or_default();
        let has_room = total < MAX_TOTAL && own < MAX_PER_USER && waiting(ticket) < MAX_PER_PROGRAM;
        self.refused += u64::from(!has_room);
        has_room.then(|| ticket.clone())
    }

    pub fn take_refused(&mut self) -> u64 {
        mem::take(&mut self.refused)
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn a_crash_loop_is_counted_and_leaves_room_for_others() {
        let mut backlog = Backlog::default();
        let mut crash = |real_uid| {
            let identity = Identity {
                real_uid,
                ..Identity::default()
            };
            Vec::from_iter((0..1100).filter_map(|_| backlog.admit(&identity)))
        };
        let waiting = [1, 2, 3, 4, 5].map(&mut crash);
        assert_eq!(waiting.map(|it| it.len()), [1000, 1000, 1000, 1000, 0]);
        assert_eq!(crash(5).len(), 1000);
        assert_eq!(backlog.take_refused(), 1600);
    }

    #[test]
    fn one_users_programs_leave_room_for_other_users() {
        let mut backlog = Backlog::default();
        let mut crash = |real_uid, copy: u32| {
            let exe = copy.to_string();
            backlog.admit(&Identity {
                real_uid,
                exe,
                ..Identity::default()
            })
        };
        let waiting = Vec::from_iter((0..5000).filter_map(|number| crash(1, number % 5)));
        assert!(waiting.len() == MAX_PER_USER && crash(0, 0).is_some());
    }
}
