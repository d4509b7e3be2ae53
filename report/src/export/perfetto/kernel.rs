//! Scheduling, as the kernel's own trace events, and samples, as perf's.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_recording::{Event, ModuleId, StackEnd, StackId, TaskState, ThreadId, Time};

use super::trace::{FTRACE_EVENTS, PERF_SAMPLE, TIMESTAMP, Trace};
use crate::export::Entry;
use crate::export::protobuf::{Message, message};
use crate::names::{Names, UNKNOWN, thread_name};
use crate::stacks::stack_of;

// Of `FtraceEvent`.
const SCHED_SWITCH: u32 = 4;
const SCHED_WAKING: u32 = 20;

// Of `InternedData`.
const FUNCTION_NAMES: u32 = 5;
const FRAMES: u32 = 6;
const CALLSTACKS: u32 = 7;
const BUILD_IDS: u32 = 16;
const MAPPING_PATHS: u32 = 17;
const MAPPINGS: u32 = 19;

const IDLE_TID: u32 = 0;
const USER_MODE: u32 = 2;

#[derive(Default)]
pub struct Kernel {
    /// What each CPU runs, and since when.
    running: HashMap<u16, (ThreadId, Time)>,
    cpus: HashMap<ThreadId, u16>,
    stacks: Stacks,
}

impl Kernel {
    pub fn add(&mut self, trace: &mut Trace, event: &Event) {
        let off_cpu = trace.scope.filter.off_cpu;
        match *event {
            Event::Switch {
                time,
                cpu,
                to,
                state,
                ..
            } => {
                if let Some((thread, since)) = self.running.remove(&cpu) {
                    write_run(trace, cpu, thread, since, time, state);
                }
                if let Some(thread) = to {
                    self.running.insert(cpu, (thread, time));
                    self.cpus.insert(thread, cpu);
                }
            }
            Event::Wakeup {
                time,
                cpu,
                thread,
                waker,
            } if trace.scope.has(thread, time) => {
                let waker = waker.map_or(IDLE_TID, |waker| trace.introduce(waker).1);
                let name = thread_name(trace.recording, thread);
                let waking = message()
                    .text(1, &name)
                    .number(2, trace.introduce(thread).1);
                write_ftrace(trace, cpu, time, waker, SCHED_WAKING, waking);
            }
            Event::Sample {
                time,
                thread,
                stack,
            } if !off_cpu => self.sample(trace, time, thread, stack),
            Event::WaitStack {
                time,
                thread,
                stack,
                ..
            } if off_cpu => self.sample(trace, time, thread, stack),
            _ => {}
        }
    }

    fn sample(&mut self, trace: &mut Trace, time: Time, thread: ThreadId, stack: StackId) {
        if trace.scope.has(thread, time)
            && let Some(callstack) = self.stacks.callstack(trace, stack)
        {
            let (pid, tid) = trace.introduce(thread);
            let cpu = self.cpus.get(&thread).copied().unwrap_or(0);
            let sample = message().number(1, cpu).number(2, pid).number(3, tid);
            let sample = sample.number(4, callstack).number(5, USER_MODE);
            trace.packet(
                message()
                    .number(TIMESTAMP, time)
                    .message(PERF_SAMPLE, sample),
            );
        }
    }
}

/// What a CPU runs between the chosen threads is not recorded, so it shows as idle.
fn write_run(
    trace: &mut Trace,
    cpu: u16,
    thread: ThreadId,
    start: Time,
    end: Time,
    state: TaskState,
) {
    if trace.scope.overlap(thread, start, end) == 0 {
        return;
    }
    let (name, (_, tid)) = (
        thread_name(trace.recording, thread),
        trace.introduce(thread),
    );
    let state: u32 = match state {
        TaskState::Ready => 0,
        TaskState::Sleeping | TaskState::Parked => 1,
        TaskState::Uninterruptible | TaskState::Idle => 2,
        TaskState::Stopped => 4,
        TaskState::Traced => 8,
        TaskState::Dead => 16,
    };
    let arrives = message().text(5, &name).number(6, tid);
    write_ftrace(trace, cpu, start, IDLE_TID, SCHED_SWITCH, arrives);
    let leaves = message().text(1, &name).number(2, tid).number(4, state);
    write_ftrace(trace, cpu, end, tid, SCHED_SWITCH, leaves);
}

fn write_ftrace(trace: &mut Trace, cpu: u16, time: Time, tid: u32, kind: u32, details: Message) {
    // Without this field, Perfetto ignores all before the last CPU's first event.
    const PREVIOUS_BUNDLE_END: u32 = 10;
    let event = message().number(1, trace.clamp(time)).number(2, tid);
    let bundle = (message().number(1, cpu).number(PREVIOUS_BUNDLE_END, 0u32))
        .message(2, event.message(kind, details));
    trace.packet(message().message(FTRACE_EVENTS, bundle));
}

/// What has been interned. Perfetto's frames are functions, so an inlined one gets its own.
#[derive(Default)]
struct Stacks {
    callstacks: HashMap<StackId, Option<u64>>,
    /// Outermost first.
    frames: HashMap<Entry, Arc<[u64]>>,
    frame_count: u64,
    modules: HashSet<Option<ModuleId>>,
    names: Names,
}

impl Stacks {
    /// `None` for a thread that had no user context.
    fn callstack(&mut self, trace: &mut Trace, id: StackId) -> Option<u64> {
        if let Some(&known) = self.callstacks.get(&id) {
            return known;
        }
        let stack = stack_of(trace.recording, id);
        let number = (stack.end != StackEnd::NoUserContext).then(|| u64::from(id.0) + 1);
        self.callstacks.insert(id, number);
        let mut callstack = message();
        for entry in Entry::all_of(&stack).rev() {
            let ids = self.frame(trace, entry);
            callstack = ids.iter().fold(callstack, |it, &id| it.number(2, id));
        }
        trace.intern(CALLSTACKS, number?, callstack);
        number
    }

    fn frame(&mut self, trace: &mut Trace, entry: Entry) -> Arc<[u64]> {
        if let Some(known) = self.frames.get(&entry) {
            return known.clone();
        }
        let known_names = self.names.texts.len();
        let functions = entry.functions(trace.recording, &mut self.names);
        for (number, name) in (1..).zip(&self.names.texts).skip(known_names) {
            trace.intern(FUNCTION_NAMES, number, message().text(2, name));
        }
        let place = entry.place(trace.recording);
        let mapping = self.mapping(trace, place.map(|it| it.module));
        let intern = |&function: &usize| {
            self.frame_count += 1;
            let frame = message().number(2, function as u64 + 1).number(3, mapping);
            let frame = frame.number(4, place.map_or(0, |it| it.offset));
            trace.intern(FRAMES, self.frame_count, frame);
            self.frame_count
        };
        let ids: Arc<[u64]> = functions.iter().rev().map(intern).collect();
        self.frames.insert(entry, ids.clone());
        ids
    }

    fn mapping(&mut self, trace: &mut Trace, id: Option<ModuleId>) -> u64 {
        let number = id.map_or(1, |id| u64::from(id.0) + 2);
        if self.modules.insert(id) {
            let module = id.and_then(|id| trace.recording.module(id));
            let (path, build_id) =
                (module.as_ref()).map_or((UNKNOWN, &[][..]), |it| (&it.path, &it.build_id));
            // Perfetto puts a slash before each part of a path.
            let path = path.trim_start_matches('/');
            trace.intern(MAPPING_PATHS, number, message().text(2, path));
            trace.intern(BUILD_IDS, number, message().bytes(2, build_id));
            trace.intern(
                MAPPINGS,
                number,
                message().number(2, number).number(7, number),
            );
        }
        number
    }
}
