//! `run` and `attach`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracyd_report::Report;

use super::args::{RecordOptions, Subject};
use super::crash_log::{CrashLog, hung_signal};
use super::listen::{Address, Port};
use super::output::Reserved;
use super::signals::{Stop, StopSignals};
use super::terminal::{self, Terminal, say};
use crate::client::{self, Guardian, Mode};
use crate::door::KernelDoor;
use crate::linux::process::{Child, HeldChild};
use crate::owner::Owner;
use crate::select::{Cgroup, Selection};
use crate::session::{self, Session};

const CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// A signal to the whole job reaches the program too, and its last moments belong in the recording.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub fn run(options: &RecordOptions, words: &[OsString]) -> Result<ExitCode> {
    let owner = Owner::of_command()?;
    let program = Path::new(&words[0]);
    let guardian = (options.client != Mode::Off)
        .then(Guardian::spawn)
        .transpose();
    let guardian = guardian
        .context("cannot start the helper that releases Tracy clients; use --client off")?;
    let mut command = Command::new(program);
    command
        .args(&words[1..])
        .envs(client::environment(guardian.as_ref()));
    let held = HeldChild::fork(|| owner.exec(&mut command)).context("cannot start a process")?;

    let name = program
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let subject = session::Subject {
        name,
        pids: vec![held.pid()],
        cgroup: None,
        launched: true,
    };
    let mut recorder = Recorder::start(options, subject, owner)?;
    let child = match held.release() {
        Ok(child) => child,
        Err(error) => {
            // The statuses are a shell's.
            let (status, fix) = match error.kind() {
                ErrorKind::NotFound => (127, "give its full path (sudo has a PATH of its own)"),
                _ => (
                    126,
                    "check that it is a program, and that you may execute it",
                ),
            };
            say(&format!("cannot run {}: {error}; {fix}", program.display()));
            return Ok(ExitCode::from(status));
        }
    };
    recorder.begin()?;
    let stop = recorder.record(Some(&child));
    if stop.is_some() {
        recorder
            .signals
            .wait(EXIT_GRACE, Some(child.handle.as_fd()));
    }
    let hung = hung_signal(recorder.session.recording(), child.pid);
    let saved = recorder.finish(guardian);

    if !child.handle.has_exited() {
        if let Some(signal) = hung {
            say(&format!(
                "{} is still hung; to end it, run: kill -KILL {}",
                program.display(),
                child.pid
            ));
            return saved.map(|()| ExitCode::from(128 + signal as u8));
        }
        if !stop.is_some_and(|stop| stop.from_terminal) {
            say(&format!(
                "{} (process {}) is still running",
                program.display(),
                child.pid
            ));
            return saved.map(|()| {
                stop.map_or(ExitCode::SUCCESS, |stop| ExitCode::from(128 + stop.signal))
            });
        }
        say(&format!(
            "waiting for {} to exit; Ctrl-C again stops waiting",
            program.display()
        ));
    }
    let status = child
        .wait()
        .context("cannot get the program's exit status")?;
    saved?;
    Ok(ExitCode::from(
        status
            .code()
            .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8,
    ))
}

pub fn attach(options: &RecordOptions, subject: &Subject) -> Result<()> {
    raise_descriptor_limit();
    let selection = match subject {
        Subject {
            name: Some(name), ..
        } => Selection::of_name(name),
        Subject {
            unit: Some(unit), ..
        } => Selection::of_cgroup(Cgroup::of_unit(unit)?),
        Subject {
            cgroup: Some(path), ..
        } => Selection::of_cgroup(Cgroup::at(path)?),
        Subject { pids, .. } => Selection::of_pids(pids),
    }?;
    let subject = session::Subject {
        pids: selection.pids(),
        name: selection.name,
        cgroup: selection.cgroup,
        launched: false,
    };
    let mut recorder = Recorder::start(options, subject, Owner::of_command()?)?;
    recorder.begin()?;
    recorder.record(None);
    recorder.finish(None)
}

/// Each module and process takes a descriptor.
pub fn raise_descriptor_limit() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}

/// A session in this process, with its file and its signals.
struct Recorder<'a> {
    options: &'a RecordOptions,
    session: Session,
    signals: StopSignals,
    address: Address,
    reserved: Option<Reserved>,
    path: Option<PathBuf>,
    crashes: CrashLog,
}

impl<'a> Recorder<'a> {
    fn start(options: &'a RecordOptions, subject: session::Subject, owner: Owner) -> Result<Self> {
        raise_descriptor_limit();
        let signals = StopSignals::catch()?;
        let reserve = || Reserved::open(options.output.as_deref(), &subject.name, &owner);
        let reserved = (!options.no_output).then(reserve).transpose()?;
        let Port { listener, address } = Port::open(options.listen.address)?;
        let period_ns = 1_000_000_000 / u64::from(options.rate);
        let (door, feeds) = KernelDoor::open(
            period_ns,
            &tracyd_ebpf::Config {
                reader_pid: std::process::id(),
            },
        )?;
        let session = Session::start(session::Setup {
            door: Arc::new(door),
            feeds,
            subject,
            period_ns,
            buffer_bytes: options.buffer,
            client: options.client,
            listener,
            owner,
            notices: Arc::new(Terminal::default()),
        })?;
        Ok(Self {
            options,
            session,
            signals,
            address,
            reserved,
            path: None,
            crashes: CrashLog::default(),
        })
    }

    /// The start has succeeded, so an earlier file may now be replaced.
    fn begin(&mut self) -> Result<()> {
        if let Some((file, path)) = self.reserved.take().map(Reserved::commit).transpose()? {
            let streaming = self
                .session
                .recording()
                .stream_to(file, self.options.max_size);
            streaming.with_context(|| format!("cannot write {}", path.display()))?;
            self.path = Some(path);
        }
        self.address.announce();
        Ok(())
    }

    /// Returns when `child` or else every process has exited, when the time is up, or at a signal.
    fn record(&mut self, child: Option<&Child>) -> Option<Stop> {
        let start = Instant::now();
        loop {
            let remaining = self
                .options
                .duration
                .unwrap_or(Duration::MAX)
                .saturating_sub(start.elapsed());
            if let Some(stop) = self.signals.wait(
                remaining.min(CHECK_INTERVAL),
                child.map(|child| child.handle.as_fd()),
            ) {
                return Some(stop);
            }
            if let Some(error) = self.session.recording().take_write_error() {
                say(&format!("{error}; the session goes on in memory"));
            }
            self.crashes.print_new(self.session.recording());
            if child.is_some_and(|child| hung_signal(self.session.recording(), child.pid).is_some())
            {
                return None;
            }
            let has_processes = self.session.refresh();
            if remaining <= CHECK_INTERVAL
                || child.map_or(!has_processes, |child| child.handle.has_exited())
            {
                return None;
            }
        }
    }

    fn finish(mut self, guardian: Option<Guardian>) -> Result<()> {
        let recording = self.session.recording().clone();
        let (viewers, saved) = self.session.finish(|| drop(guardian));
        self.signals.release();
        self.crashes.print_new(&recording);
        terminal::print(&Report::of(&recording).summary());
        if let (Some(path), Ok(())) = (&self.path, &saved) {
            say(&format!(
                "saved {0}; to view it, run: tracyd replay {0}",
                path.display()
            ));
        }
        viewers.finish();
        saved.with_context(|| format!("{} is incomplete", self.path.unwrap_or_default().display()))
    }
}
