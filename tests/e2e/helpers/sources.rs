//! Reads the functions, files and lines of a recording's frames.

use std::fs::File;
use std::path::Path;

use tracyd_recording::{Recording, SourceFrame};

/// Returns the source of each frame whose function has `name` in its name.
pub fn frames_of(recording: &Path, name: &str) -> Vec<SourceFrame> {
    let recording = Recording::open(File::open(recording).unwrap()).unwrap();
    let symbols = (recording.frames().into_iter()).filter_map(|(id, _)| recording.symbol(id));
    let frames = symbols.flat_map(|it| it.frames.clone());
    frames.filter(|it| it.function.contains(name)).collect()
}
