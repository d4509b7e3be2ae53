//! Where a viewer's timeline starts. That is fixed by the welcome, and nothing can be shown before.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use foldhash::HashSet;
use tracyd_recording::{Event, Next, Recording, Source, Time};

use super::output::{MAX_SPAN_NS, Ticks};

const SECOND: u64 = 1_000_000_000;
/// A program younger than this is shown from its start, whether or not it has events there.
const YOUNG_PROGRAM_NS: u64 = 5 * SECOND;
/// How long after a session's start its programs' clients have sent their oldest events.
const CLIENT_ARRIVAL_NS: u64 = SECOND;
/// A client's threads take turns, so a later batch may hold earlier events.
const DISORDER_NS: u64 = SECOND;
/// A new viewer gets at most this much history, which leaves it three of its 39 hours for live
/// events.
const MAX_HISTORY_NS: u64 = 36 * 3600 * SECOND;
/// The range in which a timeline may start. The viewer takes a time of 0 for none, and its times
/// are signed.
const TIMES: (Time, Time) = (1, 1 << 62);

/// Whether it is known by `now` if any of so many clients has kept events from before the session.
pub fn may_welcome(recording: &Recording, clients: usize, now: Time) -> bool {
    let start = recording.info().start;
    if clients == 0
        || is_young(recording)
        || recording.is_finished()
        || now.saturating_sub(start) >= CLIENT_ARRIVAL_NS
    {
        return true;
    }
    let mut heard = first_events(recording);
    heard.retain(|(source, _)| matches!(source, Source::Client { .. }));
    heard.len() >= clients || heard.iter().any(|&(_, time)| time < start)
}

pub fn first_time(recording: &Recording) -> Time {
    let info = recording.info();
    let oldest = first_events(recording).into_iter().map(|it| it.1).min();
    let oldest = oldest.unwrap_or(info.start);
    let first = match oldest.saturating_sub(DISORDER_NS) {
        kept if kept > info.start && has_lost_history(recording) => kept,
        _ if oldest < info.start || is_young(recording) => info.origin.min(info.start),
        _ => info.start,
    };
    first
        .max(recording.end_time().saturating_sub(MAX_HISTORY_NS))
        .clamp(TIMES.0, TIMES.1)
}

/// The end of the program's start-up, which is where the viewer begins its first frame.
///
/// The viewer takes this for the time of its latest event until one arrives, and asserts that it is
/// not `first`. Without frames it opens on the time up to here, which is all of a recording that is
/// known to have none.
pub fn first_frame_time(recording: &Recording, first: Ticks) -> Ticks {
    let has_no_frames = recording.is_finished() && recording.totals().frames == 0;
    let length = recording.end_time().saturating_sub(first as Time);
    first + (length * u64::from(has_no_frames)).clamp(1, MAX_SPAN_NS) as Ticks
}

fn is_young(recording: &Recording) -> bool {
    recording
        .info()
        .start
        .saturating_sub(recording.info().origin)
        <= YOUNG_PROGRAM_NS
}

/// Whether the kernel's lane starts with a gap. While it does not, the session is shown whole.
fn has_lost_history(recording: &Recording) -> bool {
    let mut cursor = recording.cursor().only(|source| source == Source::Kernel);
    matches!(cursor.next(Duration::ZERO), Next::Batch(batch) if batch.is_synthetic())
}

/// The earliest time among the first events that are kept, for each source that has any.
fn first_events(recording: &Recording) -> Vec<(Source, Time)> {
    let key = |source: Source| (std::mem::discriminant(&source), source.process());
    let seen = Arc::new(Mutex::new(HashSet::default()));
    let wanted = seen.clone();
    let mut cursor = recording.cursor().only(move |source| {
        source != Source::Daemon
            && !wanted
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .contains(&key(source))
    });
    let mut first = Vec::new();
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        let times = batch.events.iter().filter_map(Event::time);
        if let Some(time) = times.min().filter(|_| !batch.is_synthetic()) {
            first.push((batch.source, time));
            seen.lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(key(batch.source));
        }
    }
    first
}
