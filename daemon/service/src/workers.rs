//! Starts workers, serves each one's broker, and reaps them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use tracing::{debug, trace, warn};
use tracyd_broker::{Broker, LocalBroker};
use tracyd_common::options::SNAPSHOT_PERIOD_NS;
use tracyd_control::worker::{Role, WorkerConfig, WorkerEvent};
use tracyd_control::{Job, Progress, Selected, SessionCommand};
use tracyd_ebpf::{Audience, Config};
use tracyd_sys::credentials::Capability;
use tracyd_sys::ipc::{self, Receiver, Sender};
use tracyd_sys::process::PidFd;

use crate::access::Rights;
use crate::checked_broker::{CheckedBroker, RelayStarter};
use crate::probe_check::{ProbeCheck, UprobeAccess};
use crate::spare_probes::SpareProbes;
use crate::spawner::Spawner;

/// A worker that does not take a command in this time counts as stuck.
/// The rule engine must not be held up, so it kills such a worker and logs that.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(2);
/// A worker that is silent for longer is killed and logged. This is far above the heartbeat, since
/// a busy host may starve a worker for a while.
const MAX_SILENCE: Duration = Duration::from_secs(120);
const EXIT_TIMEOUT_MS: u16 = 10_000;
const MAX_EVENT_BYTES: usize = 1 << 20;

/// The service's handle on one worker process.
pub struct Worker {
    pub pid: u32,
    pub started: Instant,
    is_exporter: bool,
    pub handle: PidFd,
    commands: Sender,
    /// The service's end of the broker's socket.
    broker: Mutex<Option<UnixStream>>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    progress: Progress,
    last_heard: Instant,
    has_started: bool,
    /// Whether it ended well, once it has.
    outcome: Option<bool>,
}

/// All that is needed to start a worker.
pub struct Launch<'a> {
    /// The worker's name in the log.
    pub label: String,
    pub worker_config: WorkerConfig,
    pub rights: Rights,
    pub uprobes: UprobeAccess,
    /// Only a session may reach the relays.
    pub relays: Option<Box<dyn RelayStarter>>,
    pub held: Vec<(u32, PidFd)>,
    /// The descriptors that its [`Role`] lists.
    pub descriptors: Vec<BorrowedFd<'a>>,
    pub on_event: Box<dyn Fn(WorkerEvent, Vec<OwnedFd>) + Send>,
}

impl Launch<'_> {
    /// A worker that may see every process, and gets no uprobes, relays or descriptors.
    pub fn new(label: String, worker_config: WorkerConfig) -> Self {
        Self {
            label,
            worker_config,
            rights: Rights::Everything,
            uprobes: UprobeAccess::Denied,
            relays: None,
            held: Vec::new(),
            descriptors: Vec::new(),
            on_event: Box::new(|_, _| {}),
        }
    }
}

/// The sums over all workers since the service's start.
#[derive(Clone, Copy, Default)]
pub struct WorkerTotals {
    pub samples: u64,
    pub lost: u64,
    pub failures: u64,
}

/// The probes that the service loads for a session.
pub fn probe_config(job: &Job) -> Config {
    Config {
        may_restrict: true,
        ..job.probe_config()
    }
}

/// What a worker's broker may do for it.
struct BrokerAccess {
    rights: Rights,
    uprobes: UprobeAccess,
    probe_check: ProbeCheck,
    relays: Option<Box<dyn RelayStarter>>,
}

/// The table of the running workers.
#[derive(Clone)]
pub struct Workers {
    running: Arc<Mutex<BTreeMap<u32, Arc<Worker>>>>,
    spawner: Arc<Spawner>,
    pub spares: Arc<SpareProbes>,
    totals: Arc<Mutex<WorkerTotals>>,
}

impl Workers {
    pub fn new(environment: Vec<(&'static str, OsString)>) -> Result<Self> {
        Ok(Self {
            running: Arc::default(),
            spares: Arc::default(),
            totals: Arc::default(),
            spawner: Spawner::start(environment)?.into(),
        })
    }

    pub fn launch(&self, launch: Launch) -> Result<Arc<Worker>> {
        let Launch {
            label,
            worker_config,
            rights,
            uprobes,
            relays,
            held,
            descriptors,
            on_event,
        } = launch;
        let (mut child, ours) = self.spawn("tracyd")?;
        let uid = worker_config.account.uid;
        debug!("{label}: started worker {} for user {uid}", child.id());
        let (commands, events) = ipc::channel(ours);
        let state = State {
            progress: Progress::default(),
            last_heard: Instant::now(),
            has_started: false,
            outcome: None,
        };
        let worker = Arc::new(Worker {
            pid: child.id(),
            started: Instant::now(),
            is_exporter: matches!(worker_config.role, Role::Exporter(_)),
            handle: PidFd::open(child.id())?,
            commands,
            broker: Mutex::default(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        });
        self.running
            .lock()
            .unwrap()
            .insert(worker.pid, worker.clone());
        let (all, totals, own) = (self.running.clone(), self.totals.clone(), worker.clone());
        thread::Builder::new()
            .name("worker events".into())
            .spawn(move || {
                own.read_events(events, &label, &totals, on_event);
                let has_succeeded = own.reap(&mut child, &label);
                totals.lock().unwrap().failures += u64::from(!has_succeeded);
                all.lock().unwrap().remove(&own.pid);
                own.state.lock().unwrap().outcome = Some(has_succeeded);
                own.changed.notify_all();
                let _ = child.wait();
            })?;
        let workers = self.clone();
        let probe_check =
            ProbeCheck::new(Box::new(move || workers.spawn("tracyd-probe-check")), uid);
        let access = BrokerAccess {
            rights,
            uprobes,
            probe_check,
            relays,
        };
        worker
            .configure(self, worker_config, access, held, descriptors)
            .inspect_err(|_| worker.commands.close())?;
        Ok(worker)
    }

    /// Starts a process that waits for its [`WorkerConfig`] on the returned socket.
    pub fn spawn(&self, name: &str) -> Result<(Child, UnixStream)> {
        ensure!(
            Capability::SetUid.is_held()? && Capability::SetGid.is_held()?,
            "the service cannot start a worker as your user; give it CAP_SETUID and CAP_SETGID"
        );
        let (ours, theirs) = UnixStream::pair()?;
        let child = (self.spawner.spawn(name, theirs)).context("cannot start a worker")?;
        Ok((child, ours))
    }

    pub fn can_launch(&self) -> bool {
        !self.spawner.has_failed()
    }

    pub fn includes(&self, pid: u32) -> bool {
        self.running.lock().unwrap().contains_key(&pid)
    }

    /// Whether this is the service or its exporter.
    pub fn holds_secrets(&self, pid: u32) -> bool {
        pid == std::process::id()
            || self
                .running
                .lock()
                .unwrap()
                .get(&pid)
                .is_some_and(|it| it.is_exporter)
    }

    pub fn pids(&self) -> Vec<u32> {
        self.running.lock().unwrap().keys().copied().collect()
    }

    pub fn totals(&self) -> WorkerTotals {
        *self.totals.lock().unwrap()
    }

    pub fn kill_silent(&self) {
        for worker in self
            .all()
            .iter()
            .filter(|it| it.state.lock().unwrap().last_heard.elapsed() > MAX_SILENCE)
        {
            warn!(
                "worker {} has been silent for {} s, and is killed",
                worker.pid,
                MAX_SILENCE.as_secs()
            );
            worker.kill();
        }
    }

    /// Stops all workers but the exporter at once, and lets each close its recording.
    pub fn stop_all(&self, timeout: Duration) {
        thread::scope(|scope| {
            self.all()
                .into_iter()
                .filter(|it| !it.is_exporter)
                .for_each(|worker| _ = scope.spawn(move || worker.stop(timeout)))
        });
    }

    fn all(&self) -> Vec<Arc<Worker>> {
        self.running.lock().unwrap().values().cloned().collect()
    }
}

impl Worker {
    /// Handles the worker's messages until its channel closes.
    fn read_events(
        &self,
        events: Receiver,
        label: &str,
        totals: &Mutex<WorkerTotals>,
        on_event: impl Fn(WorkerEvent, Vec<OwnedFd>),
    ) {
        let mut events = events.limit(MAX_EVENT_BYTES, 8, None);
        let report = |error: &io::Error| debug!("{label}: cannot read from its worker: {error}");
        while let Ok(Some((item, descriptors))) = events.receive().inspect_err(report) {
            trace!("{label}: its worker sent {item:?}");
            self.state.lock().unwrap().last_heard = Instant::now();
            match item {
                WorkerEvent::Alive(progress) => {
                    let mut state = self.state.lock().unwrap();
                    let totals = &mut *totals.lock().unwrap();
                    totals.samples = totals
                        .samples
                        .saturating_add(progress.samples.saturating_sub(state.progress.samples));
                    totals.lost = totals
                        .lost
                        .saturating_add(progress.lost.saturating_sub(state.progress.lost));
                    (state.progress, state.has_started) = (progress, true);
                    self.changed.notify_all();
                }
                WorkerEvent::Notice { text } => warn!("{label}: {text}"),
                other => on_event(other, descriptors),
            }
        }
        self.commands.close();
    }

    /// Waits for the worker's exit, and returns whether it ended well. On a hung mount it may never
    /// end, but it loses its probes.
    fn reap(&self, child: &mut Child, label: &str) -> bool {
        let mut exit = [PollFd::new(self.handle.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut exit, EXIT_TIMEOUT_MS);
        let status = child.try_wait().ok().flatten();
        if let Some(broker) = self.broker.lock().unwrap().take() {
            let _ = broker.shutdown(Shutdown::Both);
        }
        let ending = match status {
            Some(status) if status.success() => {
                debug!("{label}: its worker has ended");
                return true;
            }
            Some(status) if status.signal() == Some(nix::libc::SIGABRT) => {
                "aborted; if it ran out of memory, raise `limits.memory`".into()
            }
            Some(status) => format!("ended with {status}"),
            None => {
                self.handle.kill();
                "does not end, probably because of a hung mount, and is left behind".into()
            }
        };
        warn!("{label}: its worker {ending}");
        false
    }

    pub fn kill(&self) {
        debug!("killing worker {}", self.pid);
        self.handle.kill();
        self.commands.close();
    }

    /// Loads the worker's probes and sends its configuration. The probes stay attached until it
    /// closes its broker.
    fn configure(
        &self,
        workers: &Workers,
        mut worker_config: WorkerConfig,
        access: BrokerAccess,
        held: Vec<(u32, PidFd)>,
        descriptors: Vec<BorrowedFd>,
    ) -> Result<()> {
        let BrokerAccess {
            rights,
            uprobes,
            probe_check,
            relays,
        } = access;
        let mut events = &[][..];
        let (period_ns, probes) = match &worker_config.role {
            Role::Session(role) => {
                let config = probe_config(&role.job);
                events = &role.job.events;
                (
                    Some(role.job.period_ns()),
                    if role.policy.is_some() {
                        workers.spares.take_ready(&config)
                    } else {
                        workers.spares.take(&config)
                    },
                )
            }
            Role::Relay { .. } | Role::Exporter(_) | Role::Reference | Role::ProbeCheck { .. } => {
                return self.send_config(&worker_config, &descriptors);
            }
            Role::Stacks { .. } => (
                Some(SNAPSHOT_PERIOD_NS),
                workers.spares.take(&Config {
                    may_restrict: true,
                    ..Config::default()
                }),
            ),
            Role::CrashMonitor { signals, execs } => (
                None,
                workers.spares.take(&Config::crash_monitor(signals, *execs)),
            ),
        };
        let (probes, only) = (probes?, rights.only());
        let follows_all = probes.config().follows_all;
        let audience = Audience {
            reader_pid: self.pid,
            service_pid: Some(std::process::id()),
            only,
        };
        let (kernel, mut ring_fds) = LocalBroker::with_probes(probes, audience, period_ns, events)?;
        let router = (!follows_all)
            .then(|| kernel.router(&mut ring_fds, only))
            .transpose()?;
        // A rule's program is running already, and its samples can wait in the rings.
        if let Role::Session(role) = &mut worker_config.role
            && role.job.selection == Selected::Rule
        {
            role.start = Some(tracyd_sys::now());
            kernel.follow(&role.pids)?;
        }
        tracyd_sys::allocator::return_free_memory();
        let (inside, outside) = UnixStream::pair()?;
        *self.broker.lock().unwrap() = Some(inside.try_clone()?);
        let all: Vec<_> = [outside.as_fd()]
            .into_iter()
            .chain(descriptors)
            .chain(ring_fds.descriptors())
            .collect();
        self.send_config(&worker_config, &all)?;
        let (pid, spares) = (self.pid, workers.spares.clone());
        let broker = CheckedBroker {
            kernel,
            router,
            only,
            // `stacks` is asked about one process, by someone who may debug it.
            workers: (!matches!(worker_config.role, Role::Stacks { .. })).then(|| workers.clone()),
            held: Mutex::new(held),
            relays,
            timeout: Default::default(),
            reopenings: Default::default(),
            uprobes,
            probe_check,
        };
        thread::Builder::new()
            .name("broker".into())
            .spawn(move || {
                if let Err(error) = tracyd_broker::serve(inside.into(), &broker) {
                    debug!("the broker of worker {pid} has failed: {error}");
                }
                drop(broker.router);
                spares.give_back(broker.kernel.into_probes());
            })?;
        Ok(())
    }

    fn send_config(&self, worker_config: &WorkerConfig, descriptors: &[BorrowedFd]) -> Result<()> {
        self.commands.set_timeout(Some(COMMAND_TIMEOUT))?;
        self.commands
            .send_with(worker_config, descriptors)
            .context("cannot instruct a worker")
    }

    pub fn command(&self, command: &SessionCommand, descriptors: &[BorrowedFd]) -> Result<()> {
        self.commands
            .send_with(command, descriptors)
            .context("the session's worker does not respond")
    }

    pub fn progress(&self) -> Progress {
        self.state.lock().unwrap().progress
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().unwrap().outcome.is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.state.lock().unwrap().outcome == Some(false)
    }

    pub fn starts_within(&self, time: Duration) -> bool {
        let is_starting = |state: &mut State| !state.has_started && state.outcome.is_none();
        self.changed
            .wait_timeout_while(self.state.lock().unwrap(), time, is_starting)
            .unwrap()
            .0
            .has_started
    }

    /// Tells the worker to stop, and returns whether it ended in time. Otherwise it is killed.
    pub fn stop(&self, timeout: Duration) -> bool {
        self.stop_while_heard(timeout, timeout)
    }

    /// Like `stop`, but a worker that keeps sending heartbeats gets the `longest` time.
    pub fn stop_while_heard(&self, silence: Duration, longest: Duration) -> bool {
        if let Err(error) = self.command(&SessionCommand::Stop {}, &[]) {
            debug!("cannot tell worker {} to stop: {error:#}", self.pid);
        }
        let start = Instant::now();
        let is_heard = || self.state.lock().unwrap().last_heard.elapsed() < silence;
        let mut in_time = self.ends_within(silence);
        while !in_time && start.elapsed() < longest && is_heard() {
            in_time = self.ends_within(silence);
        }
        if !in_time {
            self.kill();
            self.ends_within(COMMAND_TIMEOUT);
        }
        in_time
    }

    fn ends_within(&self, time: Duration) -> bool {
        self.changed
            .wait_timeout_while(self.state.lock().unwrap(), time, |state| {
                state.outcome.is_none()
            })
            .unwrap()
            .0
            .outcome
            .is_some()
    }
}
