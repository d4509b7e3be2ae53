//! Zones come by the million, in runs of one thread. Within a run, an event takes one byte of the
//! field column: the thread is that of the zone before, and the tag holds a small location.

use crate::codec::{Decoder, Encoder, Field};
use crate::{Event, LocationId, ThreadId, Time};

const END: u8 = 62;
/// The location follows.
const BEGIN: u8 = 63;
/// This and each higher tag stands for one location, from 0 on.
const FIRST_BEGIN_AT: u8 = 64;

/// The begin of a zone without a stack, or the end of any zone.
#[derive(Clone, Copy, Debug)]
pub struct CompactZoneEvent {
    pub time: Time,
    /// This is `None` for an end.
    pub location: Option<LocationId>,
}

impl CompactZoneEvent {
    #[inline(always)]
    pub(crate) fn on(self, thread: ThreadId) -> Event<'static> {
        let time = self.time;
        match self.location {
            Some(location) => Event::ZoneBegin {
                time,
                thread,
                location,
                stack: None,
            },
            None => Event::ZoneEnd { time, thread },
        }
    }
}

impl Decoder<'_> {
    pub fn is_at_compact_zone(&self) -> bool {
        self.rest().first() >= Some(&END)
    }

    /// Returns the next event if it has a short form, and a decoder of what follows it.
    #[inline(always)]
    pub fn split_compact_zone(mut self) -> Option<(CompactZoneEvent, Self)> {
        let location = match self.tag()? {
            END => None,
            tag @ FIRST_BEGIN_AT.. => Some(LocationId((tag - FIRST_BEGIN_AT).into())),
            BEGIN => Some(self.take()?),
            _ => return None,
        };
        let time = self.time()?;
        Some((CompactZoneEvent { time, location }, self))
    }
}

impl Encoder {
    /// Writes a begin or an end that belongs to `zone_thread`.
    #[inline(always)]
    pub fn put_compact_zone(&mut self, compact: CompactZoneEvent) {
        self.time(compact.time);
        let Some(location) = compact.location else {
            return self.columns.fields.push(END);
        };
        if location.0 <= u32::from(u8::MAX - FIRST_BEGIN_AT) {
            self.columns.fields.push(FIRST_BEGIN_AT + location.0 as u8);
            self.note_key(location.into());
        } else {
            self.columns.fields.push(BEGIN);
            location.put(self);
        }
    }
}
