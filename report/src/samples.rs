//! Where the CPU time went.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Hold, Recording, Stack, StackEnd, StackId, ThreadId};

use crate::add;
use crate::names::{NameTable, UNKNOWN, module_path, root_name};
use crate::processes::{Grouping, ProcessGroup, process_of};
use crate::stacks::stack_of;

/// Keeps a report short. It lists only so many of the hottest functions, and of the hottest
/// callers.
const MAX_FUNCTIONS: usize = 100;
/// Bounds the work for one stack, at twice as many functions as the deepest stack that is copied
/// has frames. A deeper one is counted in `samples.cut`.
const MAX_DEPTH: usize = 1 << 17;

/// How many samples there are, and how complete their stacks are.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Samples {
    pub total: u64,
    /// The CPU time that they stand for, and `unknown_ns`.
    pub total_ns: u64,
    /// CPU time whose samples were lost, or could not be taken.
    pub unknown_ns: u64,
    pub complete: u64,
    /// Those of `complete` that were found in part by frame pointers, and so may lack a frame.
    pub by_frame_pointers: u64,
    pub lost: u64,
    /// Those of `complete` that were taken while a thread had no user stack, as in exec or exit.
    pub without_user_context: u64,
    pub cut: Vec<CutStacks>,
}

/// The number of stacks that were cut in one module for one reason.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CutStacks {
    pub reason: &'static str,
    /// The module of the last frame that was found.
    pub module: Arc<str>,
    pub count: u64,
}

/// The CPU time of one function in one group of processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Function {
    pub function: Arc<str>,
    #[serde(flatten)]
    pub process: ProcessGroup,
    /// Samples in the function itself.
    pub self_samples: u64,
    /// Samples in it or in what it called.
    pub total_samples: u64,
    /// The CPU time that those stand for. It stays right when the sampling rate changes.
    pub self_ns: u64,
    pub total_ns: u64,
}

/// Samples and their nanoseconds, by thread and stack.
pub(crate) struct SampleCounts {
    counts: HashMap<(ThreadId, StackId), (u64, u64)>,
    /// The sampling period that holds now.
    pub period_ns: u64,
    hold: Hold,
}

impl SampleCounts {
    pub fn new(recording: &Recording) -> Self {
        Self {
            counts: HashMap::default(),
            period_ns: recording.info().sampling_period_ns,
            hold: recording.empty_hold(),
        }
    }

    pub fn add(&mut self, thread: ThreadId, stack: StackId, weight: u64) {
        let (count, ns) = self.counts.entry((thread, stack)).or_insert_with(|| {
            self.hold.add(thread);
            self.hold.add(stack);
            (0, 0)
        });
        *count += 1;
        add(ns, self.period_ns.saturating_mul(weight));
    }

    /// Yields the stacks in the order of their ids.
    fn stacks(&self, recording: &Recording) -> impl Iterator<Item = (ThreadId, Stack, (u64, u64))> {
        let mut counts: Vec<_> = self.counts.iter().collect();
        counts.sort_unstable();
        counts
            .into_iter()
            .map(|(&(thread, stack), &count)| (thread, stack_of(recording, stack), count))
    }

    /// Returns also the samples of each thread, the hottest functions and the hottest callers.
    pub fn finish(
        &self,
        recording: &Recording,
    ) -> (Samples, HashMap<ThreadId, u64>, [Vec<Function>; 2]) {
        let (mut samples, mut by_thread) = (Samples::default(), HashMap::default());
        let mut cut = BTreeMap::new();
        let times = self.counts.iter().map(|(key, &(_, ns))| (key.0, ns));
        let grouping = Grouping::of_threads(recording, times);
        let mut rows = Rows::default();
        for (thread, stack, (count, ns)) in self.stacks(recording) {
            let group = grouping.index(process_of(recording, thread));
            let end = rows.add(recording, group, &stack, count, ns);
            add(&mut samples.total_ns, ns);
            let of_thread = by_thread.entry(thread).or_default();
            if end == StackEnd::Unknown {
                add(&mut samples.unknown_ns, ns);
                continue;
            }
            samples.total += count;
            *of_thread += count;
            samples.by_frame_pointers +=
                count * u64::from(end == StackEnd::CompleteByFramePointers);
            samples.without_user_context += count * u64::from(end == StackEnd::NoUserContext);
            match cut_reason(end) {
                None => samples.complete += count,
                Some(reason) => {
                    let module = stack.frames.last().map(|&it| module_path(recording, it));
                    let module = module.unwrap_or_else(|| UNKNOWN.into());
                    *cut.entry((reason, module)).or_default() += count;
                }
            }
        }
        let cut = cut.into_iter().map(|((reason, module), count)| CutStacks {
            reason,
            module,
            count,
        });
        samples.cut = cut.collect();
        samples.cut.sort_by_key(|cut| Reverse(cut.count));
        (samples, by_thread, rows.finish(&grouping))
    }
}

/// The time of each function in each group of processes.
#[derive(Default)]
struct Rows {
    names: NameTable,
    /// These index `functions`, by the group and the number of the name.
    indexes: HashMap<(usize, usize), usize>,
    /// With each function, the last stack that counted it, since a recursive one counts once.
    functions: Vec<(Function, usize)>,
    /// The same for each caller and callee.
    calls: HashMap<(usize, usize), (u64, usize)>,
    stacks: usize,
}

impl Rows {
    /// Returns the stack's end, which is a cut if it is too deep to count whole.
    fn add(
        &mut self,
        recording: &Recording,
        group: usize,
        stack: &Stack,
        count: u64,
        ns: u64,
    ) -> StackEnd {
        self.stacks += 1;
        let (mut callee, mut depth) = (None, 0);
        for &frame in stack.frames.iter() {
            let numbers = self.names.of_frame(recording, frame);
            depth += numbers.len();
            if depth > MAX_DEPTH {
                return StackEnd::Truncated;
            }
            for &number in numbers.iter() {
                callee = Some(self.count((group, number), callee, count, ns));
            }
        }
        if let Some(root) = root_name(stack.end) {
            let number = self.names.number(root.into());
            self.count((group, number), callee, count, ns);
        }
        stack.end
    }

    /// Returns the function's index.
    fn count(&mut self, key: (usize, usize), callee: Option<usize>, count: u64, ns: u64) -> usize {
        let index = *self.indexes.entry(key).or_insert_with(|| {
            self.functions.push(Default::default());
            self.functions.len() - 1
        });
        let (function, counted_in) = &mut self.functions[index];
        if callee.is_none() {
            function.self_samples += count;
            add(&mut function.self_ns, ns);
        }
        if std::mem::replace(counted_in, self.stacks) != self.stacks {
            function.total_samples += count;
            add(&mut function.total_ns, ns);
        }
        if let Some(callee) = callee.filter(|&it| it != index) {
            let (total, counted_in) = self.calls.entry((index, callee)).or_default();
            if std::mem::replace(counted_in, self.stacks) != self.stacks {
                *total += count;
            }
        }
        index
    }

    /// The hottest functions and the hottest callers.
    fn finish(self, grouping: &Grouping) -> [Vec<Function>; 2] {
        let mut functions = Vec::from_iter(self.functions.into_iter().map(|(it, _)| it));
        for ((group, name), index) in self.indexes {
            functions[index].function = self.names.texts[name].clone();
            functions[index].process = grouping.groups[group].clone();
        }
        let calls = self.calls.into_iter().map(|(pair, it)| (pair, it.0));
        let mut callers = branching(&functions, calls);
        callers.truncate(MAX_FUNCTIONS);
        functions.sort_by_key(|it| Reverse((it.self_ns, it.total_ns)));
        functions.truncate(MAX_FUNCTIONS);
        [functions, callers]
    }
}

/// The functions that call others, by their total. One that only hands its time to another caller,
/// as the many between a thread's entry and its loop do, tells nothing more than that one.
fn branching(
    functions: &[Function],
    calls: impl Iterator<Item = ((usize, usize), u64)>,
) -> Vec<Function> {
    let calls_others = |it: &Function| it.self_samples * 2 < it.total_samples;
    let mut is_listed: Vec<_> = functions.iter().map(calls_others).collect();
    for ((caller, callee), samples) in calls {
        let is_all = |function: usize| samples * 100 >= functions[function].total_samples * 98;
        is_listed[caller] &=
            !(is_all(caller) && is_all(callee) && calls_others(&functions[callee]));
    }
    let listed = functions
        .iter()
        .zip(is_listed)
        .filter(|&(_, is_listed)| is_listed);
    let mut callers: Vec<_> = listed.map(|(function, _)| function.clone()).collect();
    callers.sort_by_key(|it| Reverse(it.total_ns));
    callers
}

fn cut_reason(end: StackEnd) -> Option<&'static str> {
    Some(match end {
        StackEnd::Complete
        | StackEnd::CompleteByFramePointers
        | StackEnd::NoUserContext
        | StackEnd::Unknown => {
            return None;
        }
        StackEnd::Client => "client_depth",
        StackEnd::Truncated => "too_deep",
        StackEnd::UnreadableStack => "unreadable_stack",
        StackEnd::UnmappedCode => "unmapped_code",
        StackEnd::NoUnwindRule => "no_unwind_rule",
        StackEnd::BadUnwindRule => "bad_unwind_rule",
    })
}
