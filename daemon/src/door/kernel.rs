//! The door of a process that has the privilege itself.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use tracyd_ebpf::{Config, Probes};

use super::process::{memory_file, open_part};
use super::{Door, Feeds, Part};
use crate::host;
use crate::linux::perf;

/// Holds a session's probes and timers, which stop when it is dropped.
pub struct KernelDoor {
    probes: Mutex<Probes>,
    _timers: Vec<OwnedFd>,
}

impl KernelDoor {
    /// A watcher has no period.
    pub fn open(period_ns: Option<u64>, config: &Config) -> Result<(Self, Feeds)> {
        let probes = Probes::load(config)?;
        let cpus = host::online_cpus()?;
        let on_each_cpu = |open: &dyn Fn(u32) -> nix::Result<OwnedFd>| {
            cpus.iter()
                .map(|&cpu| open(cpu).map_err(explain_perf_error))
                .collect::<Result<Vec<_>>>()
        };
        let open_timers =
            |period_ns| on_each_cpu(&|cpu| perf::open_timer(cpu, period_ns, probes.sampler()));
        let timers = period_ns.map(open_timers).transpose()?.unwrap_or_default();
        let feeds = Feeds {
            rings: probes.rings().context("cannot open the probes' rings")?,
            events: probes.events().context("cannot open the probes' events")?,
            sideband: on_each_cpu(&perf::open_sideband)?,
        };
        Ok((
            Self {
                probes: Mutex::new(probes),
                _timers: timers,
            },
            feeds,
        ))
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

    fn kernel_symbols(&self) -> io::Result<File> {
        // The service's sandbox hides the usual path.
        File::open(std::env::var_os("TRACYD_KALLSYMS").unwrap_or("/proc/kallsyms".into()))
    }

    fn open(&self, pid: u32, part: &Part) -> io::Result<File> {
        open_part(&File::open(format!("/proc/{pid}"))?, part)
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
