//! Finds the zones that were open when a process crashed.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use crate::chunk::{Chunk, ChunkHead, Content};
use crate::codec::{Decoder, Position};
use crate::crash::Crash;
use crate::dictionary::{LaneId, ThreadId, Time};
use crate::recording::Recording;
use crate::state::{LaneState, OpenZone, ThreadState};

/// Bounds what is read for one crash. A lane that goes on for more chunks than this after the crash
/// gives no zones, since its program has not died of it.
const MAX_CHUNKS_AFTER_CRASH: usize = 32;
/// Bounds it too. Only this many of the process's latest lanes of probes give zones.
const MAX_PROBE_LANES: usize = 256;

/// The last events of one lane.
#[derive(Default)]
struct LaneEnd {
    /// The latest comes first.
    chunks: Vec<Arc<Chunk>>,
    tail: Option<Content>,
}

impl Recording {
    /// The zones that each thread was in, outermost first, as far as their sources have delivered
    /// them. Those of a fiber go to the thread that ran it. It reads only the last chunks.
    pub fn zones_at_crash(&self, crash: &Crash) -> BTreeMap<ThreadId, Vec<OpenZone>> {
        let lanes = self.lane_ends(crash).into_values();
        let states = Vec::from_iter(lanes.filter_map(|lane| lane.state_at(crash.time)));
        let of_thread = |thread| states.iter().filter_map(move |state| state.thread(thread));
        let mut found = BTreeMap::new();
        for thread in crash.threads.iter().map(|it| it.thread) {
            // A fiber that one lane entered may have zones in another lane too.
            let fibers = of_thread(thread).filter_map(|it| Some(it.fiber?.fiber));
            let own = by_time(of_thread(thread));
            let of_fibers = by_time(BTreeSet::from_iter(fibers).into_iter().flat_map(of_thread));
            if of_thread(thread).next().is_some() {
                found.insert(thread, [own, of_fibers].concat());
            }
        }
        found
    }

    /// The ends of the lanes that may hold zones of the crashed process.
    fn lane_ends(&self, crash: &Crash) -> BTreeMap<LaneId, LaneEnd> {
        // Of the process's lanes from one kind of source, only the latest counts. An earlier one
        // ended with its connection or at an exec, and left its zones open.
        // The probes write several lanes at once, and cut their zones at an exec.
        let (mut latest, mut of_probes) = (HashMap::default(), BTreeSet::new());
        let mut is_wanted = |&ChunkHead { lane, source, .. }: &ChunkHead| match source.process() {
            Some(process) if process != crash.process => false,
            Some(_) if source.is_probes() => {
                of_probes.contains(&lane)
                    || (of_probes.len() < MAX_PROBE_LANES && of_probes.insert(lane))
            }
            Some(_) => *latest.entry(mem::discriminant(&source)).or_insert(lane) == lane,
            None => source.may_have_zones(),
        };
        let (store, mut lanes) = (self.store(), BTreeMap::<_, LaneEnd>::new());
        for tail in store.tails.values().rev().filter(|it| is_wanted(&it.head)) {
            lanes.entry(tail.head.lane).or_default().tail = Some(tail.content.clone());
        }
        for chunk in (store.chunk_buffer.from(0).rev()).filter(|it| is_wanted(&it.head)) {
            let chunks = &mut lanes.entry(chunk.head.lane).or_default().chunks;
            if chunks.len() < MAX_CHUNKS_AFTER_CRASH {
                chunks.push(chunk.clone());
            }
        }
        lanes
    }
}

fn by_time<'a>(states: impl Iterator<Item = &'a ThreadState>) -> Vec<OpenZone> {
    let mut zones = Vec::from_iter(states.flat_map(|it| it.zones.iter().cloned()));
    zones.sort_by_key(|zone| zone.time);
    zones
}

impl LaneEnd {
    /// Returns `None` if the chunk that `time` falls in is gone, or if a chunk is damaged.
    fn state_at(mut self, time: Time) -> Option<LaneState> {
        let starts_before = |chunk: &Arc<Chunk>| chunk.head.events > 0 && chunk.head.start <= time;
        match self.chunks.iter().position(starts_before) {
            Some(first) => self.chunks.truncate(first + 1),
            None if self.chunks.last().is_none_or(|it| it.head.first_event == 0) => {}
            None => return None,
        }
        let mut state = LaneState::default();
        let contents = self.chunks.iter().rev().map(|chunk| chunk.content());
        for (index, content) in contents.chain(self.tail.map(Some)).enumerate() {
            let content = content?;
            let checkpoint = (index == 0).then_some(&content.checkpoint);
            for columns in checkpoint.into_iter().chain([&content.events]) {
                let mut is_before = true;
                for event in Decoder::new(columns, Position::default()).known_events() {
                    is_before = event.time().map_or(is_before, |it| it <= time);
                    if is_before {
                        state.apply(&event);
                    }
                }
            }
        }
        Some(state)
    }
}
