//! Names the generated code in a finished recording, from a perf map or a jitdump.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tracyd_recording::{FrameId, ModuleId, ModuleKind, Recording, SealedAddress};
use tracyd_symbolize::{JitDump, JitFunctions, JitKey, MapLine, MapTail, PerfMap, ProcessAddress};

use super::file_name::pid_in;
use super::names::symbol;
use super::seal::unseal;

/// The frames without a name in the generated code of one program.
struct Unnamed {
    pid: u32,
    own_pid: u32,
    base: Option<SealedAddress>,
    frames: Vec<(FrameId, u64)>,
}

/// Returns how many frames gained a name. A frame holds no time, so one at an address that the file
/// gives to several functions stays unnamed.
pub fn name_from_map(recording: &Recording, path: &Path) -> Result<usize> {
    let file = File::open(path)?;
    let program = choose(list_unnamed(recording), pid_in(path))?;
    let base = program.base.and_then(unseal).context(
        "the recording's addresses can be read only on the machine that made it, until its next boot",
    )?;
    let functions = read(file)?;
    let mut named = 0;
    for (id, offset) in program.frames {
        let address = ProcessAddress(offset.wrapping_add(base));
        let key = functions.key_throughout(address, 0..=u64::MAX);
        // An alias does not tell its address.
        let key = key.filter(|_| !JitKey(offset).is_alias());
        if let Some(frame) = key.and_then(|it| functions.source(it)) {
            recording.set_symbol(id, symbol(frame));
            named += 1;
        }
    }
    Ok(named)
}

/// Lists the programs in the order in which they began to generate code.
fn list_unnamed(recording: &Recording) -> Vec<Unnamed> {
    let mut by_module = BTreeMap::<ModuleId, Vec<_>>::new();
    for (id, frame) in recording.frames() {
        if recording.symbol(id).is_none_or(|it| it.frames.is_empty()) {
            (by_module.entry(frame.module).or_default()).push((id, frame.offset));
        }
    }
    let describe = |(module, frames)| match recording.module(module)?.kind {
        ModuleKind::Generated {
            pid, own_pid, base, ..
        } => Some(Unnamed {
            pid,
            own_pid,
            base,
            frames,
        }),
        _ => None,
    };
    by_module.into_iter().filter_map(describe).collect()
}

/// Finds the last program of the process that a file is named for, or else of the only process.
fn choose(mut programs: Vec<Unnamed>, named: Option<u32>) -> Result<Unnamed> {
    let pids = |programs: &[Unnamed]| BTreeSet::from_iter(programs.iter().map(|it| it.pid));
    let all = pids(&programs);
    ensure!(
        !all.is_empty(),
        "the recording has no unnamed JIT code that a map could name"
    );
    match named {
        Some(pid) if all.contains(&pid) => programs.retain(|it| it.pid == pid),
        Some(pid) => programs.retain(|it| it.own_pid == pid),
        None => {}
    }
    if pids(&programs).len() != 1 {
        let all = Vec::from_iter(all.iter().map(u32::to_string)).join(", ");
        bail!(
            "name the file perf-PID.map or jit-PID.dump, for one of the processes with unnamed JIT code: {all}"
        );
    }
    Ok(programs.swap_remove(programs.len() - 1))
}

/// Each entry gets a time of its own, so that no function hides an earlier one at its address.
fn read(file: File) -> Result<JitFunctions> {
    let (size, mut functions) = (file.metadata()?.len(), JitFunctions::default());
    let (mut time, mut failure) = (0, None);
    if JitDump::is_in(&file) {
        let mut dump = JitDump::new(file);
        let mut add = |record| {
            time += 1;
            failure = functions
                .insert_dumped(record, time)
                .err()
                .or(failure.take());
        };
        while dump.read(size, &mut add)? {}
    } else {
        let mut map = PerfMap::new(file, MapTail::default());
        let mut add = |MapLine {
                           addresses, name, ..
                       }: MapLine| {
            time += 1;
            failure = functions
                .insert(addresses, name, time..time)
                .err()
                .or(failure.take());
        };
        while map.read(size, &mut add)? {}
    }
    failure.map_or(Ok(()), Err)?;
    ensure!(functions.changes() > 0, "it lists no function");
    Ok(functions)
}
