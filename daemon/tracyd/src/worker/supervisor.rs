//! Reports a session's progress to the service, and saves and exports its history as its rule asks.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracyd_control::Progress;
use tracyd_control::otlp::ExportPolicy;
use tracyd_control::worker::{HEARTBEAT, RulePolicy, WorkerEvent};
use tracyd_recording::{Crash, Killer, Recording, Time};
use tracyd_sys::fs::memory_file;
use tracyd_sys::ipc::Sender;

use super::export::PeriodicExport;
use super::trigger::Trigger;
use crate::session::runner::{Supervisor, info_by_now};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// An ending session sends heartbeats for this long at most. The service then kills it as silent.
const MAX_ENDING: Duration = Duration::from_secs(3600);
/// This much history is stored with a crash.
const CRASH_HISTORY: Time = 30_000_000_000;
/// Saving history is costly, so a session does it at most once in this time. In a crash loop, the
/// other crashes are stored without history and counted in the log.
const HISTORY_INTERVAL: Duration = Duration::from_secs(2);

/// The supervisor of a session that runs in a worker.
pub struct Reporter {
    events: Sender,
    kept_signals: Vec<i32>,
    trigger: Option<Trigger>,
    /// The policy is taken at the first tick, which starts the export.
    export_policy: Option<ExportPolicy>,
    export: Option<PeriodicExport>,
    progress: Progress,
    last_progress: Option<Instant>,
    last_history: Option<Instant>,
    /// The number of crashes without history that have yet to be logged.
    without_history: u64,
}

impl Reporter {
    pub fn new(events: Sender, policy: Option<RulePolicy>) -> Self {
        let trigger = policy
            .as_ref()
            .and_then(|it| Some(Trigger::new(it.save_when.clone()?, it.cool_down)));
        let (kept_signals, export_policy) =
            policy.map(|it| (it.signals, it.export)).unwrap_or_default();
        Self {
            events,
            kept_signals,
            trigger,
            export_policy,
            export: None,
            last_progress: None,
            progress: Progress::default(),
            last_history: None,
            without_history: 0,
        }
    }

    fn check_trigger(&mut self, recording: &Recording, now: Time) {
        if let Some(slow) = self
            .trigger
            .as_mut()
            .and_then(|trigger| trigger.check(recording, now))
        {
            self.save(
                recording,
                slow.since,
                &WorkerEvent::Slow {
                    pid: slow.pid,
                    name: slow.name,
                    headline: slow.headline,
                },
            );
        }
    }

    fn tell_unsaved(&mut self, now: Time) {
        let tell = |text| _ = self.events.send(&WorkerEvent::Notice { text });
        if let Some(count @ 1..) = self.trigger.as_mut().map(|it| it.take_unsaved(now)) {
            tell(format!(
                "{count} more slow stretches came within `cool_down`, and had no save of their own"
            ));
        }
        let is_calm = |last: Instant| now == Time::MAX || last.elapsed() >= HISTORY_INTERVAL;
        if self.last_history.is_some_and(is_calm)
            && let count @ 1.. = std::mem::take(&mut self.without_history)
        {
            tell(format!(
                "{count} crashes closely followed another, and are kept without history"
            ));
        }
    }

    fn save(&self, recording: &Recording, since: Time, events: &WorkerEvent) {
        let save = || -> Result<()> {
            let file = memory_file(&[])?;
            recording.save_since(file.try_clone()?, since, &info_by_now(recording, None))?;
            Ok(self.events.send_with(events, &[file.as_fd()])?)
        };
        if let Err(error) = save() {
            let _ = self.events.send(&WorkerEvent::Notice {
                text: format!("cannot save a recording: {error:#}"),
            });
        }
    }
}

impl Supervisor for Reporter {
    fn tick(&mut self, recording: &Recording, progress: Progress) {
        self.progress = progress;
        if let Some(policy) = self.export_policy.take() {
            self.export = Some(PeriodicExport::start(
                recording.clone(),
                policy,
                self.events.clone(),
            ));
        }
        if is_due(&mut self.last_progress, PROGRESS_INTERVAL) {
            let _ = self.events.send(&WorkerEvent::Alive(progress));
        }
        let now = tracyd_sys::now();
        self.tell_unsaved(now);
        self.check_trigger(recording, now);
    }

    fn crashed(&mut self, recording: &Recording, crash: &Crash) {
        let is_kept = !self.kept_signals.is_empty() && is_kept(crash, &self.kept_signals);
        let Some(process) = recording.process(crash.process).filter(|_| is_kept) else {
            return;
        };
        self.tell_unsaved(tracyd_sys::now());
        if is_due(&mut self.last_history, HISTORY_INTERVAL) {
            self.save(
                recording,
                crash.time.saturating_sub(CRASH_HISTORY),
                &WorkerEvent::History { pid: process.pid },
            );
        } else {
            self.without_history += 1;
        }
    }

    fn ending(&mut self) {
        let (events, progress, start) = (self.events.clone(), self.progress, Instant::now());
        std::thread::spawn(move || {
            while start.elapsed() < MAX_ENDING && events.send(&WorkerEvent::Alive(progress)).is_ok()
            {
                std::thread::sleep(HEARTBEAT);
            }
        });
    }

    fn ended(&mut self, recording: &Recording) {
        self.check_trigger(recording, Time::MAX);
        self.tell_unsaved(Time::MAX);
        self.export
            .take()
            .into_iter()
            .for_each(PeriodicExport::finish);
    }
}

/// Whether a rule with these signals keeps the crash.
pub fn is_kept(crash: &Crash, signals: &[i32]) -> bool {
    crash.killer == Some(Killer::OutOfMemory) || signals.contains(&decisive_signal(crash, signals))
}

/// Returns the signal that rules judge a crash by. A handler may turn a signal that is not kept
/// into one that is, as Tracy's does with SIGPIPE.
pub fn decisive_signal(crash: &Crash, signals: &[i32]) -> i32 {
    match crash.ending {
        tracyd_recording::Ending::Signal(last) if !signals.contains(&crash.signal) => last,
        _ => crash.signal,
    }
}

fn is_due(last: &mut Option<Instant>, interval: Duration) -> bool {
    let is_due = last.is_none_or(|last| last.elapsed() >= interval);
    if is_due {
        *last = Some(Instant::now());
    }
    is_due
}
