//! The broker of a process that has no probes. It opens only what its user could.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use tracyd_sys::procfs::{ProcResource, open_resource};

use crate::Broker;

/// The broker of perf-only mode, which refuses every request that needs the probes.
pub struct UnprivilegedBroker;

impl Broker for UnprivilegedBroker {
    fn follow(&self, _pids: &[u32]) -> io::Result<File> {
        Err(ErrorKind::Unsupported.into())
    }

    fn inspect(&self, _pid: u32) -> io::Result<File> {
        Err(ErrorKind::Unsupported.into())
    }

    fn open(&self, pid: u32, part: &ProcResource) -> io::Result<File> {
        open_resource(&File::open(format!("/proc/{pid}"))?, part)
    }

    fn kernel_symbols(&self) -> io::Result<File> {
        // The service's sandbox hides the usual path.
        File::open(std::env::var_os("TRACYD_KALLSYMS").unwrap_or("/proc/kallsyms".into()))
    }

    fn set_period(&self, _period_ns: u64) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn reopen_cpu(&self, _cpu: u32) -> io::Result<OwnedFd> {
        Err(ErrorKind::Unsupported.into())
    }
}
