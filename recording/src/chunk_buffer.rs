//! Keeps chunks in order, and chooses which one to evict when there are too many.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use crate::LaneId;
use crate::chunk::{Chunk, LaneGroup};

/// All ended lanes together may weigh this many times the heaviest lane.
const ENDED_SHARES: u64 = 2;

#[derive(Default)]
struct LaneChunks {
    chunks: VecDeque<BufferedChunk>,
    weight: u64,
    /// The sequence number of the chunk that ended the lane.
    ended_at: Option<u64>,
    group: Option<LaneGroup>,
}

struct BufferedChunk {
    sequence: u64,
    bytes: u64,
    weight: u64,
}

/// A buffer of chunks that evicts from the lane that takes most room, so that a flood costs only
/// its own history.
#[derive(Default)]
pub(crate) struct ChunkBuffer {
    chunks: BTreeMap<u64, Arc<Chunk>>,
    lanes: HashMap<LaneId, LaneChunks>,
    by_weight: BTreeSet<(u64, LaneId)>,
    by_group: BTreeSet<(LaneGroup, LaneId)>,
    ended: BTreeMap<u64, LaneId>,
    ended_weight: u64,
    pub bytes: u64,
    /// This is `bytes` plus the size of the dictionary entries that came with the chunks.
    pub weight: u64,
}

impl ChunkBuffer {
    pub fn push(&mut self, chunk: Arc<Chunk>) {
        let (head, bytes) = (chunk.head, chunk.bytes());
        let (sequence, weight) = (head.sequence, bytes + chunk.interned_bytes);
        let mut queue = self.take_lane(head.lane);
        queue.chunks.push_back(BufferedChunk {
            sequence,
            bytes,
            weight,
        });
        queue.weight += weight;
        queue.group = head.group();
        queue.ended_at = head.ends_lane.then_some(sequence);
        self.put_lane(head.lane, queue);
        self.bytes += bytes;
        self.weight += weight;
        self.chunks.insert(sequence, chunk);
    }

    pub fn evict(&mut self) -> Option<Arc<Chunk>> {
        let &(heaviest_weight, heaviest) = self.by_weight.last()?;
        let lane = match self.ended.first_key_value() {
            Some((_, &oldest)) if self.ended_weight > ENDED_SHARES * heaviest_weight => oldest,
            _ => heaviest,
        };
        let mut queue = self.take_lane(lane);
        let oldest = queue.chunks.pop_front()?;
        queue.weight -= oldest.weight;
        self.put_lane(lane, queue);
        self.bytes -= oldest.bytes;
        self.weight -= oldest.weight;
        self.chunks.remove(&oldest.sequence)
    }

    pub fn from(&self, sequence: u64) -> impl DoubleEndedIterator<Item = &Arc<Chunk>> {
        self.chunks.range(sequence..).map(|(_, chunk)| chunk)
    }

    pub fn has(&self, lane: LaneId) -> bool {
        self.lanes.contains_key(&lane)
    }

    pub fn lanes_of(&self, group: LaneGroup) -> impl Iterator<Item = LaneId> {
        let lanes = (group, LaneId(0))..=(group, LaneId(u32::MAX));
        self.by_group.range(lanes).map(|&(_, lane)| lane)
    }

    fn take_lane(&mut self, lane: LaneId) -> LaneChunks {
        let queue = self.lanes.remove(&lane).unwrap_or_default();
        self.by_weight.remove(&(queue.weight, lane));
        if let Some(group) = queue.group {
            self.by_group.remove(&(group, lane));
        }
        if let Some(sequence) = queue.ended_at {
            self.ended.remove(&sequence);
            self.ended_weight -= queue.weight;
        }
        queue
    }

    fn put_lane(&mut self, lane: LaneId, queue: LaneChunks) {
        if queue.chunks.is_empty() {
            return;
        }
        self.by_weight.insert((queue.weight, lane));
        self.by_group.extend(queue.group.map(|group| (group, lane)));
        if let Some(sequence) = queue.ended_at {
            self.ended.insert(sequence, lane);
            self.ended_weight += queue.weight;
        }
        self.lanes.insert(lane, queue);
    }
}
