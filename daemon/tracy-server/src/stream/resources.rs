//! Each process's plots of its usage, and its sampled heap as a memory pool.

use foldhash::HashMap;
use tracyd_protocol::{Item, PlotValue};
use tracyd_recording::{MemoryEvent, ProcessId, StackId, ThreadId, Time, Usage};
use tracyd_report::UsagePlot;

use super::memory::Pool;
use super::names::{TitleKind, UNKNOWN};
use super::omissions::Omission;
use super::timeline::Timeline;

/// So many processes get plots, and so many a pool. More would bury the timeline.
const MAX_PROCESSES: usize = 16;
const HEAP_POOL: &str = "Heap (sampled)";
/// These are the viewer's formats of a plot.
const NUMBER: u8 = 0;
const MEMORY: u8 = 1;

/// What one viewer has been sent of the lane of resources.
#[derive(Default)]
pub struct Resources {
    plots: HashMap<ProcessId, HashMap<UsagePlot, u64>>,
    pools: HashMap<ProcessId, Pool>,
    live: HashMap<u64, LiveBlock>,
}

struct LiveBlock {
    process: ProcessId,
    thread: ThreadId,
    bytes: u64,
    stack: StackId,
}

impl Resources {
    pub fn live_allocations(&self) -> usize {
        self.pools.values().map(Pool::live_allocations).sum()
    }

    pub fn usage(
        &mut self,
        time: Time,
        process: ProcessId,
        usage: Usage,
        t: &mut Timeline,
    ) -> Option<()> {
        if !self.plots.contains_key(&process) {
            // A process that ends in its first interval would have plots of one point.
            (!usage.is_last || self.plots.is_empty()).then_some(())?;
            if self.plots.len() == MAX_PROCESSES {
                return t.out.omit(Omission::Resources);
            }
        }
        let (plots, time) = (self.plots.entry(process).or_default(), t.out.place(time)?);
        for (plot, value) in UsagePlot::ALL
            .into_iter()
            .filter_map(|it| Some((it, it.value(&usage)?)))
        {
            let is_disk = matches!(plot, UsagePlot::Read | UsagePlot::Written);
            let name = match plots.get(&plot) {
                Some(&name) => name,
                None if is_disk && value == 0.0 => continue,
                None => {
                    let name = t.names.issue_title(
                        TitleKind::Plot,
                        plot.name(),
                        &owner(process, t),
                        &mut t.out,
                    )?;
                    let format = if is_disk || plot == UsagePlot::Resident {
                        MEMORY
                    } else {
                        NUMBER
                    };
                    t.out.send(Item::PlotConfig {
                        name,
                        format,
                        step: false,
                        fill: true,
                        color: 0,
                    });
                    *plots.entry(plot).or_insert(name)
                }
            };
            t.out.send(Item::Plot {
                name,
                time,
                value: PlotValue::Double(value),
            });
        }
        Some(())
    }

    /// The viewer gets each sample as one block, of the size that the sample stands for.
    pub fn allocate(
        &mut self,
        time: Time,
        thread: ThreadId,
        stack: StackId,
        (block, bytes): (u64, u64),
        t: &mut Timeline,
    ) -> Option<()> {
        let process = t.recording.thread(thread)?.process;
        if !self.pools.contains_key(&process) {
            if self.pools.len() == MAX_PROCESSES {
                return t.out.omit(Omission::Resources);
            }
            let title =
                t.names
                    .issue_title(TitleKind::Pool, HEAP_POOL, &owner(process, t), &mut t.out)?;
            self.pools.insert(process, Pool::new(Some(title)));
        }
        let live = LiveBlock {
            process,
            thread,
            bytes,
            stack,
        };
        self.send(
            time,
            &live,
            MemoryEvent::Alloc {
                address: address(block),
                size: bytes,
            },
            t,
        )?;
        self.live.insert(block, live);
        Some(())
    }

    pub fn release(&mut self, time: Time, block: u64, bytes: u64, t: &mut Timeline) -> Option<()> {
        let (mut live, address) = (self.live.remove(&block)?, address(block));
        self.send(time, &live, MemoryEvent::Free { address }, t)?;
        live.bytes = live.bytes.checked_sub(bytes).filter(|&it| it > 0)?;
        self.send(
            time,
            &live,
            MemoryEvent::Alloc {
                address,
                size: live.bytes,
            },
            t,
        )?;
        self.live.insert(block, live);
        Some(())
    }

    fn send(
        &mut self,
        time: Time,
        live: &LiveBlock,
        event: MemoryEvent,
        t: &mut Timeline,
    ) -> Option<()> {
        let stack = matches!(event, MemoryEvent::Alloc { .. }).then_some(live.stack);
        let (time, thread) = (t.out.place(time)?, t.actor_tid(live.thread));
        self.pools
            .get_mut(&live.process)?
            .handle(time, thread, event, stack, t)
    }
}

/// A recording has no addresses, so the block's number stands for one.
fn address(block: u64) -> u64 {
    (block << 4) % (1 << 47)
}

fn owner(process: ProcessId, t: &Timeline) -> String {
    (t.recording.process(process)).map_or(UNKNOWN.into(), |it| format!("{} {}", it.name, it.pid))
}
