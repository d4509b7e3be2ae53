//! The envelope, through which the format grows: a wrapper that states the size of an event or a
//! dictionary entry, so that a reader can skip what a later release has added.

use crate::codec::{Decoder, Encoder, Field};

/// The tag of an envelope, among events and among dictionary entries alike.
const ENVELOPE: u8 = 61;

/// An event or an entry, as far as this release understands it.
pub(crate) enum Decoded<T> {
    Whole(T),
    /// Its known fields were followed by further ones.
    Partial(T),
    /// Its tag, or a value in one of its fields, is unknown.
    Unknown,
}

impl<T> Decoded<T> {
    pub fn known(self) -> Option<T> {
        match self {
            Self::Whole(value) | Self::Partial(value) => Some(value),
            Self::Unknown => None,
        }
    }
}

/// How many events or entries a reader has skipped, in whole or in part.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Skipped {
    pub unknown: u64,
    pub partial: u64,
}

impl Skipped {
    /// Counts what is unknown of `decoded`, and returns the rest.
    pub fn count<T>(&mut self, decoded: Decoded<T>) -> Option<T> {
        self.unknown += u64::from(matches!(decoded, Decoded::Unknown));
        self.partial += u64::from(matches!(decoded, Decoded::Partial(_)));
        decoded.known()
    }
}

impl Encoder {
    /// Wraps what `put_content` writes in an envelope.
    pub fn put_envelope(&mut self, put_content: impl FnOnce(&mut Self)) {
        let (start, first_time) = (self.columns.fields.len(), self.columns.times.len());
        put_content(self);
        let end = self.columns.fields.len();
        // Only the last byte of each number has its top bit clear.
        let times = self.columns.times[first_time..].iter();
        let time_count = times.filter(|&&byte| byte < 0x80).count();
        self.columns.fields.push(ENVELOPE);
        (time_count as u64, (end - start) as u64).put(self);
        self.columns.fields[start..].rotate_left(end - start);
    }
}

impl Decoder<'_> {
    #[inline(always)]
    pub fn is_at_envelope(&self) -> bool {
        self.rest().first() == Some(&ENVELOPE)
    }

    /// Reads the envelope that comes next. Returns `None` if the envelope itself is damaged.
    #[inline(never)]
    pub fn take_envelope<T>(
        &mut self,
        take_content: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<Decoded<T>> {
        self.tag()?;
        let time_count = self.take()?;
        let fields = self.take()?;
        let mut content = self.split_off(fields, time_count)?;
        Some(match take_content(&mut content) {
            Some(value) if content.is_empty() => Decoded::Whole(value),
            Some(value) => Decoded::Partial(value),
            None => Decoded::Unknown,
        })
    }
}
