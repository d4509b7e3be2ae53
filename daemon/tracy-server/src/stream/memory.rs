//! The memory pools of one lane.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use tracyd_protocol::{Item, Kind};
use tracyd_recording::{MemoryEvent, NameId, StackId};

use super::names::{TitleKind, UNKNOWN};
use super::omissions::Omission;
use super::output::Ticks;
use super::timeline::Timeline;

/// Bounds the live addresses that are kept for one viewer, which fails on an allocation of one of
/// them and on a free of any other. Further allocations are counted.
const MAX_LIVE_ALLOCATIONS: usize = 7_000_000;
const MAX_SIZE: u64 = (1 << 47) - 1;
const DEFAULT_POOL: &str = "Default allocator";

/// The memory pools of one lane, as the viewer knows them.
#[derive(Default)]
pub struct Pools(HashMap<Option<NameId>, Pool>);

/// One memory pool, with the addresses that the viewer takes to be live.
pub struct Pool {
    /// `None` for the viewer's default pool, which the first lane to allocate gets.
    title: Option<u64>,
    is_known: bool,
    latest: Ticks,
    live: HashSet<u64>,
}

impl Pools {
    pub fn live_allocations(&self) -> usize {
        self.0.values().map(Pool::live_allocations).sum()
    }

    pub fn pool(
        &mut self,
        name: Option<NameId>,
        owner: &str,
        t: &mut Timeline,
    ) -> Option<&mut Pool> {
        let entry = match self.0.entry(name) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let title = match name.map(|name| t.recording.name(name).unwrap_or(UNKNOWN.into())) {
            None if t.names.reserve_title(TitleKind::Pool, DEFAULT_POOL) => None,
            name => Some(t.names.issue_title(
                TitleKind::Pool,
                name.as_deref().unwrap_or(DEFAULT_POOL),
                owner,
                &mut t.out,
            )?),
        };
        Some(entry.insert(Pool::new(title)))
    }
}

impl Pool {
    pub fn new(title: Option<u64>) -> Self {
        Self {
            title,
            is_known: false,
            latest: 0,
            live: HashSet::default(),
        }
    }

    pub fn live_allocations(&self) -> usize {
        self.live.len()
    }

    pub fn handle(
        &mut self,
        time: Ticks,
        thread: u32,
        event: MemoryEvent,
        stack: Option<StackId>,
        t: &mut Timeline,
    ) -> Option<()> {
        let time = time.max(self.latest);
        self.latest = time;
        match event {
            MemoryEvent::Alloc { address, size } => {
                // The free of the earlier allocation at this address was lost in a gap.
                if self.live.remove(&address) {
                    self.free(thread, address, None, t);
                }
                if t.issued.live_allocations == MAX_LIVE_ALLOCATIONS {
                    return t.out.omit(Omission::Allocations);
                }
                t.issued.live_allocations += 1;
                self.live.insert(address);
                self.is_known = true;
                let (callstack, named) = self.send_payloads(stack, t);
                t.out.send(Item::MemAlloc {
                    time,
                    thread,
                    address,
                    size: size.min(MAX_SIZE),
                    named,
                    callstack,
                });
            }
            MemoryEvent::Free { address } if self.live.remove(&address) => {
                self.free(thread, address, stack, t)
            }
            MemoryEvent::Free { address: 0 } => {}
            MemoryEvent::Free { .. } => return t.out.omit(Omission::Unpaired),
            MemoryEvent::Discard => {
                let live = std::mem::take(&mut self.live);
                match self.title {
                    Some(name)
                        if self.is_known && t.out.writer.version().carries(Kind::MemDiscard) =>
                    {
                        t.issued.live_allocations -= live.len();
                        let callstack = t.park_stack(stack, Item::CallstackSerial);
                        t.out.send(Item::MemDiscard {
                            time,
                            thread,
                            name,
                            callstack,
                        });
                    }
                    _ => live
                        .into_iter()
                        .for_each(|address| self.free(thread, address, None, t)),
                }
            }
        }
        Some(())
    }

    fn free(&self, thread: u32, address: u64, stack: Option<StackId>, t: &mut Timeline) {
        t.issued.live_allocations -= 1;
        let (callstack, named) = self.send_payloads(stack, t);
        t.out.send(Item::MemFree {
            time: self.latest,
            thread,
            address,
            named,
            callstack,
        });
    }

    /// Whether the next event has a stack, and whether it has a name.
    fn send_payloads(&self, stack: Option<StackId>, t: &mut Timeline) -> (bool, bool) {
        let callstack = t.park_stack(stack, Item::CallstackSerial);
        if let Some(name) = self.title {
            t.out.send(Item::MemNamePayload { name });
        }
        (callstack, self.title.is_some())
    }
}

#[cfg(test)]
mod limits {
    use tracyd_protocol::{FrameWriter, Version};
    use tracyd_recording::Recording;

    use super::*;
    use crate::stream::output::Output;

    #[test]
    fn allocations_past_the_limit_are_counted() {
        let recording = Recording::new(Default::default(), 1 << 20);
        let t = &mut Timeline::new(
            recording,
            Output::new(FrameWriter::new(Version::LATEST), 1, 2),
        );
        t.issued.live_allocations = MAX_LIVE_ALLOCATIONS;
        let event = MemoryEvent::Alloc {
            address: 8,
            size: 1,
        };
        Pools::default()
            .pool(None, "game", t)
            .unwrap()
            .handle(1, 1, event, None, t);
        assert!(
            t.out
                .omissions
                .totals()
                .any(|it| it.starts_with("1 allocations not sent"))
        );
    }
}
