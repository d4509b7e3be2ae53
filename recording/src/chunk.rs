//! A stretch of one lane that can be read on its own: a checkpoint, then events.

use std::borrow::Cow;
use std::fs::File;
use std::sync::Arc;

use crate::block::{FOR_FIELDS, FOR_TIMES, put_tuned_block, take_block};
use crate::codec::{Columns, Decoder, Encoder, structs};
use crate::record::RecordHeader;
use crate::{Hold, LaneId, ProcessId, Source, Time};

/// What the store spends on a chunk, beside its bytes.
const CHUNK_OVERHEAD: u64 = 384;

/// The head says whose events a chunk holds, and which of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ChunkHead {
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
    ChunkHead { sequence, lane, source, first_event, events, start, ends_lane }
}

/// A group of lanes is those of one process that the probes write, if the flag is set, or the others.
pub(crate) type LaneGroup = (ProcessId, bool);

impl ChunkHead {
    pub fn group(&self) -> Option<LaneGroup> {
        Some((self.source.process()?, self.source.is_probes()))
    }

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

/// A chunk is a sealed, compressed stretch of one lane.
pub(crate) struct Chunk {
    pub head: ChunkHead,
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

/// Returns the compressed content of the chunk at `offset`, unless the file has changed there.
fn read_chunk(file: &File, offset: u64, head: &ChunkHead) -> Option<Vec<u8>> {
    let payload = RecordHeader::read(file, offset)
        .ok()??
        .payload(file)
        .ok()??;
    let mut input = Decoder::of(&payload);
    (input.take::<ChunkHead>()? == *head).then(|| input.rest().to_vec())
}
