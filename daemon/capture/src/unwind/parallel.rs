//! Unwinds a large batch on several threads, each taking whole CPUs' rings, before the merge.
//!
//! The threads only read, and see the mappings from before the batch. The merge has the mappings of
//! each sample's own moment, and unwinds the sample again if those are newer.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use foldhash::HashMap;
use tracyd_ebpf::{Backlog, Record};
use tracyd_recording::{Frame, Lane, StackEnd, StackId, Time};

use super::walker::StackWalker;
use crate::input::merge::Batch;
use crate::process::mappings::CodeAt;
use crate::process::tasks::Tasks;
use crate::symbols::kallsyms::Kallsyms;

/// With more threads than this, the merge is the slower part. Each holds an unwinder's caches.
pub const MAX_UNWIND_THREADS: usize = 16;
/// Less stack data than this is not worth the start of a thread.
const MIN_BYTES_PER_THREAD: u64 = 1 << 20;

/// The state of the capture that the unwinding threads read.
#[derive(Clone, Copy)]
pub struct ProcessView<'a> {
    pub tasks: &'a Tasks,
    pub lane: &'a Lane,
    pub kernel: Option<&'a Kallsyms>,
}

/// Unwinds the stacks of a batch ahead of the merge, and keeps them until the merge takes them.
pub struct ParallelUnwinder {
    max_threads: usize,
    walkers: Vec<StackWalker>,
    by_cpu: Vec<RingStacks>,
}

/// The stacks of one ring, in its order. Those that are `None` are left to the merge.
#[derive(Default)]
struct RingStacks {
    stacks: VecDeque<Option<StackEntry>>,
    frames: Vec<Frame>,
}

struct StackEntry {
    space_version: u64,
    /// The stack's id, if the recording already has it.
    known: Option<StackId>,
    /// The stack's part of [`RingStacks::frames`], which is empty if it is known.
    frames: Range<usize>,
    end: StackEnd,
}

/// A stack that was unwound ahead of the merge.
pub struct UnwoundStack<'a>(StackEntry, &'a [Frame]);

impl UnwoundStack<'_> {
    /// Returns `None` if the process's mappings have changed since the stack was unwound.
    pub fn intern_if_current(self, code: CodeAt, lane: &mut Lane) -> Option<StackId> {
        let Self(stack, frames) = self;
        let intern = || lane.intern_stack(&frames[stack.frames], stack.end);
        (stack.space_version == code.space().version()).then(|| stack.known.unwrap_or_else(intern))
    }
}

impl ParallelUnwinder {
    pub fn new() -> Self {
        Self {
            max_threads: thread::available_parallelism()
                .map_or(1, |it| it.get().min(MAX_UNWIND_THREADS)),
            walkers: Vec::new(),
            by_cpu: Vec::new(),
        }
    }

    pub fn unwind_ahead(&mut self, batch: &Batch, view: ProcessView) {
        self.by_cpu.clear();
        self.walkers.iter_mut().for_each(|it| it.names.trim());
        let rings = || batch.backlogs().iter().filter(|it| it.holds_stacks());
        let worth = rings().map(Backlog::bytes).sum::<u64>() / MIN_BYTES_PER_THREAD;
        let count = self.max_threads.min(rings().count()).min(worth as usize);
        if count < 2 {
            return;
        }
        if self.walkers.len() < count {
            self.walkers
                .resize_with(count, || StackWalker::new(&view.tasks.context));
        }
        let cpus = rings().map(|it| usize::from(it.cpu()) + 1).max();
        self.by_cpu
            .resize_with(cpus.unwrap_or(0), RingStacks::default);
        let rings: HashMap<_, _> = rings().map(|it| (usize::from(it.cpu()), it)).collect();
        let jobs = (self.by_cpu.iter_mut().enumerate())
            .filter_map(|(cpu, results)| Some((*rings.get(&cpu)?, results)));
        let jobs = &Mutex::new(jobs);
        let horizon = batch.horizon();
        thread::scope(|scope| {
            for walker in &mut self.walkers[..count] {
                let work = move || {
                    let next_job = || jobs.lock().unwrap().next();
                    while let Some((ring, results)) = next_job() {
                        *results = unwind_ring(ring, horizon, view, walker);
                    }
                };
                let builder = thread::Builder::new().name("unwind".into());
                if let Err(error) = builder.spawn_scoped(scope, work) {
                    // The merge unwinds the rings that no thread takes.
                    tracing::debug!(%error, "cannot start an unwinding thread");
                }
            }
        });
        let unwound = self.by_cpu.iter().flat_map(|it| &it.stacks).flatten();
        tracing::debug!(
            threads = count,
            stacks = unwound.count(),
            "unwound in parallel"
        );
    }

    /// Returns the next stack of `cpu`. Call it for each of the batch's samples and waits, in
    /// order.
    #[inline]
    pub fn take(&mut self, cpu: u16) -> Option<UnwoundStack<'_>> {
        let results = self.by_cpu.get_mut(usize::from(cpu))?;
        Some(UnwoundStack(results.stacks.pop_front()??, &results.frames))
    }
}

fn unwind_ring(
    ring: &Backlog,
    horizon: Time,
    view: ProcessView,
    walker: &mut StackWalker,
) -> RingStacks {
    let mut results = RingStacks::default();
    // Locks are kept for the whole ring, so that threads do not contend for one process's lock.
    let mut locked = HashMap::default();
    for (time, bytes) in ring.records().take_while(|&(time, _)| time <= horizon) {
        let record = Record::parse(bytes);
        let Some((task, copy, addresses)) = record.as_ref().and_then(|it| it.1.sampled_stack())
        else {
            continue;
        };
        let code = view.tasks.threads.get(&task).and_then(|thread| {
            // A queue that is idle stays so until the merge goes on, so no writer can contend.
            let process = view.tasks.processes.get(&thread.pid);
            let process = process.filter(|it| !it.loader.queue.is_busy())?;
            let lock = || process.program.code.read().unwrap();
            Some((thread.pid, locked.entry(thread.pid).or_insert_with(lock)))
        });
        results.stacks.push_back(code.and_then(|(pid, code)| {
            let find_thread = |tid| view.tasks.thread_by_own_id(pid, tid);
            let (frames, end) = walker.walk_sample(
                Some(code.at(time)),
                (copy, None),
                (view.kernel, addresses),
                &find_thread,
            );
            // The merge may be able to fill the holes.
            (end.is_complete() || !copy.has_holes()).then_some(())?;
            let (known, start) = (view.lane.recent_stack(frames, end), results.frames.len());
            if known.is_none() {
                results.frames.extend(frames);
            }
            Some(StackEntry {
                space_version: code.space.version(),
                known,
                frames: start..results.frames.len(),
                end,
            })
        }));
    }
    results
}
