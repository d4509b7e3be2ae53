//! The lines of source around a fault. No recording holds them, so the reader supplies the file.

use serde::{Deserialize, Serialize};

use super::{CrashFrame, CrashReport, ModuleReport};

/// This many lines are shown on either side.
const CONTEXT_LINES: u32 = 2;
/// A longer line is cut.
const MAX_LINE: usize = 200;
/// Each file takes a look at the disk, so only the innermost frames are tried.
const MAX_FRAMES: usize = 32;

/// The lines around the line of one frame of the crashed thread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceReport {
    /// The frame's index in the thread's `frames`.
    pub frame: usize,
    pub first_line: u32,
    pub lines: Vec<String>,
}

impl CrashReport {
    /// Adds the lines of the crashed thread's innermost frame whose file `read` gives.
    pub fn add_source(&mut self, read: impl Fn(&CrashFrame, &ModuleReport) -> Option<Vec<u8>>) {
        let crashed = self
            .threads
            .iter()
            .filter(|it| it.crashed && !self.is_routine);
        let frames = crashed.flat_map(|it| it.frames.iter()).take(MAX_FRAMES);
        self.source = frames.enumerate().find_map(|(index, frame)| {
            let module = self.modules.iter().find(|it| it.path == frame.module)?;
            (frame.line > 0 && frame.file.starts_with('/')).then_some(())?;
            let bytes = read(frame, module)?;
            let first_line = frame.line.saturating_sub(CONTEXT_LINES).max(1);
            let text = String::from_utf8_lossy(&bytes);
            let lines = text
                .lines()
                .take(frame.line.saturating_add(CONTEXT_LINES) as usize);
            let lines = lines.skip(first_line as usize - 1);
            let lines =
                Vec::from_iter(lines.map(|it| it[..it.floor_char_boundary(MAX_LINE)].into()));
            (lines.len() > (frame.line - first_line) as usize).then_some(SourceReport {
                frame: index,
                first_line,
                lines,
            })
        });
    }
}
