//! Gives stacks to the threads that were already blocked when the capture met them. No switch shows
//! where such a thread waits, so its stack is read from the live process.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use foldhash::HashSet;
use tracyd_program::Target;
use tracyd_recording::{TaskState, ThreadId};

use crate::inspect::{self, Inspection};
use crate::io_pool::{JobQueue, take_result};
use crate::process::tasks::Tasks;
use crate::sched::timeline::Timeline;

/// Inspects one process at a time, since each inspection walks all of the host's tasks.
pub struct ParkedThreads {
    queue: Arc<JobQueue>,
    inspection: Option<Receiver<io::Result<Inspection>>>,
}

impl ParkedThreads {
    pub fn new(tasks: &Tasks) -> Self {
        Self {
            queue: tasks.context.pool.queue(),
            inspection: None,
        }
    }

    /// Records the stacks that have been read, and starts on the next process. Call it in each round.
    pub fn review(&mut self, tasks: &mut Tasks, timeline: &mut Timeline) {
        if let Some(Ok(inspection)) = take_result(&mut self.inspection) {
            // A thread that has run since it was met has had a switch, with a stack of its own.
            let still = tasks
                .threads_of(inspection.program.pid())
                .filter(|it| !it.has_left_a_cpu);
            let still: HashSet<ThreadId> = still.map(|it| it.id).collect();
            for thread in inspection.intern(&mut timeline.lane) {
                if let Ok(stack) = thread.stack
                    && thread.state != Some(TaskState::Ready)
                    && still.contains(&thread.thread)
                {
                    timeline.wait(thread.thread, stack, 1);
                }
            }
        }
        while self.inspection.is_none()
            && let Some(pid) = tasks.take_found_process()
        {
            self.inspection = inspect::start_on(&self.queue, tasks, pid, tasks.context.folding);
        }
    }

    /// Waits for the inspection that is under way.
    pub fn wait(&self) {
        self.queue.wait();
    }
}
