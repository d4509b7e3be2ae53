//! The log of what tracyd does, which `-v` and `TRACYD_LOG` turn on.
//!
//! Any crate logs with the macros of `tracing`, and need not escape users' text. Events at `info`
//! and above make up the service's ordinary log. Those at `debug` and `trace` never wait for a
//! reader, so any thread may log them. Fields with names in capitals go only to the journal.

mod entry;
mod filter;
mod journal;
mod writer;

use std::env;
use std::ffi::OsString;
use std::sync::OnceLock;

use anyhow::Result;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;

use self::writer::Writer;

/// The filter that the user asked for, if any.
static REQUESTED: OnceLock<String> = OnceLock::new();

/// The kind of process that logs.
#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    /// It logs only on request, and to standard error.
    Command,
    /// It logs at `info` by default, and to the journal under systemd.
    Service,
    /// It logs only on request, and to where the service does.
    Worker,
}

/// Sets up this process's log. It starts no thread, since `run` has yet to fork.
pub fn init(process: Process, verbosity: u8) -> Result<()> {
    let requested = filter::requested(env::var_os(filter::VARIABLE), verbosity);
    let default = match (process, &requested) {
        (Process::Service, _) => LevelFilter::INFO,
        (_, Some(_)) => LevelFilter::OFF,
        (_, None) => return Ok(()),
    };
    let targets = filter::parse(requested.as_deref().unwrap_or_default(), default)?;
    if let Some(text) = requested {
        REQUESTED.get_or_init(|| text);
    }
    let has_journal = process != Process::Command && journal::is_stderr();
    let writer = Writer::new(has_journal, process == Process::Service);
    let subscriber = tracing_subscriber::registry().with(writer).with(targets);
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

/// Returns the variables with which a worker or the exit helper logs as this process does. There
/// are none unless the user has asked for a log.
pub fn child_environment() -> Vec<(&'static str, OsString)> {
    let Some(requested) = REQUESTED.get() else {
        return Vec::new();
    };
    let mut variables = vec![(filter::VARIABLE, requested.into())];
    variables.extend(env::var_os(journal::VARIABLE).map(|stream| (journal::VARIABLE, stream)));
    variables
}
