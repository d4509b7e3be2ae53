//! A task table for the unit tests, with processes that do not exist.

use std::sync::Arc;

use tracyd_broker::UnprivilegedBroker;
use tracyd_ebpf::{SchedState, Task};
use tracyd_recording::{Recording, Source, Time};
use tracyd_sys::user::Owner;

use crate::files::copies::FileCopies;
use crate::io_pool::IoPool;
use crate::options::CaptureOptions;
use crate::process::modules::Modules;
use crate::process::program::SessionContext;
use crate::process::tasks::Tasks;
use crate::sched::timeline::Timeline;

/// Linux gives out no id this high, so `/proc` has nothing on the tests' processes.
pub const FIRST_ID: u32 = 1 << 23;

pub fn empty_table() -> (Tasks, Timeline) {
    let recording = Recording::new(Default::default(), 16 << 20);
    let timeline = Timeline::new(recording.lane(Source::Kernel), 0);
    let pool = IoPool::new().unwrap();
    let context = SessionContext::new(
        Arc::new(UnprivilegedBroker),
        recording,
        pool,
        Default::default(),
    );
    let copies = Arc::new(FileCopies::new(0));
    let modules = Modules::new(&context, Owner::Current, Arc::default(), copies);
    let tasks = Tasks::new(context, modules, &mut CaptureOptions::default());
    (tasks, timeline)
}

/// A thread of a process that began at `process_start`.
pub fn task(time: Time, pid: u32, tid: u32, process_start: Time) -> Task {
    let mut task = Task::new(time, pid, tid, SchedState(0));
    task.process_start_time = process_start;
    task
}
