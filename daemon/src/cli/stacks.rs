//! `stacks`.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::link::Link;
use super::output::{write_json, write_result};
use super::terminal::{Terminal, say};
use crate::capture::{DebugFiles, DebugOptions, SNAPSHOT_PERIOD_NS, snapshot};
use crate::control::{Call, Reply};
use crate::door::KernelDoor;
use crate::linux::process::raise_descriptor_limit;
use crate::owner::Owner;
use crate::select::Selection;

pub fn print(pid: u32, as_json: bool, directories: &[PathBuf]) -> Result<()> {
    raise_descriptor_limit();
    let selection = Selection::of_pids(&[pid])?;
    let owner = Owner::of_command()?;
    let debug = DebugOptions::of_command(directories, &owner)?;
    let stdout = Path::new("-");
    let Some(mut service) = Link::to_service()? else {
        let (door, feeds) = KernelDoor::open(
            Some(SNAPSHOT_PERIOD_NS),
            &tracyd_ebpf::Config::new(std::process::id()),
        )?;
        let report = snapshot(
            Arc::new(door),
            feeds,
            pid,
            DebugFiles::new(debug, owner),
            Arc::new(Terminal),
        )?;
        return write_result(stdout, |out| {
            if as_json {
                write_json(out, &report)
            } else {
                out.write_all(report.text().as_bytes())
            }
        });
    };
    service.call(&Call::Stacks { debug }, &[selection.processes[0].1.as_fd()])?;
    while let Some((reply, _)) = service.next()? {
        match reply {
            Reply::Notice { text } => say(&text),
            Reply::Stacks { json, .. } if as_json => write_result(stdout, |out| {
                writeln!(out, "{}", tracyd_report::printable_json(&json))
            })?,
            Reply::Stacks { text, .. } => {
                write_result(stdout, |out| out.write_all(text.as_bytes()))?
            }
            _ => {}
        }
    }
    Ok(())
}
