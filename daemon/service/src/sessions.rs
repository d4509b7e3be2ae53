//! The sessions that the service runs, and each user's share of them.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use tracyd_control::SessionStatus;

use crate::access::Rights;
use crate::workers::Worker;

/// Each session slows every context switch of the host a little, so further ones are refused.
const MAX_SESSIONS: usize = 128;
/// Only root and the rules may take this many of the sessions.
const RESERVED_SESSIONS: usize = 64;
/// Only root may take this many of those, since users can make rules start sessions.
const ROOTS_SESSIONS: usize = 8;

/// The service's record of one running session.
#[derive(Clone)]
pub struct SessionEntry {
    pub id: u64,
    pub name: String,
    pub pids: Vec<u32>,
    /// The user who may see it, besides root and the tracyd group.
    pub owner: u32,
    /// The user whose limit it counts against, or `None` for a rule's session.
    pub starter: Option<u32>,
    /// Whether an ordinary user started it.
    pub is_restricted: bool,
    pub address: SocketAddr,
    pub rate: u32,
    pub worker: Arc<Worker>,
}

/// Says for the log what a session profiles.
pub fn subject(name: &str, pids: &[u32]) -> String {
    pids.first()
        .map_or_else(|| "the whole host".into(), |pid| format!("{name} ({pid})"))
}

/// The table of the service's sessions.
#[derive(Default)]
pub struct Sessions(Mutex<State>);

#[derive(Default)]
struct State {
    running: BTreeMap<u64, SessionEntry>,
    /// The starter of each session that is starting, and of each `stacks` call.
    permits: HashMap<u64, Option<u32>>,
    last_id: u64,
}

/// A reservation for one worker, which is given back when dropped.
pub struct SessionPermit<'a> {
    sessions: &'a Sessions,
    pub id: u64,
}

impl Sessions {
    pub fn permit(&self, starter: Option<u32>, max_per_user: usize) -> Result<SessionPermit<'_>> {
        let mut state = self.current();
        let starters: Vec<Option<u32>> = state
            .running
            .values()
            .map(|it| it.starter)
            .chain(state.permits.values().copied())
            .collect();
        let max = match starter {
            Some(0) => MAX_SESSIONS,
            Some(_) => MAX_SESSIONS - RESERVED_SESSIONS,
            None => MAX_SESSIONS - ROOTS_SESSIONS,
        };
        if let Some(1..) = starter {
            let own = starters.iter().filter(|&&other| other == starter).count();
            ensure!(
                own < max_per_user,
                "you have {own} sessions, which is the limit (`limits.sessions`); end one with `tracyd detach`"
            );
        }
        ensure!(
            starters.len() < max,
            "the service has {max} sessions, which is the limit; end one with `tracyd detach`"
        );
        state.last_id += 1;
        let id = state.last_id;
        state.permits.insert(id, starter);
        Ok(SessionPermit { sessions: self, id })
    }

    /// Whether none runs, and none is starting.
    pub fn is_empty(&self) -> bool {
        let state = self.current();
        state.running.is_empty() && state.permits.is_empty()
    }

    /// Lists the sessions that these rights cover, oldest first.
    pub fn visible(&self, rights: Rights) -> Vec<SessionEntry> {
        self.current()
            .running
            .values()
            .filter(|session| rights.cover(session.owner))
            .cloned()
            .collect()
    }

    pub fn find(&self, id: u64, rights: Rights) -> Result<SessionEntry> {
        let session = self
            .visible(rights)
            .into_iter()
            .find(|session| session.id == id);
        session.with_context(|| {
            format!("there is no session {id} that you may see; `tracyd status` lists them")
        })
    }

    fn current(&self) -> std::sync::MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap();
        state
            .running
            .retain(|_, session| !session.worker.has_ended());
        state
    }
}

impl SessionPermit<'_> {
    pub fn fill(self, session: SessionEntry) {
        self.sessions.current().running.insert(self.id, session);
    }
}

impl Drop for SessionPermit<'_> {
    fn drop(&mut self) {
        self.sessions.current().permits.remove(&self.id);
    }
}

impl SessionEntry {
    pub fn status(&self) -> SessionStatus {
        SessionStatus {
            id: self.id,
            name: self.name.clone(),
            pids: self.pids.clone(),
            uid: self.owner,
            address: self.address,
            port: self.address.port(),
            rate: self.rate,
            from_rule: self.starter.is_none(),
            worker_pid: self.worker.pid,
            seconds: self.worker.started.elapsed().as_secs(),
            progress: self.worker.progress(),
        }
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn users_leave_half_of_the_sessions_to_root_and_rules() {
        let sessions = Sessions::default();
        let refusal = |starter| sessions.permit(starter, 4).err().unwrap().to_string();
        let _users = Vec::from_iter((1..=64).map(|uid| sessions.permit(Some(uid), 4).unwrap()));
        assert!(refusal(Some(65)).contains("has 64 sessions"));
        let _rules = Vec::from_iter((0..56).map(|_| sessions.permit(None, 0).unwrap()));
        assert!(refusal(None).contains("has 120 sessions"));
        let _roots = Vec::from_iter((0..8).map(|_| sessions.permit(Some(0), 4).unwrap()));
        assert!(refusal(Some(0)).contains("has 128 sessions"));
    }
}
