//! Tells the waits of threads that have nothing to do from the waits that hold work up.
//!
//! A wait is idle if it is for work or for a timer, and its thread is one of a pool or hardly ever
//! runs. The session's main thread is never idle, since it is what the user waits for.

use foldhash::HashMap;
use tracyd_recording::{Recording, StackId, ThreadId};

use crate::ThreadTimes;
use crate::callers::is_kernel;
use crate::names::{frame_lines, is_tracy_thread, thread_name};
use crate::stacks::stack_of;
use crate::waits::tid;

/// Parts of the names of the functions that wait for work, in lower case.
const FOR_WORK: [&str; 13] = [
    "cond",
    "sem_",
    "poll",
    "select",
    "sleep",
    "park",
    "pause",
    "sigwait",
    "sigtimedwait",
    "sigsuspend",
    "futex",
    "barrier",
    "accept",
];
/// Parts of the names of the functions that wait for a lock or for another thread's end.
const FOR_OTHERS: [&str; 6] = [
    "mutex",
    "rwlock",
    "lll_lock",
    "lock_contended",
    "take_gil",
    "gil]",
];
/// Only this many of the program's innermost frames say how it waits.
const FRAMES_READ: usize = 4;
/// A thread hardly runs if it runs for less than this part of the time that it is blocked.
const RUNNING_DIVISOR: u64 = 100;

/// Judges the waits of one report.
pub(crate) struct IdleWaits<'a> {
    recording: &'a Recording,
    threads: &'a HashMap<ThreadId, ThreadTimes>,
    /// The one thread that waits on each stack, or `None` if several do.
    waiters: HashMap<StackId, Option<ThreadId>>,
    is_for_work: HashMap<StackId, bool>,
}

impl<'a> IdleWaits<'a> {
    pub fn new(
        recording: &'a Recording,
        threads: &'a HashMap<ThreadId, ThreadTimes>,
        waits: impl Iterator<Item = (ThreadId, Option<StackId>)>,
    ) -> Self {
        let mut waiters = HashMap::default();
        for (thread, stack) in waits {
            if let Some(stack) = stack {
                waiters
                    .entry(stack)
                    .or_insert(Some(thread))
                    .take_if(|it| *it != thread);
            }
        }
        Self {
            recording,
            threads,
            waiters,
            is_for_work: HashMap::default(),
        }
    }

    pub fn is_idle(&mut self, thread: ThreadId, stack: Option<StackId>) -> bool {
        let recording = self.recording;
        if tid(recording, thread) == recording.info().pid {
            return false;
        }
        if is_tracy_thread(&thread_name(recording, thread)) {
            return true;
        }
        let times = self.threads.get(&thread);
        let hardly_runs = times.is_some_and(|it| it.running_ns < it.blocked_ns / RUNNING_DIVISOR);
        let Some(stack) = stack else {
            return hardly_runs;
        };
        let is_of_pool = self.waiters.get(&stack) == Some(&None);
        (hardly_runs || is_of_pool)
            && *self
                .is_for_work
                .entry(stack)
                .or_insert_with(|| is_for_work(recording, stack))
    }
}

fn is_for_work(recording: &Recording, stack: StackId) -> bool {
    let frames = stack_of(recording, stack).frames;
    let own = frames
        .iter()
        .filter(|&&it| !is_kernel(recording, it))
        .take(FRAMES_READ);
    let lines = own.flat_map(|&it| frame_lines(recording, it));
    let names = Vec::from_iter(lines.map(|it| it.function.to_lowercase()));
    let has = |parts: &[&str]| {
        names
            .iter()
            .any(|name| parts.iter().any(|it| name.contains(it)))
    };
    // A program that calls `futex` itself does so through `syscall`, as Rust and OpenMP do.
    let is_raw = names
        .first()
        .is_some_and(|it| it == "syscall" || it.contains("+0x"));
    (has(&FOR_WORK) || is_raw) && !has(&FOR_OTHERS)
}
