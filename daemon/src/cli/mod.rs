//! The commands.

mod args;
mod crash_log;
mod listen;
mod output;
mod read;
mod record;
mod signals;
mod stacks;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::args::{Cli, Command};
use self::terminal::say;
use crate::client::guardian;

pub fn main() -> ExitCode {
    match execute(Cli::parse().command) {
        Ok(code) => code,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            say(&format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run { options, command } => return record::run(&options, &command),
        Command::Attach { options, subject } => record::attach(&options, &subject)?,
        Command::Replay { file, listen } => read::replay(&file, listen.address)?,
        Command::Report { file, json } => read::report(&file, json)?,
        Command::Export {
            file,
            format,
            output,
        } => read::export(&file, format, &output)?,
        Command::Stacks { pid, json } => stacks::print(pid, json)?,
        Command::Guardian => guardian::main()?,
    }
    Ok(ExitCode::SUCCESS)
}
