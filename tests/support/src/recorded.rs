//! What a recording holds, where no command tells.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use tracyd_recording::{Event, FrameId, Next, Recording, Time};

/// The time of the last sample that has `function` by name, if the file opens and there is one.
pub fn last_sample_in(path: &Path, function: &str) -> Option<Time> {
    let recording = Recording::open(File::open(path).ok()?).ok()?;
    let is_it = |&frame: &FrameId| {
        let symbol = recording.symbol(frame);
        symbol.is_some_and(|symbol| symbol.frames.iter().any(|it| &*it.function == function))
    };
    let (mut cursor, mut last) = (recording.cursor(), None);
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        for event in &batch.events {
            if let Event::Sample { time, stack, .. } = *event
                && (recording.stack(stack)).is_some_and(|stack| stack.frames.iter().any(is_it))
            {
                last = Some(time);
            }
        }
    }
    last
}
