//! Zones, as slices on their threads and fibers.

use foldhash::{HashMap, HashSet};
use tracyd_recording::{Event, LaneId, LocationId, ThreadId, Time};

use super::trace::{Kind, NAME_IID, SOURCE_LOCATION_IID, Trace, annotated, named};
use crate::export::protobuf::message;
use crate::names::zone_name;

// Of `InternedData`.
const EVENT_NAMES: u32 = 2;
const SOURCE_LOCATIONS: u32 = 4;

/// A zone's further texts and values are replaced by an ellipsis.
const MAX_TEXT_BYTES: usize = 64 << 10;

struct Open {
    time: Time,
    location: LocationId,
    /// One that it got as it ran, and that is not yet written.
    name: Option<String>,
    text: String,
}

/// A begin is written only when its zone, or one within it, has ended and passed the filter.
#[derive(Default)]
struct Nest {
    open: Vec<Open>,
    /// How many of the outermost have their begins written.
    begun: usize,
}

#[derive(Default)]
pub struct Zones {
    nests: HashMap<(LaneId, ThreadId), Nest>,
    interned: HashSet<LocationId>,
}

impl Zones {
    pub fn add(&mut self, trace: &mut Trace, lane: LaneId, event: &Event) {
        match *event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                ..
            } => (self.nests.entry((lane, thread)).or_default().open).push(Open {
                time,
                location,
                name: None,
                text: String::new(),
            }),
            Event::ZoneName { thread, name } => {
                if let Some(zone) = self.innermost(lane, thread) {
                    zone.name = Some(name.into());
                }
            }
            Event::ZoneText { thread, text } => self.append(lane, thread, text),
            Event::ZoneValue { thread, value } => self.append(lane, thread, &value.to_string()),
            Event::ZoneEnd { time, thread } => self.end(trace, lane, thread, time),
            _ => {}
        }
    }

    fn innermost(&mut self, lane: LaneId, thread: ThreadId) -> Option<&mut Open> {
        self.nests.get_mut(&(lane, thread))?.open.last_mut()
    }

    fn append(&mut self, lane: LaneId, thread: ThreadId, more: &str) {
        let Some(Open { text, .. }) = self.innermost(lane, thread) else {
            return;
        };
        if text.len() < MAX_TEXT_BYTES {
            text.extend([if text.is_empty() { "" } else { ", " }, more]);
        } else if !text.ends_with('…') {
            text.push('…');
        }
    }

    fn end(&mut self, trace: &mut Trace, lane: LaneId, thread: ThreadId, time: Time) {
        let Some(Nest { open, begun }) = self.nests.get_mut(&(lane, thread)) else {
            return;
        };
        let Some(start) = open.last().map(|zone| zone.time) else {
            return;
        };
        let end = time.max(start.saturating_add(1));
        if *begun < open.len() && trace.scope.overlap(thread, start, end) == 0 {
            open.pop();
            return;
        }
        let track = trace.thread_track(thread);
        for zone in &mut open[*begun..] {
            let id = u64::from(zone.location.0) + 1;
            if self.interned.insert(zone.location) {
                intern(trace, zone.location, id);
            }
            let name = zone.name.take();
            let begin = name.map_or_else(|| message().number(NAME_IID, id), |it| named(&it));
            let begin = begin.number(SOURCE_LOCATION_IID, id);
            trace.event(track, Kind::Begin, zone.time, begin);
        }
        let mut details = message();
        if let Some(Open { name, text, .. }) = open.pop() {
            if let Some(name) = name {
                details = annotated(details, "name", &name);
            }
            if !text.is_empty() {
                details = annotated(details, "text", &text);
            }
        }
        *begun = open.len();
        trace.event(track, Kind::End, time.max(start), details);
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
