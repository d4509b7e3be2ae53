//! Scheduling, as the kernel's own trace events.

use foldhash::HashMap;
use tracyd_recording::{Event, TaskState, ThreadId, ThreadKind, Time};

use super::trace::{FTRACE_EVENTS, Trace};
use crate::export::protobuf::{Message, message};
use crate::names::thread_name;

// These are fields of `FtraceEvent`.
const SCHED_SWITCH: u32 = 4;
const SCHED_WAKING: u32 = 20;

const IDLE_TID: u32 = 0;

/// Writes switches and wake-ups as ftrace events.
#[derive(Default)]
pub struct FtraceEvents {
    /// What each CPU runs, if anything, and since when.
    running: HashMap<u16, (Option<ThreadId>, Time)>,
}

impl FtraceEvents {
    pub fn add(&mut self, trace: &mut Trace, event: &Event) {
        match *event {
            Event::Switch {
                time,
                cpu,
                to,
                state,
                ..
            } => self.switch(trace, cpu, to, time, state),
            Event::FoundRunning {
                cpu, thread, since, ..
            } => self.switch(trace, cpu, thread, since, TaskState::Ready),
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
            _ => {}
        }
    }

    fn switch(
        &mut self,
        trace: &mut Trace,
        cpu: u16,
        to: Option<ThreadId>,
        time: Time,
        state: TaskState,
    ) {
        let (from, since) = self.running.get(&cpu).copied().unwrap_or_default();
        if from != to {
            let time = time.max(since);
            self.running.insert(cpu, (to, time));
            if let Some(thread) = from {
                write_run(trace, cpu, thread, since, time, state);
            }
        }
    }
}

/// The CPU shows as idle while it runs a thread that the filter leaves out.
fn write_run(
    trace: &mut Trace,
    cpu: u16,
    thread: ThreadId,
    start: Time,
    end: Time,
    state: TaskState,
) {
    let is_foreign =
        || (trace.recording.thread(thread)).is_some_and(|it| it.kind == ThreadKind::Foreign);
    let is_shown = trace.scope.overlap(thread, start, end) > 0
        || (start < end && trace.touches_range(start, end) && is_foreign());
    if !is_shown {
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
