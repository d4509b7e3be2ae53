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
use tracyd_broker::{Door, Feeds, RemoteDoor};
use tracyd_capture::{DebugFiles, snapshot};
use tracyd_common::notifier::Notices;
use tracyd_control::Reply;
use tracyd_control::worker::{Assignment, News, Role, SessionRole};
use tracyd_sys::allocator::keep_little_free_memory;
use tracyd_sys::credentials::renounce_privilege;
use tracyd_sys::ipc::{self, Receiver, Sender};
use tracyd_sys::user::{Owner, sees_everything};

use self::supervisor::Reporter;
use crate::session::caller::{Caller, read_orders};
use crate::session::runner::{Host, Input};
use crate::session::{Sampler, Setup};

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
    let (news, mut orders) = ipc::channel(io::stdin().as_fd().try_clone_to_owned()?);
    let Some((assignment, descriptors)) = orders
        .receive::<Assignment>()
        .context("only the service starts workers")?
    else {
        return Ok(());
    };
    setrlimit(
        Resource::RLIMIT_DATA,
        assignment.memory_limit,
        assignment.memory_limit,
    )?;
    assignment
        .account
        .assume()
        .context("cannot become the session's user; the service needs CAP_SETUID and CAP_SETGID")?;
    renounce_privilege().context("cannot give up privilege")?;
    // That role has a stricter filter.
    if !matches!(assignment.role, Role::Reference) {
        seccomp::restrict_to_work()?;
    }

    let mut descriptors = descriptors.into_iter();
    let mut take = || {
        descriptors
            .next()
            .context("the service passed too few descriptors")
    };
    let door = |socket| -> Arc<dyn Door> { Arc::new(RemoteDoor::new(socket)) };
    match assignment.role {
        Role::Keep { greeting } => relay::run(&greeting, descriptors.collect(), news, orders),
        Role::Reference => reference::run(news.as_fd()),
        Role::Session(role) => {
            let door = door(take()?);
            let listener = take()?.into();
            let caller = role.duties.is_none().then(&mut take).transpose()?;
            let guardian = role.job.has_guardian.then(&mut take).transpose()?;
            let feeds = Feeds::from_descriptors(descriptors, true)?;
            host(
                *role,
                Parts {
                    door,
                    feeds,
                    listener,
                    caller,
                    guardian,
                },
                news,
                orders,
            )
        }
        Role::Stacks { pid, debug } => {
            let door = door(take()?);
            let caller = Caller::new(take()?, |_| {});
            let snapshot = snapshot(
                door,
                Feeds::from_descriptors(descriptors, true)?,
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
            door(take()?),
            Feeds::from_descriptors(descriptors, false)?,
            &signals,
            execs,
            news,
            orders,
        ),
    }
}

struct Parts {
    door: Arc<dyn Door>,
    feeds: Feeds,
    listener: TcpListener,
    caller: Option<OwnedFd>,
    guardian: Option<OwnedFd>,
}

fn host(role: SessionRole, parts: Parts, news: Sender, orders: Receiver) -> Result<()> {
    let SessionRole {
        id,
        job,
        pids,
        shared_address,
        viewer,
        duties,
    } = role;
    let Parts {
        door,
        feeds,
        listener,
        caller,
        guardian,
    } = parts;
    // Bounded, since the caller could send orders without end.
    let (inbox, inputs) = mpsc::sync_channel(64);
    let from_caller = inbox.clone();
    let caller = caller.map(|socket| {
        Caller::new(socket, move |order| {
            _ = from_caller.send(Input::Caller(order))
        })
    });
    read_orders(orders, move |order| _ = inbox.send(Input::Service(order)));
    let notices: Arc<dyn Notices> = match &caller {
        Some(caller) if !job.background => caller.clone(),
        _ => Arc::new(ToService(news.clone())),
    };
    let log = ToService(news.clone());
    let audience = Arc::new(move |uid| {
        let is_allowed = viewer == Some(uid) || sees_everything(uid);
        if !is_allowed {
            log.tell(&format!("refused a viewer of user {uid}"));
        }
        is_allowed
    });
    let setup = Setup {
        door,
        sampler: Sampler::Probes(feeds),
        job,
        pids,
        listener,
        owner: Owner::Current,
        audience,
        notices,
    };
    let (is_background, notices) = (setup.job.background, setup.notices.clone());
    let mut reporter = Reporter::new(news, duties);
    let host = Host {
        inputs,
        caller: caller.clone(),
        supervisor: Some(&mut reporter),
        guardian,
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

impl Notices for ToService {
    fn tell(&self, text: &str) {
        let _ = self.0.send(&News::Notice { text: text.into() });
    }

    fn ask(&self, _question: &str) -> Option<bool> {
        None
    }
}
