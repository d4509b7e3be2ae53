//! A session in the command's own process, with the probes or else without.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Result, anyhow};
use tracyd_broker::{Door, KernelDoor, PlainDoor};
use tracyd_capture::Fallback;
use tracyd_control::Job;
use tracyd_sys::user::Owner;

use super::link::Link;
use crate::session::caller::Caller;
use crate::session::runner::{Host, Input};
use crate::session::{self, Sampler, Setup};

pub fn host_here(
    job: Job,
    pids: Vec<u32>,
    listener: TcpListener,
    owner: Owner,
    guardian: Option<OwnedFd>,
) -> Result<Link> {
    let (door, sampler) = open_sampler(job.period_ns())?;
    let (ours, theirs) = UnixStream::pair()?;
    let (inbox, inputs) = mpsc::channel();
    let caller = Caller::new(theirs.into(), move |order| {
        _ = inbox.send(Input::Caller(order))
    });
    let setup = Setup {
        door,
        sampler,
        job,
        pids,
        listener,
        audience: session::root_and(&owner),
        owner,
        notices: caller.clone(),
    };
    thread::Builder::new()
        .name("session".into())
        .spawn(move || {
            let host = Host {
                inputs,
                caller: Some(caller.clone()),
                supervisor: None,
                guardian,
                id: None,
                shared_address: None,
            };
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| host.run(setup)));
            caller.conclude(
                outcome
                    .unwrap_or_else(|_| Err(anyhow!("the session failed, by a fault in tracyd"))),
            );
        })?;
    Ok(Link::new(ours))
}

fn open_sampler(period_ns: u64) -> Result<(Arc<dyn Door>, Sampler)> {
    let config = tracyd_ebpf::Config::new(std::process::id());
    let cause = match KernelDoor::open(Some(period_ns), &config) {
        Ok((door, feeds)) => return Ok((Arc::new(door), Sampler::Probes(feeds))),
        Err(cause) => cause,
    };
    let fallback = Fallback::open(period_ns)
        .map_err(|error| anyhow!("{cause:#}. Profiling without probes fails too: {error:#}"))?;
    let remark = format!(
        "{cause:#}. Without probes, this profile lacks {}",
        fallback.gaps()
    );
    Ok((
        Arc::new(PlainDoor),
        Sampler::Fallback(fallback.into(), remark),
    ))
}
