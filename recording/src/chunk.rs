//! A stretch of one lane that can be read on its own: a checkpoint, then events.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fs::File;
use std::sync::Arc;

use zstd::zstd_safe::CParameter;

use crate::codec::{Columns, Decoder, Encoder, Field, structs};
use crate::file::read_chunk;
use crate::{Hold, LaneId, Source, Time};

/// Bounds the memory that a file can claim for one block. A larger block counts as damaged, and is
/// skipped with a warning.
pub(crate) const MAX_BLOCK_BYTES: usize = 64 << 20;
/// What the store spends on a chunk, beside its bytes.
const CHUNK_OVERHEAD: u64 = 384;
const COMPRESSION_LEVEL: i32 = 1;

/// The zstd parameters for one kind of block, where 0 keeps the level's own value. Short matches in
/// a column are chance: they cost time, and save less than coding the single bytes does. Times
/// repeat even less than fields.
type Tuning = [CParameter; 2];
const FOR_ANYTHING: Tuning = [CParameter::MinMatch(0), CParameter::HashLog(0)];
const FOR_FIELDS: Tuning = [CParameter::MinMatch(7), CParameter::HashLog(0)];
const FOR_TIMES: Tuning = [CParameter::MinMatch(7), CParameter::HashLog(8)];

/// The head says whose events a chunk holds, and which of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    /// Its place among the chunks of all lanes, in the order that they were sealed.
    pub sequence: u64,
    pub lane: LaneId,
    pub source: Source,
    /// How many events the lane had before.
    pub first_event: u64,
    pub events: u64,
    /// The time of its first event that has one, or else the latest time before.
    pub start: Time,
    pub ends_lane: bool,
}

structs! {
    Head { sequence, lane, source, first_event, events, start, ends_lane }
}

impl Head {
    pub fn end_event(&self) -> u64 {
        self.first_event.saturating_add(self.events)
    }
}

/// The content of a chunk is its checkpoint and its events, before compression.
#[derive(Clone, Default)]
pub(crate) struct Content {
    pub checkpoint: Columns,
    pub events: Columns,
}

impl Content {
    pub fn compress(&self) -> Box<[u8]> {
        let mut out = Encoder::default();
        for columns in [&self.checkpoint, &self.events] {
            put_tuned_block(&columns.fields, FOR_FIELDS, &mut out);
            put_tuned_block(&columns.times, FOR_TIMES, &mut out);
        }
        out.columns.fields.into()
    }

    /// Moves past the four blocks without expanding them.
    pub fn skip(input: &mut Decoder) -> Option<()> {
        (0..4).try_for_each(|_| input.take::<(u32, &[u8])>().map(drop))
    }

    pub fn expand(input: &mut Decoder) -> Option<Self> {
        let mut columns = || {
            let (fields, times) = (take_block(input)?, take_block(input)?);
            Some(Columns { fields, times })
        };
        let (checkpoint, events) = (columns()?, columns()?);
        Some(Self { checkpoint, events })
    }
}

/// Writes the length and then the bytes, which are compressed unless that makes them no shorter.
pub(crate) fn put_block(bytes: &[u8], out: &mut Encoder) {
    put_tuned_block(bytes, FOR_ANYTHING, out);
}

fn put_tuned_block(bytes: &[u8], tuning: Tuning, out: &mut Encoder) {
    thread_local! {
        static COMPRESSOR: RefCell<Option<zstd::bulk::Compressor<'static>>> =
            RefCell::new(zstd::bulk::Compressor::new(COMPRESSION_LEVEL).ok());
    }
    let compress = |compressor: &RefCell<Option<zstd::bulk::Compressor>>| {
        let mut compressor = compressor.borrow_mut();
        let compressor = compressor.as_mut()?;
        for parameter in tuning {
            compressor.set_parameter(parameter).ok()?;
        }
        compressor.compress(bytes).ok()
    };
    let compressed = COMPRESSOR.try_with(compress).ok().flatten();
    let shorter = compressed.as_deref().filter(|it| it.len() < bytes.len());
    (bytes.len() as u64).put(out);
    shorter.unwrap_or(bytes).put(out);
}

pub(crate) fn take_block(input: &mut Decoder) -> Option<Vec<u8>> {
    let (len, stored) = (input.take::<u32>()? as usize, input.take::<&[u8]>()?);
    if stored.len() == len {
        return Some(stored.to_vec());
    }
    (len <= MAX_BLOCK_BYTES).then(|| zstd::bulk::decompress(stored, len).ok())?
}

/// A chunk is a sealed, compressed stretch of one lane.
pub(crate) struct Chunk {
    pub head: Head,
    pub body: Body,
    /// The size of the dictionary entries that the lane added while it wrote this chunk.
    pub interned_bytes: u64,
}

/// The body says where a chunk's compressed bytes are kept.
pub(crate) enum Body {
    Memory { bytes: Box<[u8]>, hold: Arc<Hold> },
    File { file: Arc<File>, offset: u64 },
}

impl Chunk {
    pub fn bytes(&self) -> u64 {
        match &self.body {
            Body::Memory { bytes, hold } => CHUNK_OVERHEAD + bytes.len() as u64 + hold.bytes(),
            Body::File { .. } => CHUNK_OVERHEAD,
        }
    }

    /// Returns `None` if the chunk is damaged.
    pub fn content(&self) -> Option<Content> {
        Content::expand(&mut Decoder::of(&self.compressed()?))
    }

    pub fn compressed(&self) -> Option<Cow<'_, [u8]>> {
        match &self.body {
            Body::Memory { bytes, .. } => Some(Cow::Borrowed(bytes)),
            Body::File { file, offset } => read_chunk(file, *offset, &self.head).map(Cow::Owned),
        }
    }

    pub fn hold(&self) -> Option<Arc<Hold>> {
        match &self.body {
            Body::Memory { hold, .. } => Some(hold.clone()),
            Body::File { .. } => None,
        }
    }
}
