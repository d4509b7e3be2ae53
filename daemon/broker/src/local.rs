//! The broker of a process that has the privilege itself.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use tracyd_common::perf_event::PerfEvent;
use tracyd_ebpf::{Audience, Config, Ids, Probes};
use tracyd_sys::fs::memory_file;
use tracyd_sys::procfs::ProcResource;
use tracyd_sys::{host, perf};
use zerocopy::IntoBytes;

use crate::perf_events::PerfEvents;
use crate::timers::Timers;
use crate::uprobes::Uprobes;
use crate::{
    Broker, MAX_KERNEL_ADDRESSES, RingFds, SidebandRouter, UnprivilegedBroker, UprobeSite,
};

/// A broker that holds a session's probes and timers, which stop when it is dropped.
pub struct LocalBroker {
    probes: Mutex<Probes>,
    timers: Option<Timers>,
    perf_events: Mutex<PerfEvents>,
    /// They are prepared at their first use.
    uprobes: Mutex<Option<Uprobes>>,
    /// The CPUs of the first [`RingFds::sideband`], in the same order.
    first_cpus: Vec<u32>,
}

impl LocalBroker {
    /// Loads the probes for this process, and starts the timers.
    pub fn open(period_ns: Option<u64>, config: &Config) -> Result<(Self, RingFds)> {
        Self::with_probes(
            Probes::load(config)?,
            Audience::this_process(),
            period_ns,
            &[],
        )
    }

    /// Attaches loaded probes, starts the timers, and samples these perf events too. The crash monitor has no period, and gets no timers.
    pub fn with_probes(
        mut probes: Probes,
        audience: Audience,
        period_ns: Option<u64>,
        events: &[PerfEvent],
    ) -> Result<(Self, RingFds)> {
        probes.attach(audience)?;
        let perf_events = PerfEvents::start(events, audience, &mut probes)?;
        let timers = period_ns.map(Timers::start).transpose();
        let timers = timers.context("cannot start a thread; raise the limit on tasks")?;
        let mut ring_fds = RingFds {
            rings: probes.rings().context("cannot open the probes' rings")?,
            languages: probes
                .languages()
                .context("cannot open the probes' table of languages")?,
            events: probes.events().context("cannot open the probes' events")?,
            sideband: Vec::new(),
            is_routed: false,
        };
        let mut broker = Self {
            probes: Mutex::new(probes),
            timers,
            perf_events: Mutex::new(perf_events),
            uprobes: Mutex::new(None),
            first_cpus: Vec::new(),
        };
        for cpu in host::online_cpus()? {
            match broker.open_cpu(cpu) {
                // It has just gone offline.
                Err(Errno::ENODEV) => {}
                opened => {
                    ring_fds.sideband.push(opened.map_err(explain_perf_error)?);
                    broker.open_perf_events(cpu)?;
                    broker.first_cpus.push(cpu);
                }
            }
        }
        Ok((broker, ring_fds))
    }

    /// Stops the timers and all else that runs the probes.
    pub fn into_probes(self) -> Probes {
        self.probes.into_inner().unwrap()
    }

    /// Puts a router's socket in place of the perf events, which report on every process.
    pub fn router(&self, ring_fds: &mut RingFds, only: Option<Ids>) -> io::Result<SidebandRouter> {
        let events = self
            .first_cpus
            .iter()
            .copied()
            .zip(ring_fds.sideband.drain(..));
        let members = self.probes.lock().unwrap().members()?;
        let (router, socket) = SidebandRouter::start(events, members, only)?;
        (ring_fds.sideband, ring_fds.is_routed) = (vec![socket], true);
        Ok(router)
    }

    fn with_uprobes<T>(&self, work: impl FnOnce(&mut Uprobes) -> io::Result<T>) -> io::Result<T> {
        match &mut *self.uprobes.lock().unwrap() {
            Some(uprobes) => work(uprobes),
            empty => {
                let uprobes = Uprobes::start(&mut self.probes.lock().unwrap())?;
                work(empty.insert(uprobes))
            }
        }
    }

    fn open_perf_events(&self, cpu: u32) -> Result<()> {
        if self.timers.is_none() {
            return Ok(());
        }
        (self.perf_events.lock().unwrap()).open_cpu(cpu, self.probes.lock().unwrap().sampler())
    }

    fn open_cpu(&self, cpu: u32) -> nix::Result<OwnedFd> {
        if let Some(timers) = &self.timers {
            timers.open_cpu(cpu, self.probes.lock().unwrap().sampler())?;
        }
        perf::open_sideband(cpu)
    }
}

impl Broker for LocalBroker {
    fn follow(&self, pids: &[u32]) -> io::Result<File> {
        let tasks = self
            .probes
            .lock()
            .unwrap()
            .follow(pids)
            .map_err(io::Error::other)?;
        memory_file(&tasks)
    }

    fn inspect(&self, pid: u32) -> io::Result<File> {
        let threads = self.probes.lock().unwrap().inspect(pid);
        memory_file(&threads.map_err(io::Error::other)?)
    }

    fn skipped_probes(&self) -> io::Result<File> {
        memory_file(&self.probes.lock().unwrap().skipped_runs()?.to_ne_bytes())
    }

    fn kernel_symbols(&self) -> io::Result<File> {
        UnprivilegedBroker.kernel_symbols()
    }

    fn name_in_kernel(&self, addresses: &[u64]) -> io::Result<File> {
        if addresses.len() > MAX_KERNEL_ADDRESSES {
            return Err(Errno::E2BIG.into());
        }
        memory_file(&self.probes.lock().unwrap().name_in_kernel(addresses)?)
    }

    fn open(&self, pid: u32, part: &ProcResource) -> io::Result<File> {
        UnprivilegedBroker.open(pid, part)
    }

    fn set_period(&self, period_ns: u64) -> io::Result<()> {
        let timers = self.timers.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        Ok(timers.set_period(period_ns)?)
    }

    fn uprobe_facts(&self) -> io::Result<File> {
        self.with_uprobes(|uprobes| memory_file(uprobes.facts.as_bytes()))
    }

    fn set_uprobes(&self, pid: u32, file: &File, sites: &[UprobeSite]) -> io::Result<File> {
        // An id that has passed to another process may only lose its probes.
        if !sites.is_empty() && !self.probes.lock().unwrap().members()?.contains(pid) {
            return Err(Errno::ESRCH.into());
        }
        self.with_uprobes(|uprobes| uprobes.set(pid, file, sites))
    }

    fn reopen_cpu(&self, cpu: u32) -> io::Result<OwnedFd> {
        let sideband = self.open_cpu(cpu)?;
        self.open_perf_events(cpu)
            .map_err(|error| io::Error::other(format!("{error:#}")))?;
        Ok(sideband)
    }
}

pub fn explain_perf_error(error: Errno) -> anyhow::Error {
    match error {
        Errno::EACCES | Errno::EPERM => anyhow!(
            "not permitted to open perf events; run tracyd with sudo, or give it CAP_PERFMON \
             (CAP_SYS_ADMIN where kernel.perf_event_paranoid is above 2)"
        ),
        Errno::EMFILE => anyhow!(
            "out of descriptors for perf events, of which each CPU takes three or more; raise `ulimit -n`"
        ),
        _ => anyhow!(
            "cannot open a perf event ({}); the kernel needs CONFIG_PERF_EVENTS",
            error.desc()
        ),
    }
}
