//! The door of a process that has the privilege itself.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use tracyd_ebpf::{Config, Probes};

use super::process::memory_file;
use super::{Door, Feeds, Part, PlainDoor};
use crate::host;
use crate::linux::perf;

/// Holds a session's probes and timers, which stop when it is dropped.
pub struct KernelDoor {
    probes: Mutex<Probes>,
    timers: Option<Mutex<Timers>>,
}

struct Timers {
    by_cpu: BTreeMap<u32, OwnedFd>,
    shortest_period_ns: u64,
    period_ns: u64,
}

impl KernelDoor {
    /// A watcher has no period.
    pub fn open(period_ns: Option<u64>, config: &Config) -> Result<(Self, Feeds)> {
        let probes = Probes::load(config)?;
        let timers = period_ns.map(|period_ns| Timers {
            by_cpu: BTreeMap::new(),
            shortest_period_ns: period_ns,
            period_ns: host::allowed_period(period_ns),
        });
        let mut feeds = Feeds {
            rings: probes.rings().context("cannot open the probes' rings")?,
            events: probes.events().context("cannot open the probes' events")?,
            sideband: Vec::new(),
        };
        let door = Self {
            probes: Mutex::new(probes),
            timers: timers.map(Mutex::new),
        };
        for cpu in host::online_cpus()? {
            match door.open_cpu(cpu) {
                // It has just gone offline.
                Err(Errno::ENODEV) => {}
                opened => feeds.sideband.push(opened.map_err(explain_perf_error)?),
            }
        }
        Ok((door, feeds))
    }

    fn open_cpu(&self, cpu: u32) -> nix::Result<OwnedFd> {
        if let Some(timers) = &self.timers {
            let (mut timers, probes) = (timers.lock().unwrap(), self.probes.lock().unwrap());
            let timer = perf::open_timer(cpu, timers.period_ns, probes.sampler())?;
            timers.by_cpu.insert(cpu, timer);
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
        let timers = &mut *timers.lock().unwrap();
        timers.period_ns = period_ns.max(timers.shortest_period_ns);
        let set = |timer: &OwnedFd| perf::set_period(timer.as_fd(), timers.period_ns);
        Ok(timers.by_cpu.values().try_for_each(set)?)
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
            "out of descriptors for perf events, of which each CPU takes two; raise `ulimit -n`"
        ),
        _ => anyhow!(
            "cannot open a perf event ({}); the kernel needs CONFIG_PERF_EVENTS",
            error.desc()
        ),
    }
}
