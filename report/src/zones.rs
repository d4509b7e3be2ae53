//! Zones by name.

use std::cmp::Reverse;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Event, LaneId, Origin, Recording, ThreadId, Time};

use crate::add;
use crate::names::Names;

/// Past this many names, a zone that is renamed as it runs goes by its place in the source.
const MAX_NAMES: usize = 16_384;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Zone {
    pub name: Arc<str>,
    /// Of zones whose begin is in the recording.
    pub count: u64,
    pub total_ns: u64,
    /// How often a zone's begin or end is missing. `total_ns` has the part that is known.
    pub partial: u64,
}

struct Open {
    name: usize,
    time: Time,
    is_recorded: bool,
}

#[derive(Default)]
pub(crate) struct Zones {
    names: Names,
    totals: Vec<Zone>,
    open: HashMap<(LaneId, ThreadId), Vec<Open>>,
    /// That of the last event, taken out of `open` since events come in runs of one thread.
    current: Vec<Open>,
    current_key: Option<(LaneId, ThreadId)>,
}

impl Zones {
    #[inline(always)]
    fn open_on(&mut self, key: (LaneId, ThreadId)) -> &mut Vec<Open> {
        if self.current_key != Some(key) {
            self.switch_to(key);
        }
        &mut self.current
    }

    fn switch_to(&mut self, key: (LaneId, ThreadId)) {
        let open = mem::replace(
            &mut self.current,
            self.open.remove(&key).unwrap_or_default(),
        );
        if let Some(previous) = self.current_key.replace(key)
            && !open.is_empty()
        {
            self.open.insert(previous, open);
        }
    }

    #[inline]
    pub fn add(&mut self, recording: &Recording, lane: LaneId, origin: Origin, event: &Event) {
        let is_recorded = origin == Origin::Recorded;
        match *event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                ..
            } => {
                let name = self.names.of_zone(recording, location);
                self.open_on((lane, thread)).push(Open {
                    name,
                    time,
                    is_recorded,
                });
            }
            Event::ZoneName { thread, name } => {
                let has_room = self.names.texts.len() < MAX_NAMES;
                let known = self.names.find(name);
                if let Some(name) =
                    known.or_else(|| has_room.then(|| self.names.number(name.into())))
                    && let Some(zone) = self.open_on((lane, thread)).last_mut()
                {
                    zone.name = name;
                }
            }
            Event::ZoneEnd { time, thread } => {
                if let Some(zone) = self.open_on((lane, thread)).pop() {
                    self.close(&zone, time, is_recorded);
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn close(&mut self, zone: &Open, time: Time, is_recorded: bool) {
        if zone.name >= self.totals.len() {
            self.totals.resize_with(zone.name + 1, Zone::default);
        }
        let total = &mut self.totals[zone.name];
        total.count += u64::from(zone.is_recorded);
        total.partial += u64::from(!(zone.is_recorded && is_recorded));
        add(&mut total.total_ns, time.saturating_sub(zone.time));
    }

    /// Longest first.
    pub fn finish(mut self, end_time: Time) -> Vec<Zone> {
        let open = mem::take(&mut self.open).into_values().flatten();
        for zone in open.chain(mem::take(&mut self.current)) {
            self.close(&zone, end_time, false);
        }
        let named = (self.totals.into_iter()).zip(self.names.texts);
        let mut zones: Vec<_> = named.map(|(zone, name)| Zone { name, ..zone }).collect();
        zones.retain(|zone| zone.count + zone.partial > 0);
        zones.sort_by_key(|zone| Reverse(zone.total_ns));
        zones
    }
}
