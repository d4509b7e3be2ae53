//! Batches of frames to symbolize, and the conversion of the results.

use std::ops::Range;

use tracyd_recording::{Definition, FrameId, SourceFrame, Symbol};
use tracyd_symbolize::Resolved;

/// Frames of one module, each with its offset.
pub type FrameBatch = Vec<(FrameId, u64)>;

fn definitions(resolved: &Resolved) -> Vec<Option<Definition>> {
    let mut definitions = Vec::from_iter(resolved.frames.iter().map(|frame| {
        frame.definition.as_ref().map(|it| Definition {
            file: it.file.as_str().into(),
            line: it.line,
            number: it.number,
        })
    }));
    while definitions.pop_if(|it| it.is_none()).is_some() {}
    definitions
}

/// Puts the symbolizer's answer in the recording's terms.
pub fn to_symbol(resolved: Resolved) -> Symbol {
    let definitions = definitions(&resolved);
    Symbol {
        definitions,
        function_start: resolved.function_start.0,
        function_size: resolved.function_size,
        frames: resolved.frames.into_iter().map(to_frame).collect(),
    }
}

/// The symbol of a frame that has no name. Readers group such frames by `extent`, which is their
/// function or their mapping.
pub fn unnamed(extent: Option<Range<u64>>) -> Symbol {
    let extent = extent.unwrap_or_default();
    Symbol {
        function_start: extent.start,
        function_size: extent.end.saturating_sub(extent.start),
        ..Symbol::default()
    }
}

pub fn to_frame(frame: tracyd_symbolize::SourceFrame) -> SourceFrame {
    SourceFrame {
        function: frame.function.into(),
        file: frame.file.unwrap_or_default().into(),
        line: frame.line.unwrap_or(0),
    }
}
