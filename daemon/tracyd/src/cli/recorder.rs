//! The command's side of a session. It opens the file and the port, sends commands and prints
//! replies.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::debug;
use tracyd_control::select::Selection;
use tracyd_control::{Call, Job, MAX_CALL_BYTES, MAX_PROCESSES, Reply, SessionCommand};
use tracyd_sys::clock::wall_clock_error_ns;
use tracyd_sys::ipc::Sender;
use tracyd_sys::process::{Child, raise_descriptor_limit};
use tracyd_sys::user::Owner;

use super::args::RecordOptions;
use super::connection::ServiceConnection;
use super::listen::{Address, Port};
use super::local::start_here;
use super::output::{ReservedFile, quoted};
use super::replies::Replies;
use super::signals::{Stop, StopSignals};
use super::status_line::StatusLine;
use super::terminal::{self, say};

/// This only paces the status line and the deadlines here. Replies, signals and the child's exit end a wait at once.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// A signal to the whole job reaches the program too, and its last moments belong in the recording.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// A second signal ends the wait for the session only after this long, since a sooner one may be a
/// duplicate of the first.
const GIVE_UP_DELAY: Duration = Duration::from_secs(3);

/// A command's handle on its session, whether that runs in the service or in this process.
pub struct Recorder {
    commands: Sender,
    replies: Replies,
    signals: StopSignals,
    address: Address,
    reserved: Option<ReservedFile>,
    output: Option<(File, PathBuf)>,
    /// The session's id, if it runs in the service.
    pub session: Option<u64>,
}

/// What only a session of `run` has.
#[derive(Default)]
pub struct Launch {
    pub exit_helper: Option<OwnedFd>,
    pub program_files: Vec<PathBuf>,
    pub heap: bool,
}

/// The way in which a recording ended.
pub struct Ended {
    pub stop: Option<Stop>,
    /// The child is stuck in its handler for this signal.
    pub hung_in: Option<i32>,
    pub saved: Result<()>,
}

impl Recorder {
    pub fn start(
        options: &RecordOptions,
        selection: Selection,
        owner: Owner,
        Launch {
            exit_helper,
            program_files,
            heap,
        }: Launch,
    ) -> Result<Self> {
        raise_descriptor_limit();
        let service = if options.background {
            Some(ServiceConnection::to_required_service()?)
        } else {
            ServiceConnection::to_service()?
        };
        ensure!(
            service.is_none() || selection.processes.len() <= MAX_PROCESSES,
            "the service takes {MAX_PROCESSES} processes in one call, and these are {}; attach to \
             their parent, or use --unit or --cgroup",
            selection.processes.len()
        );
        debug!(pids = ?selection.pids(), how = ?selection.how, "profiling {}", selection.name);
        let signals = StopSignals::catch()?;
        let has_file = options.output.is_some() || !(options.no_output || options.background);
        let reserved = has_file
            .then(|| ReservedFile::open(options.output.as_deref(), &selection.name, &owner))
            .transpose()?;
        let Port {
            listener,
            mut address,
        } = Port::open(options.listen.address, service.is_some())?;
        let job = Job {
            name: selection.name.clone(),
            selection: selection.how.clone(),
            rate: options.rate,
            duration_ns: options
                .duration
                .map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX)),
            buffer_bytes: options.buffer,
            max_file_bytes: options.max_size,
            embed_source: options.embed_source,
            interpreter_frames: options.interpreter_frames,
            client: options.client,
            zone_at: options.zone_at.clone(),
            frame_at: options.frame_at.clone(),
            switches: !options.no_switches,
            growth: !options.no_growth,
            events: options.events.clone(),
            heap,
            program_files,
            background: options.background,
            has_exit_helper: exit_helper.is_some(),
            debug: super::debug_options::of_command(&options.debug.directories, &owner)?,
            clock_error_ns: wall_clock_error_ns(),
            owner: owner.other().cloned(),
        };
        let mut begun = None;
        if let Some(mut connection) = service {
            let handles = selection.processes.iter().map(|(_, handle)| handle.as_fd());
            let descriptors: Vec<_> = [listener.as_fd()]
                .into_iter()
                .chain(exit_helper.as_ref().map(AsFd::as_fd))
                .chain(handles)
                .collect();
            let call = Call::Record(job.clone().into());
            ensure!(
                job.zone_at.is_empty() || serde_json::to_vec(&call)?.len() < MAX_CALL_BYTES,
                "the names of --zone-at are too long for the service; use patterns such as 'physics::*'"
            );
            connection.call(&call, &descriptors)?;
            begun = StartedSession::wait(connection, &signals)?;
        }
        if begun.is_none() {
            debug!("the session runs standalone, in this process");
            let connection = start_here(job, selection.pids(), listener, owner, exit_helper)?;
            begun = StartedSession::wait(connection, &signals)?;
        }
        let StartedSession {
            commands,
            replies,
            session,
            shared_address,
        } = begun.context("the session ended before it had started")?;
        if let Some(id) = session {
            debug!(
                "the session runs in the service as number {id}; `tracyd -v serve` logs its work"
            );
        }
        address.shared = shared_address;
        Ok(Self {
            commands,
            replies,
            signals,
            address,
            reserved,
            output: None,
            session,
        })
    }

    /// Tells the session to record. The start has succeeded, so an earlier file may now be
    /// replaced.
    pub fn begin(&mut self) -> Result<()> {
        self.output = self.reserved.take().map(ReservedFile::commit).transpose()?;
        let file = self.output.as_ref().map(|(file, _)| file.as_fd());
        if let Some((_, path)) = &self.output {
            debug!("recording to {}", path.display());
        }
        // If the session has gone, its last reply says why.
        let _ = self
            .commands
            .send_with(&SessionCommand::Begin {}, file.as_slice());
        self.address.announce();
        Ok(())
    }

    /// Returns when the session has begun its file, or with the reason that it could not.
    pub fn confirm(&self) -> Result<()> {
        // The session takes commands in order, so the answer to this one confirms `Begin`.
        let _ = self.commands.send(&SessionCommand::Progress {});
        loop {
            if self.signals.wait(Duration::ZERO).is_some() {
                bail!("interrupted; `tracyd status` shows whether the session goes on");
            }
            match self
                .replies
                .next_within(CHECK_INTERVAL, &[self.signals.as_fd()])?
            {
                Some(Some(Reply::Progress(_)) | None) => return Ok(()),
                Some(Some(reply)) => show(reply, &self.commands),
                None => {}
            }
        }
    }

    /// Returns when the session has ended, which it does at a signal and when `child` exits.
    pub fn record(self, child: Option<&Child>) -> Ended {
        let mut ended = Ended {
            stop: None,
            hung_in: None,
            saved: Ok(()),
        };
        ended.saved = self.follow(child, &mut ended);
        ended
    }

    fn follow(self, child: Option<&Child>, ended: &mut Ended) -> Result<()> {
        let mut stop_at = None;
        let mut stopping_since: Option<Instant> = None;
        let mut status_line = StatusLine::new();
        let (summary, file_error, unmatched) = loop {
            if stopping_since.is_none() && status_line.wants_figures() {
                let _ = self.commands.send(&SessionCommand::Progress {});
            }
            if let Some(stop) = self.signals.wait(Duration::ZERO) {
                debug!("got signal {}", stop.signal);
                ended.stop = Some(stop);
                ensure!(
                    stopping_since.is_none_or(|since| since.elapsed() < GIVE_UP_DELAY),
                    "stopped waiting for the session to close; what it wrote still opens"
                );
                let grace = if child.is_some() && stop_at.is_none() {
                    EXIT_GRACE
                } else {
                    Duration::ZERO
                };
                stop_at = Some(Instant::now() + grace);
            }
            let is_over =
                child.is_some_and(|child| child.handle.has_exited()) || ended.hung_in.is_some();
            if stopping_since.is_none()
                && (is_over || stop_at.is_some_and(|at| Instant::now() >= at))
            {
                stopping_since = Some(Instant::now());
                let _ = self.commands.send(&SessionCommand::Stop {});
            }
            let running = child.filter(|_| stopping_since.is_none());
            let watched = running.map(|it| it.handle.as_fd()).into_iter();
            let watched = Vec::from_iter(watched.chain([self.signals.as_fd()]));
            match self.replies.next_within(CHECK_INTERVAL, &watched)? {
                Some(Some(Reply::Recorded {
                    summary,
                    file_error,
                    unmatched,
                })) => break (summary, file_error, unmatched),
                Some(Some(Reply::Progress(progress))) => status_line.show(progress),
                Some(Some(reply)) => {
                    if let Reply::Crashed { pid, hung_in, .. } = reply
                        && child.is_some_and(|child| child.pid == pid)
                    {
                        ended.hung_in = hung_in;
                    }
                    show(reply, &self.commands);
                }
                Some(None) => bail!("the session ended without closing its recording"),
                None => {}
            }
        };
        drop(status_line);
        self.signals.release();
        terminal::print(&summary);
        let (file, path) = self.output.unzip();
        let is_removed = file.is_some_and(|file| file.metadata().is_ok_and(|it| it.nlink() == 0));
        if let (Some(path), None, false) = (&path, &file_error, is_removed) {
            say(&format!(
                "saved {}; to view it, run: tracyd replay {}",
                path.display(),
                quoted(path)
            ));
            say(&format!(
                "to see it in a browser, run: tracyd report --open {}",
                quoted(path)
            ));
        }
        // The session goes on until its viewers have received the rest.
        for reply in self.replies.rest() {
            show(reply, &self.commands);
        }
        let path = path.unwrap_or_default();
        ensure!(
            !is_removed,
            "{} was removed while it was being written",
            path.display()
        );
        let incomplete = || format!("{} is incomplete", path.display());
        file_error
            .map_or(Ok(()), |error| Err(anyhow!(error)))
            .with_context(incomplete)?;
        unmatched.map_or(Ok(()), |explanation| Err(anyhow!(explanation)))
    }
}

/// A session that has started.
struct StartedSession {
    commands: Sender,
    replies: Replies,
    session: Option<u64>,
    shared_address: Option<SocketAddr>,
}

impl StartedSession {
    /// Waits for the session's start. Returns `None` if the service leaves the session to this
    /// command.
    fn wait(connection: ServiceConnection, signals: &StopSignals) -> Result<Option<Self>> {
        let (commands, replies) = (connection.sender.clone(), Replies::of(connection)?);
        loop {
            if signals.wait(Duration::ZERO).is_some() {
                bail!("interrupted before the session had started");
            }
            match replies.next_within(CHECK_INTERVAL, &[signals.as_fd()])? {
                Some(Some(Reply::Started {
                    session,
                    shared_address,
                })) => {
                    return Ok(Some(Self {
                        commands,
                        replies,
                        session,
                        shared_address,
                    }));
                }
                Some(Some(Reply::NoProbes {})) => return Ok(None),
                Some(Some(reply)) => show(reply, &commands),
                Some(None) => bail!("the session ended before it had started"),
                None => {}
            }
        }
    }
}

fn show(reply: Reply, commands: &Sender) {
    match reply {
        // The summary has a line for these.
        Reply::Crashed {
            is_routine: true, ..
        } => {}
        Reply::Notice { text }
        | Reply::Crashed {
            text: None,
            headline: text,
            ..
        } => say(&text),
        Reply::Crashed {
            text: Some(text), ..
        } => terminal::print(&format!("\n{text}\n")),
        Reply::Question { text } => {
            let commands = commands.clone();
            thread::spawn(move || {
                commands.send(&SessionCommand::Answer {
                    yes: terminal::ask(&text),
                })
            });
        }
        _ => {}
    }
}
