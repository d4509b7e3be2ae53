//! The door of a process that has the privilege itself.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use tracyd_ebpf::{Config, Ids, Probes};
use tracyd_sys::fs::memory_file;
use tracyd_sys::procfs::Part;
use tracyd_sys::{host, perf};

use crate::timers::Timers;
use crate::{Door, Feeds, PlainDoor, Relay};

/// Holds a session's probes and timers, which stop when it is dropped.
pub struct KernelDoor {
    probes: Mutex<Probes>,
    timers: Option<Timers>,
    /// Those of the first [`Feeds::sideband`].
    first_cpus: Vec<u32>,
}

impl KernelDoor {
    /// A watcher has no period.
    pub fn open(period_ns: Option<u64>, config: &Config) -> Result<(Self, Feeds)> {
        let probes = Probes::load(config)?;
        let timers = period_ns.map(Timers::start).transpose();
        let timers = timers.context("cannot start a thread; raise the limit on tasks")?;
        let mut feeds = Feeds {
            rings: probes.rings().context("cannot open the probes' rings")?,
            events: probes.events().context("cannot open the probes' events")?,
            sideband: Vec::new(),
            is_relayed: false,
        };
        let mut door = Self {
            probes: Mutex::new(probes),
            timers,
            first_cpus: Vec::new(),
        };
        for cpu in host::online_cpus()? {
            match door.open_cpu(cpu) {
                // It has just gone offline.
                Err(Errno::ENODEV) => {}
                opened => {
                    feeds.sideband.push(opened.map_err(explain_perf_error)?);
                    door.first_cpus.push(cpu);
                }
            }
        }
        Ok((door, feeds))
    }

    /// Puts a relay's socket in place of the perf events, which report on every process.
    pub fn relay(&self, feeds: &mut Feeds, only: Option<Ids>) -> io::Result<Relay> {
        let events = self
            .first_cpus
            .iter()
            .copied()
            .zip(feeds.sideband.drain(..));
        let members = self.probes.lock().unwrap().members()?;
        let (relay, socket) = Relay::start(events, members, only)?;
        (feeds.sideband, feeds.is_relayed) = (vec![socket], true);
        Ok(relay)
    }

    fn open_cpu(&self, cpu: u32) -> nix::Result<OwnedFd> {
        if let Some(timers) = &self.timers {
            timers.open_cpu(cpu, self.probes.lock().unwrap().sampler())?;
        }
        perf::open_sideband(cpu)
    }
}

impl Door for KernelDoor {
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
        PlainDoor.kernel_symbols()
    }

    fn open(&self, pid: u32, part: &Part) -> io::Result<File> {
        PlainDoor.open(pid, part)
    }

    fn set_period(&self, period_ns: u64) -> io::Result<()> {
        let timers = self.timers.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        Ok(timers.set_period(period_ns)?)
    }

    fn reopen_cpu(&self, cpu: u32) -> io::Result<OwnedFd> {
        Ok(self.open_cpu(cpu)?)
    }
}

pub fn explain_perf_error(error: Errno) -> anyhow::Error {
    match error {
        Errno::EACCES | Errno::EPERM => anyhow!(
            "not permitted to open perf events; run tracyd with sudo, or give it CAP_PERFMON \
             (CAP_SYS_ADMIN where kernel.perf_event_paranoid is above 2)"
        ),
        Errno::EMFILE => anyhow!(
            "out of descriptors for perf events, of which each CPU takes three; raise `ulimit -n`"
        ),
        _ => anyhow!(
            "cannot open a perf event ({}); the kernel needs CONFIG_PERF_EVENTS",
            error.desc()
        ),
    }
}
