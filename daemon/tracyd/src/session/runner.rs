//! Runs a session from start to end, as its commands say. A command runs this on a thread of its
//! own, and the service in a worker, so both behave alike.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use tracing::{debug, trace};
use tracyd_capture::{DebugFiles, MAX_STALL};
use tracyd_control::worker::RULE_LINGER;
use tracyd_control::{Progress, Reply, Selected, SessionCommand};
use tracyd_recording::{Crash, Ending, Recording, SessionInfo};
use tracyd_report::{CrashReport, Report};
use tracyd_sys::ipc;

use super::caller::{Caller, Received};
use super::crashes::{NewCrashes, read_source};
use super::{Finished, SPARSE_INTERVAL, Session, SessionConfig};

const TICK: Duration = Duration::from_millis(100);
const NAMING_INTERVAL: Duration = Duration::from_millis(25);
const NAMING_TIMEOUT: Duration = Duration::from_secs(3);
/// Later crashes get one line each, so that a crash loop does not bury the first.
const MAX_FULL_CRASHES: usize = 10;
/// Each save keeps its copy of the history in memory until it is written, so further ones are
/// refused.
const MAX_SAVES: usize = 4;
const FILE_ADVICE: &str = "make room, choose another file with -o, or use --no-output";

/// A command for a session, by its sender.
pub enum RunnerInput {
    Caller(Received),
    Service(Received),
}

/// The hooks through which a worker follows its session for the service.
pub trait Supervisor {
    /// This is called many times a second.
    fn tick(&mut self, recording: &Recording, progress: Progress);

    fn crashed(&mut self, recording: &Recording, crash: &Crash);

    /// The session has stopped, and may take long to name its frames and serve its viewers.
    fn ending(&mut self);

    /// The recording is finished.
    fn ended(&mut self, recording: &Recording);
}

/// The loop that drives one session.
pub struct SessionRunner<'a> {
    pub inputs: mpsc::Receiver<RunnerInput>,
    /// A rule's session has no caller.
    pub caller: Option<Arc<Caller>>,
    pub supervisor: Option<&'a mut dyn Supervisor>,
    /// Closing this pipe makes the exit helper release the clients.
    pub exit_helper: Option<OwnedFd>,
    pub id: Option<u64>,
    pub shared_address: Option<SocketAddr>,
}

struct Crashes {
    /// Finds the binaries whose source lines are shown.
    files: Arc<DebugFiles>,
    new: NewCrashes,
    told: usize,
    /// The processes that the user named, as opposed to their descendants.
    named: Vec<u32>,
}

impl SessionRunner<'_> {
    pub fn run(mut self, setup: SessionConfig) -> Result<()> {
        let log = setup.job.background.then(|| setup.notices.clone());
        let mut crashes = Crashes {
            named: setup.pids.clone(),
            files: DebugFiles::new(Default::default(), setup.owner.clone()),
            new: NewCrashes::default(),
            told: 0,
        };
        let mut session = Session::start(setup)?;
        self.reply(|| Reply::Started {
            session: self.id,
            shared_address: self.shared_address,
        });
        let recorded = self.record(&mut session, &mut crashes);
        if let Ok(reason) = &recorded {
            debug!("the session ends, since {reason}");
        }
        let recording = session.recording().clone();
        if let Some(supervisor) = &mut self.supervisor {
            supervisor.ending();
        }
        let Finished {
            viewers,
            saved,
            unmatched,
        } = session.finish(|| drop(self.exit_helper.take()));
        recorded?;
        self.tell_crashes(&recording, &mut crashes);
        if let Some(supervisor) = &mut self.supervisor {
            supervisor.ended(&recording);
        }
        let file_error = saved.err().map(|error| format!("{error:#}"));
        debug!(?file_error, "the recording is finished");
        if let Some((log, error)) = log.zip(file_error.as_ref()) {
            log.tell(&format!("its file is incomplete: {error}"));
        }
        self.reply(|| Reply::Recorded {
            summary: Report::summary(&recording),
            file_error,
            unmatched,
        });
        viewers.finish();
        Ok(())
    }

    /// Records until the processes have exited, the time is up or a command says to stop. Returns
    /// which of these it was.
    fn record(&mut self, session: &mut Session, crashes: &mut Crashes) -> Result<&'static str> {
        let job = session.job().clone();
        let linger = match job.selection {
            Selected::Rule => RULE_LINGER,
            // The caller waits for its child, and says when to stop.
            Selected::Launched if !job.background => Duration::MAX,
            _ => Duration::ZERO,
        };
        let duration = job.duration_ns.map_or(Duration::MAX, Duration::from_nanos);
        let mut began = self.caller.is_none().then(Instant::now);
        let tick = if job.is_sparse() {
            SPARSE_INTERVAL
        } else {
            TICK
        };
        let saves = Arc::new(());
        let (mut last_alive, mut next_tick) = (Instant::now(), Instant::now());
        loop {
            let remaining = began.map_or(Duration::MAX, |began| {
                duration.saturating_sub(began.elapsed())
            });
            match self.inputs.recv_timeout(remaining.min(tick)) {
                Ok(RunnerInput::Caller(None)) if job.background && began.is_some() => {
                    self.caller = None
                }
                Ok(
                    RunnerInput::Caller(None | Some((SessionCommand::Stop {}, _)))
                    | RunnerInput::Service(None | Some((SessionCommand::Stop {}, _))),
                ) => return Ok("it was told to stop"),
                Ok(RunnerInput::Caller(Some((SessionCommand::Begin {}, mut descriptors))))
                    if began.is_none() =>
                {
                    began = Some(Instant::now());
                    if let Some(file) = descriptors.pop() {
                        begin_file(session.recording(), file.into(), job.max_file_bytes)
                            .map_err(|error| anyhow!("{error}; {FILE_ADVICE}"))?;
                    }
                }
                Ok(RunnerInput::Caller(Some((SessionCommand::Progress {}, _)))) => {
                    if let Some(caller) = &self.caller {
                        caller.send(Reply::Progress(session.progress()));
                    }
                }
                Ok(RunnerInput::Service(Some((command, descriptors)))) => {
                    handle_service_command(session, command, descriptors, &saves)
                }
                Ok(RunnerInput::Caller(Some(_))) | Err(_) => {}
            }
            if began.is_some_and(|began| began.elapsed() >= duration) {
                return Ok("its time is up");
            }
            if Instant::now() < next_tick {
                continue;
            }
            next_tick = Instant::now() + tick / 2;
            let recording = session.recording().clone();
            if let Some(error) = recording.take_write_error() {
                session
                    .notices()
                    .tell(&format!("{error}; the session goes on in memory"));
            }
            ensure!(
                session.capture.is_keeping_up(),
                "capture has stood still for {} s, probably on a hung mount; the recording has what came before",
                MAX_STALL.as_secs()
            );
            self.tell_crashes(&recording, crashes);
            if let Some(supervisor) = &mut self.supervisor {
                supervisor.tick(&recording, session.progress());
            }
            if session.refresh() || began.is_none() {
                last_alive = Instant::now();
            } else if last_alive.elapsed() >= linger {
                return Ok("its processes have exited");
            }
        }
    }

    fn tell_crashes(&mut self, recording: &Recording, crashes: &mut Crashes) {
        while let Some(crash) = crashes.new.next(recording) {
            debug!(ending = ?crash.ending, "a process has crashed by signal {}", crash.signal);
            if let Some(caller) = &self.caller {
                let mut report = CrashReport::of(recording, &crash);
                let is_routine = report.is_routine && !crashes.named.contains(&report.pid);
                let text = (!is_routine && crashes.told < MAX_FULL_CRASHES).then(|| {
                    report.add_source(|frame, module| {
                        read_source(&crashes.files, frame, module, true)
                    });
                    report.text()
                });
                let hung_in = (crash.ending == Ending::Hung).then_some(crash.signal);
                caller.send(Reply::Crashed {
                    pid: report.pid,
                    headline: report.headline(),
                    text,
                    hung_in,
                    is_routine,
                });
                crashes.told += usize::from(!is_routine);
            }
            if let Some(supervisor) = &mut self.supervisor {
                supervisor.crashed(recording, &crash);
            }
        }
    }

    fn reply(&self, reply: impl FnOnce() -> Reply) {
        if let Some(caller) = &self.caller {
            caller.deliver(reply());
        }
    }
}

/// Capture waits for the writer whenever that holds the dictionary, so the writer is started from a
/// thread with capture's priority, which it inherits.
fn begin_file(recording: &Recording, file: File, max_bytes: u64) -> Result<()> {
    let recording = recording.clone();
    let begin = move || {
        tracyd_sys::process::favour_this_thread();
        recording.stream_to(file, max_bytes)
    };
    let begun = std::thread::Builder::new().spawn(begin)?.join();
    let begun = begun.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    Ok(begun?)
}

fn handle_service_command(
    session: &Session,
    command: SessionCommand,
    descriptors: Vec<OwnedFd>,
    saves: &Arc<()>,
) {
    trace!("the service sent {command:?}");
    let mut descriptors = descriptors.into_iter();
    match (command, descriptors.next(), descriptors.next()) {
        (SessionCommand::Follow { pids }, ..) => session.follow(pids),
        (SessionCommand::Viewer {}, Some(viewer), _) => session.adopt_viewer(viewer.into()),
        (SessionCommand::Save { clock_error_ns }, Some(file), Some(asker)) => save(
            session.recording(),
            clock_error_ns,
            file.into(),
            asker,
            saves,
        ),
        _ => {}
    }
}

/// Describes a session by the wall clock as it is now. It may have been set since the start, as after a boot.
pub fn info_by_now(recording: &Recording, clock_error_ns: Option<u64>) -> SessionInfo {
    let info = recording.info().clone();
    SessionInfo {
        start_unix_ns: tracyd_sys::clock::unix_ns_at(info.start),
        clock_error_ns,
        ..info
    }
}

/// Gives the newest frames a while to get their names.
fn wait_for_names(recording: &Recording) {
    let (began, mut unnamed) = (Instant::now(), recording.frames());
    while !unnamed.is_empty() && began.elapsed() < NAMING_TIMEOUT {
        unnamed.retain(|&(id, _)| recording.frame(id).is_some() && recording.symbol(id).is_none());
        std::thread::sleep(NAMING_INTERVAL);
    }
}

/// Writes the history on another thread. Each save that is under way holds a clone of `saves`.
fn save(
    recording: &Recording,
    clock_error_ns: Option<u64>,
    file: File,
    asker: OwnedFd,
    saves: &Arc<()>,
) {
    let (asker, _) = ipc::channel(asker);
    if Arc::strong_count(saves) > MAX_SAVES {
        let message = format!(
            "the session is writing {MAX_SAVES} files, which is the limit; try again when one is done"
        );
        let _ = asker.send(&Reply::Failed { message });
        return;
    }
    let (recording, ticket) = (recording.clone(), saves.clone());
    // The file may be on a slow disk.
    std::thread::spawn(move || {
        wait_for_names(&recording);
        let saved = recording
            .save_since(file, 0, &info_by_now(&recording, clock_error_ns))
            .map_err(Into::into);
        debug!(?saved, "finished saving the history");
        drop(ticket);
        let _ = asker.send(&Reply::from(saved));
    });
}

#[cfg(test)]
mod limits {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_save_is_refused_while_the_most_are_under_way() {
        let (recording, saves) = (Recording::new(Default::default(), 1 << 20), Arc::new(()));
        let reply_beside = |under_way| {
            let _tickets = Vec::from_iter((0..under_way).map(|_| saves.clone()));
            let (ours, theirs) = UnixStream::pair().unwrap();
            save(
                &recording,
                None,
                tracyd_sys::fs::memory_file(&[]).unwrap(),
                theirs.into(),
                &saves,
            );
            std::io::read_to_string(ours).unwrap()
        };
        assert!(reply_beside(MAX_SAVES).contains("which is the limit"));
        assert!(reply_beside(MAX_SAVES - 1).contains("Done"));
    }
}
