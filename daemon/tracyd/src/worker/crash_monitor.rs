//! Watches every process, and hands the service each crash that a rule may want.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tracyd_broker::{Broker, RingFds};
use tracyd_capture::{Capture, CaptureOptions, Identity, Opening, Sampling, Scope, session_info};
use tracyd_common::notifier::Notifier;
use tracyd_control::worker::{HEARTBEAT, ProcessInfo, WorkerEvent};
use tracyd_control::{Progress, SessionCommand};
use tracyd_recording::{CrashId, Killer, Loss, Recording};
use tracyd_report::CrashReport;
use tracyd_sys::fs::memory_file;
use tracyd_sys::ipc::{Receiver, Sender};
use tracyd_sys::user::Owner;

use super::backlog::{Backlog, Ticket};
use super::notifier::ToService;
use super::supervisor::{decisive_signal, is_kept};
use crate::session::caller::read_commands;
use crate::session::crashes::{is_complete, isolate};

/// Nobody reads its history. The recording only lends its dictionary.
const BUFFER_BYTES: u64 = 1 << 20;
const NAMING_POLL: Duration = Duration::from_millis(10);
/// A crash is worth more without names than not at all.
/// After this long, it is logged and stored with the names that it has.
const MAX_NAMING: Duration = Duration::from_secs(20);

struct Pending {
    id: CrashId,
    identity: Identity,
    since: Instant,
    _hold: tracyd_recording::Hold,
    _ticket: Ticket,
}

pub fn run(
    broker: Arc<dyn Broker>,
    ring_fds: RingFds,
    signals: &[i32],
    execs: bool,
    events: Sender,
    commands: Receiver,
) -> Result<()> {
    let start = tracyd_sys::now();
    let merge = tracyd_capture::Merge::open(ring_fds, start)?;
    let tasks = tracyd_capture::follow(&*broker, &[])?;
    let recording = Recording::new(
        session_info(String::new(), 0, start, start, 0)?,
        BUFFER_BYTES,
    );
    let (inbox, crashes) = mpsc::channel();
    let (stop, exec_events, holder) = (inbox.clone(), events.clone(), recording.clone());
    read_commands(commands, move |command| {
        if matches!(command, None | Some((SessionCommand::Stop {}, _))) {
            let _ = stop.send(None);
        }
    });
    let backlog = Arc::new(Mutex::new(Backlog::default()));
    let (entrance, kept_signals) = (backlog.clone(), signals.to_vec());
    let tell_refused = || {
        let refused = backlog.lock().unwrap().take_refused();
        if refused > 0 {
            let text =
                format!("{refused} crashes are not kept, since too many waited to be stored");
            ToService(events.clone()).tell(&text);
        }
    };
    let on_exec = move |pid| {
        if let Err(error) = exec_events.send(&WorkerEvent::Exec { pid }) {
            tracing::debug!(pid, "cannot tell the service of an exec: {error}");
        }
    };
    let on_crash = move |id, identity| {
        if holder
            .crash(id)
            .is_some_and(|it| is_kept(&it, &kept_signals))
            && let Some(_ticket) = entrance.lock().unwrap().admit(&identity)
        {
            let _ = inbox.send(Some(Pending {
                id,
                identity,
                since: Instant::now(),
                _hold: holder.hold(id),
                _ticket,
            }));
        }
        holder.forget_crash(id);
    };
    let mut capture = Capture::start(tracyd_capture::CaptureConfig {
        broker,
        merge,
        recording: recording.clone(),
        debug_files: tracyd_capture::DebugFiles::new(Default::default(), Owner::Current),
        notices: Arc::new(Silent),
        tasks,
        options: CaptureOptions {
            scope: Scope::HostByUser,
            sampling: Sampling::Off,
            opening: Opening::WhenLasting,
            max_sleep: Some(Duration::from_secs(1)),
            on_exec: execs.then(|| Arc::new(on_exec) as _),
            on_crash: Some(Box::new(on_crash)),
            ..CaptureOptions::default()
        },
    })?;
    let is_whole = |it: &Pending| {
        recording
            .crash(it.id)
            .is_none_or(|it| is_complete(&recording, &it))
    };
    let hand_over = |pending: Pending| {
        if !is_whole(&pending) {
            let exe = &pending.identity.exe;
            ToService(events.clone()).tell(&format!(
                "a crash of {exe} lacks names or variables that came too late; `tracyd symbolize` adds the names"
            ));
        }
        if let Err(error) = hand_over(&recording, &pending, signals, &events) {
            ToService(events.clone()).tell(&format!("cannot keep a crash: {error:#}"));
        }
    };
    let mut waiting: Vec<Pending> = Vec::new();
    let mut told_lost = 0;
    let mut next_heartbeat = Instant::now();
    loop {
        if Instant::now() >= next_heartbeat {
            if !capture.is_keeping_up() {
                // A thread on a hung mount can keep this process from ending.
                events.close();
                bail!(
                    "the crash monitor has stood still, probably on a hung mount, and is replaced"
                );
            }
            events.send(&WorkerEvent::Alive(Progress::default()))?;
            next_heartbeat = Instant::now() + HEARTBEAT;
            tell_refused();
            let lost = recording.totals().lost(Loss::Lifecycle);
            if let missed @ 1.. = lost - std::mem::replace(&mut told_lost, lost) {
                ToService(events.clone()).tell(&format!("it fell behind or the kernel skipped its probes, and it missed {missed} starts and exits; crashes may be among them"));
            }
        }
        match crashes.recv_timeout(if waiting.is_empty() {
            HEARTBEAT
        } else {
            NAMING_POLL
        }) {
            Ok(Some(pending)) => waiting.push(pending),
            Ok(None) => break,
            Err(_) => {}
        }
        let is_ready = |it: &mut Pending| is_whole(it) || it.since.elapsed() > MAX_NAMING;
        waiting.extract_if(.., is_ready).for_each(hand_over);
    }
    capture.finish();
    waiting
        .into_iter()
        .chain(crashes.try_iter().flatten())
        .for_each(hand_over);
    tell_refused();
    Ok(())
}

fn hand_over(
    recording: &Recording,
    Pending { id, identity, .. }: &Pending,
    signals: &[i32],
    events: &Sender,
) -> Result<()> {
    const LEAD_IN: u64 = 1_000_000;
    let crash = &recording.crash(*id).context("it is gone")?;
    let start = crash.time - LEAD_IN;
    let alone = isolate(
        recording,
        crash,
        session_info(String::new(), 0, start, start, 0)?,
    )
    .context("its stacks are gone")?;
    let report = CrashReport::of(
        &alone,
        alone.crashes().first().context("it was not copied")?,
    );
    let files = [
        memory_file(&serde_json::to_vec(&report)?)?,
        memory_file(&[])?,
    ];
    alone.save_to(files[1].try_clone()?)?;
    let info = ProcessInfo {
        exe: identity.exe.clone(),
        name: report.process.to_string(),
        cgroup: identity.cgroup.clone(),
        uid: identity.uid,
        real_uid: identity.real_uid,
        plain_user: identity.plain_user.map(|user| (user.uid, user.gid)),
    };
    let out_of_memory = crash.killer == Some(Killer::OutOfMemory);
    let crash = WorkerEvent::Crash {
        pid: report.pid,
        info,
        signal: decisive_signal(crash, signals),
        out_of_memory,
        headline: report.headline(),
        signature: report.signature(),
        unix_seconds: report.unix_seconds(),
    };
    Ok(events.send_with(&crash, &files.each_ref().map(AsFd::as_fd))?)
}

/// Any user could fill the log with remarks on files that no crash ever needs.
struct Silent;

impl Notifier for Silent {
    fn tell(&self, _text: &str) {}

    fn ask(&self, _question: &str) -> Option<bool> {
        None
    }
}
