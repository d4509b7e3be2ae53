//! Where the CPU time went.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Hold, Recording, Stack, StackEnd, StackId, ThreadId};

use crate::groups::groups;
use crate::modules::{ModuleTime, Modules};
use crate::names::{UNKNOWN, module_path};
use crate::processes::{Grouping, process_of};
use crate::rows::{FunctionName, Row, Rows, Sum};
use crate::stacks::stack_of;
use crate::unnamed_code::UnnamedCode;
use crate::{Group, Label, add};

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
    /// How to get names for JIT code that lacks them. The report's notes have these too.
    #[serde(skip)]
    pub hints: Vec<String>,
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
    #[serde(flatten)]
    pub name: FunctionName,
    /// Samples in the function itself.
    pub self_samples: u64,
    /// Samples in it or in what it called.
    pub total_samples: u64,
    /// The CPU time that those stand for. It stays right when the sampling rate changes.
    pub self_ns: u64,
    pub total_ns: u64,
}

impl From<Row> for Function {
    fn from(Row { name, own, total }: Row) -> Self {
        Self {
            name,
            self_samples: own.count,
            total_samples: total.count,
            self_ns: own.weight,
            total_ns: total.weight,
        }
    }
}

/// The parts of a report that come from samples of CPU time.
pub(crate) struct SampleLists {
    pub samples: Samples,
    pub by_thread: HashMap<ThreadId, u64>,
    pub functions: Vec<Function>,
    pub callers: Vec<Function>,
    pub modules: Vec<ModuleTime>,
    pub groups: BTreeMap<Label, Vec<Group>>,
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

    pub fn finish(&self, recording: &Recording) -> SampleLists {
        let (mut samples, mut by_thread) = (Samples::default(), HashMap::default());
        let (mut cut, mut modules) = (BTreeMap::new(), Modules::default());
        let times = self.counts.iter().map(|(key, &(_, ns))| (key.0, ns));
        let grouping = Grouping::of_threads(recording, times);
        let (mut rows, mut unnamed, mut by_process) =
            (Rows::default(), UnnamedCode::default(), BTreeMap::new());
        for (thread, stack, (count, ns)) in self.stacks(recording) {
            let process = process_of(recording, thread);
            let group = grouping.index(process);
            let (calls, end) = rows.names.calls(recording, &stack);
            let sum = Sum {
                count,
                weight: ns,
                variance: 0.0,
            };
            rows.add(group, &calls, sum);
            if let Some(process) = process {
                let total: &mut Sum = by_process.entry(process).or_default();
                add(&mut total.count, count);
                add(&mut total.weight, ns);
            }
            modules.add(recording, stack.frames.first().copied(), sum);
            add(&mut samples.total_ns, ns);
            let of_thread = by_thread.entry(thread).or_default();
            if end == StackEnd::Unknown {
                add(&mut samples.unknown_ns, ns);
                continue;
            }
            samples.total += count;
            *of_thread += count;
            if let Some(process) = process {
                unnamed.add(recording, process, &stack, count);
            }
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
        samples.hints = unnamed.hints(recording);
        let [functions, callers] = rows.finish(&grouping);
        SampleLists {
            samples,
            by_thread,
            functions,
            callers,
            modules: modules.finish(),
            groups: groups(recording, &by_process),
        }
    }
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
