//! Starts and finds the relays, which are the workers that each hold one Tracy client's connection.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use tracing::debug;
use tracyd_control::SessionCommand;
use tracyd_control::worker::{Role, WorkerConfig};
use tracyd_ebpf::Ids;
use tracyd_sys::credentials::Account;
use tracyd_sys::ipc::Handover;

use crate::access::Rights;
use crate::checked_broker::{AuthorizedProcess, ProcessCreds, RelayStarter};
use crate::probe_check::UprobeAccess;
use crate::workers::{Launch, Worker, Workers};

/// Each relay is a process. Past this limit or the next, a session holds its connection alone and
/// says so.
const MAX_RELAYS: usize = 256;
const MAX_RELAYS_PER_USER: usize = 64;

const NO_GROUP: u32 = 65534;

/// The list of the running relays.
#[derive(Clone, Default)]
pub struct Relays(Arc<Mutex<Vec<RunningRelay>>>);

struct RunningRelay {
    /// The client's process, with the credentials that it had when the connection was made.
    process: AuthorizedProcess,
    port: u16,
    worker: Arc<Worker>,
}

/// One session's access to the relays, within its user's rights.
pub struct SessionRelays {
    pub relays: Relays,
    pub workers: Workers,
    pub rights: Rights,
    pub memory_limit: u64,
}

impl RunningRelay {
    /// An id is not given to another process before this one has exited.
    fn is_of(&self, process: &AuthorizedProcess) -> bool {
        self.process.pid == process.pid && !self.process.handle.has_exited()
    }
}

impl RelayStarter for SessionRelays {
    fn share(
        &self,
        process: AuthorizedProcess,
        port: u16,
        handover: Option<Handover>,
    ) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let shared = match handover {
            Some(handover) => self.start(process, port, handover, &ours),
            None => (self.find(&process, port).ok_or(ErrorKind::NotFound)?)
                .command(&SessionCommand::Subscriber {}, &[ours.as_fd()]),
        };
        shared.map_err(|error| io::Error::other(format!("{error:#}")))?;
        Ok(theirs.into())
    }
}

impl SessionRelays {
    fn find(&self, process: &AuthorizedProcess, port: u16) -> Option<Arc<Worker>> {
        // A relay remembers what the client said, perhaps while the process was another user's.
        let may_join = |then: &ProcessCreds| match self.rights {
            Rights::Everything => then.runs_same_program(&process.creds),
            Rights::Own(_) => *then == process.creds,
        };
        let mut all = self.relays.0.lock().unwrap();
        all.retain(|relay| !relay.worker.has_ended());
        let is_it = |relay: &&RunningRelay| {
            relay.port == port && relay.is_of(process) && may_join(&relay.process.creds)
        };
        Some(all.iter().rfind(is_it)?.worker.clone())
    }

    fn start(
        &self,
        process: AuthorizedProcess,
        port: u16,
        handover: Handover,
        subscriber: &UnixStream,
    ) -> Result<()> {
        let mut all = self.relays.0.lock().unwrap();
        all.retain(|relay| !relay.worker.has_ended());
        // An exec leaves the old program's connection open, with nobody at its other end.
        for relay in all.iter().filter(|relay| relay.is_of(&process)) {
            if !relay.process.creds.runs_same_program(&process.creds) {
                let stopped = relay.worker.command(&SessionCommand::Stop {}, &[]);
                debug!(
                    ?stopped,
                    "process {} runs another program, so its relay ends", process.pid
                );
            }
        }
        let uid = process.creds.uid;
        let own = all.iter().filter(|relay| relay.process.creds.uid == uid);
        ensure!(
            all.len() < MAX_RELAYS && own.count() < MAX_RELAYS_PER_USER,
            "it keeps {MAX_RELAYS} clients at most, and {MAX_RELAYS_PER_USER} of one user"
        );
        let gid = process.creds.plain_user.map_or(NO_GROUP, |ids| ids.gid);
        let worker = self.workers.launch(Launch {
            label: format!("the Tracy client of {}", process.pid),
            worker_config: WorkerConfig {
                account: Account {
                    uid,
                    gid,
                    groups: Vec::new(),
                },
                memory_limit: self.memory_limit,
                role: Role::Relay {
                    greeting: handover.greeting,
                },
            },
            rights: Rights::Own(Ids { uid, gid }),
            uprobes: UprobeAccess::Denied,
            relays: None,
            held: Vec::new(),
            descriptors: vec![
                handover.connection,
                process.handle.as_fd(),
                subscriber.as_fd(),
            ],
            on_event: Box::new(|_, _| {}),
        })?;
        all.push(RunningRelay {
            process,
            port,
            worker,
        });
        Ok(())
    }
}
