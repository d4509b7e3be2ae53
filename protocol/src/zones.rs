//! Runs of plain zones, which are most of what a busy client sends.

use std::hint::select_unpredictable;

use crate::wire::{Reader, Width};
use crate::{Kind, Version};

/// The begin or the end of a zone that has a static location and no call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlainZoneEvent {
    pub time: i64,
    /// This is `None` for an end.
    pub location: Option<u64>,
    /// The id of the [`ZoneValidation`](crate::Item::ZoneValidation) directly before it, or 0.
    pub id: u32,
}

/// The plain begins and ends at the front of a frame, up to its first other or malformed item.
///
/// It is small enough for registers, and a copy is a place to come back to.
#[derive(Clone, Copy, Debug)]
pub struct ZoneRun<'a> {
    pub(crate) version: Version,
    pub(crate) time: i64,
    pub(crate) rest: &'a [u8],
}

/// Plain begins and ends as they were sent, to be passed on without encoding them anew.
#[derive(Clone, Copy, Debug)]
pub struct RawZones<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) last_time: i64,
}

impl ZoneRun<'_> {
    /// Passes over the begins and ends with the shortest times. They come in no order that a CPU could
    /// predict, so this does not branch on which one it has.
    #[inline]
    pub(crate) fn skip_short(mut self) -> Self {
        const END_BYTES: usize = 1 + size_of::<u16>();
        const BEGIN_BYTES: usize = END_BYTES + size_of::<u64>();
        let [Some(begin), Some(end)] =
            [Kind::ZoneBegin16, Kind::ZoneEnd16].map(|it| self.version.tag(it))
        else {
            return self;
        };
        while let Some(&[tag, low, high, ..]) = self.rest.first_chunk::<BEGIN_BYTES>()
            && select_unpredictable(tag == begin, end, tag) == end
        {
            self.time = self
                .time
                .wrapping_add(u16::from_le_bytes([low, high]).into());
            self.rest = &self.rest[select_unpredictable(tag == begin, BEGIN_BYTES, END_BYTES)..];
        }
        self
    }

    /// Returns the first begin or end, and the run that follows it.
    #[inline(always)]
    pub fn split_first(self) -> Option<(PlainZoneEvent, Self)> {
        let (mut reader, mut id) = (Reader(self.rest), 0);
        let mut kind = self.version.kind(reader.u8()?)?;
        if kind == Kind::ZoneValidation {
            id = reader.u32()?;
            kind = self.version.kind(reader.u8()?)?;
        }
        let (delta, location) = if kind == Kind::ZoneBegin16 {
            (reader.u16()?.into(), Some(reader.u64()?))
        } else if kind == Kind::ZoneEnd16 {
            (reader.u16()?.into(), None)
        } else {
            let (width, begins) = match kind {
                Kind::ZoneBegin32 => (Width::Medium, true),
                Kind::ZoneEnd32 => (Width::Medium, false),
                Kind::ZoneBegin => (Width::Full, true),
                Kind::ZoneEnd => (Width::Full, false),
                _ => return None,
            };
            let delta = reader.delta(width, self.version)?;
            (delta, if begins { Some(reader.u64()?) } else { None })
        };
        let (time, rest) = (self.time.wrapping_add(delta), reader.0);
        Some((
            PlainZoneEvent { time, location, id },
            Self { time, rest, ..self },
        ))
    }
}
