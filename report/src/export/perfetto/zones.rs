//! Zones, as slices on their threads and fibers.

use foldhash::HashSet;
use tracyd_recording::{
    Batch, Event, LaneId, LocationId, PairedZone, Recording, ThreadId, ZonePairer,
};

use super::trace::{NAME_IID, SOURCE_LOCATION_IID, Trace, TrackEventType, annotated, named};
use crate::export::protobuf::message;
use crate::names::zone_name;

// These are fields of `InternedData`.
const EVENT_NAMES: u32 = 2;
const SOURCE_LOCATIONS: u32 = 4;

/// Bounds the memory for the texts and values of one open zone. An ellipsis replaces further ones.
const MAX_TEXT_BYTES: usize = 64 << 10;

/// What the export keeps about an open zone.
struct Slice {
    location: LocationId,
    /// A name that the zone got as it ran, and that is not yet written.
    name: Option<String>,
    text: String,
    is_begun: bool,
}

/// Writes zones. A begin is written only when its zone, or one within it, has ended and passed the
/// filter.
pub struct ZoneSlices {
    /// Whether the cursor nests the zones of several lanes, which then pair as if they were of one.
    is_nested: bool,
    pairer: ZonePairer<Slice>,
    interned: HashSet<LocationId>,
}

impl ZoneSlices {
    pub fn new(recording: &Recording) -> Self {
        Self {
            is_nested: recording.has_probes(),
            pairer: ZonePairer::default(),
            interned: HashSet::default(),
        }
    }

    pub fn add(&mut self, trace: &mut Trace, batch: &Batch, event: &Event) {
        let lane = if self.is_nested {
            LaneId(0)
        } else {
            batch.lane
        };
        match *event {
            Event::ZoneName { thread, name } => {
                if let Some(slice) = self.pairer.innermost(lane, thread) {
                    slice.name = Some(name.into());
                }
            }
            Event::ZoneText { thread, text } => self.append(lane, thread, text),
            Event::ZoneValue { thread, value } => self.append(lane, thread, &value.to_string()),
            _ => {
                let new_slice = |location| Slice {
                    location,
                    name: None,
                    text: String::new(),
                    is_begun: false,
                };
                if let Some(zone) = self.pairer.add(lane, batch.origin, event, new_slice) {
                    self.write(trace, zone);
                }
            }
        }
    }

    fn append(&mut self, lane: LaneId, thread: ThreadId, more: &str) {
        let Some(Slice { text, .. }) = self.pairer.innermost(lane, thread) else {
            return;
        };
        if text.len() < MAX_TEXT_BYTES {
            text.extend([if text.is_empty() { "" } else { ", " }, more]);
        } else if !text.ends_with('…') {
            text.push('…');
        }
    }

    fn write(&mut self, trace: &mut Trace, zone: PairedZone<Slice>) {
        let PairedZone {
            data: mut slice,
            lane,
            thread,
            start,
            end,
            ..
        } = zone;
        let least_end = end.max(start.saturating_add(1));
        if !slice.is_begun && trace.scope.overlap(thread, start, least_end) == 0 {
            return;
        }
        let track = trace.thread_track(thread);
        let outer = self.pairer.open_zones(lane, thread);
        let begun = outer.iter().rposition(|zone| zone.data.is_begun);
        let outer = outer[begun.map_or(0, |index| index + 1)..].iter_mut();
        let outer = outer.map(|zone| (zone.start, &mut zone.data));
        for (start, slice) in outer.chain((!slice.is_begun).then_some((start, &mut slice))) {
            let id = u64::from(slice.location.0) + 1;
            if self.interned.insert(slice.location) {
                intern(trace, slice.location, id);
            }
            let name = slice.name.take();
            let begin = name.map_or_else(|| message().number(NAME_IID, id), |it| named(&it));
            trace.event(
                track,
                TrackEventType::Begin,
                start,
                begin.number(SOURCE_LOCATION_IID, id),
            );
            slice.is_begun = true;
        }
        let mut details = message();
        if let Some(name) = slice.name {
            details = annotated(details, "name", &name);
        }
        if !slice.text.is_empty() {
            details = annotated(details, "text", &slice.text);
        }
        trace.event(track, TrackEventType::End, end, details);
    }
}

fn intern(trace: &mut Trace, location: LocationId, id: u64) {
    let name = zone_name(trace.recording, location);
    trace.intern(EVENT_NAMES, id, message().text(2, &name));
    let source = trace.recording.location(location).map(|it| {
        let source = message().text(2, &it.file).text(3, &it.function);
        source.number(4, it.line)
    });
    trace.intern(SOURCE_LOCATIONS, id, source.unwrap_or_default());
}
