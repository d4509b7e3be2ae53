//! One timeline over a set of processes: its sources, its recording and its viewers.

use std::collections::HashSet;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tracyd_recording::Recording;

use crate::capture::{self, Capture};
use crate::client::{Clients, Mode, Notices, Policy};
use crate::door::{Door, Feeds, Part};
use crate::owner::Owner;
use crate::select::Cgroup;
use crate::{host, linux, viewer};

pub struct Subject {
    pub name: String,
    pub pids: Vec<u32>,
    /// Processes that enter it later join the session.
    pub cgroup: Option<Cgroup>,
    /// The one process waits to run the program `name`.
    pub launched: bool,
}

pub struct Setup {
    pub door: Arc<dyn Door>,
    pub feeds: Feeds,
    pub subject: Subject,
    pub period_ns: u64,
    pub buffer_bytes: u64,
    pub client: Mode,
    pub listener: TcpListener,
    pub owner: Owner,
    pub notices: Arc<dyn Notices>,
}

pub struct Session {
    recording: Recording,
    capture: Capture,
    clients: Arc<Clients>,
    viewers: viewer::Server,
    cgroup: Option<Cgroup>,
    members: HashSet<u32>,
}

impl Session {
    pub fn start(setup: Setup) -> Result<Self> {
        let Setup {
            door,
            feeds,
            subject,
            client: mode,
            notices,
            ..
        } = setup;
        let Subject {
            name,
            pids,
            cgroup,
            launched,
        } = subject;
        if !launched {
            check_readable(&*door, &pids)?;
        }
        let start = linux::now();
        let tasks = capture::follow(&*door, &pids)?;
        let oldest = tasks.iter().map(|task| task.process_start_time).min();
        let oldest = oldest
            .with_context(|| format!("{name} has exited; use `tracyd run` for a short program"))?;
        let origin = if launched { start } else { oldest.min(start) };
        let info = host::session_info(name.clone(), pids[0], origin, start, setup.period_ns)?;
        let recording = Recording::new(info, setup.buffer_bytes);

        let clients = Arc::new(Clients::new(
            recording.clone(),
            Policy { mode, launched },
            notices.clone(),
        ));
        let finder = clients.clone();
        let capture = Capture::start(capture::Setup {
            door,
            feeds,
            recording: recording.clone(),
            notices: notices.clone(),
            tasks,
            held: launched.then_some(name),
            on_program: Box::new(move |program, has_client_thread| {
                if has_client_thread || mode == Mode::On {
                    finder.candidate(program);
                }
            }),
        })?;
        let viewers = serve_viewers(setup.listener, &recording, setup.owner, notices)?;
        Ok(Self {
            recording,
            capture,
            clients,
            viewers,
            cgroup,
            members: pids.into_iter().collect(),
        })
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    /// Takes in the newcomers of the session's cgroup. Returns whether any process is left.
    pub fn refresh(&mut self) -> bool {
        let Some(cgroup) = &self.cgroup else {
            return self.capture.any_alive();
        };
        let mut members: HashSet<u32> = cgroup.members().into_iter().collect();
        members.remove(&std::process::id());
        let newcomers: Vec<u32> = members.difference(&self.members).copied().collect();
        if !newcomers.is_empty() {
            self.capture.follow(newcomers);
        }
        self.members = members;
        !self.members.is_empty() || self.capture.any_alive()
    }

    /// Ends the recording and closes its file. Viewers go on until their server is finished too.
    pub fn finish(self, clients_released: impl FnOnce()) -> (viewer::Server, Result<()>) {
        // Clients come first, since their events wait for the kernel's word on new threads.
        self.clients.finish();
        clients_released();
        self.capture.finish();
        (self.viewers, self.recording.finish().map_err(Into::into))
    }
}

/// Without a process's mappings, none of its stacks would mean anything.
fn check_readable(door: &dyn Door, pids: &[u32]) -> Result<()> {
    for &pid in pids {
        if door
            .open(pid, &Part::Proc("maps".into()))
            .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        {
            anyhow::bail!(
                "not permitted to read process {pid}; run tracyd with sudo, or give it CAP_SYS_PTRACE"
            );
        }
    }
    Ok(())
}

/// Serves a recording to root and to its owner.
pub fn serve_viewers(
    listener: TcpListener,
    recording: &Recording,
    owner: Owner,
    notices: Arc<dyn Notices>,
) -> Result<viewer::Server> {
    let owner_uid = owner.uid().as_raw();
    let options = viewer::Options {
        allows: Arc::new(move |uid| uid == 0 || uid == owner_uid),
        sources: Arc::new(move |path| owner.read_source(Path::new(path)).ok()),
        notify: Arc::new(move |text| notices.tell(text)),
        announce: true,
    };
    viewer::Server::start(listener, recording.clone(), options).context("cannot serve viewers")
}
