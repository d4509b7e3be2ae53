//! The worker that runs one session.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use tracyd_broker::{Broker, RingFds};
use tracyd_common::notifier::Notifier;
use tracyd_control::worker::SessionRole;
use tracyd_sys::ipc::{Receiver, Sender};
use tracyd_sys::user::{Owner, sees_everything};

use super::notifier::ToService;
use super::supervisor::Reporter;
use crate::session::caller::{Caller, read_commands};
use crate::session::runner::{RunnerInput, SessionRunner};
use crate::session::{Sampler, SessionConfig};

/// The broker and the descriptors that the service passes to a session.
pub struct SessionDescriptors {
    pub broker: Arc<dyn Broker>,
    pub ring_fds: RingFds,
    pub listener: TcpListener,
    pub caller: Option<OwnedFd>,
    pub exit_helper: Option<OwnedFd>,
}

pub fn run(
    role: SessionRole,
    parts: SessionDescriptors,
    events: Sender,
    commands: Receiver,
) -> Result<()> {
    let SessionRole {
        id,
        job,
        pids,
        start,
        shared_address,
        viewer,
        policy,
    } = role;
    let SessionDescriptors {
        broker,
        ring_fds,
        listener,
        caller,
        exit_helper,
    } = parts;
    // The queue is bounded, since the caller could send commands without end.
    let (inbox, inputs) = mpsc::sync_channel(64);
    let from_caller = inbox.clone();
    let caller = caller.map(|socket| {
        Caller::new(socket, move |command| {
            _ = from_caller.send(RunnerInput::Caller(command))
        })
    });
    read_commands(commands, move |command| {
        _ = inbox.send(RunnerInput::Service(command))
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
    let config = SessionConfig {
        broker,
        sampler: Sampler::Probes(ring_fds),
        job,
        pids,
        start,
        listener,
        owner: Owner::Current,
        audience,
        notices,
    };
    let (is_background, notices) = (config.job.background, config.notices.clone());
    let mut reporter = Reporter::new(events, policy);
    let runner = SessionRunner {
        inputs,
        caller: caller.clone(),
        supervisor: Some(&mut reporter),
        exit_helper,
        id: Some(id),
        shared_address,
    };
    let outcome = runner.run(config);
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
