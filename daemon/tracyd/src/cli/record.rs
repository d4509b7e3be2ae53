//! `run` and `attach`, which choose the processes of a session and record them.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::libc::EPERM;
use tracing::debug;
use tracyd_common::options::{ClientMode, FrameAt};
use tracyd_control::DEFAULT_ADDRESS;
use tracyd_control::select::{Cgroup, Selection};
use tracyd_sys::held_child::HeldChild;
use tracyd_sys::preload::Library;
use tracyd_sys::process::raise_descriptor_limit;
use tracyd_sys::user::Owner;
use tracyd_sys::{inherited, preload};
use tracyd_tracy_ingest::{ExitHelper, exit_helper};

use super::args::{LaunchOptions, RecordOptions, Subject};
use super::jit_files::JitFiles;
use super::output::write_result;
use super::program_files;
use super::recorder::{Ended, Launch, Recorder};
use super::terminal::say;
use crate::logging;

pub fn run(
    options: &RecordOptions,
    launch: &LaunchOptions,
    words: &[OsString],
) -> Result<ExitCode> {
    let owner = Owner::of_command()?;
    let changes_user = owner.other().is_some();
    let program = Path::new(&words[0]);
    let names_functions =
        !options.zone_at.is_empty() || matches!(options.frame_at, FrameAt::Function(_));
    let program_files = if names_functions {
        program_files::list(words, &owner)
    } else {
        Vec::new()
    };
    let exit_helper = (options.client != ClientMode::Off)
        .then(|| ExitHelper::spawn(logging::child_environment()))
        .transpose();
    let exit_helper = exit_helper
        .context("cannot start the helper that releases Tracy clients; use --client off")?;
    let session = (!options.background).then(std::process::id);
    let jit_files = exit_helper.as_ref().filter(|_| !launch.no_jit_names);
    let jit_files = jit_files.map(|it| JitFiles::new(it.pid(), &owner));
    let library = match launch.heap {
        true => Some(Library::WithHeapSampler),
        false => exit_helper.is_some().then_some(Library::Plain),
    };
    let held = HeldChild::fork(|| {
        exec(
            words,
            &owner,
            options,
            exit_helper.as_ref(),
            jit_files.as_ref(),
            library,
            session,
        )
    })
    .context("cannot start a process")?;

    let name = program_files::program_name(words, &owner);
    let selection = Selection::of_launched(held.pid(), &name)?;
    let mut recorder = Recorder::start(
        options,
        selection,
        owner,
        Launch {
            exit_helper: exit_helper.and_then(ExitHelper::into_pipe),
            program_files,
            heap: launch.heap,
        },
    )?;
    let program = program.display();
    let child = match held.release() {
        Ok(child) => child,
        Err(error) => {
            // These exit statuses are the ones that a shell uses.
            let (status, fix) = match error.kind() {
                ErrorKind::NotFound => (127, "check its name, or give its full path"),
                _ if changes_user && error.raw_os_error() == Some(EPERM) => (
                    126,
                    "to run it as the user who typed sudo, tracyd needs CAP_SETUID and CAP_SETGID",
                ),
                _ => (
                    126,
                    "check that it is a program, and that you may execute it",
                ),
            };
            say(&format!("cannot run {program}: {error}; {fix}"));
            return Ok(ExitCode::from(status));
        }
    };
    debug!("started {program} as process {}", child.pid);
    let began = Instant::now();
    recorder.begin()?;
    if options.background {
        return print_id(&recorder).map(|()| ExitCode::SUCCESS);
    }
    let Ended {
        stop,
        hung_in,
        mut saved,
    } = recorder.record(Some(&child));

    let mut has_failed = false;
    if !child.handle.has_exited() {
        if let Some(signal) = hung_in {
            say(&format!(
                "{program} is still hung; to end it, run: kill -KILL {}",
                child.pid
            ));
            return saved.map(|()| ExitCode::from(128 + signal as u8));
        }
        let is_time_up = options
            .duration
            .is_some_and(|duration| began.elapsed() >= duration);
        if stop.is_none() && !is_time_up {
            has_failed = saved.is_err();
            say(&match std::mem::replace(&mut saved, Ok(())) {
                Ok(()) => "the session was ended before the program, as by `tracyd detach` or a restart of the service".into(),
                Err(error) => format!("{error:#}"),
            });
        } else if !stop.is_some_and(|stop| stop.from_terminal) {
            say(&format!(
                "{program} (process {}) is still running",
                child.pid
            ));
            return saved.map(|()| {
                stop.map_or(ExitCode::SUCCESS, |stop| ExitCode::from(128 + stop.signal))
            });
        }
        say(&format!(
            "waiting for {program} to exit; Ctrl-C stops waiting"
        ));
    }
    let status = child
        .wait()
        .context("cannot get the program's exit status")?;
    debug!("{program} has ended with {status}");
    jit_files.inspect(|it| it.remove_those_of_exited());
    saved?;
    if has_failed {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::from(
        status
            .code()
            .unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8,
    ))
}

/// Replaces this process with the program, as its owner would have run it. `session` is the process
/// with which the session ends.
fn exec(
    words: &[OsString],
    owner: &Owner,
    options: &RecordOptions,
    exit_helper: Option<&ExitHelper>,
    jit_files: Option<&JitFiles>,
    library: Option<Library>,
    session: Option<u32>,
) -> io::Error {
    let mut environment = match owner.assume() {
        Ok(environment) => environment,
        Err(error) => return error,
    };
    // tracyd listens on these ports. Without TRACY_PORT, a client takes the next free one.
    let own_ports = [Some(DEFAULT_ADDRESS), options.listen.address].map(|it| Some(it?.port()));
    let is_own = |port: &OsString| {
        own_ports
            .iter()
            .flatten()
            .any(|it| *port == *it.to_string())
    };
    environment.retain(|name, value| name != "TRACY_PORT" || !is_own(value));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_clear().envs(environment);
    command.envs(tracyd_tracy_ingest::environment(exit_helper));
    command.envs(jit_files.map(JitFiles::variable));
    inherited::pass_on(&mut command);
    if let Some(library) = library {
        preload::add_to(&mut command, library, session);
    }
    command.exec()
}

/// Runs the exit helper of a `run`, which also removes the perf maps that `run` could not.
pub fn help_at_exit(older_listeners: Vec<u64>) -> Result<()> {
    let owner = Owner::of_command()?;
    let jit_files = JitFiles::new(std::process::id(), &owner);
    let helped = exit_helper::main(owner.uid(), older_listeners, || jit_files.remove_stale());
    jit_files.remove_all();
    Ok(helped?)
}

pub fn attach(options: &RecordOptions, subject: &Subject) -> Result<()> {
    raise_descriptor_limit();
    let selection = match subject {
        Subject { all: true, .. } => Selection::of_host(),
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
    let mut recorder =
        Recorder::start(options, selection, Owner::of_command()?, Launch::default())?;
    recorder.begin()?;
    if options.background {
        print_id(&recorder)
    } else {
        recorder.record(None).saved
    }
}

fn print_id(recorder: &Recorder) -> Result<()> {
    recorder.confirm()?;
    let id = recorder
        .session
        .context("the service gave the session no id")?;
    write_result(Path::new("-"), |out| writeln!(out, "{id}"))
}
