//! Gives a replay its symbol view, from the binaries and sources that are on this machine.
//!
//! A recording may name any file. So code comes only from a binary with the recorded build id, and
//! a source is read only if the debug information of such a binary names it, or if it is a script
//! that every user may read.

use std::cmp::Reverse;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use foldhash::{HashMap, HashSet};
use tracyd_recording::{FrameId, ModuleId, ModuleKind, Recording};
use tracyd_symbolize::{ModuleOffset, Symbols};

use super::batch::to_symbol;
use super::debug_files::DebugFiles;
use super::function::{Function, innermost_of_program, may_name};
use super::shared_symbols::SharedSymbols;
use crate::files::vdso::own_vdso;
use crate::input::mapped_code::VDSO;
use crate::scripts::sources::is_older;

const SCRIPT_ENDINGS: [&str; 2] = [".py", ".lua"];

/// Adds the missing listings to a replayed recording, and reads its source files.
pub struct Restorer {
    recording: Recording,
    files: Arc<DebugFiles>,
    /// The paths that may be read, each with the binary that names it. A script has none.
    sources: Mutex<HashMap<Arc<str>, Option<Metadata>>>,
}

/// What the recording has in one module.
#[derive(Default)]
struct Wanted {
    /// The functions that lack a listing, each with a frame and the number of stacks that end in
    /// it.
    functions: HashMap<Function, (FrameId, usize)>,
    /// For each source file, an offset that is said to lie in it.
    files: HashMap<Arc<str>, u64>,
}

impl Restorer {
    pub fn new(recording: Recording, files: Arc<DebugFiles>) -> Arc<Self> {
        Arc::new(Self {
            recording,
            files,
            sources: Mutex::default(),
        })
    }

    /// Adds the listings that the recording lacks. Returns the paths of the binaries that this needs
    /// and cannot find, the most used first.
    pub fn run(&self) -> Vec<Arc<str>> {
        let mut modules = Vec::from_iter(self.wanted());
        let stacks = |wanted: &Wanted| wanted.functions.values().map(|it| it.1).sum::<usize>();
        modules.sort_by_cached_key(|(id, wanted)| (Reverse(stacks(wanted)), *id));
        let (mut missing, has_own) = (Vec::new(), self.recording.has_listings());
        for (id, wanted) in modules {
            let Some(module) = self.recording.module(id) else {
                continue;
            };
            if module.kind == ModuleKind::Script
                && SCRIPT_ENDINGS.iter().any(|it| module.path.ends_with(it))
            {
                self.sources
                    .lock()
                    .unwrap()
                    .entry(module.path.clone())
                    .or_default();
            }
            if module.kind != ModuleKind::Elf {
                continue;
            }
            match open(&module.path, &module.build_id, &self.files) {
                Some(symbols) => self.restore(&SharedSymbols::new(symbols), wanted),
                None if has_own || wanted.functions.is_empty() => {}
                None if module.path.starts_with(tracyd_sys::preload::MAPPED_AS) => {}
                None => missing.push(module.path),
            }
        }
        let mut seen = HashSet::default();
        missing.retain(|path| seen.insert(path.clone()));
        missing
    }

    /// Returns the text and the metadata of a source file, unless it is newer than its binary, or a
    /// script is newer than the recorded processes.
    pub fn read_source(&self, path: &str) -> Option<(Vec<u8>, Metadata)> {
        let binary = self.sources.lock().unwrap().get(path)?.clone();
        if let Some(binary) = binary {
            return read_source_of(&binary, path, &self.files);
        }
        let (text, source) = self.files.owner().read_source(None, Path::new(path)).ok()?;
        let is_current = is_older(&source, &self.recording, self.recording.info().origin);
        (is_current && may_name(None, &source)).then_some((text, source))
    }

    /// Finds what each module lacks. It counts the dictionary's stacks, since counting samples
    /// would read the whole file.
    fn wanted(&self) -> HashMap<ModuleId, Wanted> {
        let (recording, mut modules) = (&self.recording, HashMap::<_, Wanted>::default());
        let mut leaves = HashMap::<_, usize>::default();
        let stacks = recording.stacks().into_iter();
        for leaf in stacks.filter_map(|stack| innermost_of_program(recording, stack)) {
            *leaves.entry(leaf).or_default() += 1;
        }
        for (id, frame) in recording.frames() {
            let Some(symbol) = recording.symbol(id) else {
                continue;
            };
            for source in symbol.frames.iter().filter(|it| !it.file.is_empty()) {
                let wanted = modules.entry(frame.module).or_default();
                wanted.files.insert(source.file.clone(), frame.offset);
            }
            let (module, start, size) = (frame.module, symbol.function_start, symbol.function_size);
            if let Some(stacks) = leaves.get(&id)
                && size > 0
                && !symbol.frames.is_empty()
                && recording.listing(module, start).is_none()
            {
                let functions = &mut modules.entry(module).or_default().functions;
                let function = Function {
                    module,
                    start,
                    size,
                };
                functions.entry(function).or_insert((id, 0)).1 += stacks;
            }
        }
        modules
    }

    fn restore(&self, symbols: &SharedSymbols, wanted: Wanted) {
        let mut paths = HashSet::default();
        let mut functions = Vec::from_iter(wanted.functions);
        functions.sort_by_key(|&(_, (_, stacks))| Reverse(stacks));
        for (function, (frame, _)) in functions {
            if let Ok((listing, files)) = function.read(symbols, &self.recording, || false) {
                self.recording.add_listing(frame, listing, Vec::new());
                paths.extend(files);
            }
        }
        let mut symbols = symbols.lock();
        for offset in wanted.files.into_values() {
            let symbol = symbols
                .resolve(ModuleOffset(offset))
                .map(to_symbol)
                .unwrap_or_default();
            paths.extend(symbol.frames.into_iter().map(|it| it.file));
        }
        if let Some(binary) = symbols.file_metadata() {
            let named = paths.into_iter().map(|path| (path, Some(binary.clone())));
            self.sources.lock().unwrap().extend(named);
        }
    }
}

/// Returns the text of a source file of the binary at `module`, which must have this build id. With
/// an `offset`, the binary's debug information must also name the file there. Only a session's own
/// frames may go without that check, which can take seconds.
pub fn read_source_file(
    files: &Arc<DebugFiles>,
    (module, build_id): (&str, &[u8]),
    path: &str,
    offset: Option<u64>,
) -> Option<Vec<u8>> {
    let mut symbols = open(module, build_id, files)?;
    let (text, _) = read_source_of(&symbols.file_metadata()?, path, files)?;
    if let Some(offset) = offset {
        let frames = symbols.resolve(ModuleOffset(offset))?.frames;
        frames.iter().find(|it| it.file.as_deref() == Some(path))?;
    }
    Some(text)
}

fn open(path: &str, build_id: &[u8], files: &Arc<DebugFiles>) -> Option<Symbols> {
    let search = files.search(path, None, Arc::default());
    let image = match (path, build_id) {
        (_, []) => None,
        (VDSO, id) => own_vdso().ok().filter(|it| it.build_id() == Some(id)),
        (_, id) => search.program(id),
    };
    Some(Symbols::with_search(&Arc::new(image?), search))
}

fn read_source_of(
    binary: &Metadata,
    path: &str,
    files: &DebugFiles,
) -> Option<(Vec<u8>, Metadata)> {
    let (text, source) = files.owner().read_source(None, Path::new(path)).ok()?;
    let is_current = source.modified().ok()? <= binary.modified().ok()?;
    (is_current && may_name(Some(binary.uid()), &source)).then_some((text, source))
}
