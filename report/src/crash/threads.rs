//! Threads with their frames, and who waits for whom.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tracyd_recording::{
    FrameId, FrameVariables, NoStack, Recording, StackEnd, StackId, TaskState, ThreadStack,
};

use super::details::VariableReport;
use super::hex::Hex;
use crate::names::{address_of, frame_lines, module_path, thread_name};

/// Bounds the memory for the distinct stacks of one report. Further stacks keep their innermost
/// `FRAMES_PAST_LIMIT` frames, and are marked as truncated.
const MAX_FRAMES: usize = 1 << 21;
const FRAMES_PAST_LIMIT: usize = 64;

/// The stacks of a process's threads. It serialises to the output of `tracyd stacks --json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadsReport {
    pub threads: Vec<ThreadReport>,
    /// Cycles of thread ids: each waits for a mutex that the next holds, and the last for the first.
    pub deadlocks: Vec<Vec<u32>>,
}

/// One thread with its stack, its zones and what it waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadReport {
    pub tid: u32,
    pub name: Arc<str>,
    pub crashed: bool,
    /// The state is a word such as `running` or `sleeping`, and is `None` in a process that is
    /// dying.
    pub state: Option<String>,
    pub waits_for: Option<MutexReport>,
    /// The zones that were open, innermost first.
    pub zones: Vec<Arc<str>>,
    /// Innermost first.
    pub frames: Arc<[CrashFrame]>,
    /// This is `complete`, or says why there are no further frames, or none at all.
    pub stack_end: String,
}

/// The mutex that a thread waits for, and its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MutexReport {
    pub mutex: Hex,
    /// A thread id. `None` when the owner is no longer a thread of this process.
    pub owner: Option<u32>,
}

/// One function of a thread's stack, with its source line and its address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CrashFrame {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
    pub module: Arc<str>,
    pub offset: u64,
    /// Whether it is inlined into the next frame.
    pub inlined: bool,
    /// Only the frames of a crashed thread have any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<VariableReport>,
}

impl ThreadsReport {
    /// Keeps the order of `threads`.
    pub fn of(recording: &Recording, threads: &[ThreadStack]) -> Self {
        Self::sharing(&mut CrashStacks::new(recording), threads)
    }

    pub(super) fn sharing(stacks: &mut CrashStacks, threads: &[ThreadStack]) -> Self {
        let recording = stacks.recording;
        // The crashed thread comes first, so that the limit cuts its stack last.
        for thread in threads.iter().filter(|thread| thread.crashed) {
            stacks.of(thread.stack);
        }
        let tid = |thread| recording.thread(thread).map_or(0, |it| it.tid);
        let report = |thread: &ThreadStack| {
            let (frames, end) = stacks.of(thread.stack);
            ThreadReport {
                tid: tid(thread.thread),
                name: thread_name(recording, thread.thread),
                crashed: thread.crashed,
                state: thread.state.map(|state| state_key(state).into()),
                waits_for: thread.waits_for.map(|wait| MutexReport {
                    mutex: Hex(wait.mutex),
                    owner: wait.owner.map(tid),
                }),
                zones: Vec::new(),
                frames,
                stack_end: end.into(),
            }
        };
        let threads: Vec<_> = threads.iter().map(report).collect();
        let deadlocks = deadlocks(&threads);
        Self { threads, deadlocks }
    }
}

type Frames = (Arc<[CrashFrame]>, &'static str);

/// A cache that expands each stack once, and counts the frames against `MAX_FRAMES`.
pub(super) struct CrashStacks<'a> {
    pub recording: &'a Recording,
    known: HashMap<StackId, Frames>,
    frames: usize,
}

impl<'a> CrashStacks<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        Self {
            recording,
            known: HashMap::default(),
            frames: 0,
        }
    }

    /// Puts variables into a copy of `frames`, which come from `stack`, while the limit allows.
    pub fn add_variables(
        &mut self,
        frames: &mut Arc<[CrashFrame]>,
        stack: StackId,
        variables: &[FrameVariables],
    ) {
        let has_work = !variables.is_empty() && self.frames < MAX_FRAMES;
        let Some(stack) = self.recording.stack(stack).filter(|_| has_work) else {
            return;
        };
        self.frames += frames.len();
        let (mut rest, mut variables) = (Arc::make_mut(frames), variables.iter().peekable());
        for (index, &id) in (0..).zip(&*stack.frames) {
            let count = frame_lines(self.recording, id).len();
            let Some(functions) = rest.split_off_mut(..count).filter(|_| variables.len() > 0)
            else {
                break;
            };
            // If the counts differ, nothing tells which function has which variables.
            let found = variables.next_if(|it| it.frame == index);
            let lists = found.iter().filter(|it| it.functions.len() == count);
            for (function, list) in functions.iter_mut().zip(lists.flat_map(|it| &it.functions)) {
                function.variables = list.iter().map(VariableReport::of).collect();
            }
        }
    }

    fn of(&mut self, stack: Result<StackId, NoStack>) -> Frames {
        let id = match stack {
            Ok(id) => id,
            Err(reason) => return (Arc::default(), missing_key(reason)),
        };
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let Some(stack) = self.recording.stack(id) else {
            return (Arc::default(), "damaged");
        };
        let room = MAX_FRAMES.saturating_sub(self.frames);
        let mut all = (stack.frames.iter()).flat_map(|&id| functions(self.recording, id));
        let frames: Arc<[_]> = all.by_ref().take(room.max(FRAMES_PAST_LIMIT)).collect();
        let end = end_key(all.next().map_or(stack.end, |_| StackEnd::Truncated));
        self.frames += frames.len();
        self.known.entry(id).or_insert((frames, end)).clone()
    }
}

fn functions(recording: &Recording, id: FrameId) -> impl Iterator<Item = CrashFrame> + use<> {
    let (mut lines, module) = (frame_lines(recording, id), module_path(recording, id));
    // A crash is about one instruction, and not about its whole function.
    if recording.symbol(id).is_none_or(|it| it.frames.is_empty()) {
        lines[0].function = address_of(recording, id);
    }
    let offset = recording.frame(id).map_or(0, |frame| frame.offset);
    let callers = (0..lines.len()).rev();
    (lines.into_iter().zip(callers)).map(move |(line, callers)| CrashFrame {
        function: line.function,
        file: line.file,
        line: line.line,
        module: module.clone(),
        offset,
        inlined: callers > 0,
        variables: Vec::new(),
    })
}

/// Each thread waits for at most one other, so every walk ends or runs into one cycle.
fn deadlocks(threads: &[ThreadReport]) -> Vec<Vec<u32>> {
    let wait = |thread: &ThreadReport| Some((thread.tid, thread.waits_for?.owner?));
    let mut unvisited: HashMap<u32, u32> = threads.iter().filter_map(wait).collect();
    let cycle_from = |thread: &ThreadReport| {
        let (mut path, mut tid) = (Vec::new(), thread.tid);
        while let Some(owner) = unvisited.remove(&tid) {
            path.push(tid);
            tid = owner;
        }
        let start = path.iter().position(|&it| it == tid)?;
        Some(path.split_off(start))
    };
    threads.iter().filter_map(cycle_from).collect()
}

fn state_key(state: TaskState) -> &'static str {
    match state {
        TaskState::Ready => "running",
        TaskState::Sleeping => "sleeping",
        TaskState::Uninterruptible => "uninterruptible",
        TaskState::Idle => "idle",
        TaskState::Stopped => "stopped",
        TaskState::Traced => "traced",
        TaskState::Parked => "parked",
        TaskState::Dead => "dead",
    }
}

fn end_key(end: StackEnd) -> &'static str {
    match end {
        StackEnd::Complete => "complete",
        StackEnd::CompleteByFramePointers => "by_frame_pointers",
        StackEnd::NoUserContext => "no_user_context",
        StackEnd::Client | StackEnd::Truncated => "truncated",
        StackEnd::UnreadableStack | StackEnd::Unknown => "unreadable_stack",
        StackEnd::UnmappedCode => "unmapped_code",
        StackEnd::NoUnwindRule => "no_unwind_rule",
        StackEnd::BadUnwindRule => "bad_unwind_rule",
    }
}

fn missing_key(reason: NoStack) -> &'static str {
    match reason {
        NoStack::Exited => "exited",
        NoStack::BufferFull => "buffer_full",
        NoStack::Stuck => "stuck",
        NoStack::Moving => "moving",
    }
}

impl ThreadReport {
    /// Why its stack is cut or missing, in words. `None` when it is complete.
    pub fn shortfall(&self) -> Option<String> {
        let reason = match self.stack_end.as_str() {
            "complete" => return None,
            "by_frame_pointers" => {
                return Some("found in part by frame pointers, so a caller may be missing".into());
            }
            "no_user_context" => "the thread was not running the program's code",
            "truncated" => "it is deeper than what tracyd copies",
            "unreadable_stack" => "its memory could not be read",
            "unmapped_code" => "an address lies outside all code, so the stack may be overwritten",
            "no_unwind_rule" => "this code has no unwind tables",
            "bad_unwind_rule" => "the unwind tables do not fit, so the stack may be overwritten",
            "exited" => "the thread was already exiting",
            "buffer_full" => "the kernel's buffer for crashes was full",
            "stuck" => "the thread stayed in the kernel and never took the signal",
            "moving" => "the thread kept moving while its stack was read",
            "damaged" => "the recording is damaged",
            other => other,
        };
        Some(match self.frames.is_empty() {
            true => format!("no stack: {reason}"),
            false => format!("stack cut here: {reason}"),
        })
    }
}
