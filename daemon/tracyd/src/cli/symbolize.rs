//! `symbolize`: names a recording's frames afterwards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tracyd_capture::{DebugFiles, name_from_map, to_symbol};
use tracyd_recording::{FrameId, Module, ModuleKind, Recording, Symbol};
use tracyd_symbolize::{ModuleOffset, Symbols, hex};
use tracyd_sys::user::Owner;

use super::output::ReservedFile;
use super::read::{ensure_distinct, with_recording};
use super::terminal::say;

pub fn write(
    path: &Path,
    directories: &[PathBuf],
    perf_maps: &[PathBuf],
    output: &Path,
    embed_source: bool,
) -> Result<()> {
    let owner = Owner::of_command()?;
    let files = DebugFiles::new(
        super::debug_options::of_command(directories, &owner)?,
        owner.clone(),
    );
    with_recording(path, |recording| {
        ensure_distinct(path, output)?;
        let reserved = ReservedFile::open(Some(output), "", &owner)?;
        let mut improved = 0;
        for map in perf_maps {
            let named = name_from_map(recording, map);
            improved += named.with_context(|| format!("cannot use {}", map.display()))?;
        }
        let mut by_module = BTreeMap::<_, Vec<_>>::new();
        for (id, frame) in recording.frames() {
            if recording.symbol(id).as_deref().map_or(Detail::None, detail) < Detail::Lines {
                by_module
                    .entry(frame.module)
                    .or_default()
                    .push((id, frame.offset));
            }
        }
        for (module, frames) in by_module {
            if let Some(module) = recording
                .module(module)
                .filter(|it| it.kind == ModuleKind::Elf)
            {
                improved += improve(recording, &module, &frames, &files);
            }
        }
        if embed_source {
            recording.embed_source();
        } else if recording.has_listings() {
            say("the copy leaves out source text and machine code; --embed-source keeps them");
        }
        let name = output.display();
        (recording.save_to(reserved.commit()?.0))
            .with_context(|| format!("cannot write {name}"))?;
        say(&format!(
            "wrote {name}; frames that gained names or lines: {improved}"
        ));
        Ok(())
    })
}

#[derive(PartialEq, PartialOrd)]
enum Detail {
    None,
    Name,
    Lines,
}

fn detail(symbol: &Symbol) -> Detail {
    match symbol.frames.first() {
        None => Detail::None,
        Some(frame) if frame.file.is_empty() => Detail::Name,
        Some(_) => Detail::Lines,
    }
}

/// Returns how many frames gained a name or lines, and says why any still have no name.
fn improve(
    recording: &Recording,
    module: &Module,
    frames: &[(FrameId, u64)],
    files: &Arc<DebugFiles>,
) -> usize {
    let search = files.search(&module.path, None, Arc::default());
    let mut problems = Vec::new();
    let image =
        (!module.build_id.is_empty()).then(|| search.module(&module.build_id, &mut problems));
    let mut symbols = image
        .flatten()
        .map(|it| Symbols::with_search(&Arc::new(it), search));
    let (mut improved, mut unnamed) = (0, 0);
    for &(id, offset) in frames {
        let found = symbols
            .as_mut()
            .and_then(|it| it.resolve(ModuleOffset(offset)))
            .map(to_symbol);
        let before = recording.symbol(id).as_deref().map_or(Detail::None, detail);
        match found.filter(|it| detail(it) > before) {
            Some(symbol) => {
                recording.set_symbol(id, symbol);
                improved += 1;
            }
            None => unnamed += usize::from(before == Detail::None),
        }
    }
    problems.extend(symbols.iter_mut().flat_map(|it| it.problems().to_vec()));
    if unnamed > 0 {
        problems.push(match &module.build_id[..] {
            [] => {
                "some frames stay unnamed: without a build id, no file can be matched to it".into()
            }
            id => format!(
                "some frames stay unnamed; they need the debug file of build id {}",
                hex(id)
            ),
        });
    }
    for problem in problems {
        say(&format!("{}: {problem}", module.path));
    }
    improved
}
