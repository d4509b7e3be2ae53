//! How each run ended, and whether that is a failure.

use std::collections::BTreeMap;
use std::sync::Arc;

use tracyd_recording::{Event, Killer, ProcessId, Recording, TaskState, ThreadId, Time};

use super::Side;
use crate::CrashReport;
use crate::names::UNKNOWN;
use crate::processes::process_of;

/// SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV and SIGSYS. Nobody stops a program with these.
const FAULTS: [i32; 7] = [4, 5, 6, 7, 8, 11, 31];
/// Whether a writer in a pipeline dies of this depends on how soon its reader is done.
const SIGPIPE: i32 = 13;

/// How the processes of one run ended.
#[derive(Default)]
pub(super) struct RunEnding {
    /// The exit of the process that the user named, or `None` if it outlived the recording.
    pub main: Option<Exit>,
    /// The other processes that died of a signal, once for each program and signal.
    deaths: BTreeMap<(Arc<str>, Status), Exit>,
    /// The main process's threads that have not ended.
    main_threads: BTreeMap<ThreadId, ProcessId>,
}

/// The end of one process.
pub(super) struct Exit {
    pub time: Time,
    pub status: Status,
    pub text: String,
}

/// What ended a process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Status {
    Code(i32),
    Signal(i32),
    OutOfMemory,
    /// Without the probes, its parent may collect the status before tracyd has read it.
    Unknown,
}

impl RunEnding {
    pub fn add(&mut self, recording: &Recording, event: &Event) {
        match *event {
            Event::ProcessExit {
                time,
                process,
                status,
            } => {
                let (status, what) = match (status & 0x7f, status >> 8 & 0xff) {
                    (0, code) => (Status::Code(code), format!("exited with status {code}")),
                    (signal, _) => (Status::Signal(signal), format!("died of signal {signal}")),
                };
                self.insert(recording, process, time, status, &what);
            }
            Event::ThreadStart { thread, .. } => {
                let process = process_of(recording, thread).filter(|&it| is_main(recording, it));
                self.main_threads.extend(process.map(|it| (thread, it)));
            }
            // Without a status, only the end of its last thread shows that a process exited.
            Event::Switch {
                time,
                from: Some(thread),
                state: TaskState::Dead,
                ..
            } => {
                if let Some(process) = self.main_threads.remove(&thread)
                    && self.main_threads.is_empty()
                    && self.main.is_none()
                {
                    self.insert(recording, process, time, Status::Unknown, "ended");
                }
            }
            _ => {}
        }
    }

    /// A crash tells more than a status does, so these come after the events.
    pub fn add_crashes(&mut self, recording: &Recording) {
        for crash in recording.crashes() {
            let status = match crash.killer {
                Some(Killer::OutOfMemory) => Status::OutOfMemory,
                _ => Status::Signal(crash.signal),
            };
            let what = CrashReport::without_threads(recording, &crash).cause();
            self.insert(recording, crash.process, crash.time, status, &what);
        }
    }

    fn insert(
        &mut self,
        recording: &Recording,
        process: ProcessId,
        time: Time,
        status: Status,
        what: &str,
    ) {
        let name = (recording.process(process)).map_or_else(|| UNKNOWN.into(), |it| it.name);
        let text = format!("{name} {what}");
        let exit = Exit { time, status, text };
        if is_main(recording, process) {
            self.main = Some(exit);
        } else if !matches!(status, Status::Code(_) | Status::Signal(SIGPIPE)) {
            self.deaths.insert((name, status), exit);
        }
    }

    pub fn status(&self) -> Option<Status> {
        self.main.as_ref().map(|it| it.status)
    }

    /// The exit that makes this run a failure, given the runs of both sides.
    pub fn failure(&self, side: Side, all: &[Vec<&Self>; 2]) -> Option<&Exit> {
        let has = |side: Side, status| all[side as usize].iter().any(|it| it.status() == status);
        // A server is always stopped by a signal, and some programs never exit with status 0.
        let is_usual = |status| {
            let sides = [Side::Before, Side::After];
            (sides.iter()).all(|&it| has(it, Some(status)) && !has(it, Some(Status::Code(0))))
        };
        let main = self.main.as_ref().filter(|exit| match exit.status {
            Status::Code(0) | Status::Unknown => false,
            Status::OutOfMemory => true,
            Status::Signal(signal) if FAULTS.contains(&signal) => true,
            status => !is_usual(status),
        });
        let before = &all[Side::Before as usize];
        let is_new =
            |key| side == Side::After && !before.iter().any(|it| it.deaths.contains_key(key));
        let death = self.deaths.iter().find(|(key, _)| is_new(*key));
        // A shell or a build tool only passes on the failure of its child.
        match main {
            Some(exit) if !matches!(exit.status, Status::Code(_)) => main,
            _ => death.map(|(_, exit)| exit).or(main),
        }
    }
}

fn is_main(recording: &Recording, process: ProcessId) -> bool {
    (recording.process(process)).is_some_and(|it| it.pid == recording.info().pid)
}
