//! Starts the session of a rule, and takes what it saves and exports.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::Result;
use tracing::info;
use tracyd_control::otlp::ExportPolicy;
use tracyd_control::select::Selection;
use tracyd_control::worker::{
    ProcessInfo, Role, RulePolicy, SessionRole, WorkerConfig, WorkerEvent,
};
use tracyd_control::{SESSION_PORTS, Stored};
use tracyd_ebpf::Ids;
use tracyd_sys::user;

use crate::access::{Rights, is_open_to_all, reader, watcher_account};
use crate::config::{Config, Rule};
use crate::probe_check::UprobeAccess;
use crate::sessions::{SessionEntry, subject};
use crate::state::Service;
use crate::workers::{Launch, Worker};

/// Starts a session for a process, or without one for the whole host.
pub fn start_session(
    service: &Arc<Service>,
    config: &Config,
    rule: &Rule,
    process: Option<(u32, &ProcessInfo)>,
    export: Option<ExportPolicy>,
) -> Result<Arc<Worker>> {
    let permit = service.sessions.permit(None, 0)?;
    service.port.open();
    let (pid, info) = process.unzip();
    let (uid, gid) = info.and_then(|it| it.plain_user).unwrap_or((0, 0));
    let ports = Vec::from_iter(
        SESSION_PORTS
            .chain([0])
            .map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port))),
    );
    let listener = TcpListener::bind(&ports[..])?;
    let name = match info {
        Some(info) => info.name.clone(),
        None => Selection::of_host()?.name,
    };
    // The host's history shows every user's processes, so it is not stored with one user's crash.
    let matching = config
        .rules()
        .filter(|it| info.is_some_and(|info| it.matches(info)));
    let policy = RulePolicy {
        signals: matching.flat_map(Rule::kept_signals).collect(),
        save_when: rule.save_when.clone(),
        cool_down: rule.cool_down,
        export,
    };
    let (id, job, pids, exports) = (
        permit.id,
        rule.job(name.clone()),
        Vec::from_iter(pid),
        policy.export.is_some(),
    );
    let rate = job.rate;
    let role = SessionRole {
        id,
        job,
        pids: pids.clone(),
        start: None,
        shared_address: None,
        viewer: is_open_to_all(config.access).then_some(uid),
        policy: Some(policy),
    };
    let worker_config = WorkerConfig {
        account: if rule.all {
            watcher_account()
        } else {
            user::account(uid, gid)
        },
        memory_limit: config.limits.memory,
        role: Role::Session(role.into()),
    };
    let rights = if uid == 0 {
        Rights::Everything
    } else {
        Rights::Own(Ids { uid, gid })
    };
    let results = Results {
        service: service.clone(),
        uid,
        unit: info.and_then(|it| it.unit()).map(String::from),
        exports,
    };
    let worker = service.workers.launch(Launch {
        rights,
        // Any user can start a process that a rule matches, and supply its debug files.
        uprobes: if rule.all {
            UprobeAccess::Denied
        } else {
            UprobeAccess::Checked
        },
        relays: (!rule.all).then(|| service.relays_for(rights, config)),
        descriptors: vec![listener.as_fd()],
        on_event: Box::new(move |event, mut files| {
            if let Some(file) = files.pop() {
                results.take(event, file);
            }
        }),
        ..Launch::new(format!("session {id}"), worker_config)
    })?;
    info!("session {id}: a rule profiles {}", subject(&name, &pids));
    permit.fill(SessionEntry {
        id,
        name,
        pids,
        owner: uid,
        starter: None,
        is_restricted: false,
        address: listener.local_addr()?,
        rate,
        worker: worker.clone(),
    });
    Ok(worker)
}

/// Where the files of one session go.
struct Results {
    service: Arc<Service>,
    uid: u32,
    unit: Option<String>,
    exports: bool,
}

impl Results {
    fn take(&self, event: WorkerEvent, file: OwnedFd) {
        let (config, archive, uid) = (self.service.config(), &self.service.archive, self.uid);
        match event {
            WorkerEvent::History { pid } => {
                archive.add_history(pid, uid, file.into(), &config.store)
            }
            WorkerEvent::Slow {
                pid,
                name,
                headline,
            } => {
                let stored = Stored {
                    pid,
                    uid: reader(config.access, uid),
                    real_uid: uid,
                    exe: name,
                    unit: self.unit.clone(),
                    headline,
                    ..Stored::default()
                };
                archive.add_slow(stored, file.into(), &config.store);
            }
            WorkerEvent::Profiles { count } if self.exports => {
                self.service.exporter.export(file, count)
            }
            _ => {}
        }
    }
}
