//! The live allocations of each pool.

use foldhash::HashMap;
use tracyd_protocol::{Item, WelcomeFlags};

use super::context::{Context, INT48_LIMIT};
use super::model::{Allocation, Pool, Span, Stack};
use super::rejection::Checked;

const FORGIVES_ALLOCATIONS_SINCE: u32 = 82;

/// Checks memory events, and keeps the state of each pool.
#[derive(Default)]
pub struct Memory(HashMap<u64, State>);

#[derive(Default)]
struct State {
    key: u64,
    last_change: i64,
    /// Indices into the pool's allocations, by address.
    live: HashMap<u64, usize>,
}

impl Memory {
    pub fn check(&mut self, cx: &mut Context, item: Item) -> Checked {
        let lenient = (cx.model.welcome.flags).contains(WelcomeFlags::IGNORE_MEMORY_FAULTS);
        match item {
            Item::MemAlloc {
                time,
                thread,
                address,
                size,
                named,
                callstack,
            } => {
                require!(size < INT48_LIMIT as u64, "an allocation is too large");
                let time = cx.time(time)?;
                let state = self.pool(cx, named)?;
                if let Some(index) = state.live.remove(&address) {
                    let forgiven = lenient && cx.protocol >= FORGIVES_ALLOCATIONS_SINCE;
                    require!(forgiven, "a live address is allocated again");
                    state.free(cx, index, time, None)?;
                }
                state.advance(time)?;
                let allocation = Allocation {
                    address,
                    size,
                    thread: cx.track_of(thread)?,
                    lifetime: Span::open(time),
                    stack: cx.event_stack(callstack, true)?,
                    free_stack: None,
                };
                cx.model.counts.allocations += 1;
                let kept = cx.keep_events.then_some(allocation);
                let allocations = state.allocations(cx);
                state.live.insert(address, allocations.len());
                allocations.extend(kept);
            }
            Item::MemFree {
                time,
                thread,
                address,
                named,
                callstack,
            } => {
                let state = self.pool(cx, named)?;
                let stack = cx.event_stack(callstack, true)?;
                let Some(index) = state.live.remove(&address) else {
                    let forgiven = address == 0 || lenient || cx.model.on_demand.is_some();
                    require!(forgiven, "an unknown address is freed");
                    return Ok(());
                };
                cx.notice(thread)?;
                state.free(cx, index, cx.time(time)?, stack)?;
            }
            Item::MemDiscard {
                time,
                thread,
                name,
                callstack,
            } => {
                require_no_name(cx)?;
                let stack = cx.event_stack(callstack, true)?;
                // The viewer skips it without advancing its time reference.
                let state = self.0.get_mut(&name);
                let state = state.ok_or("discarding an unknown pool shifts later times")?;
                cx.notice(thread)?;
                for index in std::mem::take(&mut state.live).into_values() {
                    state.free(cx, index, cx.time(time)?, stack.clone())?;
                }
            }
            _ => unreachable!("not an event of a pool"),
        }
        Ok(())
    }

    fn pool(&mut self, cx: &mut Context, named: bool) -> Checked<&mut State> {
        let (key, name) = if named {
            let id = cx.slots.pool.take()?;
            (id, Some(cx.names.string(id)?))
        } else {
            require_no_name(cx)?;
            (0, None)
        };
        cx.model.pools.entry(key).or_insert_with(|| Pool {
            name: name.unwrap_or_else(|| String::new().into()),
            allocations: Vec::new(),
        });
        Ok(self.0.entry(key).or_insert_with(|| State {
            key,
            ..State::default()
        }))
    }
}

impl State {
    fn free(&mut self, cx: &mut Context, index: usize, time: i64, stack: Option<Stack>) -> Checked {
        if let Some(allocation) = self.allocations(cx).get_mut(index) {
            allocation.lifetime.end = Some(time);
            allocation.free_stack = stack;
        }
        self.advance(time)
    }

    fn advance(&mut self, time: i64) -> Checked {
        require!(self.last_change <= time, "a pool goes back in time");
        self.last_change = time;
        Ok(())
    }

    fn allocations<'a>(&self, cx: &'a mut Context) -> &'a mut Vec<Allocation> {
        let pool = cx.model.pools.get_mut(&self.key);
        &mut pool.expect("it is made with its state").allocations
    }
}

fn require_no_name(cx: &Context) -> Checked {
    require!(cx.slots.pool.held().is_none(), "a pool name was never used");
    Ok(())
}
