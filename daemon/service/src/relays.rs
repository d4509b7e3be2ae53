//! The workers that hold connections to Tracy clients, one for each client.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use tracyd_control::Order;
use tracyd_control::worker::{Assignment, Role};
use tracyd_ebpf::Ids;
use tracyd_sys::credentials::Account;
use tracyd_sys::ipc::Handover;

use crate::access::Rights;
use crate::checked_broker::{Cleared, Keeping, Standing};
use crate::workers::{Launch, Worker, Workers};

/// Past either, a session holds its connection itself.
const MOST_KEEPERS: usize = 256;
const MOST_KEEPERS_PER_USER: usize = 64;

const NO_GROUP: u32 = 65534;

#[derive(Clone, Default)]
pub struct Keepers(Arc<Mutex<Vec<Kept>>>);

struct Kept {
    /// As it was when the connection was made.
    process: Cleared,
    port: u16,
    worker: Arc<Worker>,
}

/// The keepers, as one session's door reaches them.
pub struct Access {
    pub keepers: Keepers,
    pub workers: Workers,
    pub rights: Rights,
    pub memory_limit: u64,
}

impl Kept {
    /// An id is not given to another process before this one has exited.
    fn is_of(&self, process: &Cleared) -> bool {
        self.process.pid == process.pid && !self.process.handle.has_exited()
    }
}

impl Keeping for Access {
    fn share(
        &self,
        process: Cleared,
        port: u16,
        handover: Option<Handover>,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let shared = match handover {
            Some(handover) => self.keep(process, port, handover, &ours),
            None => (self.find(&process, port).ok_or(ErrorKind::NotFound)?)
                .order(&Order::Guest {}, &[ours.as_fd()]),
        };
        shared.map_err(|error| io::Error::other(format!("{error:#}")))?;
        Ok(theirs.into())
    }
}

impl Access {
    fn find(&self, process: &Cleared, port: u16) -> Option<Arc<Worker>> {
        // A keeper remembers what the client said, perhaps while the process was another user's.
        let may_join = |then: &Standing| match self.rights {
            Rights::Everything => then.runs_same_program(&process.standing),
            Rights::Own(_) => *then == process.standing,
        };
        let mut all = self.keepers.0.lock().unwrap();
        all.retain(|kept| !kept.worker.has_ended());
        let is_it = |kept: &&Kept| {
            kept.port == port && kept.is_of(process) && may_join(&kept.process.standing)
        };
        Some(all.iter().rfind(is_it)?.worker.clone())
    }

    fn keep(
        &self,
        process: Cleared,
        port: u16,
        handover: Handover,
        guest: &UnixStream,
    ) -> Result<()> {
        let mut all = self.keepers.0.lock().unwrap();
        all.retain(|kept| !kept.worker.has_ended());
        // An exec leaves the connection open, with nobody at its other end.
        for kept in all.iter().filter(|kept| kept.is_of(&process)) {
            if !kept.process.standing.runs_same_program(&process.standing) {
                let _ = kept.worker.order(&Order::Stop {}, &[]);
            }
        }
        let uid = process.standing.uid;
        let own = all.iter().filter(|kept| kept.process.standing.uid == uid);
        ensure!(
            all.len() < MOST_KEEPERS && own.count() < MOST_KEEPERS_PER_USER,
            "it keeps {MOST_KEEPERS} clients at most, and {MOST_KEEPERS_PER_USER} of one user"
        );
        let gid = process.standing.plain_user.map_or(NO_GROUP, |ids| ids.gid);
        let worker = self.workers.launch(Launch {
            label: format!("the Tracy client of {}", process.pid),
            assignment: Assignment {
                account: Account {
                    uid,
                    gid,
                    groups: Vec::new(),
                },
                memory_limit: self.memory_limit,
                role: Role::Keep {
                    greeting: handover.greeting,
                },
            },
            rights: Rights::Own(Ids { uid, gid }),
            held: Vec::new(),
            descriptors: vec![handover.connection, process.handle.as_fd(), guest.as_fd()],
            on_news: Box::new(|_, _| {}),
        })?;
        all.push(Kept {
            process,
            port,
            worker,
        });
        Ok(())
    }
}
