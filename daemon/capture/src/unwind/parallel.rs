//! Unwinds a large batch on several threads, each taking whole CPUs' rings, before the merge.
//!
//! The shards only read, and see the mappings from before the batch. The merge then has the
//! mappings of each sample's own moment, and unwinds the sample again if those are newer.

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

/// Past this, the merge is the slower part. Each holds an unwinder's caches.
pub const MAX_UNWIND_THREADS: usize = 16;
/// Less than this is not worth the start of a thread.
const BYTES_PER_SHARD: u64 = 1 << 20;

/// What the shards read.
#[derive(Clone, Copy)]
pub struct ProcessView<'a> {
    pub tasks: &'a Tasks,
    pub lane: &'a Lane,
    pub kernel: Option<&'a Kallsyms>,
}

pub struct ParallelUnwinder {
    most: usize,
    unwinders: Vec<StackWalker>,
    by_cpu: Vec<Results>,
}

/// One for each stack in a ring, in its order. `None` is left to the merge.
#[derive(Default)]
struct Results {
    stacks: VecDeque<Option<Unwound>>,
    frames: Vec<Frame>,
}

struct Unwound {
    space_version: u64,
    known: Option<StackId>,
    /// In [`Results::frames`]. Empty for a known stack.
    frames: Range<usize>,
    end: StackEnd,
}

/// A stack that a shard has unwound.
pub struct Ahead<'a>(Unwound, &'a [Frame]);

impl Ahead<'_> {
    pub fn intern_if_current(self, code: CodeAt, lane: &mut Lane) -> Option<StackId> {
        let Self(stack, frames) = self;
        let intern = || lane.intern_stack(&frames[stack.frames], stack.end);
        (stack.space_version == code.space().version()).then(|| stack.known.unwrap_or_else(intern))
    }
}

impl ParallelUnwinder {
    pub fn new() -> Self {
        Self {
            most: thread::available_parallelism().map_or(1, |it| it.get().min(MAX_UNWIND_THREADS)),
            unwinders: Vec::new(),
            by_cpu: Vec::new(),
        }
    }

    pub fn unwind_ahead(&mut self, batch: &Batch, scene: ProcessView) {
        self.by_cpu.clear();
        let rings = || batch.backlogs().iter().filter(|it| it.holds_stacks());
        let worth = rings().map(Backlog::bytes).sum::<u64>() / BYTES_PER_SHARD;
        let count = self.most.min(rings().count()).min(worth as usize);
        if count < 2 {
            return;
        }
        if self.unwinders.len() < count {
            self.unwinders.resize_with(count, StackWalker::default);
        }
        let cpus = rings().map(|it| usize::from(it.cpu()) + 1).max();
        self.by_cpu.resize_with(cpus.unwrap_or(0), Results::default);
        let rings: HashMap<_, _> = rings().map(|it| (usize::from(it.cpu()), it)).collect();
        let jobs = (self.by_cpu.iter_mut().enumerate())
            .filter_map(|(cpu, results)| Some((*rings.get(&cpu)?, results)));
        let jobs = &Mutex::new(jobs);
        let horizon = batch.horizon();
        thread::scope(|scope| {
            for stacks in &mut self.unwinders[..count] {
                let work = move || {
                    let next_job = || jobs.lock().unwrap().next();
                    while let Some((ring, results)) = next_job() {
                        *results = unwind_ring(ring, horizon, scene, stacks);
                    }
                };
                // What no thread takes is left to the merge.
                let _ = (thread::Builder::new().name("unwind".into())).spawn_scoped(scope, work);
            }
        });
    }

    /// Call it for each of the batch's samples and waits, in order.
    #[inline]
    pub fn take(&mut self, cpu: u16) -> Option<Ahead<'_>> {
        let results = self.by_cpu.get_mut(usize::from(cpu))?;
        Some(Ahead(results.stacks.pop_front()??, &results.frames))
    }
}

fn unwind_ring(
    ring: &Backlog,
    horizon: Time,
    scene: ProcessView,
    stacks: &mut StackWalker,
) -> Results {
    let mut results = Results::default();
    // Kept for the whole ring, so that shards do not contend for one process's lock.
    let mut locked = HashMap::default();
    for (time, bytes) in ring.records().take_while(|&(time, _)| time <= horizon) {
        let (task, copy, addresses) = match Record::parse(bytes) {
            Some((
                _,
                Record::Sample {
                    task,
                    stack,
                    kernel,
                },
            )) => (task, stack, kernel),
            Some((_, Record::Wait { task, stack, .. })) => (task, stack, &[][..]),
            _ => continue,
        };
        let code = scene.tasks.threads.get(&task).and_then(|thread| {
            let process = scene.tasks.processes.get(&thread.pid)?;
            let lock = || process.program.code.read().unwrap();
            Some(locked.entry(thread.pid).or_insert_with(lock))
        });
        results.stacks.push_back(code.map(|code| {
            let (frames, end) =
                stacks.walk_sample(Some(code.at(time)), &copy, scene.kernel, addresses);
            let (known, start) = (scene.lane.recent_stack(frames, end), results.frames.len());
            if known.is_none() {
                results.frames.extend(frames);
            }
            Unwound {
                space_version: code.space.version(),
                known,
                frames: start..results.frames.len(),
                end,
            }
        }));
    }
    results
}
