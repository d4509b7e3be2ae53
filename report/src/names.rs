//! The text that stands for frames, threads and places.

use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{FrameId, LocationId, Recording, SourceFrame, StackEnd, ThreadId};

/// This stands for time of which nothing more is known, and for a name that a damaged file has
/// lost.
pub(crate) const UNKNOWN: &str = "[unknown]";
/// This stands for the functions of a stack or a frame that are past a limit.
pub(crate) const TRUNCATED: &str = "[truncated]";
/// Bounds the functions that are shown for one frame: the real one and those inlined into it.
/// `[truncated]` stands for the innermost of more.
const MAX_INLINED: usize = 255;

/// One function of a stack, with its file and line.
#[derive(Clone, Debug, PartialEq, Serialize)]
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
        true => address_name(recording, frame),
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
        _ => vec![FrameLine::bare(address_name(recording, frame))],
    }
}

fn address_name(recording: &Recording, id: FrameId) -> Arc<str> {
    let Some(frame) = recording.frame(id) else {
        return UNKNOWN.into();
    };
    let path = module_path(recording, id);
    let file_name = path.rsplit('/').next().unwrap_or(&path);
    format!("{file_name}+{:#x}", frame.offset).into()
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
    of_zones: HashMap<LocationId, usize>,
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

    #[inline]
    pub fn of_zone(&mut self, recording: &Recording, location: LocationId) -> usize {
        if let Some(&number) = self.of_zones.get(&location) {
            return number;
        }
        let number = self.number(zone_name(recording, location));
        self.of_zones.insert(location, number);
        number
    }
}
