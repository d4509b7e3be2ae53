//! The items on their way to one viewer, and the limits that hold for all kinds of them.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::FixedState;
use tracyd_protocol::{FrameWriter, Item, Kind};
use tracyd_recording::Time;

use super::omissions::{Omission, Omissions};

/// The viewer keeps times in 48 bits with a sign, which is 39 hours. Later events are counted. The
/// margin is for the nanoseconds that keep samples apart.
pub const MAX_SPAN_NS: u64 = (1 << 47) - (1 << 32);
/// The longest string that every version of the protocol carries. A longer one is cut.
pub const MAX_TEXT_SIZE: usize = u16::MAX as usize;
/// The viewer numbers strings and stacks in 24 bits, and the margin is for names and symbols. A
/// marker stands for each further one, and those are counted.
const MAX_DISTINCT: u32 = 12_000_000;

/// Time as the viewer gets it: the recording's nanoseconds, within what it can show.
pub type Ticks = i64;

/// The output encodes items for one viewer, and keeps their times on its timeline.
pub struct Output {
    pub writer: FrameWriter,
    pub omissions: Omissions,
    texts: DistinctCounter,
    first: Time,
    /// The viewer takes no frame from before this.
    pub earliest_frame: Ticks,
    /// The latest time that was placed.
    pub latest: Ticks,
    context: Option<u32>,
}

impl Output {
    /// `first` is the left edge of the timeline.
    pub fn new(writer: FrameWriter, first: Ticks, earliest_frame: Ticks) -> Self {
        Self {
            writer,
            omissions: Omissions::default(),
            texts: DistinctCounter::default(),
            first: first as Time,
            earliest_frame,
            latest: first,
            context: None,
        }
    }

    /// Where `time` goes on the timeline, or `None` past its end.
    #[inline]
    pub fn place(&mut self, time: Time) -> Option<Ticks> {
        if time < self.first {
            self.omissions.count(Omission::TooEarly);
            return Some(self.first as Ticks);
        }
        if self.is_past_end(time) {
            return self.omit(Omission::TooLate);
        }
        self.latest = self.latest.max(time as Ticks);
        Some(time as Ticks)
    }

    #[inline]
    pub fn is_past_end(&self, time: Time) -> bool {
        time > self.first + MAX_SPAN_NS
    }

    /// How far `time` is from the left edge, on either side.
    pub fn offset(&self, time: Time) -> Ticks {
        time.wrapping_sub(self.first) as Ticks
    }

    /// Like `place`, for what is shown even at the wrong time.
    pub fn clamp(&self, time: Time) -> Ticks {
        time.clamp(self.first, self.first + MAX_SPAN_NS) as Ticks
    }

    /// Counts an event that goes no further.
    pub fn omit<T>(&mut self, cause: Omission) -> Option<T> {
        self.omissions.count(cause);
        None
    }

    /// Returns `found`, and counts its absence as an event whose counterpart is missing.
    pub fn paired<T>(&mut self, found: Option<T>) -> Option<T> {
        found.or_else(|| self.omit(Omission::Unpaired))
    }

    /// Goes on only if the viewer's version has `kind`.
    pub fn require(&mut self, kind: Kind, cause: Omission) -> Option<()> {
        if self.writer.version().carries(kind) {
            Some(())
        } else {
            self.omit(cause)
        }
    }

    #[inline]
    pub fn send(&mut self, item: Item) {
        let result = self.writer.push(&item);
        debug_assert_eq!(
            result,
            Ok(()),
            "callers check the version and clip their data"
        );
    }

    /// Makes `thread` the owner of the zones and messages that follow.
    #[inline]
    pub fn switch_to(&mut self, thread: u32) {
        if self.context != Some(thread) {
            self.context = Some(thread);
            self.send(Item::ThreadContext { thread });
        }
    }

    /// Sends `item` after the string that it takes.
    pub fn send_with_text(&mut self, text: &str, item: Item) {
        let text = if self.admit_text(text) {
            text
        } else {
            "[past the viewer's limit of strings]"
        };
        self.send_string(text);
        self.send(item);
    }

    pub fn send_string(&mut self, text: &str) {
        self.send(Item::SingleString(clip(text, MAX_TEXT_SIZE).as_bytes()));
    }

    /// Whether the viewer has room for the string that `key` stands for.
    pub fn admit_text(&mut self, key: impl Hash) -> bool {
        self.texts.admit(key) || self.omit::<()>(Omission::Texts).is_some()
    }
}

/// An upper bound on the distinct values in a stream, in constant memory: a value counts again
/// once it has left a cache of recent ones.
pub struct DistinctCounter {
    recent: Box<[u32]>,
    distinct: u32,
}

impl Default for DistinctCounter {
    fn default() -> Self {
        Self {
            recent: vec![0; 1 << 18].into(),
            distinct: 0,
        }
    }
}

impl DistinctCounter {
    /// Whether `value` fits in one of the viewer's tables.
    pub fn admit(&mut self, value: impl Hash) -> bool {
        let hash = FixedState::default().hash_one(value);
        let (slot, mark) = (hash as usize % self.recent.len(), (hash >> 32) as u32);
        if self.recent[slot] != mark {
            if self.distinct == MAX_DISTINCT {
                return false;
            }
            self.recent[slot] = mark;
            self.distinct += 1;
        }
        true
    }
}

/// What a viewer shows of `text`: up to its first NUL, and at most `size` bytes.
pub fn clip(text: &str, size: usize) -> &str {
    let text = &text[..text.floor_char_boundary(size)];
    text.split_once('\0').map_or(text, |(head, _)| head)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_counter_admits_only_what_it_has_seen() {
        let mut distinct = DistinctCounter {
            distinct: MAX_DISTINCT - 1,
            ..DistinctCounter::default()
        };
        assert!((0..3).all(|_| distinct.admit("old")));
        assert!(!distinct.admit("new"));
        assert!(distinct.admit("old"));
    }
}
