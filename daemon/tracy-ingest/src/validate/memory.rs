//! Within a pool, an address is allocated once and then freed once.

use foldhash::{HashMap, HashSet};
use tracyd_recording::{Event, MemoryEvent, NameId, StackId, ThreadId, Time};

use super::checker::Checker;
use super::rule::Rule;

/// Each takes about 10 bytes, and a table of 2^24 slots holds this many without growing. Further
/// allocations are dropped, and count as a fault.
const MAX_LIVE_ALLOCATIONS: usize = 14_000_000;

/// The live allocations of each of a client's pools.
#[derive(Default)]
pub struct Memory {
    pools: HashMap<Option<NameId>, Pool>,
    live: usize,
    /// Some allocations were dropped, and their frees are no fault.
    overflowed: bool,
    /// The program has said that its allocations and frees need not pair.
    is_lenient: bool,
}

#[derive(Default)]
struct Pool {
    live: HashSet<u64>,
    last_time: Time,
}

impl Checker<'_, Memory> {
    pub fn forgive_faults(&mut self) {
        self.state.is_lenient = true;
    }

    pub fn event(
        &mut self,
        time: Time,
        thread: ThreadId,
        pool: Option<NameId>,
        event: MemoryEvent,
        stack: Option<StackId>,
    ) {
        let (memory, out) = (&mut *self.state, &mut *self.out);
        let state = memory.pools.entry(pool).or_default();
        let time = out.in_order(time, state.last_time, "memory pool");
        state.last_time = time;
        let complete = |event, stack| Event::Memory {
            time,
            thread,
            pool,
            event,
            stack,
        };
        match event {
            MemoryEvent::Alloc { .. } if memory.live >= MAX_LIVE_ALLOCATIONS => {
                memory.overflowed = true;
                let what = "live allocations";
                return out.fault(Rule::TooMany { what }, None);
            }
            MemoryEvent::Alloc { address, .. } if state.live.insert(address) => memory.live += 1,
            MemoryEvent::Alloc { address, .. } => {
                if !memory.is_lenient {
                    out.fault(Rule::AllocatedTwice, None);
                }
                out.lane
                    .push(&complete(MemoryEvent::Free { address }, None));
            }
            MemoryEvent::Free { address } if state.live.remove(&address) => memory.live -= 1,
            MemoryEvent::Free { address }
                if address == 0 || memory.overflowed || memory.is_lenient =>
            {
                return;
            }
            MemoryEvent::Free { .. } => return out.unpaired(Rule::UnknownFree, None),
            MemoryEvent::Discard if state.live.is_empty() => return,
            MemoryEvent::Discard => memory.live -= std::mem::take(&mut state.live).len(),
        }
        out.lane.push(&complete(event, stack));
    }
}
