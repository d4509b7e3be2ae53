//! The text that stands for frames, threads and places.

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tracyd_common::launchers::is_launcher;
use tracyd_recording::{
    Frame, FrameId, LocationId, ModuleKind, Recording, SourceFrame, StackEnd, Symbol, ThreadId,
};

/// This stands for time of which nothing more is known, and for a name that a damaged file has
/// lost.
pub(crate) const UNKNOWN: &str = "[unknown]";
/// This stands for the functions of a stack or a frame that are past a limit.
pub(crate) const TRUNCATED: &str = "[truncated]";
/// Bounds the functions that are shown for one frame: the real one and those inlined into it.
/// `[truncated]` stands for the innermost of more.
const MAX_INLINED: usize = 255;

/// One function of a stack, with its file and line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FrameLine {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
}

impl FrameLine {
    pub(crate) fn bare(function: Arc<str>) -> Self {
        Self {
            function,
            file: Arc::default(),
            line: 0,
        }
    }
}

/// What stands for the program's frames in a stack that has none.
pub(crate) fn root_name(end: StackEnd) -> Option<&'static str> {
    match end {
        StackEnd::NoUserContext => Some("[no user context]"),
        StackEnd::Unknown => Some(UNKNOWN),
        _ => None,
    }
}

/// Returns a frame's functions, innermost first. There is always at least one.
pub(crate) fn frame_lines(recording: &Recording, frame: FrameId) -> Vec<FrameLine> {
    let named = |name: &Arc<str>| match name.is_empty() {
        true => address_of(recording, frame),
        false => name.clone(),
    };
    let line = |source: &SourceFrame| FrameLine {
        function: named(&source.function),
        file: source.file.clone(),
        line: source.line,
    };
    match recording.symbol(frame) {
        Some(symbol) if !symbol.frames.is_empty() => {
            let outermost = &symbol.frames[symbol.frames.len().saturating_sub(MAX_INLINED)..];
            let mut lines: Vec<_> = outermost.iter().map(line).collect();
            if symbol.frames.len() > MAX_INLINED {
                lines[0] = FrameLine::bare(TRUNCATED.into());
            }
            lines
        }
        symbol => {
            let name = recording
                .frame(frame)
                .map(|it| unnamed_function(recording, it, symbol.as_deref()));
            vec![FrameLine::bare(name.unwrap_or_else(|| UNKNOWN.into()))]
        }
    }
}

/// Names code that has no name by the start of its function, or of its mapping if it is generated.
pub fn unnamed_function(recording: &Recording, frame: Frame, symbol: Option<&Symbol>) -> Arc<str> {
    let Some(module) = recording.module(frame.module) else {
        return UNKNOWN.into();
    };
    let name = file_name(&module.path);
    match symbol.filter(|it| it.function_size > 0) {
        Some(symbol) => format!("{name}+{:#x}", symbol.function_start).into(),
        None if matches!(module.kind, ModuleKind::Generated { .. }) => name.into(),
        None => format!("{name}+{:#x}", frame.offset).into(),
    }
}

/// A frame's own module and offset.
pub(crate) fn address_of(recording: &Recording, id: FrameId) -> Arc<str> {
    let Some(frame) = recording.frame(id) else {
        return UNKNOWN.into();
    };
    format!(
        "{}+{:#x}",
        file_name(&module_path(recording, id)),
        frame.offset
    )
    .into()
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The name of the session's program. If that only executed another one, it is the other's name.
pub(crate) fn session_name(recording: &Recording) -> String {
    let info = recording.info();
    let first = is_launcher(&info.name)
        .then(|| recording.first_process())
        .flatten();
    first.map_or_else(|| info.name.clone(), |it| it.name.to_string())
}

pub(crate) fn module_path(recording: &Recording, frame: FrameId) -> Arc<str> {
    let module = (recording.frame(frame)).and_then(|frame| recording.module(frame.module));
    module.map_or_else(|| UNKNOWN.into(), |module| module.path)
}

pub(crate) fn thread_name(recording: &Recording, thread: ThreadId) -> Arc<str> {
    match recording.thread(thread) {
        Some(thread) if thread.name.is_empty() => thread.tid.to_string().into(),
        Some(thread) => thread.name,
        None => UNKNOWN.into(),
    }
}

/// Whether a Tracy client started the thread for its own work.
pub(crate) fn is_tracy_thread(name: &str) -> bool {
    name.starts_with("Tracy ")
}

pub(crate) fn zone_name(recording: &Recording, location: LocationId) -> Arc<str> {
    match recording.location(location) {
        Some(location) => location.zone_name().clone(),
        None => UNKNOWN.into(),
    }
}

/// Gives each distinct name a number, from 0 up, so that names compare and index cheaply.
#[derive(Default)]
pub(crate) struct NameTable {
    pub texts: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, usize>,
    of_frames: HashMap<FrameId, Rc<[usize]>>,
}

impl NameTable {
    pub fn find(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }

    pub fn number(&mut self, name: Arc<str>) -> usize {
        *self.numbers.entry(name).or_insert_with_key(|name| {
            self.texts.push(name.clone());
            self.texts.len() - 1
        })
    }

    /// Its functions, innermost first.
    pub fn of_frame(&mut self, recording: &Recording, frame: FrameId) -> Rc<[usize]> {
        if let Some(numbers) = self.of_frames.get(&frame) {
            return numbers.clone();
        }
        let lines = frame_lines(recording, frame).into_iter();
        let numbers: Rc<[usize]> = lines.map(|line| self.number(line.function)).collect();
        self.of_frames.insert(frame, numbers.clone());
        numbers
    }

    /// Gives a frame's functions other names than their own.
    pub fn rename_frame(&mut self, frame: FrameId, names: impl Iterator<Item = Arc<str>>) {
        let numbers = names.map(|name| self.number(name)).collect();
        self.of_frames.insert(frame, numbers);
    }
}
