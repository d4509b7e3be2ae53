//! What lanes have published and cursors read, behind one lock that is taken once per batch.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use crate::chunk::{Body, Chunk, ChunkHead, Content};
use crate::chunk_buffer::ChunkBuffer;
use crate::codec::structs;
use crate::interner::Interner;
use crate::kept_crashes::KeptCrashes;
use crate::{FaultTotal, Hold, LaneId, Loss, ProcessId, Time, Totals};

/// Bounds the memory of the chunks that wait for a slow disk. Past it, the file loses history.
const MAX_WRITE_QUEUE_BYTES: u64 = 32 << 20;

/// A chunk that its lane is still writing.
#[derive(Clone)]
pub(crate) struct Tail {
    pub head: ChunkHead,
    pub content: Content,
    pub hold: Arc<Hold>,
}

impl Tail {
    /// Returns the chunk that the lane would end with if it ended now.
    pub fn to_last_chunk(&self, sequence: u64) -> Chunk {
        Chunk {
            head: ChunkHead {
                sequence,
                ends_lane: true,
                ..self.head
            },
            body: Body::Memory {
                bytes: self.content.compress(),
                hold: self.hold.clone(),
            },
            interned_bytes: 0,
        }
    }
}

/// What holds for the session as a whole.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Progress {
    pub end_time: Time,
    pub totals: Totals,
    /// Whether chunks were left out to make room.
    pub trimmed: bool,
}

structs! {
    Progress { end_time, totals, trimmed }
}

/// The store holds the chunks of all lanes, and the session's totals.
#[derive(Default)]
pub(crate) struct Store {
    pub chunk_buffer: ChunkBuffer,
    /// While a file is written, these are the chunks that its writer has yet to take.
    pub write_queue: Option<ChunkBuffer>,
    pub write_error: Option<io::Error>,
    /// Each open lane has one tail.
    pub tails: BTreeMap<LaneId, Tail>,
    pub progress: Progress,
    /// The probes' lanes have published their events up to this time.
    pub horizon: Time,
    pub faults: Vec<FaultTotal>,
    pub crashes: KeptCrashes,
    pub last_lane: u32,
    pub next_sequence: u64,
    /// How many events the ended lanes had in all.
    pub ended_events: u64,
    /// How many events have left memory to make room.
    pub evicted_events: u64,
    /// How many ended lanes have no chunk left.
    pub vanished_lanes: u64,
    /// This rises whenever there is more to read.
    pub version: u64,
    pub finished: bool,
    /// Whether a part of the file that this was read from is missing or unreadable.
    pub damaged: bool,
    pub warnings: Vec<String>,
}

impl Store {
    /// In a file that is both trimmed and damaged, trimming explains only the oldest events.
    pub fn cause_of_gap(&self, is_oldest: bool) -> Loss {
        match self.damaged && !(is_oldest && self.progress.trimmed) {
            true => Loss::Damage,
            false => Loss::History,
        }
    }

    /// A process's lanes that are still written, either those of the probes or the others.
    pub fn open_lanes_of(
        &self,
        process: ProcessId,
        of_probes: bool,
    ) -> impl Iterator<Item = LaneId> {
        let heads = self.tails.values().map(|tail| &tail.head);
        let wanted = move |head: &&ChunkHead| head.group() == Some((process, of_probes));
        heads.filter(wanted).map(|head| head.lane)
    }

    /// Gives those lanes, and the ones that have chunks. A lane may come twice.
    pub fn lanes_of(&self, process: ProcessId, of_probes: bool) -> impl Iterator<Item = LaneId> {
        (self.chunk_buffer.lanes_of((process, of_probes)))
            .chain(self.open_lanes_of(process, of_probes))
    }

    pub fn report_unreadable_chunk(&mut self) {
        self.damaged = true;
        self.warn_once("a part of the recording could not be read, and was skipped");
    }

    pub fn warn_once(&mut self, warning: &str) {
        if !self.warnings.iter().any(|known| known == warning) {
            self.warnings.push(warning.into());
        }
    }

    pub fn add(&mut self, mut chunk: Chunk) {
        chunk.head.sequence = self.next_sequence;
        self.next_sequence += 1;
        if chunk.head.ends_lane {
            self.ended_events += chunk.head.end_event();
        }
        let chunk = Arc::new(chunk);
        if let Some(write_queue) = &mut self.write_queue {
            write_queue.push(chunk.clone());
            while write_queue.bytes > MAX_WRITE_QUEUE_BYTES && write_queue.evict().is_some() {}
        }
        self.chunk_buffer.push(chunk);
    }

    pub fn evict_to(&mut self, budget: u64, interner: &Interner) {
        // The dictionary shrinks as chunks go, but ids that sources hold must not take all.
        while self.chunk_buffer.bytes + interner.lock().bytes > budget
            && self.chunk_buffer.weight > budget / 8
            && let Some(chunk) = self.chunk_buffer.evict()
        {
            self.progress.trimmed = true;
            self.evicted_events += chunk.head.events;
            self.vanished_lanes += u64::from(chunk.head.ends_lane);
        }
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn what_waits_for_a_slow_disk_is_bounded() {
        let mut store = Store {
            write_queue: Some(ChunkBuffer::default()),
            ..Store::default()
        };
        for first_event in 0..40 {
            let (lane, source) = (LaneId(1), crate::Source::Daemon);
            let head = ChunkHead {
                sequence: 0,
                lane,
                source,
                first_event,
                events: 1,
                start: 0,
                ends_lane: false,
            };
            let hold = Arc::new(Hold::new(&Arc::default()));
            let body = Body::Memory {
                bytes: vec![0; 1 << 20].into(),
                hold,
            };
            store.add(Chunk {
                head,
                body,
                interned_bytes: 0,
            });
        }
        let write_queue = store.write_queue.unwrap();
        assert!(write_queue.bytes <= MAX_WRITE_QUEUE_BYTES);
        assert_eq!(
            write_queue.from(0).next_back().unwrap().head.first_event,
            39
        );
    }
}
