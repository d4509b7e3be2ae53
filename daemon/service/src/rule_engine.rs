//! Applies the rules. It keeps a crash monitor running, and a session for each pair of a rule and a
//! user whose processes match it.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::User;
use procfs::process::{Process, all_processes};
use tracing::{debug, info, trace, warn};
use tracyd_control::worker::{
    ProcessInfo, RULE_LINGER, Role, RulePolicy, SessionRole, WorkerConfig, WorkerEvent,
};
use tracyd_control::{Job, Selected, SessionCommand, Stored};
use tracyd_ebpf::Ids;
use tracyd_sys::credentials::Account;
use tracyd_sys::user;

use crate::access::{Rights, is_open_to_all};
use crate::archive::NewCrash;
use crate::config::{Config, Rule};
use crate::probe_check::UprobeAccess;
use crate::rule_handle::RuleInput;
use crate::sessions::SessionEntry;
use crate::state::Service;
use crate::workers::{Launch, Worker};

/// A worker that has died is replaced within this time.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
const MONITOR_START_TIMEOUT: Duration = Duration::from_secs(60);
/// The crash monitor runs as this user, who is not in the tracyd group, since that reads every
/// stored crash.
const MONITOR_USER: &str = "tracyd-watcher";

#[derive(PartialEq)]
struct MonitorSettings {
    signals: BTreeSet<i32>,
    execs: bool,
}

/// A session that a rule has started for one user's processes.
struct RuleSession {
    rule: Rule,
    user: Option<(u32, u32)>,
    worker: Arc<Worker>,
    /// The start time of each process that it was given, by pid.
    processes: HashMap<u32, u64>,
    last_given: Instant,
    serves_user: bool,
}

/// The state of the thread that starts and stops workers as the rules demand.
pub struct RuleEngine {
    service: Arc<Service>,
    monitor: Option<(MonitorSettings, Arc<Worker>)>,
    sessions: Vec<RuleSession>,
    last_problem: String,
}

impl RuleEngine {
    pub fn run(service: Arc<Service>, inputs: &mpsc::Receiver<RuleInput>) {
        let mut rule_engine = Self {
            service,
            monitor: None,
            sessions: Vec::new(),
            last_problem: String::new(),
        };
        let mut last_review = Instant::now();
        loop {
            match inputs.recv_timeout(REVIEW_INTERVAL) {
                Ok(RuleInput::Reload(_done)) => rule_engine.review(true),
                Ok(RuleInput::Exec { pid }) => {
                    rule_engine.consider(&rule_engine.service.config(), pid)
                }
                Ok(RuleInput::Stop) => return,
                Err(_) => {}
            }
            if last_review.elapsed() >= REVIEW_INTERVAL {
                rule_engine.review(rule_engine.service.rules.take_scan_request());
                last_review = Instant::now();
            }
        }
    }

    /// Brings the workers in line with the configuration, and replaces those that have died.
    fn review(&mut self, mut should_scan: bool) {
        let config = self.service.config();
        let wanted = config.rules().next().map(|_| MonitorSettings {
            signals: config.rules().flat_map(Rule::kept_signals).collect(),
            execs: config.rules().any(|rule| rule.profile),
        });
        let current = self
            .monitor
            .as_ref()
            .filter(|(_, worker)| !worker.has_ended());
        if wanted.as_ref() != current.map(|(settings, _)| settings) {
            // The new one starts first, so that no crash falls between them.
            match wanted
                .map(|settings| Ok((self.start_monitor(&config, &settings)?, settings)))
                .transpose()
            {
                Ok(started) => {
                    let old = std::mem::replace(
                        &mut self.monitor,
                        started.map(|(worker, settings)| (settings, worker)),
                    );
                    old.inspect(|(_, worker)| _ = worker.stop(STOP_TIMEOUT));
                    should_scan = true;
                }
                Err(error) => self.complain("cannot apply the rules", &error),
            }
        }
        let is_watching = self
            .monitor
            .as_ref()
            .is_some_and(|(_, worker)| !worker.has_ended());
        self.service.rules.set_watching(is_watching);
        let is_open = is_open_to_all(config.access);
        if !is_open {
            let sessions = self.service.sessions.visible(Rights::Everything);
            for session in sessions.iter().filter(|session| session.is_restricted) {
                session.worker.stop(STOP_TIMEOUT);
            }
        }
        self.sessions.retain_mut(|session| {
            if config.rules().all(|rule| *rule != session.rule) || session.serves_user != is_open {
                session.worker.stop(STOP_TIMEOUT);
                should_scan = true;
            }
            session
                .processes
                .retain(|&pid, start| start_of(pid).is_some_and(|(now, _)| now == *start));
            // A failed session is replaced. A detached one is not, until its processes exec again.
            should_scan |= session.worker.has_failed();
            // A session past its linger time may have been ending when it was given a process.
            let is_old = session.last_given.duration_since(session.worker.started) > RULE_LINGER;
            should_scan |= session.worker.has_ended()
                && is_old
                && session.last_given.elapsed() < 4 * REVIEW_INTERVAL;
            !session.worker.has_ended()
        });
        if should_scan && config.rules().any(|rule| rule.profile) {
            debug!("matching every process against the rules");
            for process in all_processes().into_iter().flatten().flatten() {
                self.consider(&config, process.pid as u32);
            }
        }
    }

    /// Gives a process to a session of each rule that profiles it.
    fn consider(&mut self, config: &Config, pid: u32) {
        if pid == std::process::id() || self.service.workers.includes(pid) {
            return;
        }
        let Ok(info) = crate::rules::process_info(pid) else {
            return;
        };
        trace!("matching process {pid} against the rules: {info:?}");
        for rule in config
            .rules()
            .filter(|rule| rule.profile && rule.matches(&info))
        {
            let Some((start, parent)) = start_of(pid) else {
                return;
            };
            let user = info.plain_user;
            let is_its = |it: &RuleSession| it.rule == *rule && !it.worker.has_ended();
            // Root's session keeps a descendant that becomes another user.
            let has_it = |it: &RuleSession| {
                it.user.is_none()
                    && [pid, parent]
                        .iter()
                        .any(|pid| it.processes.contains_key(pid))
            };
            let index = (self.sessions.iter().position(|it| is_its(it) && has_it(it)))
                .or_else(|| (self.sessions.iter()).position(|it| is_its(it) && it.user == user));
            if let Some(index) = index {
                let session = &mut self.sessions[index];
                let command = SessionCommand::Follow { pids: vec![pid] };
                if session.worker.command(&command, &[]).is_ok() {
                    debug!(
                        "a rule gives {} ({pid}) to worker {}",
                        info.name, session.worker.pid
                    );
                    session.processes.insert(pid, start);
                    session.last_given = Instant::now();
                    continue;
                }
                // Its channel is broken for good. Left in place, it would cause a new session at
                // each exec.
                self.sessions.swap_remove(index).worker.kill();
                self.service.rules.request_scan();
            }
            match self.start_session(config, rule, pid, &info) {
                Ok(worker) => self.sessions.push(RuleSession {
                    rule: rule.clone(),
                    user,
                    worker,
                    processes: [(pid, start)].into(),
                    last_given: Instant::now(),
                    serves_user: is_open_to_all(config.access),
                }),
                Err(error) => {
                    self.complain(&format!("cannot profile {} for a rule", info.name), &error);
                    self.service.rules.request_scan();
                }
            }
        }
    }

    fn start_monitor(&self, config: &Config, settings: &MonitorSettings) -> Result<Arc<Worker>> {
        let user = User::from_name(MONITOR_USER).ok().flatten();
        let (uid, gid) = user.map_or((Account::NOBODY.uid, Account::NOBODY.gid), |user| {
            (user.uid.as_raw(), user.gid.as_raw())
        });
        let role = Role::CrashMonitor {
            signals: settings.signals.iter().copied().collect(),
            execs: settings.execs,
        };
        let service = self.service.clone();
        let worker = self.service.workers.launch(Launch {
            label: "the crash monitor".into(),
            worker_config: WorkerConfig {
                account: Account {
                    uid,
                    gid,
                    groups: Vec::new(),
                },
                memory_limit: config.limits.memory,
                role,
            },
            rights: Rights::Everything,
            uprobes: UprobeAccess::Denied,
            relays: None,
            held: Vec::new(),
            descriptors: Vec::new(),
            on_event: Box::new(move |event, files| on_monitor_event(&service, event, files)),
        })?;
        anyhow::ensure!(
            worker.starts_within(MONITOR_START_TIMEOUT),
            "its worker did not start"
        );
        Ok(worker)
    }

    fn start_session(
        &self,
        config: &Config,
        rule: &Rule,
        pid: u32,
        info: &ProcessInfo,
    ) -> Result<Arc<Worker>> {
        let permit = self.service.sessions.permit(None, 0)?;
        self.service.port.open();
        let (uid, gid) = info.plain_user.unwrap_or((0, 0));
        let ports: Vec<_> = tracyd_control::SESSION_PORTS
            .chain([0])
            .map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
            .collect();
        let listener = TcpListener::bind(&ports[..])?;
        let job = Job {
            name: info.name.clone(),
            selection: Selected::Rule,
            rate: rule.rate,
            duration_ns: None,
            buffer_bytes: rule.buffer,
            max_file_bytes: 0,
            embed_source: rule.embed_source,
            client: rule.client,
            zone_at: rule.zone_at.clone(),
            frame_at: rule.frame_at.clone(),
            program_files: Vec::new(),
            background: true,
            has_exit_helper: false,
            debug: Default::default(),
            owner: None,
        };
        let signals = config
            .rules()
            .filter(|it| it.matches(info))
            .flat_map(Rule::kept_signals)
            .collect();
        let policy = RulePolicy {
            signals,
            save_when: rule.save_when.clone(),
            cool_down: rule.cool_down,
        };
        let (id, viewer) = (permit.id, is_open_to_all(config.access).then_some(uid));
        let role = SessionRole {
            id,
            job,
            pids: vec![pid],
            shared_address: None,
            viewer,
            policy: Some(policy),
        };
        let rights = if uid == 0 {
            Rights::Everything
        } else {
            Rights::Own(Ids { uid, gid })
        };
        let (service, unit) = (self.service.clone(), info.unit().map(String::from));
        let worker = self.service.workers.launch(Launch {
            label: format!("session {id}"),
            worker_config: WorkerConfig {
                account: user::account(uid, gid),
                memory_limit: config.limits.memory,
                role: Role::Session(role.into()),
            },
            rights,
            // Any user can start a process that a rule matches, and supply its debug files.
            uprobes: UprobeAccess::Checked,
            relays: Some(self.service.relays_for(rights, config)),
            held: Vec::new(),
            descriptors: vec![listener.as_fd()],
            on_event: Box::new(move |event, mut files| {
                let (config, Some(file)) = (service.config(), files.pop()) else {
                    return;
                };
                match event {
                    WorkerEvent::History { pid } => {
                        service
                            .archive
                            .add_history(pid, uid, file.into(), &config.store)
                    }
                    WorkerEvent::Slow {
                        pid,
                        name,
                        headline,
                    } => {
                        let stored = Stored {
                            pid,
                            uid: reader(&config, uid),
                            real_uid: uid,
                            exe: name,
                            unit: unit.clone(),
                            headline,
                            ..Stored::default()
                        };
                        service.archive.add_slow(stored, file.into(), &config.store);
                    }
                    _ => {}
                }
            }),
        })?;
        info!("session {id}: a rule profiles {} ({pid})", info.name);
        let (name, address) = (info.name.clone(), listener.local_addr()?);
        permit.fill(SessionEntry {
            id,
            name,
            pids: vec![pid],
            owner: uid,
            starter: None,
            is_restricted: false,
            address,
            rate: rule.rate,
            worker: worker.clone(),
        });
        Ok(worker)
    }

    /// Logs a failure unless it is the same as the last, since it may recur every few seconds.
    fn complain(&mut self, what: &str, error: &anyhow::Error) {
        let problem = format!("{what}: {error:#}");
        if problem != self.last_problem {
            warn!("{problem}");
            self.last_problem = problem;
        }
    }
}

fn on_monitor_event(service: &Service, event: WorkerEvent, files: Vec<OwnedFd>) {
    match (
        event,
        <[OwnedFd; 2]>::try_from(files).map(|files| files.map(File::from)),
    ) {
        (WorkerEvent::Exec { pid }, _) => service.rules.report_exec(pid),
        (
            WorkerEvent::Crash {
                pid,
                info,
                signal,
                out_of_memory,
                headline,
            },
            Ok([report, recording]),
        ) => {
            let config = service.config();
            if config.keeps_crash(&info, signal, out_of_memory) {
                let info = info.with_group_checked();
                let reader = reader(&config, info.owner());
                service.archive.add_crash(
                    NewCrash {
                        pid,
                        info,
                        signal,
                        headline,
                        report,
                        recording,
                    },
                    reader,
                    &config.store,
                );
            } else if info
                .cgroup
                .starts_with(tracyd_ebpf::ProcessOwner::CUT_CGROUP)
            {
                warn!(
                    "no rule keeps the crash of process {pid}, but its cgroup is so deep that rules see only {}",
                    info.cgroup
                );
            } else {
                debug!(
                    "no rule keeps the crash of {} ({pid}) by signal {signal}",
                    info.exe
                );
            }
        }
        _ => {}
    }
}

/// Returns the user who may read `owner`'s files. Where users may not debug even their own
/// processes, that is root.
fn reader(config: &Config, owner: u32) -> u32 {
    if is_open_to_all(config.access) {
        owner
    } else {
        0
    }
}

/// Returns a process's start time and its parent.
fn start_of(pid: u32) -> Option<(u64, u32)> {
    let stat = Process::new(pid.cast_signed())
        .and_then(|process| process.stat())
        .ok()?;
    Some((stat.starttime, stat.ppid as u32))
}
