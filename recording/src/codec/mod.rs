//! Encodes values as bytes. Times go in a column of their own, because they are noise and the other
//! fields repeat.

mod field;
mod tags;

pub(crate) use self::field::{Field, MAX_LIST_LEN, Rewriter, structs};
pub(crate) use self::tags::LongForm;
use crate::key::Key;
use crate::{ThreadId, Time};

/// Encoded values, in two columns that are compressed apart.
#[derive(Clone, Debug, Default)]
pub(crate) struct Columns {
    pub fields: Vec<u8>,
    pub times: Vec<u8>,
}

impl Columns {
    pub fn len(&self) -> usize {
        self.fields.len() + self.times.len()
    }

    /// Makes empty columns with room for about as much as `other` holds.
    pub fn with_room_for(other: &Self) -> Self {
        let room = |bytes: &[u8]| Vec::with_capacity(bytes.len() + bytes.len() / 8);
        Self {
            fields: room(&other.fields),
            times: room(&other.times),
        }
    }

    pub fn first_time(&self) -> Option<Time> {
        Decoder::new(self, Position::default()).time()
    }

    /// A copy of the bytes from `position` on.
    pub fn after(&self, position: Position) -> Self {
        Self {
            fields: self.fields.get(position.fields..).unwrap_or(&[]).to_vec(),
            times: self.times.get(position.times..).unwrap_or(&[]).to_vec(),
        }
    }
}

/// Where decoding of some [`Columns`] resumes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub fields: usize,
    pub times: usize,
    pub previous_time: Time,
    pub zone_thread: Option<ThreadId>,
}

const RECENT_KEYS: usize = 256;

/// An encoder appends values to columns, and notes the ids that they refer to.
pub(crate) struct Encoder {
    pub columns: Columns,
    /// The ids that were written, with most repeats left out.
    pub keys: Vec<Key>,
    /// The thread of the last begin or end of a zone, which the short forms refer to.
    pub zone_thread: Option<ThreadId>,
    previous_time: Time,
    recent_keys: [u64; RECENT_KEYS],
}

impl Default for Encoder {
    fn default() -> Self {
        Self {
            columns: Columns::default(),
            keys: Vec::new(),
            zone_thread: None,
            previous_time: 0,
            recent_keys: [u64::MAX; RECENT_KEYS],
        }
    }
}

impl Encoder {
    #[inline(always)]
    pub fn time(&mut self, time: Time) {
        let delta = time.wrapping_sub(self.previous_time) as i64;
        self.previous_time = time;
        let (times, value) = (&mut self.columns.times, zigzag(delta));
        if value >= 1 << 14 {
            return put_varint(times, value);
        }
        // Whether noise takes one byte or two is more than a processor can predict.
        let (high, is_long) = ((value >> 7) as u8, value >= 0x80);
        times.extend_from_slice(&[value as u8 | u8::from(is_long) << 7, high]);
        times.truncate(times.len() - usize::from(!is_long));
    }

    #[inline(always)]
    fn key(&mut self, key: Key) {
        put_varint(&mut self.columns.fields, key.id.into());
        self.note_key(key);
    }

    #[inline(always)]
    pub fn note_key(&mut self, key: Key) {
        let bits = (key.kind as u64) << 32 | u64::from(key.id);
        let slot = (key.id as usize + key.kind as usize * 37) % RECENT_KEYS;
        if self.recent_keys[slot] != bits {
            self.recent_keys[slot] = bits;
            self.keys.push(key);
        }
    }
}

/// A decoder reads values from columns. It is cheap to copy, so a copy is a place to return to.
#[derive(Clone, Copy)]
pub(crate) struct Decoder<'a> {
    fields: &'a [u8],
    times: &'a [u8],
    previous_time: Time,
    pub zone_thread: Option<ThreadId>,
}

impl<'a> Decoder<'a> {
    pub fn new(columns: &'a Columns, position: Position) -> Self {
        Self {
            fields: columns.fields.get(position.fields..).unwrap_or(&[]),
            times: columns.times.get(position.times..).unwrap_or(&[]),
            previous_time: position.previous_time,
            zone_thread: position.zone_thread,
        }
    }

    /// Makes a decoder for values that have no time column.
    pub fn of(fields: &'a [u8]) -> Self {
        Self {
            fields,
            times: &[],
            previous_time: 0,
            zone_thread: None,
        }
    }

    pub fn position_in(&self, columns: &Columns) -> Position {
        Position {
            fields: columns.fields.len() - self.fields.len(),
            times: columns.times.len() - self.times.len(),
            previous_time: self.previous_time,
            zone_thread: self.zone_thread,
        }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.fields
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty() && self.times.is_empty()
    }

    /// Moves past the next `time_count` times, and returns a decoder of those and of `fields`.
    pub fn split_off(&mut self, fields: &'a [u8], time_count: u32) -> Option<Self> {
        let mut part = Self { fields, ..*self };
        for _ in 0..time_count {
            self.time()?;
        }
        part.times = &part.times[..part.times.len() - self.times.len()];
        Some(part)
    }

    #[inline(always)]
    pub fn take<T: Field<'a>>(&mut self) -> Option<T> {
        T::take(self)
    }

    #[inline(always)]
    pub fn tag(&mut self) -> Option<u8> {
        self.fields.split_off_first().copied()
    }

    #[inline(always)]
    pub fn time(&mut self) -> Option<Time> {
        let delta = unzigzag(match *self.times {
            [low, high, ..] if low & high < 0x80 => {
                let is_long = low >> 7;
                self.times = &self.times[1 + usize::from(is_long)..];
                u64::from(low & 0x7f) | u64::from(high * is_long) << 7
            }
            _ => take_varint(&mut self.times)?,
        });
        self.previous_time = self.previous_time.wrapping_add_signed(delta);
        Some(self.previous_time)
    }
}

#[inline(always)]
fn put_varint(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

#[inline(always)]
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    if let [byte @ ..0x80, rest @ ..] = *bytes {
        *bytes = rest;
        return Some((*byte).into());
    }
    let (mut value, mut shift) = (0, 0);
    while shift < 64 {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
        shift += 7;
    }
    None
}

fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}
