//! A worker is a process without capabilities, under a memory limit, that does one job for the
//! service. All that parses a program's files, stacks or sockets runs here.

mod backlog;
mod crash_monitor;
mod export;
mod exporter;
mod notifier;
mod probe_check;
mod reference;
mod relay;
mod seccomp;
mod session;
mod supervisor;
mod trigger;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use tracing::debug;
use tracyd_broker::{Broker, BrokerClient, RingFds};
use tracyd_capture::{DebugFiles, snapshot};
use tracyd_control::worker::{Role, WorkerConfig};
use tracyd_control::{Reply, Selected};
use tracyd_sys::allocator::keep_little_free_memory;
use tracyd_sys::credentials::renounce_privilege;
use tracyd_sys::ipc;
use tracyd_sys::user::Owner;

use self::session::SessionDescriptors;
use crate::session::caller::Caller;

/// Runs a worker. Its standard input is the channel to the service.
pub fn main() -> Result<()> {
    // The service says when to stop. A limit on file sizes gives an error, which can be explained.
    SigSet::from_iter([
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGXFSZ,
        // A terminal may send this to a background process that logs.
        Signal::SIGTTOU,
    ])
    .thread_block()?;
    // It was started as `/proc/self/exe`, and would show as "exe" in `ps` and in profiles.
    prctl::set_name(c"tracyd")?;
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
    // The reference process applies a stricter filter itself.
    if !matches!(worker_config.role, Role::Reference) {
        seccomp::restrict_to_work()?;
        debug!(
            "this worker now runs as user {}, without privilege",
            worker_config.account.uid
        );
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
        Role::Exporter(backend) => exporter::run(&backend, &events, commands),
        Role::Reference => reference::run(events.as_fd()),
        Role::ProbeCheck {
            sites,
            is_users_own,
        } => probe_check::run(take()?.into(), &sites, is_users_own, events.as_fd()),
        Role::Session(role) => {
            let broker = broker(take()?);
            let listener = take()?.into();
            let caller = role.policy.is_none().then(&mut take).transpose()?;
            let exit_helper = role.job.has_exit_helper.then(&mut take).transpose()?;
            let ring_fds =
                RingFds::from_descriptors(descriptors, role.job.selection != Selected::All)?;
            session::run(
                *role,
                SessionDescriptors {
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
        Role::Stacks {
            pid,
            debug,
            interpreter_frames,
        } => {
            let broker = broker(take()?);
            let caller = Caller::new(take()?, |_| {});
            let snapshot = snapshot(
                broker,
                RingFds::from_descriptors(descriptors, true)?,
                pid,
                interpreter_frames,
                DebugFiles::new(debug, Owner::Current),
                caller.clone(),
            );
            caller.conclude(snapshot.and_then(|snapshot| {
                let report =
                    tracyd_report::ThreadsReport::of(&snapshot.recording, &snapshot.threads);
                caller.deliver(Reply::Stacks {
                    text: report.text(),
                    json: serde_json::to_string_pretty(&report)?,
                });
                Ok(())
            }));
            Ok(())
        }
        Role::CrashMonitor { signals, execs } => crash_monitor::run(
            broker(take()?),
            RingFds::from_descriptors(descriptors, false)?,
            &signals,
            execs,
            events,
            commands,
        ),
    }
}
