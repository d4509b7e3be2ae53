//! Batches of frames to symbolize, and the conversion of the results.

use tracyd_recording::{FrameId, SourceFrame, Symbol};
use tracyd_symbolize::Resolved;

/// Frames of one module, each with its offset.
pub type FrameBatch = Vec<(FrameId, u64)>;

/// Puts the symbolizer's answer in the recording's terms.
pub fn to_symbol(resolved: Resolved) -> Symbol {
    let frames = resolved.frames.into_iter().map(|frame| SourceFrame {
        function: frame.function.into(),
        file: frame.file.unwrap_or_default().into(),
        line: frame.line.unwrap_or(0),
    });
    Symbol {
        function_start: resolved.function_start.0,
        function_size: resolved.function_size,
        frames: frames.collect(),
    }
}
