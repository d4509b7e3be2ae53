//! Writes the lane of resources: the samples of memory with their releases, and each process's usage.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_ebpf::{HeapMessage, HeapOperation, MemoryChange, Usage};
use tracyd_recording::{
    Event, Lane, Loss, ProcessId, Recording, SampleKind, Source, StackId, ThreadId, Time,
};

use super::blocks::Blocks;
use super::heap_coverage::HeapCoverage;
use super::usage::UsageMeter;

/// Bounds the memory for the live samples of a session, at about 100 MB. Further samples count as lost.
const MAX_LIVE_BLOCKS: usize = 1 << 21;
/// So many programs are named as lacking heap samples.
const MAX_NOTICES: usize = 16;
const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Where and by whom a sample was taken.
#[derive(Clone, Copy)]
pub struct SampledAt {
    pub time: Time,
    pub cpu: u16,
    pub process: ProcessId,
    pub thread: ThreadId,
    pub stack: StackId,
}

struct ProcessResources {
    meter: UsageMeter,
    pages: Blocks,
    heap: Blocks,
    coverage: HeapCoverage,
}

/// Follows the memory and the usage of a session's processes.
pub struct ResourceRecorder {
    lane: Lane,
    processes: HashMap<ProcessId, ProcessResources>,
    interval: Time,
    interval_start: Time,
    last_block: u64,
    live_blocks: usize,
    lost: u64,
    /// The programs that have been named in a notice.
    named: BTreeSet<Arc<str>>,
    pub notices: Vec<String>,
}

impl ResourceRecorder {
    pub fn new(recording: &Recording, interval: Time) -> Self {
        Self {
            interval,
            lane: recording.lane(Source::Resources),
            processes: HashMap::default(),
            interval_start: recording.info().start,
            last_block: 0,
            live_blocks: 0,
            lost: 0,
            named: BTreeSet::new(),
            notices: Vec::new(),
        }
    }

    /// Takes in a process. What it has inherited stays its parent's.
    pub fn add_process(&mut self, time: Time, id: ProcessId, parent: Option<ProcessId>) {
        self.advance_to(time);
        let coverage = parent
            .and_then(|it| self.processes.get(&it))
            .map(|it| it.coverage.of_child());
        let process = ProcessResources {
            meter: UsageMeter::new(time),
            pages: Blocks::default(),
            heap: Blocks::default(),
            coverage: coverage.unwrap_or_default(),
        };
        self.processes.insert(id, process);
    }

    /// Takes a thread's counts, and those that it had before.
    pub fn add_usage(&mut self, time: Time, id: ProcessId, now: &Usage, before: &Usage) {
        self.advance_to(time);
        if let Some(process) = self.processes.get_mut(&id) {
            process.meter.add(now, before);
        }
    }

    pub fn add_growth(&mut self, at: SampledAt, range: Range<u64>, bytes: u64) {
        let size = (range.end - range.start).max(procfs::page_size());
        self.add_block(
            at,
            |it| &mut it.pages,
            range,
            bytes,
            |block| SampleKind::PageFault { block, size },
        );
        if let Some(process) = self.processes.get_mut(&at.process) {
            process.coverage.add_growth(bytes);
            let gap = process.coverage.gap(false);
            self.tell_gap(at.process, gap);
        }
    }

    pub fn add_allocation(&mut self, at: SampledAt, message: &HeapMessage) {
        let Range { start, end } = message.range;
        // A block is freed whole, and may lie in a mapping that is sampled too.
        let range = match message.operation {
            HeapOperation::Mapped => start..end,
            _ => start..start.saturating_add(1),
        };
        let size = end - start;
        self.add_block(
            at,
            |it| &mut it.heap,
            range,
            message.bytes,
            |block| SampleKind::Allocation { block, size },
        );
        if let Some(process) = self.processes.get_mut(&at.process) {
            process.coverage.add_message(message);
        }
    }

    pub fn change(&mut self, time: Time, id: ProcessId, change: MemoryChange) {
        // A release can split a block, so a program that forges them could fill the memory too.
        if self.live_blocks >= 2 * MAX_LIVE_BLOCKS {
            self.lost += 1;
            return;
        }
        self.edit(time, id, |process, released| match change {
            MemoryChange::Released(range) => process.pages.release(range, released),
            MemoryChange::Moved { range, to } => process.pages.shift(range, to, released),
            MemoryChange::Heap(message) => {
                process.coverage.add_message(&message);
                if message.operation == HeapOperation::Released {
                    process.heap.release(message.range, released);
                }
            }
        });
    }

    /// The process has a new program, and none of its old memory.
    pub fn exec(&mut self, time: Time, id: ProcessId) {
        let mut coverage = HeapCoverage::default();
        self.edit(time, id, |process, released| {
            process.pages.release(EVERYTHING, &mut *released);
            process.heap.release(EVERYTHING, released);
            std::mem::swap(&mut process.coverage, &mut coverage);
        });
        self.lost += coverage.lost_messages();
    }

    /// Writes a process's last usage. What it still holds stays unreleased, since those are its leaks.
    pub fn end_process(&mut self, time: Time, id: ProcessId, has_exited: bool) {
        self.advance_to(time);
        let Some(mut process) = self.processes.remove(&id) else {
            return;
        };
        self.live_blocks -= process.pages.len() + process.heap.len();
        self.lost += process.coverage.lost_messages();
        let recording = self.lane.recording();
        let is_first = recording
            .process(id)
            .is_some_and(|it| it.pid == recording.info().pid);
        self.tell_gap(id, process.coverage.gap(is_first));
        let emit = |time, usage| {
            _ = self.lane.push(&Event::Usage {
                time,
                process: id,
                usage,
            })
        };
        process
            .meter
            .report(self.interval_start, time, has_exited, emit);
    }

    /// Drops a process that has no samples, and leaves no event of it.
    pub fn forget_process(&mut self, id: ProcessId) {
        if let Some(process) = self.processes.remove(&id) {
            self.live_blocks -= process.pages.len() + process.heap.len();
        }
    }

    /// Call it before each flush of the lane that has interned the stacks.
    pub fn flush(&mut self, time: Time) {
        self.advance_to(time);
        if let count @ 1.. = std::mem::take(&mut self.lost) {
            self.lane.push(&Event::Loss {
                time,
                cause: Loss::MemoryEvents,
                count,
            });
        }
        self.lane.flush();
    }

    pub fn finish(&mut self, time: Time) {
        for id in BTreeSet::from_iter(self.processes.keys().copied()) {
            self.end_process(time, id, false);
        }
        self.flush(time);
    }

    fn advance_to(&mut self, time: Time) {
        if time < self.interval_start + self.interval {
            return;
        }
        let start = std::mem::replace(&mut self.interval_start, time);
        for (&id, process) in &mut self.processes {
            let emit = |time, usage| {
                _ = self.lane.push(&Event::Usage {
                    time,
                    process: id,
                    usage,
                })
            };
            process.meter.report(start, time, false, emit);
        }
    }

    fn add_block(
        &mut self,
        at: SampledAt,
        blocks: fn(&mut ProcessResources) -> &mut Blocks,
        range: Range<u64>,
        weight: u64,
        kind: impl FnOnce(u64) -> SampleKind,
    ) {
        if self.live_blocks >= MAX_LIVE_BLOCKS || range.is_empty() {
            self.lost += 1;
            return;
        }
        self.last_block += 1;
        let block = self.last_block;
        self.edit(at.time, at.process, |process, released| {
            // Whatever was there has been released in a way that was not seen.
            blocks(process).release(range.clone(), released);
            blocks(process).add(range, block, weight);
        });
        let SampledAt {
            time,
            thread,
            stack,
            ..
        } = at;
        self.lane.push(&Event::Sample {
            time,
            thread,
            stack,
            kind: kind(block),
            weight,
            cpu: Some(at.cpu),
        });
    }

    /// Lets `work` change a process's blocks, and records the releases that it passes on.
    fn edit(
        &mut self,
        time: Time,
        id: ProcessId,
        work: impl FnOnce(&mut ProcessResources, &mut dyn FnMut(u64, u64)),
    ) {
        let Some(process) = self.processes.get_mut(&id) else {
            return;
        };
        self.live_blocks -= process.pages.len() + process.heap.len();
        work(process, &mut |block, bytes| {
            _ = self.lane.push(&Event::Release { time, block, bytes })
        });
        self.live_blocks += process.pages.len() + process.heap.len();
    }

    fn tell_gap(&mut self, id: ProcessId, gap: Option<&str>) {
        let recording = self.lane.recording();
        if let Some(gap) =
            gap.filter(|_| recording.info().sampled.heap && self.named.len() < MAX_NOTICES)
            && let Some(process) = recording.process(id)
            && self.named.insert(process.name.clone())
        {
            self.notices.push(format!(
                "--heap misses the allocations of {}: {gap}. `tracyd report --growth` shows its memory",
                process.name
            ));
        }
    }
}
