//! Serves the control socket. Each connection brings one call, from a peer that is not trusted.

use std::collections::HashMap;
use std::fs::File;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::{debug, info, warn};
use tracyd_common::options::DebugOptions;
use tracyd_control::worker::{Role, SessionRole, WorkerConfig};
use tracyd_control::{
    Call, Job, MAX_CALL_BYTES, MAX_PROCESSES, MAX_RATE, MIN_BUDGET, Reply, Selected,
    SessionCommand, Status, proof,
};
use tracyd_sys::credentials::Account;
use tracyd_sys::interrupt::keep_interrupting;
use tracyd_sys::ipc::{self, Receiver, Sender};
use tracyd_sys::process::PidFd;

use crate::access::{Rights, is_open_to_all};
use crate::checked_broker::ProcessCreds;
use crate::config::Config;
use crate::probe_check::UprobeAccess;
use crate::reference::Reference;
use crate::sessions::{SessionEntry, subject};
use crate::state::Service;
use crate::workers::Launch;

/// A caller has this long to make its call, and to take each reply.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Each open call takes a thread, so a user's further calls are refused.
const MAX_CONNECTIONS_PER_USER: usize = 16;
/// One person can have many user ids, so only root may call past this total.
const MAX_CONNECTIONS: usize = 256;
/// `detach` kills a worker that is silent for this long, and says so.
const DETACH_SILENCE: Duration = Duration::from_secs(15);
/// On a busy host, a healthy worker may need longer to finish its recording.
const DETACH_TIMEOUT: Duration = Duration::from_secs(300);
/// Past this, the worker is killed, and `stacks` says how to wait longer.
const STACKS_TIMEOUT: Duration = Duration::from_secs(60);
/// A session's name appears in the log and in `status`, so it is cut to this many characters.
const MAX_NAME: usize = 100;

pub fn accept(service: &Arc<Service>, listener: &UnixListener) {
    let mut open = HashMap::new();
    for socket in listener.incoming() {
        let Ok(socket) = socket else {
            // The service is out of descriptors, and can only wait for some to be closed.
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        // Closing a connection closes the sockets that were sent in it, which blocks if they have
        // SO_LINGER set.
        let _interruptions = keep_interrupting();
        admit(service, socket, &mut open);
    }
}

fn admit(service: &Arc<Service>, socket: UnixStream, open: &mut HashMap<u32, Arc<()>>) {
    let Ok(account) = Account::of_peer(&socket) else {
        return;
    };
    match take_ticket(open, account.uid) {
        Ok(ticket) => {
            let service = service.clone();
            let spawned = thread::Builder::new().name("call".into()).spawn(move || {
                serve(&service, socket, account);
                drop(ticket);
            });
            if let Err(error) = spawned {
                debug!("dropped a call, since its thread cannot start: {error}");
            }
        }
        Err(refusal) => {
            debug!("refused a call of user {}: {refusal}", account.uid);
            let _ = socket
                .set_nonblocking(true)
                .and_then(|()| ipc::channel(socket).0.send(&Reply::from(Err(refusal))));
        }
    }
}

/// Counts a new call against the limits. Each open call holds a clone of its user's entry in
/// `open`.
fn take_ticket(open: &mut HashMap<u32, Arc<()>>, uid: u32) -> Result<Arc<()>> {
    let calls = |tickets: &Arc<()>| Arc::strong_count(tickets) - 1;
    open.retain(|_, tickets| calls(tickets) > 0);
    ensure!(
        uid == 0 || open.values().map(calls).sum::<usize>() < MAX_CONNECTIONS,
        "the service has {MAX_CONNECTIONS} calls open, which is the limit; try again in a moment"
    );
    let tickets = open.entry(uid).or_default();
    ensure!(
        calls(tickets) < MAX_CONNECTIONS_PER_USER,
        "you have {MAX_CONNECTIONS_PER_USER} calls open, which is the limit; try again in a moment"
    );
    Ok(tickets.clone())
}

fn serve(service: &Arc<Service>, socket: UnixStream, account: Account) {
    let (replies, calls) = ipc::channel(socket);
    let mut calls = calls.limit(
        MAX_CALL_BYTES,
        MAX_PROCESSES + 2,
        Some(Instant::now() + TIMEOUT),
    );
    let uid = account.uid;
    let answer = || {
        replies.set_timeout(Some(TIMEOUT))?;
        let Some((call, descriptors)) = calls
            .receive()
            .context("the call is not one that this service knows")?
        else {
            return Ok(Answered::Elsewhere);
        };
        debug!("user {uid} calls {}", Call::method(&call));
        let config = service.config();
        let rights = Rights::of(&account, config.access).map_err(|error| refuse(uid, error))?;
        CallHandler {
            service,
            config,
            account,
            rights,
            replies: &replies,
            proofs: &mut calls,
        }
        .answer(call, descriptors)
    };
    let report = |error: &anyhow::Error| debug!("a call of user {uid} has failed: {error:#}");
    match answer().inspect_err(report) {
        Ok(Answered::Elsewhere) => {}
        outcome => _ = replies.send(&Reply::from(outcome.map(drop))),
    }
}

fn refuse(uid: u32, error: anyhow::Error) -> anyhow::Error {
    warn!("refused user {uid}: {error}");
    error
}

enum Answered {
    Here,
    /// A worker has the connection now.
    Elsewhere,
}

struct CallHandler<'a> {
    service: &'a Arc<Service>,
    config: Arc<Config>,
    account: Account,
    rights: Rights,
    replies: &'a Sender,
    proofs: &'a mut Receiver,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the service does not serve a confined program, and AppArmor, SELinux, Landlock or a user \
     namespace confines this one; run tracyd outside its sandbox"
)]
struct Confined;

impl CallHandler<'_> {
    fn answer(&mut self, call: Call, descriptors: Vec<OwnedFd>) -> Result<Answered> {
        let sessions = &self.service.sessions;
        // `Record` and `Stacks` first check their processes, for a more exact refusal.
        if !matches!(
            call,
            Call::Status {} | Call::Record(_) | Call::Stacks { .. }
        ) {
            self.check_unconfined()?;
        }
        match call {
            Call::Record(job) => {
                let may_fall_back = !job.background;
                return self.record(*job, descriptors).inspect_err(|error| {
                    let cause = error.downcast_ref::<tracyd_ebpf::Error>();
                    let is_of_kernel = cause.is_some_and(tracyd_ebpf::Error::is_of_kernel);
                    if may_fall_back && error.is::<Confined>() {
                        let text = error.to_string();
                        let _ = self.replies.send(&Reply::Notice { text });
                    }
                    if may_fall_back && (is_of_kernel || error.is::<Confined>()) {
                        let _ = self.replies.send(&Reply::NoProbes {});
                    }
                });
            }
            Call::Stacks {
                debug,
                interpreter_frames,
            } => return self.stacks(debug, interpreter_frames, descriptors),
            Call::Save {
                session,
                clock_error_ns,
            } => {
                let file = descriptors
                    .first()
                    .context("the call lacks a file to write")?;
                sessions.find(session, self.rights)?.worker.command(
                    &SessionCommand::Save { clock_error_ns },
                    &[file.as_fd(), self.replies.as_fd()],
                )?;
                return Ok(Answered::Elsewhere);
            }
            Call::Detach { session } => {
                let in_time = sessions
                    .find(session, self.rights)?
                    .worker
                    .stop_while_heard(DETACH_SILENCE, DETACH_TIMEOUT);
                ensure!(
                    in_time,
                    "session {session} did not end by itself, and was killed; its file may lack its last second"
                );
            }
            Call::Status {} => self.replies.send(&Reply::Status(Status {
                version: env!("CARGO_PKG_VERSION").into(),
                address: self.service.port.address(),
                watching: self.service.rules.is_watching(),
                sessions: sessions
                    .visible(self.rights)
                    .iter()
                    .map(SessionEntry::status)
                    .collect(),
                saved: self.service.archive.saved(self.rights),
                export: (self.config.otlp.is_some() && self.rights == Rights::Everything)
                    .then(|| self.service.exporter.counts()),
            }))?,
            Call::Crashes { id } => {
                let crashes = self.service.archive.crashes(self.rights, id.as_deref());
                if let (Some(id), []) = (&id, &crashes[..]) {
                    bail!("there is no crash {id} that you may see; `tracyd crashes` lists them");
                }
                for stored in crashes {
                    // It may just have made room for another.
                    if let Ok(report) = self.service.archive.open_report(&stored) {
                        self.replies
                            .send_with(&Reply::Stored(stored), &[report.as_fd()])?;
                    }
                }
            }
        }
        Ok(Answered::Here)
    }

    fn record(&mut self, mut job: Job, descriptors: Vec<OwnedFd>) -> Result<Answered> {
        self.check_limits(&job)?;
        job.name = job.name.chars().take(MAX_NAME).collect();
        let mut descriptors = descriptors.into_iter();
        let listener = TcpListener::from(
            descriptors
                .next()
                .context("the call lacks a listening socket")?,
        );
        let address = listener
            .local_addr()
            .context("the call's first descriptor is no TCP socket")?;
        let exit_helper = job.has_exit_helper.then(|| descriptors.next()).flatten();
        let held = match job.selection {
            Selected::All if self.rights != Rights::Everything => {
                return Err(refuse(
                    self.account.uid,
                    anyhow!(
                        "not permitted: --all shows every user's processes; use sudo, or join the tracyd group"
                    ),
                ));
            }
            Selected::All => self.check_unconfined().map(|()| Vec::new())?,
            Selected::Launched | Selected::Listed => self.admit(descriptors, true)?,
            _ => self.admit(descriptors, false)?,
        };
        let permit = self
            .service
            .sessions
            .permit(Some(self.account.uid), self.config.limits.sessions)?;

        let account = job.owner.clone().unwrap_or_else(|| self.account.clone());
        let (id, owner, name, rate) = (permit.id, account.uid, job.name.clone(), job.rate);
        let pids: Vec<u32> = held.iter().map(|(pid, _)| *pid).collect();
        let shared_address = self
            .service
            .port
            .open()
            .filter(|_| job.owner.is_none() || is_open_to_all(self.config.access));
        let role = SessionRole {
            id,
            job,
            pids: pids.clone(),
            start: None,
            shared_address,
            viewer: Some(owner),
            policy: None,
        };
        let worker = self.service.workers.launch(Launch {
            label: format!("session {id}"),
            worker_config: WorkerConfig {
                account,
                memory_limit: self.config.limits.memory,
                role: Role::Session(role.into()),
            },
            rights: self.rights,
            uprobes: match self.rights {
                Rights::Everything => UprobeAccess::Unchecked,
                Rights::Own(_) if self.config.limits.uprobes => UprobeAccess::Checked,
                Rights::Own(_) => UprobeAccess::Denied,
            },
            relays: Some(self.service.relays_for(self.rights, &self.config)),
            held,
            descriptors: [listener.as_fd(), self.replies.as_fd()]
                .into_iter()
                .chain(exit_helper.as_ref().map(AsFd::as_fd))
                .collect(),
            on_event: Box::new(|_, _| {}),
        })?;
        info!(
            "session {id}: user {} profiles {}",
            self.account.uid,
            subject(&name, &pids)
        );
        permit.fill(SessionEntry {
            id,
            name,
            pids,
            owner,
            starter: Some(self.account.uid),
            is_restricted: self.rights != Rights::Everything,
            address,
            rate,
            worker,
        });
        Ok(Answered::Elsewhere)
    }

    fn stacks(
        &mut self,
        debug: DebugOptions,
        interpreter_frames: bool,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Answered> {
        let held = self.admit(descriptors.into_iter().take(1), true)?;
        // The limit is one higher here, so that a user with all sessions in use can still take
        // stacks.
        let _permit = self
            .service
            .sessions
            .permit(Some(self.account.uid), self.config.limits.sessions + 1)?;
        let pid = held[0].0;
        let worker_config = WorkerConfig {
            account: self.account.clone(),
            memory_limit: self.config.limits.memory,
            role: Role::Stacks {
                pid,
                debug,
                interpreter_frames,
            },
        };
        let worker = self.service.workers.launch(Launch {
            rights: self.rights,
            held,
            descriptors: vec![self.replies.as_fd()],
            ..Launch::new(format!("stacks of {pid}"), worker_config)
        })?;
        ensure!(
            worker.stop(STACKS_TIMEOUT),
            "the stacks took over {} s, as with a hung mount or huge debug information; to wait \
             longer, run `sudo TRACYD_SOCKET=/none tracyd stacks {pid}`",
            STACKS_TIMEOUT.as_secs()
        );
        Ok(Answered::Elsewhere)
    }

    fn check_limits(&self, job: &Job) -> Result<()> {
        let (limits, is_root) = (&self.config.limits, self.account.uid == 0);
        let max_rate = if is_root { MAX_RATE } else { limits.rate };
        ensure!(
            (1..=max_rate).contains(&job.rate),
            "the service allows you 1 to {max_rate} samples per second (`limits.rate`); lower -F"
        );
        ensure!(
            job.buffer_bytes <= limits.memory / 2,
            "the service allows a buffer of {} MiB, half of `limits.memory`; lower --buffer",
            limits.memory >> 21
        );
        ensure!(
            job.buffer_bytes.min(job.max_file_bytes) >= MIN_BUDGET,
            "the buffer and the file need at least 1 MiB each"
        );
        ensure!(
            job.selection != Selected::Rule,
            "only a rule may start such a session"
        );
        if job.owner.is_some() && !is_root {
            return Err(refuse(
                self.account.uid,
                anyhow!("only root may start a session for another user"),
            ));
        }
        Ok(())
    }

    fn check_unconfined(&mut self) -> Result<()> {
        let (account, memory_limit) = (self.account.clone(), self.config.limits.memory);
        let reference = Reference::start(&self.service.workers, account, memory_limit)?;
        match self.may_read(&reference.open()?)? {
            true => Ok(()),
            false => Err(refuse(self.account.uid, Confined.into())),
        }
    }

    fn may_read(&mut self, process: &File) -> Result<bool> {
        proof::demand(process, self.replies, self.proofs)
            .context("cannot learn whether you may read a process; a caller must answer `Prove`")
    }

    /// Returns the processes that the caller may profile, of which there is at least one.
    fn admit(
        &mut self,
        handles: impl Iterator<Item = OwnedFd>,
        needs_all: bool,
    ) -> Result<Vec<(u32, PidFd)>> {
        let check = |handle: PidFd| {
            let pid = handle
                .pid()
                .context("a process has exited, or is outside the service's pid namespace")?;
            let process = File::open(format!("/proc/{pid}"));
            let found = process.and_then(|process| Ok((ProcessCreds::of(&process)?, process)));
            // The id may belong to another process once this one has exited.
            let (creds, process) = found
                .ok()
                .filter(|_| !handle.has_exited())
                .with_context(|| format!("process {pid} has exited"))?;
            let Some(own) = self.rights.only() else {
                return Ok((pid, handle));
            };
            let reason = if creds.uid != own.uid {
                "is another user's; use sudo, or join the tracyd group"
            } else if creds.plain_user != Some(own) {
                "is privileged, or not dumpable; use sudo, or join the tracyd group"
            } else {
                match self.may_read(&process) {
                    Ok(true) => return Ok((pid, handle)),
                    _ if handle.has_exited() => bail!("process {pid} has exited"),
                    Ok(false) => "is outside this program's sandbox; run tracyd outside it too",
                    Err(error) => return Err(error),
                }
            };
            let error = anyhow!("not permitted: process {pid} {reason}");
            Err(if needs_all {
                refuse(own.uid, error)
            } else {
                error
            })
        };
        let (mut held, mut first_error) = (Vec::new(), None);
        for outcome in handles.map(PidFd::from).map(check) {
            match outcome {
                Ok(process) => held.push(process),
                Err(error) if needs_all => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if held.is_empty() {
            return Err(refuse(
                self.account.uid,
                first_error.unwrap_or_else(|| anyhow!("the call names no process")),
            ));
        }
        self.check_unconfined()?;
        Ok(held)
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn many_users_calls_leave_room_for_roots() {
        let mut open = HashMap::new();
        let mut call = |uid| take_ticket(&mut open, uid);
        let calls = Vec::from_iter((20..1000).filter_map(|number| call(number / 20).ok()));
        assert_eq!(calls.len(), MAX_CONNECTIONS);
        assert!(call(99).unwrap_err().to_string().contains("has 256 calls"));
        assert!(call(0).is_ok());
    }
}
