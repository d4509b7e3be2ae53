//! A session, which ties the sources, the recording and the viewers of a set of processes together.

pub mod caller;
pub mod crashes;
pub mod runner;
pub mod viewers;

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tracing::debug;
use tracyd_broker::{Broker, RingFds};
use tracyd_capture::{
    Capture, CaptureOptions, DebugFiles, Merge, Opening, PerfOnly, ProbeStart, Sampling, Scope,
    UprobeOptions,
};
use tracyd_common::notifier::{Notifier, RationedNotifier};
use tracyd_common::options::{ClientMode, MAX_ZONE_PATTERNS};
use tracyd_control::select::Cgroup;
use tracyd_control::{Job, Progress, Selected};
use tracyd_recording::{Loss, Recording, Sampled, Time};
use tracyd_sys::procfs::ProcResource;
use tracyd_sys::user::Owner;
use tracyd_tracy_ingest::{Clients, Policy};

use self::viewers::{Audience, serve_viewers};

/// A sparse session reads its rings after so many samples of each CPU, and does its other work at least this often.
const SAMPLES_PER_ROUND: u64 = 5;
const SPARSE_INTERVAL: Duration = Duration::from_millis(250);

/// The source of a session's samples.
pub enum Sampler {
    Probes(RingFds),
    /// The text tells the user why there are no probes, and what the profile lacks.
    PerfOnly(Box<PerfOnly>, String),
}

/// All that is needed to start a session.
pub struct SessionConfig {
    pub broker: Arc<dyn Broker>,
    pub sampler: Sampler,
    pub job: Job,
    /// There is at least one process, unless all are profiled.
    pub pids: Vec<u32>,
    /// Since when the probes have followed them, if they do already.
    pub start: Option<Time>,
    pub listener: TcpListener,
    pub owner: Owner,
    pub audience: Audience,
    pub notices: Arc<dyn Notifier>,
}

/// A running session.
pub struct Session {
    job: Job,
    recording: Recording,
    capture: Capture,
    clients: Arc<Clients>,
    viewers: tracyd_tracy_server::Server,
    notices: Arc<dyn Notifier>,
    /// The processes that were in the job's cgroup at the last check.
    members: HashSet<u32>,
}

impl Session {
    fn start(setup: SessionConfig) -> Result<Self> {
        let SessionConfig {
            broker,
            sampler,
            job,
            pids,
            notices,
            ..
        } = setup;
        let (name, mode, launched) = (&job.name, job.client, job.selection == Selected::Launched);
        if !launched {
            check_readable(&*broker, &pids)?;
        }
        ensure!(
            job.zone_at.len() <= MAX_ZONE_PATTERNS,
            "--zone-at may be given {MAX_ZONE_PATTERNS} times; use patterns such as 'physics::*'"
        );
        if let (Sampler::PerfOnly(_, remark), true) = (&sampler, job.names_functions()) {
            bail!("--zone-at and --frame-at need the eBPF probes: {remark}");
        }
        if let (Sampler::PerfOnly(_, remark), true) = (&sampler, job.heap || !job.events.is_empty())
        {
            bail!("--heap and --event need the eBPF probes: {remark}");
        }
        let is_host = job.selection == Selected::All;
        ensure!(
            !is_host || !(job.names_functions() || mode == ClientMode::On),
            "--all has no zones or frames; attach to the program itself for --zone-at, --frame-at and --client on"
        );
        let notices = if is_host {
            Arc::new(RationedNotifier::new(notices))
        } else {
            notices
        };
        let start = setup.start.unwrap_or_else(tracyd_sys::now);
        let (period_ns, mut merge, remark) = match sampler {
            Sampler::Probes(ring_fds) => {
                // The kernel's limit may have changed since the timers were opened.
                let period_ns = tracyd_sys::host::allowed_period(job.period_ns());
                broker
                    .set_period(period_ns)
                    .context("cannot set the sampling rate")?;
                (period_ns, Merge::open(ring_fds, start)?, None)
            }
            Sampler::PerfOnly(perf_only, remark) => (
                perf_only.period_ns(),
                Merge::without_probes(*perf_only, start),
                Some(remark),
            ),
        };
        let how = if remark.is_some() {
            "in perf-only mode"
        } else {
            "with probes"
        };
        debug!("sampling {how}, every {period_ns} ns");
        let tasks = merge.follow(&*broker, &pids)?;
        debug!(threads = tasks.len(), "following processes {pids:?}");
        let oldest = tasks.iter().map(|task| task.process_start_time).min();
        let oldest = oldest.or((job.selection == Selected::Rule).then_some(start));
        let oldest = oldest
            .with_context(|| format!("{name} has exited; use `tracyd run` for a short program"))?;
        let origin = if launched || is_host {
            start
        } else {
            oldest.min(start)
        };
        let mut info = tracyd_capture::session_info(
            name.clone(),
            pids.first().copied().unwrap_or(0),
            origin,
            start,
            period_ns,
        )?;
        info.clock_error_ns = job.clock_error_ns;
        info.sampled = Sampled {
            growth: job.growth && remark.is_none(),
            without_switches: !job.switches && remark.is_none(),
            heap: job.heap,
            events: job.events.iter().map(|it| it.name.clone()).collect(),
        };
        let recording = Recording::new(info, job.buffer_bytes);
        if job.embed_source {
            recording.embed_source();
        }
        if let Some(text) = &remark {
            notices.tell(text);
            recording.note(start, text);
        }

        let clients = Arc::new(Clients::new(
            recording.clone(),
            Policy { mode, launched },
            notices.clone(),
        ));
        let finder = clients.clone();
        let options = CaptureOptions {
            sampling: Sampling::Profile {
                period_ns: Some(job.period_ns()),
            },
            held: launched.then(|| name.clone()),
            owner: Some(setup.owner.clone()),
            shows_interpreter_frames: job.interpreter_frames,
            uprobes: remark.is_none().then(|| UprobeOptions {
                zone_at: job.zone_at.clone(),
                frame_at: job.frame_at.clone(),
                program_files: job.program_files.clone(),
                client: mode,
            }),
            on_program: Some(Box::new(move |program, has_client_thread| {
                if has_client_thread || mode == ClientMode::On {
                    finder.candidate(program);
                }
            })),
            ..CaptureOptions::default()
        };
        let capture = Capture::start(tracyd_capture::CaptureConfig {
            broker,
            merge,
            recording: recording.clone(),
            debug_files: DebugFiles::new(job.debug.clone(), setup.owner.clone()),
            notices: notices.clone(),
            tasks,
            options: if is_host {
                host_options(options, &job)
            } else {
                options
            },
        })?;
        if let Err(error) = check_probes(capture.settle_probes(), &job.selection, &*notices) {
            clients.finish();
            return Err(error);
        }
        let viewers = serve_viewers(
            setup.listener,
            &recording,
            move |path| setup.owner.read_source(None, Path::new(path)).ok(),
            setup.audience,
            notices.clone(),
            clients.expected(),
        )?;
        Ok(Self {
            job,
            recording,
            capture,
            clients,
            viewers,
            notices,
            members: pids.into_iter().collect(),
        })
    }

    fn job(&self) -> &Job {
        &self.job
    }

    fn recording(&self) -> &Recording {
        &self.recording
    }

    fn notices(&self) -> &dyn Notifier {
        &*self.notices
    }

    fn progress(&self) -> Progress {
        let totals = self.recording.totals();
        let is_harmless = |cause: &Loss| {
            matches!(
                cause,
                Loss::History
                    | Loss::Listings
                    | Loss::ClientSystemEvents
                    | Loss::UnreportedSwitches
            )
        };
        let lost = totals
            .losses
            .iter()
            .filter(|(cause, _)| !is_harmless(cause))
            .map(|(_, count)| count)
            .sum();
        Progress {
            samples: totals.samples,
            zones: totals.zones,
            lost,
            viewers: self.viewers.viewers(),
        }
    }

    fn follow(&self, pids: Vec<u32>) {
        debug!("also following processes {pids:?}");
        self.capture.follow(pids);
    }

    fn adopt_viewer(&self, viewer: TcpStream) {
        if let Err(error) = self.viewers.adopt(viewer) {
            self.notices.tell(&format!("cannot take a viewer: {error}"));
        }
    }

    /// Takes in the newcomers of the session's cgroup. Returns whether any process is left.
    fn refresh(&mut self) -> bool {
        let Selected::Cgroup(path) = &self.job.selection else {
            return self.capture.any_alive();
        };
        let mut members: HashSet<u32> = Cgroup(path.clone()).members().into_iter().collect();
        members.remove(&std::process::id());
        let newcomers: Vec<u32> = members.difference(&self.members).copied().collect();
        if !newcomers.is_empty() {
            self.follow(newcomers);
        }
        self.members = members;
        !self.members.is_empty() || self.capture.any_alive()
    }

    /// Ends the recording and closes its file. Viewers go on until their server is finished too.
    fn finish(self, clients_released: impl FnOnce()) -> Finished {
        // Clients finish first, since their events wait for capture to report new threads.
        debug!("draining the Tracy clients");
        self.clients.finish();
        clients_released();
        debug!("finishing capture and symbolization");
        let unmatched = self.capture.finish();
        Finished {
            viewers: self.viewers,
            saved: self.recording.finish().map_err(Into::into),
            unmatched,
        }
    }
}

/// What is left of a session that has ended.
struct Finished {
    viewers: tracyd_tracy_server::Server,
    saved: Result<()>,
    /// Why some of the functions that the user has named were never probed.
    unmatched: Option<String>,
}

/// Leaves out what would take a look at every program of a host, or change it.
fn host_options(options: CaptureOptions, job: &Job) -> CaptureOptions {
    CaptureOptions {
        scope: Scope::Host,
        opening: Opening::WhenSampled,
        max_sleep: job.is_sparse().then(|| {
            Duration::from_nanos(SAMPLES_PER_ROUND * job.period_ns()).min(SPARSE_INTERVAL)
        }),
        owner: options.owner.filter(|_| job.embed_source),
        uprobes: None,
        on_program: None,
        ..options
    }
}

/// Refuses to start with a name that matches nothing, unless code that matches may still come.
fn check_probes(start: ProbeStart, selection: &Selected, notices: &dyn Notifier) -> Result<()> {
    match (start, selection) {
        (ProbeStart::Ready, _) => {}
        // A rule's session keeps its samples and crashes in any case.
        (ProbeStart::Failed(text), Selected::Rule) => notices.tell(&text),
        (ProbeStart::Unmatched { explanation, .. }, Selected::Rule)
        | (
            ProbeStart::Unmatched {
                explanation,
                is_final: false,
            },
            Selected::Launched,
        ) => {
            notices.tell(&format!(
                "so far, {explanation}. Code that is loaded later is searched too"
            ));
        }
        (ProbeStart::Failed(explanation) | ProbeStart::Unmatched { explanation, .. }, _) => {
            bail!(explanation)
        }
    }
    Ok(())
}

/// Checks that each process's files can be read, since its stacks mean nothing without them. Its
/// list of mappings is no test, since recent kernels show that to CAP_PERFMON too.
fn check_readable(broker: &dyn Broker, pids: &[u32]) -> Result<()> {
    for &pid in pids {
        let is_denied = broker
            .open(pid, &ProcResource::Root)
            .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        ensure!(
            !is_denied,
            "not permitted to read process {pid}; run tracyd with sudo, or give it CAP_SYS_PTRACE"
        );
    }
    Ok(())
}
