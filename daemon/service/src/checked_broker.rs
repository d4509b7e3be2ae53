//! The service's side of a worker's broker, which opens only what the session's user may debug.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use procfs::FromRead;
use procfs::process::{Stat, Status};
use tracyd_broker::credentials::sole_ids;
use tracyd_broker::{Broker, LocalBroker, SidebandRouter, UprobeSite};
use tracyd_ebpf::Ids;
use tracyd_sys::fs::{memory_file, open_in_root};
use tracyd_sys::fs_timeout::FsTimeout;
use tracyd_sys::ipc::Handover;
use tracyd_sys::process::PidFd;
use tracyd_sys::procfs::{ProcResource, open_resource};

use crate::probe_check::{ProbeCheck, UprobeAccess};
use crate::workers::Workers;

/// A broker that checks each of a worker's requests against the rights of its user.
pub struct CheckedBroker {
    pub kernel: LocalBroker,
    /// This is `None` for a worker that needs the records of every process.
    pub router: Option<SidebandRouter>,
    /// This is `None` for a user who may see every process.
    pub only: Option<Ids>,
    /// If set, the memory of those of them that hold secrets is not opened.
    pub workers: Option<Workers>,
    /// The processes that the caller named, held until they are followed so that a reused id is
    /// noticed.
    pub held: std::sync::Mutex<Vec<(u32, PidFd)>>,
    pub relays: Option<Box<dyn RelayStarter>>,
    /// It tracks stuck opens by a process's id or by a file's path.
    pub timeout: FsTimeout<Result<u32, PathBuf>>,
    pub reopenings: std::sync::Mutex<Reopenings>,
    pub uprobes: UprobeAccess,
    pub probe_check: ProbeCheck,
}

/// Each perf event slows every exec on the host a little, so a worker must not hoard them. Further
/// requests fail until a CPU has come online.
const MAX_REOPENINGS_PER_CPU: usize = 4;

/// A worker's allowance of new perf events, for CPUs that come online.
#[derive(Default)]
pub struct Reopenings {
    /// The online CPUs when `left` was last granted.
    cpus: Vec<(u32, u64)>,
    left: usize,
}

impl Reopenings {
    fn take(&mut self, online_cpus: impl FnOnce() -> Vec<(u32, u64)>) -> io::Result<()> {
        if self.left == 0 {
            let cpus = online_cpus();
            if cpus.is_empty() || cpus == self.cpus {
                return Err(io::Error::other(
                    "too many tries since a CPU last came online",
                ));
            }
            (self.left, self.cpus) = (MAX_REOPENINGS_PER_CPU * cpus.len(), cpus);
        }
        self.left -= 1;
        Ok(())
    }
}

/// This broker holds probes, so a hung mount must not keep it open. Past this, the open fails and
/// the file's frames lack names. A worker's own timeout is longer.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

impl CheckedBroker {
    fn check_uprobe_access(&self) -> io::Result<()> {
        match self.uprobes {
            UprobeAccess::Denied => Err(io::Error::other(
                "the service's configuration says `uprobes = false`; run tracyd with sudo",
            )),
            UprobeAccess::Checked | UprobeAccess::Unchecked => Ok(()),
        }
    }

    fn open_resource(&self, pid: u32, process: &File, part: &ProcResource) -> io::Result<File> {
        if !matches!(
            part,
            ProcResource::Mapping { .. } | ProcResource::Executable | ProcResource::Root
        ) {
            return open_resource(process, part);
        }
        let (process, part) = (process.try_clone()?, part.clone());
        (self.timeout).wait_for(Ok(pid), OPEN_TIMEOUT, move || {
            open_resource(&process, &part)
        })
    }
}

/// A way to start or to join the relay of a Tracy client.
pub trait RelayStarter: Send + Sync {
    fn share(
        &self,
        process: AuthorizedProcess,
        port: u16,
        handover: Option<Handover>,
    ) -> io::Result<OwnedFd>;
}

/// A process that the session's user may debug.
pub struct AuthorizedProcess {
    pub pid: u32,
    pub handle: PidFd,
    pub creds: ProcessCreds,
}

impl Broker for CheckedBroker {
    /// The probes check each process's user themselves, now and for as long as they follow it.
    fn follow(&self, pids: &[u32]) -> io::Result<File> {
        let held = std::mem::take(&mut *self.held.lock().unwrap());
        let (gone, living): (Vec<_>, Vec<_>) =
            held.iter().partition(|(_, handle)| handle.has_exited());
        let pids: Vec<u32> = pids
            .iter()
            .filter(|pid| gone.iter().all(|(gone, _)| gone != *pid))
            .copied()
            .collect();
        let list = self.kernel.follow(&pids)?;
        let is_reused =
            |(pid, handle): &&&(u32, PidFd)| handle.pid().is_none() && PidFd::open(*pid).is_ok();
        match living.iter().find(is_reused) {
            Some((pid, _)) => Err(io::Error::other(format!(
                "process {pid} has exited, and another has its id"
            ))),
            None => Ok(list),
        }
    }

    fn inspect(&self, pid: u32) -> io::Result<File> {
        self.kernel.inspect(pid)
    }

    fn skipped_probes(&self) -> io::Result<File> {
        self.kernel.skipped_probes()
    }

    fn kernel_symbols(&self) -> io::Result<File> {
        self.only.map_or_else(
            || self.kernel.kernel_symbols(),
            |_| Err(Errno::EACCES.into()),
        )
    }

    fn name_in_kernel(&self, addresses: &[u64]) -> io::Result<File> {
        self.only.map_or_else(
            || self.kernel.name_in_kernel(addresses),
            |_| Err(Errno::EACCES.into()),
        )
    }

    fn open(&self, pid: u32, part: &ProcResource) -> io::Result<File> {
        let process = File::open(format!("/proc/{pid}"))?;
        if let (ProcResource::Proc(entry), Some(workers)) = (part, &self.workers)
            && (entry.ends_with("mem") || entry.ends_with("environ"))
        {
            // `pid` may be the id of any thread.
            let status = read_status(&process)?.1;
            if workers.holds_secrets(status.tgid.cast_unsigned()) {
                return Err(Errno::EACCES.into());
            }
        }
        let Some(user) = self.only else {
            return self.open_resource(pid, &process, part);
        };
        // The process could run a setuid program at any moment.
        let before = ProcessCreds::of(&process)?;
        if before.plain_user != Some(user) {
            return Err(Errno::EACCES.into());
        }
        let opened = self.open_resource(pid, &process, part)?;
        if ProcessCreds::of(&process)? == before {
            Ok(opened)
        } else {
            Err(Errno::EAGAIN.into())
        }
    }

    fn set_period(&self, period_ns: u64) -> io::Result<()> {
        self.kernel.set_period(period_ns)
    }

    fn reopen_cpu(&self, cpu: u32) -> io::Result<OwnedFd> {
        (self.reopenings.lock().unwrap()).take(tracyd_sys::host::cpu_lives)?;
        let event = self.kernel.reopen_cpu(cpu)?;
        let Some(router) = &self.router else {
            return Ok(event);
        };
        router.set_event(cpu, event)?;
        Ok(memory_file(&[])?.into())
    }

    fn uprobe_facts(&self) -> io::Result<File> {
        self.check_uprobe_access()?;
        self.kernel.uprobe_facts()
    }

    fn set_uprobes(&self, pid: u32, file: &File, sites: &[UprobeSite]) -> io::Result<File> {
        self.check_uprobe_access()?;
        if sites.is_empty() || self.uprobes == UprobeAccess::Unchecked {
            return self.kernel.set_uprobes(pid, file, sites);
        }
        self.probe_check.check(file, sites)?;
        let handle = PidFd::open(pid)?;
        let process = File::open(format!("/proc/{pid}")).or(Err(Errno::ESRCH))?;
        if self.only.is_some() && ProcessCreds::of(&process)?.plain_user != self.only {
            return Err(Errno::EACCES.into());
        }
        let end = self.kernel.set_uprobes(pid, file, sites)?;
        // Another process may have got the id meanwhile.
        if handle.has_exited() {
            self.kernel.set_uprobes(pid, file, &[])?;
            return Err(Errno::ESRCH.into());
        }
        Ok(end)
    }

    fn share_client(&self, pid: u32, port: u16, handover: Option<Handover>) -> io::Result<OwnedFd> {
        let handle = PidFd::open(pid)?;
        let creds = ProcessCreds::of(&File::open(format!("/proc/{pid}"))?)?;
        if handle.has_exited() {
            return Err(Errno::ESRCH.into());
        }
        if self.only.is_some() && creds.plain_user != self.only {
            return Err(Errno::EACCES.into());
        }
        let process = AuthorizedProcess { pid, handle, creds };
        let relays = self.relays.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        relays.share(process, port, handover)
    }

    fn open_program(&self, root: &File, path: &Path) -> io::Result<File> {
        if self.only.is_some() {
            return Err(Errno::EACCES.into());
        }
        let (root, path) = (root.try_clone()?, path.to_owned());
        (self.timeout).wait_for(Err(path.clone()), OPEN_TIMEOUT, move || {
            let file = open_in_root(&root, &path)?;
            let mut magic = [0; 4];
            file.read_exact_at(&mut magic, 0)?;
            if magic == *b"\x7fELF" {
                Ok(file)
            } else {
                Err(Errno::EACCES.into())
            }
        })
    }
}

/// The credentials of a process, and a fingerprint of the program that it runs.
#[derive(PartialEq)]
pub struct ProcessCreds {
    pub uid: u32,
    /// The user who could ptrace it. There is one only if it has a single user and group, has no
    /// capabilities and is dumpable.
    pub plain_user: Option<Ids>,
    layout: (u64, u64),
}

impl ProcessCreds {
    pub fn runs_same_program(&self, other: &Self) -> bool {
        self.layout == other.layout
    }

    /// Reads them from `process`, which is a directory in `/proc`.
    pub fn of(process: &File) -> io::Result<Self> {
        let (file_owner, status) = read_status(process)?;
        let stat =
            Stat::from_read(read_entry(process, "stat")?.1.as_bytes()).map_err(io::Error::other)?;
        // A process without memory is exiting.
        if stat.vsize == 0 && stat.num_threads <= 1 {
            return Err(Errno::ESRCH.into());
        }
        Ok(Self {
            uid: status.euid,
            // The kernel gives the entries of a process that is not dumpable to root.
            plain_user: sole_ids(&status).filter(|ids| ids.uid == file_owner),
            layout: (stat.startcode, stat.startstack),
        })
    }
}

/// Returns the owner and the text of an entry. procfs takes only UTF-8, and a process may give itself any name.
fn read_entry(process: &File, entry: &str) -> io::Result<(u32, String)> {
    let (mut file, mut bytes) = (
        open_resource(process, &ProcResource::Proc(entry.into()))?,
        Vec::new(),
    );
    file.read_to_end(&mut bytes)?;
    Ok((
        file.metadata()?.uid(),
        String::from_utf8_lossy(&bytes).into_owned(),
    ))
}

fn read_status(process: &File) -> io::Result<(u32, Status)> {
    let (owner, text) = read_entry(process, "status")?;
    Ok((
        owner,
        Status::from_read(text.as_bytes()).map_err(io::Error::other)?,
    ))
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn a_worker_gets_more_perf_events_only_when_a_cpu_has_come_online() {
        let mut reopenings = Reopenings::default();
        let mut granted = |life| {
            let take = |_: &_| reopenings.take(|| vec![(0, 1), (1, life)]).is_ok();
            (0..100).filter(take).count()
        };
        assert_eq!([granted(2), granted(2), granted(3)], [8, 0, 8]);
    }
}
