//! `stacks`, which shows where each thread of a process is.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tracyd_broker::LocalBroker;
use tracyd_capture::{DebugFiles, snapshot};
use tracyd_common::options::SNAPSHOT_PERIOD_NS;
use tracyd_control::select::Selection;
use tracyd_control::{Call, Reply};
use tracyd_report::ThreadsReport;
use tracyd_sys::process::raise_descriptor_limit;
use tracyd_sys::user::Owner;

use super::connection::ServiceConnection;
use super::output::{write_json, write_result};
use super::terminal::{Terminal, say};

pub fn print(
    pid: u32,
    as_json: bool,
    interpreter_frames: bool,
    directories: &[PathBuf],
) -> Result<()> {
    raise_descriptor_limit();
    let selection = Selection::of_pids(&[pid])?;
    let owner = Owner::of_command()?;
    let debug = super::debug_options::of_command(directories, &owner)?;
    let stdout = Path::new("-");
    let Some(mut service) = ServiceConnection::to_service()? else {
        let (broker, ring_fds) =
            LocalBroker::open(Some(SNAPSHOT_PERIOD_NS), &tracyd_ebpf::Config::default())?;
        let snapshot = snapshot(
            Arc::new(broker),
            ring_fds,
            pid,
            interpreter_frames,
            DebugFiles::new(debug, owner),
            Arc::new(Terminal),
        )?;
        let report = ThreadsReport::of(&snapshot.recording, &snapshot.threads);
        return write_result(stdout, |out| {
            if as_json {
                write_json(out, &report)
            } else {
                out.write_all(report.text().as_bytes())
            }
        });
    };
    service.call(
        &Call::Stacks {
            debug,
            interpreter_frames,
        },
        &[selection.processes[0].1.as_fd()],
    )?;
    while let Some((reply, _)) = service.next()? {
        match reply {
            Reply::Notice { text } => say(&text),
            Reply::Stacks { json, .. } if as_json => write_result(stdout, |out| {
                writeln!(out, "{}", tracyd_common::text::printable_json(&json))
            })?,
            Reply::Stacks { text, .. } => {
                write_result(stdout, |out| out.write_all(text.as_bytes()))?
            }
            _ => {}
        }
    }
    Ok(())
}
