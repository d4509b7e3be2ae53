//! Finds the processes that a user names by id, name, unit or cgroup.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::unistd::gethostname;
use procfs::process::{Process, all_processes};
use tracyd_common::cgroup::unit_name;
use tracyd_sys::process::PidFd;

use crate::{MAX_PROCESSES, Selected};

/// The places where systemd's hierarchy may be, on hosts with both cgroup versions or with version
/// 2 alone.
const HIERARCHIES: [&str; 3] = [
    "/sys/fs/cgroup/unified",
    "/sys/fs/cgroup/systemd",
    "/sys/fs/cgroup",
];
const UNIT_SUFFIXES: [&str; 6] = [".service", ".scope", ".slice", ".socket", ".mount", ".swap"];
const PF_KTHREAD: u32 = 0x0020_0000;
/// The kernel keeps this much of a process's name.
const COMM_LENGTH: usize = 15;

/// The processes that a session starts with.
pub struct Selection {
    /// The name of the session, and of its default file.
    pub name: String,
    /// There is at least one, unless all are meant. Each is held by a pidfd, so that a reused id is noticed.
    pub processes: Vec<(u32, PidFd)>,
    pub how: Selected,
}

impl Selection {
    pub fn of_launched(pid: u32, name: &str) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            processes: vec![(pid, hold(pid)?)],
            how: Selected::Launched,
        })
    }

    /// Selects every process and kernel thread, and names the session after the machine.
    pub fn of_host() -> Result<Self> {
        Ok(Self {
            name: gethostname()?.to_string_lossy().into(),
            processes: Vec::new(),
            how: Selected::All,
        })
    }

    pub fn of_pids(pids: &[u32]) -> Result<Self> {
        let processes = pids
            .iter()
            .map(|&pid| Ok((pid, hold(pid)?)))
            .collect::<Result<Vec<_>>>()?;
        let first = pids.first().context("name a process to attach to")?;
        let name = Process::new(first.cast_signed()).and_then(|process| process.stat());
        Ok(Self {
            name: name.map_or_else(|_| first.to_string(), |stat| stat.comm),
            processes,
            how: Selected::Listed,
        })
    }

    /// Selects every process whose executable, or whose own name, is `name`.
    pub fn of_name(name: &str) -> Result<Self> {
        let is_named = |process: &Process| {
            let is_name = |path: &Path| {
                let path = path.to_string_lossy();
                let path = path.strip_suffix(" (deleted)").unwrap_or(&path);
                path == name || path.rsplit('/').next() == Some(name)
            };
            let comm = process.stat().map(|stat| stat.comm).unwrap_or_default();
            let first_argument = || process.cmdline().ok()?.into_iter().next();
            comm == name
                || process.exe().is_ok_and(|path| is_name(&path))
                || (comm.len() == COMM_LENGTH
                    && first_argument().is_some_and(|it| is_name(it.as_ref())))
        };
        let all = all_processes().context("cannot list processes; mount procfs at /proc")?;
        let processes = hold_living(
            all.flatten()
                .filter(is_named)
                .map(|process| process.pid as u32),
        )?;
        ensure!(
            !processes.is_empty(),
            "no process is named {name}; `ps -e` lists their names"
        );
        Ok(Self {
            name: name.rsplit('/').next().unwrap_or(name).to_owned(),
            processes,
            how: Selected::Matched,
        })
    }

    pub fn of_cgroup(cgroup: Cgroup) -> Result<Self> {
        let path = cgroup.0.display();
        // The session finds any further ones itself.
        let processes = hold_living(cgroup.members().into_iter().take(MAX_PROCESSES))?;
        ensure!(
            !processes.is_empty(),
            "no process is in {path}; start one there first"
        );
        let name = cgroup.0.file_name().unwrap_or_default().to_string_lossy();
        let name = name.strip_suffix(".service").unwrap_or(&name).to_owned();
        Ok(Self {
            name,
            processes,
            how: Selected::Cgroup(cgroup.0),
        })
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(|(pid, _)| *pid).collect()
    }
}

fn hold(pid: u32) -> Result<PidFd> {
    ensure!(
        pid != std::process::id(),
        "process {pid} is this tracyd; attach a second one to it"
    );
    let process = || Process::new(pid.cast_signed());
    let handle =
        PidFd::open(pid).or_else(|error| match process().and_then(|it| it.status()).ok() {
            Some(status) if status.tgid != status.pid => {
                bail!(
                    "{pid} is a thread of process {0}; attach to {0}, which covers all its threads",
                    status.tgid
                )
            }
            _ if matches!(error, Errno::ESRCH | Errno::EINVAL) => {
                bail!("there is no process {pid}; `ps -e` lists them")
            }
            _ => bail!("cannot open process {pid}: {}", error.desc()),
        })?;
    ensure!(
        !handle.has_exited(),
        "process {pid} has exited; use `tracyd run` for a short program"
    );
    let is_kernel = process()
        .and_then(|it| it.stat())
        .is_ok_and(|stat| stat.flags & PF_KTHREAD != 0);
    ensure!(
        !is_kernel,
        "{pid} is a kernel thread; `tracyd attach --all` covers those"
    );
    Ok(handle)
}

fn hold_living(pids: impl IntoIterator<Item = u32>) -> Result<Vec<(u32, PidFd)>> {
    // All are listed first, since a listing that runs out of descriptors skips processes.
    let pids = Vec::from_iter(pids);
    let mut held = Vec::new();
    for &pid in &pids {
        match hold(pid) {
            Ok(handle) => held.push((pid, handle)),
            Err(_) if PidFd::open(pid).is_err_and(|error| error == Errno::EMFILE) => {
                bail!(
                    "cannot hold {} processes open; raise `ulimit -Hn`",
                    pids.len()
                )
            }
            Err(_) => {}
        }
    }
    Ok(held)
}

/// A cgroup, given by its directory.
#[derive(Clone, Debug)]
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// Finds a cgroup by its directory, or by the path that `/proc/PID/cgroup` and `systemctl
    /// status` show.
    pub fn at(path: &Path) -> Result<Self> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let mut candidates = [path.to_owned()]
            .into_iter()
            .chain(HIERARCHIES.map(|root| Path::new(root).join(relative)));
        let found = candidates.find(|directory| is_cgroup(directory));
        let found = found.with_context(|| {
            format!(
                "{} is no cgroup; /proc/PID/cgroup shows a process's",
                path.display()
            )
        })?;
        Ok(Self(found.canonicalize()?))
    }

    /// Finds a unit's cgroup. A system unit wins over a user's or a container's of the same name,
    /// which lies deeper.
    pub fn of_unit(unit: &str) -> Result<Self> {
        let has_suffix = UNIT_SUFFIXES.iter().any(|suffix| unit.ends_with(suffix));
        let unit = if has_suffix {
            unit.to_owned()
        } else {
            format!("{unit}.service")
        };
        let is_unit = |directory: &Path| {
            unit_name(&directory.file_name().unwrap_or_default().to_string_lossy()) == unit
        };
        for root in HIERARCHIES
            .map(Path::new)
            .into_iter()
            .filter(|root| is_cgroup(root))
        {
            let mut level = vec![root.to_owned()];
            while !level.is_empty() {
                level = level
                    .iter()
                    .flat_map(|directory| children(directory))
                    .collect();
                match &level
                    .iter()
                    .filter(|directory| is_unit(directory))
                    .collect::<Vec<_>>()[..]
                {
                    [] => {}
                    [only] => return Ok(Self(only.to_path_buf())),
                    [first, second, ..] => {
                        bail!(
                            "both {} and {} are {unit}; choose with --cgroup",
                            first.display(),
                            second.display()
                        )
                    }
                }
            }
        }
        Self::of_alias(&unit).with_context(|| {
            format!("the unit {unit} is not running; `systemctl status {unit}` shows its state")
        })
    }

    /// A cgroup has its unit's main name, and only systemd knows the others.
    fn of_alias(unit: &str) -> Option<Self> {
        let show = ["show", "--value", "--property=ControlGroup", "--", unit];
        let path = Command::new("systemctl").args(show).output().ok()?.stdout;
        let path = str::from_utf8(&path).ok()?.trim();
        path.starts_with('/')
            .then(|| Self::at(path.as_ref()).ok())?
    }

    /// Lists the processes in it and in the cgroups below it.
    pub fn members(&self) -> Vec<u32> {
        let mut pids = Vec::new();
        let mut directories = vec![self.0.clone()];
        while let Some(directory) = directories.pop() {
            // A cgroup may go at any moment. Processes of other pid namespaces show as 0.
            let list = fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
            pids.extend(
                list.lines()
                    .filter_map(|line| line.parse::<u32>().ok())
                    .filter(|&pid| pid != 0),
            );
            directories.extend(children(&directory));
        }
        pids
    }
}

fn is_cgroup(directory: &Path) -> bool {
    directory.join("cgroup.procs").is_file()
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}
