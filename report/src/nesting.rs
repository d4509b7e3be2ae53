//! Pairs the begins and ends of zones, and names them.

use std::mem;

use foldhash::HashMap;
use tracyd_recording::{Event, LaneId, Origin, Recording, ThreadId, Time};

use crate::names::FrameNames;

/// Past this many names, a zone that is renamed as it runs goes by its place in the source.
pub(crate) const MAX_NAMES: usize = 16_384;

#[derive(Clone, Copy)]
pub(crate) struct ClosedZone {
    /// A number in [`Nesting::names`].
    pub name: usize,
    /// Or the fiber.
    pub thread: ThreadId,
    pub start: Time,
    pub end: Time,
    /// The part outside the zones within it.
    pub self_ns: u64,
    pub has_begin: bool,
    pub has_end: bool,
}

struct Open {
    name: usize,
    time: Time,
    inner_ns: u64,
    is_recorded: bool,
}

impl Open {
    #[inline(always)]
    fn close(
        open: &mut Vec<Self>,
        thread: ThreadId,
        time: Time,
        has_end: bool,
    ) -> Option<ClosedZone> {
        let zone = open.pop()?;
        let length = time.saturating_sub(zone.time);
        if let Some(outer) = open.last_mut() {
            outer.inner_ns = outer.inner_ns.saturating_add(length);
        }
        Some(ClosedZone {
            name: zone.name,
            thread,
            start: zone.time,
            end: zone.time + length,
            self_ns: length.saturating_sub(zone.inner_ns),
            has_begin: zone.is_recorded,
            has_end,
        })
    }
}

#[derive(Default)]
pub(crate) struct Nesting {
    pub names: FrameNames,
    /// Renames that found no room.
    pub unheeded: u64,
    open: HashMap<(LaneId, ThreadId), Vec<Open>>,
    /// That of the last event, taken out of `open` since events come in runs of one thread.
    current: Vec<Open>,
    current_key: Option<(LaneId, ThreadId)>,
}

impl Nesting {
    #[inline(always)]
    fn open_on(&mut self, key: (LaneId, ThreadId)) -> &mut Vec<Open> {
        if self.current_key != Some(key) {
            self.switch_to(Some(key));
        }
        &mut self.current
    }

    fn switch_to(&mut self, key: Option<(LaneId, ThreadId)>) {
        let next = key.and_then(|key| self.open.remove(&key));
        let open = mem::replace(&mut self.current, next.unwrap_or_default());
        if let Some(previous) = mem::replace(&mut self.current_key, key)
            && !open.is_empty()
        {
            self.open.insert(previous, open);
        }
    }

    #[inline]
    pub fn add(
        &mut self,
        recording: &Recording,
        lane: LaneId,
        origin: Origin,
        event: &Event,
    ) -> Option<ClosedZone> {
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
                    inner_ns: 0,
                    is_recorded,
                });
            }
            Event::ZoneName { thread, name } => {
                let has_room = self.names.texts.len() < MAX_NAMES;
                let known = self.names.find(name);
                let name = known.or_else(|| has_room.then(|| self.names.number(name.into())));
                self.unheeded += u64::from(name.is_none());
                self.open_on((lane, thread)).last_mut()?.name = name?;
            }
            Event::ZoneEnd { time, thread } => {
                return Open::close(self.open_on((lane, thread)), thread, time, is_recorded);
            }
            _ => {}
        }
        None
    }

    /// Ends the zones that are still open, as in a live recording.
    pub fn close_all(&mut self, time: Time) -> Vec<ClosedZone> {
        self.switch_to(None);
        let mut closed = Vec::new();
        for ((_, thread), mut open) in self.open.drain() {
            closed.extend(std::iter::from_fn(|| {
                Open::close(&mut open, thread, time, false)
            }));
        }
        closed
    }
}
