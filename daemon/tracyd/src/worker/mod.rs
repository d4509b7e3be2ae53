//! A worker: a process without capabilities, under a memory limit, that does one job for the service.
//! All that parses a program's files, stacks or sockets runs here.

mod backlog;
mod crash_monitor;
mod reference;
mod relay;
mod seccomp;
mod supervisor;
mod trigger;

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use tracyd_broker::{Broker, BrokerClient, RingFds};
use tracyd_capture::{DebugFiles, snapshot};
use tracyd_common::notifier::Notifier;
use tracyd_control::Reply;
use tracyd_control::worker::{Role, SessionRole, WorkerConfig, WorkerEvent};
use tracyd_sys::allocator::keep_little_free_memory;
use tracyd_sys::credentials::renounce_privilege;
use tracyd_sys::ipc::{self, Receiver, Sender};
use tracyd_sys::user::{Owner, sees_everything};

use self::supervisor::Reporter;
use crate::session::caller::{Caller, read_commands};
use crate::session::runner::{Input, SessionRunner};
use crate::session::{Sampler, SessionConfig};

/// Standard input is the channel to the service.
pub fn main() -> Result<()> {
    // The service says when to stop. A limit on file sizes gives an error, which can be explained.
    SigSet::from_iter([
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGXFSZ,
    ])
    .thread_block()?;
    keep_little_free_memory();
    let (events, mut commands) = ipc::channel(io::stdin().as_fd().try_clone_to_owned()?);
    let Some((worker_config, descriptors)) = commands
        .receive::<WorkerConfig>()
        .context("only the service starts workers")?
    else {
        return Ok(());
    };
    setrlimit(
        Resource::RLIMIT_DATA,
        worker_config.memory_limit,
        worker_config.memory_limit,
    )?;
    worker_config
        .account
        .assume()
        .context("cannot become the session's user; the service needs CAP_SETUID and CAP_SETGID")?;
    renounce_privilege().context("cannot give up privilege")?;
    // That role has a stricter filter.
    if !matches!(worker_config.role, Role::Reference) {
        seccomp::restrict_to_work()?;
    }

    let mut descriptors = descriptors.into_iter();
    let mut take = || {
        descriptors
            .next()
            .context("the service passed too few descriptors")
    };
    let broker = |socket| -> Arc<dyn Broker> { Arc::new(BrokerClient::new(socket)) };
    match worker_config.role {
        Role::Relay { greeting } => relay::run(&greeting, descriptors.collect(), events, commands),
        Role::Reference => reference::run(events.as_fd()),
        Role::Session(role) => {
            let broker = broker(take()?);
            let listener = take()?.into();
            let caller = role.policy.is_none().then(&mut take).transpose()?;
            let exit_helper = role.job.has_exit_helper.then(&mut take).transpose()?;
            let ring_fds = RingFds::from_descriptors(descriptors, true)?;
            host(
                *role,
                Parts {
                    broker,
                    ring_fds,
                    listener,
                    caller,
                    exit_helper,
                },
                events,
                commands,
            )
        }
        Role::Stacks { pid, debug } => {
            let broker = broker(take()?);
            let caller = Caller::new(take()?, |_| {});
            let snapshot = snapshot(
                broker,
                RingFds::from_descriptors(descriptors, true)?,
                pid,
                DebugFiles::new(debug, Owner::Current),
                caller.clone(),
            );
            caller.conclude(snapshot.and_then(|(recording, threads)| {
                let report = tracyd_report::ThreadsReport::of(&recording, &threads);
                caller.deliver(Reply::Stacks {
                    text: report.text(),
                    json: serde_json::to_string_pretty(&report)?,
                });
                Ok(())
            }));
            Ok(())
        }
        Role::Watch { signals, execs } => crash_monitor::run(
            broker(take()?),
            RingFds::from_descriptors(descriptors, false)?,
            &signals,
            execs,
            events,
            commands,
        ),
    }
}

struct Parts {
    broker: Arc<dyn Broker>,
    ring_fds: RingFds,
    listener: TcpListener,
    caller: Option<OwnedFd>,
    exit_helper: Option<OwnedFd>,
}

fn host(role: SessionRole, parts: Parts, events: Sender, commands: Receiver) -> Result<()> {
    let SessionRole {
        id,
        job,
        pids,
        shared_address,
        viewer,
        policy,
    } = role;
    let Parts {
        broker,
        ring_fds,
        listener,
        caller,
        exit_helper,
    } = parts;
    // Bounded, since the caller could send orders without end.
    let (inbox, inputs) = mpsc::sync_channel(64);
    let from_caller = inbox.clone();
    let caller = caller.map(|socket| {
        Caller::new(socket, move |command| {
            _ = from_caller.send(Input::Caller(command))
        })
    });
    read_commands(commands, move |command| {
        _ = inbox.send(Input::Service(command))
    });
    let notices: Arc<dyn Notifier> = match &caller {
        Some(caller) if !job.background => caller.clone(),
        _ => Arc::new(ToService(events.clone())),
    };
    let log = ToService(events.clone());
    let audience = Arc::new(move |uid| {
        let is_allowed = viewer == Some(uid) || sees_everything(uid);
        if !is_allowed {
            log.tell(&format!("refused a viewer of user {uid}"));
        }
        is_allowed
    });
    let setup = SessionConfig {
        broker,
        sampler: Sampler::Probes(ring_fds),
        job,
        pids,
        listener,
        owner: Owner::Current,
        audience,
        notices,
    };
    let (is_background, notices) = (setup.job.background, setup.notices.clone());
    let mut reporter = Reporter::new(events, policy);
    let host = SessionRunner {
        inputs,
        caller: caller.clone(),
        supervisor: Some(&mut reporter),
        exit_helper,
        id: Some(id),
        shared_address,
    };
    let outcome = host.run(setup);
    match caller {
        Some(caller) => {
            if let (Err(error), true) = (&outcome, is_background) {
                notices.tell(&format!("{error:#}"));
            }
            caller.conclude(outcome);
        }
        None => outcome?,
    }
    Ok(())
}

/// For a session that nobody watches.
struct ToService(Sender);

impl Notifier for ToService {
    fn tell(&self, text: &str) {
        let _ = self.0.send(&WorkerEvent::Notice { text: text.into() });
    }

    fn ask(&self, _question: &str) -> Option<bool> {
        None
    }
}
