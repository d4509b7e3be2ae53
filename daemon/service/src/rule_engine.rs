//! Applies the rules. It keeps a crash monitor running, and a session for each pair of a rule and a
//! user whose processes match it.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use procfs::process::{Process, all_processes};
use tracing::{debug, trace, warn};
use tracyd_control::SessionCommand;
use tracyd_control::otlp::ExportPolicy;
use tracyd_control::worker::{ProcessInfo, RULE_LINGER, Role, WorkerConfig, WorkerEvent};

use crate::access::{Rights, is_open_to_all, reader, watcher_account};
use crate::archive::NewCrash;
use crate::config::{Config, Rule};
use crate::rule_handle::RuleInput;
use crate::rule_sessions::start_session;
use crate::state::Service;
use crate::workers::{Launch, Worker, probe_config};

/// A worker that has died is replaced within this time.
const REVIEW_INTERVAL: Duration = Duration::from_secs(2);
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
const MONITOR_START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
struct MonitorSettings {
    signals: BTreeSet<i32>,
    execs: bool,
}

/// A process that lies deeper in the tree counts as no descendant of those above.
const MAX_ANCESTORS: usize = 64;

/// A session that a rule has started for one user's processes, or for the whole host.
struct RuleSession {
    rule: Rule,
    export: Option<ExportPolicy>,
    /// Whether a session of another rule exports its processes.
    is_exported: bool,
    user: Option<(u32, u32)>,
    worker: Arc<Worker>,
    /// The start time of each process that it was given, by pid.
    processes: HashMap<u32, u64>,
    last_given: Instant,
    serves_user: bool,
}

impl RuleSession {
    fn start(
        service: &Arc<Service>,
        config: &Config,
        rule: &Rule,
        process: Option<(u32, &ProcessInfo)>,
        is_exported: bool,
    ) -> Result<Self> {
        let export = config.export_policy(rule, is_exported);
        Ok(Self {
            rule: rule.clone(),
            worker: start_session(service, config, rule, process, export.clone())?,
            export,
            is_exported,
            user: process.and_then(|it| it.1.plain_user),
            processes: HashMap::new(),
            last_given: Instant::now(),
            serves_user: is_open_to_all(config.access),
        })
    }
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
                Ok(RuleInput::Reload(_done)) => {
                    rule_engine.service.workers.spares.wait();
                    rule_engine.review(true);
                    rule_engine.service.workers.spares.wait();
                }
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
        if let Err(error) = self.service.exporter.review(&self.service.workers, &config) {
            self.complain("cannot export profiles", &error);
        }
        let wanted = config
            .rules()
            .any(|rule| rule.crashes || !rule.all)
            .then(|| MonitorSettings {
                signals: config.rules().flat_map(Rule::kept_signals).collect(),
                execs: config.rules().any(Rule::profiles_programs),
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
            if config.rules().all(|rule| *rule != session.rule)
                || session.serves_user != is_open
                || session.export != config.export_policy(&session.rule, session.is_exported)
            {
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
        for rule in config.rules().filter(|rule| rule.all) {
            if self.sessions.iter().all(|it| it.rule != *rule) {
                match RuleSession::start(&self.service, &config, rule, None, false) {
                    Ok(session) => self.sessions.push(session),
                    Err(error) => self.complain("cannot profile the host for a rule", &error),
                }
            }
        }
        if should_scan && config.rules().any(Rule::profiles_programs) {
            debug!("matching every process against the rules");
            for process in all_processes().into_iter().flatten().flatten() {
                self.consider(&config, process.pid as u32);
            }
        }
        self.keep_spare_probes(&config);
    }

    /// Keeps probes for each rule that awaits its program. A rule that has a session may still meet another user's.
    fn keep_spare_probes(&self, config: &Config) {
        let rules = config.rules().filter(|rule| rule.profiles_programs());
        let (mut wanted, running): (Vec<_>, Vec<_>) =
            rules.partition(|&rule| self.sessions.iter().all(|it| it.rule != *rule));
        if wanted.is_empty() {
            wanted.extend(running.first());
        }
        self.service.workers.spares.keep_ready(
            wanted
                .iter()
                .map(|rule| probe_config(&rule.job(String::new())))
                .collect(),
        );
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
            .filter(|rule| rule.profiles_programs() && rule.matches(&info))
        {
            let Some((start, parent)) = start_of(pid) else {
                return;
            };
            let user = info.plain_user;
            let is_exported = self.is_exported_beside(rule, pid);
            let is_its = |it: &RuleSession| {
                it.rule == *rule
                    && !it.worker.has_ended()
                    && (it.is_exported == is_exported || it.processes.contains_key(&pid))
            };
            // Root's session keeps a descendant that becomes another user.
            let has_it = |it: &RuleSession| {
                it.user.is_none()
                    && [pid, parent]
                        .iter()
                        .any(|pid| it.processes.contains_key(pid))
            };
            let is_given = |it: &RuleSession| it.user == user && it.processes.contains_key(&pid);
            let find = |is_fit: &dyn Fn(&RuleSession) -> bool| {
                self.sessions.iter().position(|it| is_its(it) && is_fit(it))
            };
            let index =
                find(&|it| has_it(it) || is_given(it)).or_else(|| find(&|it| it.user == user));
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
            match RuleSession::start(&self.service, config, rule, Some((pid, &info)), is_exported) {
                Ok(session) => self.sessions.push(RuleSession {
                    processes: [(pid, start)].into(),
                    ..session
                }),
                Err(error) => {
                    self.complain(&format!("cannot profile {} for a rule", info.name), &error);
                    self.service.rules.request_scan();
                }
            }
        }
    }

    /// Whether a session of another rule exports the process. Sessions follow the descendants of their processes.
    fn is_exported_beside(&self, rule: &Rule, pid: u32) -> bool {
        let others = self.sessions.iter().filter(|it| it.rule != *rule);
        let exporting =
            Vec::from_iter(others.filter(|it| it.export.is_some() && !it.worker.has_ended()));
        let lineage = std::iter::successors(Some(pid), |&it| Some(start_of(it)?.1));
        !exporting.is_empty()
            && (lineage.take(MAX_ANCESTORS))
                .any(|pid| exporting.iter().any(|it| it.processes.contains_key(&pid)))
    }

    fn start_monitor(&self, config: &Config, settings: &MonitorSettings) -> Result<Arc<Worker>> {
        let role = Role::CrashMonitor {
            signals: settings.signals.iter().copied().collect(),
            execs: settings.execs,
        };
        let service = self.service.clone();
        let worker_config = WorkerConfig {
            account: watcher_account(),
            memory_limit: config.limits.memory,
            role,
        };
        let worker = self.service.workers.launch(Launch {
            on_event: Box::new(move |event, files| on_monitor_event(&service, event, files)),
            ..Launch::new("the crash monitor".into(), worker_config)
        })?;
        anyhow::ensure!(
            worker.starts_within(MONITOR_START_TIMEOUT),
            "its worker did not start"
        );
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
                signature,
                unix_seconds,
            },
            Ok([report, recording]),
        ) => {
            let config = service.config();
            if config.keeps_crash(&info, signal, out_of_memory) {
                let info = info.with_group_checked();
                let reader = reader(config.access, info.owner());
                service.archive.add_crash(
                    NewCrash {
                        pid,
                        info,
                        signal,
                        headline,
                        signature,
                        unix_seconds,
                        report,
                        recording,
                    },
                    reader,
                    &config.store,
                );
            } else if info.cgroup.starts_with(tracyd_ebpf::CUT_CGROUP) {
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

/// Returns a process's start time and its parent.
fn start_of(pid: u32) -> Option<(u64, u32)> {
    let stat = Process::new(pid.cast_signed())
        .and_then(|process| process.stat())
        .ok()?;
    Some((stat.starttime, stat.ppid as u32))
}
