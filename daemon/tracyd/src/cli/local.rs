//! Runs a session in the command's own process, with the probes or else in perf-only mode.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Result, anyhow};
use tracyd_broker::{Broker, EventRefused, LocalBroker, UnprivilegedBroker};
use tracyd_capture::PerfOnly;
use tracyd_control::{Job, Selected};
use tracyd_ebpf::{Audience, Probes};
use tracyd_sys::user::Owner;

use super::connection::ServiceConnection;
use crate::session::caller::Caller;
use crate::session::runner::{RunnerInput, SessionRunner};
use crate::session::viewers::root_and;
use crate::session::{Sampler, SessionConfig};

pub fn start_here(
    job: Job,
    pids: Vec<u32>,
    listener: TcpListener,
    owner: Owner,
    exit_helper: Option<OwnedFd>,
) -> Result<ServiceConnection> {
    let (broker, sampler) = open_sampler(&job)?;
    let (ours, theirs) = UnixStream::pair()?;
    let (inbox, inputs) = mpsc::channel();
    let caller = Caller::new(theirs.into(), move |command| {
        _ = inbox.send(RunnerInput::Caller(command))
    });
    let config = SessionConfig {
        broker,
        sampler,
        job,
        pids,
        start: None,
        listener,
        audience: root_and(&owner),
        owner,
        notices: caller.clone(),
    };
    thread::Builder::new()
        .name("session".into())
        .spawn(move || {
            let runner = SessionRunner {
                inputs,
                caller: Some(caller.clone()),
                supervisor: None,
                exit_helper,
                id: None,
                shared_address: None,
            };
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runner.run(config)));
            caller.conclude(
                outcome
                    .unwrap_or_else(|_| Err(anyhow!("the session failed, by a fault in tracyd"))),
            );
        })?;
    Ok(ServiceConnection::new(ours))
}

fn open_sampler(job: &Job) -> Result<(Arc<dyn Broker>, Sampler)> {
    let period_ns = job.period_ns();
    let open = || {
        LocalBroker::with_probes(
            Probes::load(&job.probe_config())?,
            Audience::this_process(),
            Some(period_ns),
            &job.events,
        )
    };
    let cause = match open() {
        Ok((broker, ring_fds)) => return Ok((Arc::new(broker), Sampler::Probes(ring_fds))),
        Err(cause) if cause.is::<EventRefused>() => return Err(cause),
        Err(cause) if job.selection == Selected::All => {
            return Err(cause.context("--all needs the eBPF probes"));
        }
        Err(cause) => cause,
    };
    let perf_only = PerfOnly::open(period_ns)
        .map_err(|error| anyhow!("{cause:#}. Profiling without probes fails too: {error:#}"))?;
    let remark = format!(
        "{cause:#}. Without probes, this profile lacks {}",
        perf_only.gaps()
    );
    Ok((
        Arc::new(UnprivilegedBroker),
        Sampler::PerfOnly(perf_only.into(), remark),
    ))
}
