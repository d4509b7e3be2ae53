//! What a recording holds, where no command tells.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use tracyd_recording::{Event, Next, Recording, Time};

/// The time of the last sample whose frames all have their symbols, if there is one.
pub fn last_named_sample(path: &Path) -> Option<Time> {
    let recording = Recording::open(File::open(path).ok()?).ok()?;
    let is_named = |stack| {
        let frames = recording.stack(stack).unwrap().frames;
        !frames.is_empty() && frames.iter().all(|&it| recording.symbol(it).is_some())
    };
    let (mut cursor, mut last) = (recording.cursor(), None);
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        for event in &batch.events {
            if let Event::Sample { time, stack, .. } = *event
                && is_named(stack)
            {
                last = Some(time);
            }
        }
    }
    last
}
