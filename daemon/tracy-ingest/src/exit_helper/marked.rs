//! Finds the processes that descend from one `run`, by their parents or by the mark in their
//! environment.

use std::collections::{HashMap, HashSet};
use std::{io, mem};

use nix::unistd::Pid;
use procfs::ProcResult;
use procfs::process::{Process, all_processes};
use tracyd_sys::preload::MARK_VARIABLE;

use crate::local_process::LocalProcess;
use crate::process;
use crate::release::ClientReleaser;

/// The processes that the exit helper is responsible for.
pub struct MarkedProcesses {
    mark: String,
    /// The exit helper's own start time. No older process is examined.
    started: u64,
    /// The process that started both the exit helper and the program.
    session: i32,
    owner: u32,
    /// The start time of each process and the state of its release, by pid.
    marked: HashMap<i32, (u64, ClientReleaser)>,
    older: HashSet<i32>,
    older_listeners: Vec<u64>,
}

impl MarkedProcesses {
    pub fn new(owner: u32, older_listeners: Vec<u64>) -> ProcResult<Self> {
        Ok(Self {
            mark: std::process::id().to_string(),
            started: Process::myself()?.stat()?.starttime,
            session: Pid::parent().as_raw(),
            owner,
            marked: HashMap::new(),
            older: HashSet::new(),
            older_listeners,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.marked.is_empty()
    }

    /// Lists the processes anew, and visits each one that is marked.
    pub fn sweep(&mut self, visit: impl Fn(&LocalProcess, &mut ClientReleaser)) -> io::Result<()> {
        let (mut marked, older) = (mem::take(&mut self.marked), mem::take(&mut self.older));
        let is_session_there = Pid::parent().as_raw() == self.session && self.session > 1;
        for process in all_processes().map_err(io::Error::other)?.flatten() {
            let pid = process.pid;
            let stat = (!older.contains(&pid))
                .then(|| process.stat().ok())
                .flatten();
            let Some(stat) = stat.filter(|stat| stat.starttime >= self.started) else {
                self.older.insert(pid);
                continue;
            };
            let known = marked
                .remove(&pid)
                .filter(|(start, _)| *start == stat.starttime);
            // A server may overwrite its environment with a title, and anyone can forge the mark.
            let descends = (stat.ppid == self.session
                && is_session_there
                && Pid::from_raw(pid) != Pid::this())
                || self.marked.contains_key(&stat.ppid)
                || marked.contains_key(&stat.ppid);
            let is_owners = process.uid().is_ok_and(|uid| uid == self.owner);
            let Ok(local) = LocalProcess::open(pid.cast_unsigned(), &self.older_listeners) else {
                continue;
            };
            let has_mark =
                || process::variable(&local, MARK_VARIABLE).is_some_and(|mark| mark == self.mark);
            if known.is_some() || descends || (is_owners && has_mark()) {
                let (start, mut releaser) =
                    known.unwrap_or((stat.starttime, ClientReleaser::default()));
                visit(&local, &mut releaser);
                self.marked.insert(pid, (start, releaser));
            }
        }
        Ok(())
    }
}
