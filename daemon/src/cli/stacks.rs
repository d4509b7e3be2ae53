//! `stacks`.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::output::write_result;
use super::record::raise_descriptor_limit;
use super::terminal::Terminal;
use crate::capture::{SNAPSHOT_PERIOD_NS, snapshot};
use crate::door::KernelDoor;
use crate::select::Selection;

pub fn print(pid: u32, json: bool) -> Result<()> {
    raise_descriptor_limit();
    let _held = Selection::of_pids(&[pid])?;
    let config = tracyd_ebpf::Config {
        reader_pid: std::process::id(),
    };
    let (door, feeds) = KernelDoor::open(SNAPSHOT_PERIOD_NS, &config)?;
    let report = snapshot(Arc::new(door), feeds, pid, Arc::new(Terminal::default()))?;
    write_result(Path::new("-"), |out| {
        if !json {
            return out.write_all(report.text().as_bytes());
        }
        serde_json::to_writer_pretty(&mut *out, &report)?;
        writeln!(out)
    })
}
