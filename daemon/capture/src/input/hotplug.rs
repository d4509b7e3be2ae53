//! Gives perf events to the CPUs that come online.
//!
//! A CPU that goes offline, as all but one do in a suspend, loses its perf events for good.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use tracyd_broker::Broker;
use tracyd_recording::Time;
use tracyd_sys::host;

use crate::io_pool::{JobQueue, take_result};

const CHECK_INTERVAL: Time = 500_000_000;

/// Notices new CPUs, and asks the broker to open every CPU's events anew.
pub struct Hotplug {
    /// What [`host::cpu_lives`] gave when the events were last opened.
    cpus: Vec<(u32, u64)>,
    checked: Time,
    reopening: Option<Receiver<io::Result<Reopened>>>,
    last_problem: String,
}

struct Reopened {
    cpus: Vec<(u32, u64)>,
    sideband: Vec<OwnedFd>,
}

impl Hotplug {
    /// `opened` is the number of CPUs that have events.
    pub fn new(opened: usize) -> Self {
        let mut cpus = host::cpu_lives();
        if cpus.len() > opened {
            cpus.clear();
        }
        Self {
            cpus,
            checked: 0,
            reopening: None,
            last_problem: String::new(),
        }
    }

    /// Looks for new CPUs, if that is due by `now`.
    pub fn check(&mut self, now: Time, broker: &Arc<dyn Broker>, queue: &Arc<JobQueue>) {
        if now.saturating_sub(self.checked) < CHECK_INTERVAL || self.reopening.is_some() {
            return;
        }
        self.checked = now;
        let (cpus, broker) = (host::cpu_lives(), broker.clone());
        if cpus.iter().any(|life| !self.cpus.contains(life)) {
            self.reopening = Some(queue.call(move || {
                let sideband = cpus.iter().map(|&(cpu, _)| broker.reopen_cpu(cpu));
                let sideband = sideband.collect::<io::Result<_>>()?;
                Ok(Reopened { cpus, sideband })
            }));
        }
    }

    /// Once the broker has answered, passes every CPU's new sideband event to `install`, and returns
    /// the CPUs that came online. A failure is tried again, and reported only once.
    pub fn take_reopened(
        &mut self,
        install: impl FnOnce(Vec<OwnedFd>) -> anyhow::Result<()>,
    ) -> Option<Result<Vec<u32>, String>> {
        let reopened = take_result(&mut self.reopening)?;
        let installed = (reopened.map_err(anyhow::Error::from))
            .and_then(|it| install(it.sideband).map(|()| it.cpus));
        match installed {
            Ok(cpus) => {
                let new = cpus.iter().filter(|life| !self.cpus.contains(life));
                let new = new.map(|&(cpu, _)| cpu).collect();
                self.cpus = cpus;
                Some(Ok(new))
            }
            Err(error) => {
                let problem = format!("{error:#}");
                let last = std::mem::replace(&mut self.last_problem, problem.clone());
                (problem != last).then_some(Err(problem))
            }
        }
    }
}
