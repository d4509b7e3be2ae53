//! Parses the command line, and runs the command.

mod args;
mod browser;
mod connection;
mod crashes;
mod debug_options;
mod doctor;
mod export;
mod filter;
mod help;
mod jit_files;
mod listen;
mod local;
mod manage;
mod merge;
mod output;
mod program_files;
mod progress;
mod read;
mod record;
mod recorder;
mod replay;
mod replies;
mod report;
mod signals;
mod stacks;
mod status_line;
mod symbolize;
mod terminal;
mod tracy_file;

use std::process::ExitCode;

use anyhow::Result;
use clap::FromArgMatches;

use self::args::{Cli, Command};
use self::terminal::say;
use crate::logging::{self, Process};
use crate::worker;

pub fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&help::command().get_matches());
    match execute(cli.unwrap_or_else(|error| error.exit())) {
        Ok(code) => code,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            say(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn execute(Cli { command, verbose }: Cli) -> Result<ExitCode> {
    let process = match command {
        Command::Serve { check: false, .. } => Process::Service,
        Command::Worker => Process::Worker,
        _ => Process::Command,
    };
    logging::init(process, verbose)?;
    match command {
        Command::Run {
            options,
            launch,
            command,
        } => return record::run(&options, &launch, &command),
        Command::Attach { options, subject } => record::attach(&options, &subject)?,
        Command::Replay {
            file,
            listen,
            debug,
        } => replay::replay(&file, &debug.directories, listen.address)?,
        Command::Report(options) => report::report(options)?,
        Command::Diff(options) => report::diff(options)?,
        Command::Export(options) => export::export(options)?,
        Command::Merge(options) => merge::merge(&options)?,
        Command::Stacks {
            pid,
            json,
            interpreter_frames,
            debug,
        } => stacks::print(pid, json, interpreter_frames, &debug.directories)?,
        Command::Symbolize {
            file,
            debug,
            perf_map,
            output,
            embed_source,
        } => symbolize::write(&file, &debug.directories, &perf_map, &output, embed_source)?,
        Command::Serve {
            config,
            check: true,
            ..
        } => say(&format!(
            "the configuration is valid, with {}",
            tracyd_common::text::counted(tracyd_service::check(config.as_deref())? as u64, "rule")
        )),
        Command::Serve {
            config,
            socket,
            state_dir,
            listen,
            ..
        } => {
            let socket = socket.unwrap_or_else(connection::socket_path);
            tracyd_service::serve(&tracyd_service::Options {
                config,
                socket,
                state_directory: state_dir,
                address: listen,
                worker_environment: logging::child_environment(),
            })?;
        }
        Command::Status { json } => manage::status(json)?,
        Command::Save { session, output } => manage::save(session, &output)?,
        Command::Detach { session } => manage::detach(session)?,
        Command::Crashes { id, all, json } => crashes::crashes(id, all, json)?,
        Command::Doctor => return doctor::examine(),
        Command::SupportFiles { share } => help::write_support_files(&share)?,
        Command::Worker => worker::main()?,
        Command::ExitHelper { older_listeners } => record::help_at_exit(older_listeners)?,
    }
    Ok(ExitCode::SUCCESS)
}
