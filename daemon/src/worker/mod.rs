//! A worker: a process without capabilities, under a memory limit, that does one job for the service.
//! All that parses a program's files, stacks or sockets runs here.

mod backlog;
mod keeper;
mod reference;
mod seccomp;
mod supervisor;
mod trigger;
mod watch;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};

use self::supervisor::Reporter;
use crate::capture::{DebugFiles, DebugOptions, snapshot};
use crate::client::Notices;
use crate::control::{self, Job, Progress, Receiver, Reply, Sender};
use crate::door::{Door, Feeds, RemoteDoor};
use crate::linux::allocator::keep_little_free_memory;
use crate::linux::credentials::{Account, renounce_privilege};
use crate::owner::Owner;
use crate::service::{Facts, SaveWhen, sees_everything};
use crate::session::caller::{Caller, read_orders};
use crate::session::host::{Host, Input};
use crate::session::{Sampler, Setup};

/// A worker that is well tells the service so at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// The first message to a worker. With its door, the descriptors of its role, and its feeds.
#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub account: Account,
    pub memory_limit: u64,
    pub role: Role,
}

#[derive(Serialize, Deserialize)]
pub enum Role {
    /// With the viewers' listener, then the caller and the guardian if there are any.
    Session(Box<SessionRole>),
    /// With the caller.
    Stacks { pid: u32, debug: DebugOptions },
    /// Watches every process for deaths by these signals, and perhaps for execs.
    Watch { signals: Vec<i32>, execs: bool },
    /// Has no door and no feeds. With a Tracy client's connection, its pidfd and a socket to a session.
    Keep { greeting: Vec<u8> },
    /// Has no descriptors. A caller proves that it is not confined by reading this process.
    Reference,
}

#[derive(Serialize, Deserialize)]
pub struct SessionRole {
    pub id: u64,
    pub job: Job,
    pub pids: Vec<u32>,
    pub shared_address: Option<SocketAddr>,
    /// Besides root and the tracyd group.
    pub viewer: Option<u32>,
    /// For a session that a rule started, which has no caller.
    pub duties: Option<Duties>,
}

#[derive(Serialize, Deserialize)]
pub struct Duties {
    /// A death by one of these is kept, with the history that led to it.
    pub signals: Vec<i32>,
    pub save_when: Option<SaveWhen>,
    pub cool_down: Duration,
}

/// From a worker to the service.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "news", content = "parameters")]
pub enum News {
    Alive(Progress),
    Notice {
        text: String,
    },
    Exec {
        pid: u32,
    },
    /// With its report and a recording.
    Crash {
        pid: u32,
        facts: Facts,
        signal: i32,
        out_of_memory: bool,
        headline: String,
    },
    /// With a recording of the seconds before this process's crash.
    History {
        pid: u32,
    },
    /// With a recording of the seconds around something slow.
    Slow {
        pid: u32,
        name: String,
        headline: String,
    },
}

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
    let (news, mut orders) = control::channel(io::stdin().as_fd().try_clone_to_owned()?);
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
        Role::Keep { greeting } => keeper::run(&greeting, descriptors.collect(), news, orders),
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
            let report = snapshot(
                door,
                Feeds::from_descriptors(descriptors, true)?,
                pid,
                DebugFiles::new(debug, Owner::Current),
                caller.clone(),
            );
            caller.conclude(report.and_then(|report| {
                caller.deliver(Reply::Stacks {
                    text: report.text(),
                    json: serde_json::to_string_pretty(&report)?,
                });
                Ok(())
            }));
            Ok(())
        }
        Role::Watch { signals, execs } => watch::run(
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
