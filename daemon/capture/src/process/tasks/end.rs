//! Ends processes and threads, and keeps each for as long as records of it may still come.

use tracyd_ebpf::TaskKey;
use tracyd_recording::{Event, ThreadId, Time};

use super::{Process, Tasks};
use crate::options::Scope;
use crate::sched::timeline::Timeline;

/// An exited process is kept for this long, since it still frees its memory and its threads have
/// yet to leave their CPUs.
pub(super) const EXIT_TIME: Time = 2_000_000_000;

/// Without switches, an exited thread is kept for this long, since it is still sampled while it ends.
const THREAD_EXIT_TIME: Time = 1_000_000_000;
/// A profile of the host without switches leaves out the processes that end sooner and have no sample.
const BRIEF_LIFE: Time = 1_000_000_000;

impl Tasks {
    /// Removes a process that the probes have stopped following.
    pub fn expel(&mut self, timeline: &mut Timeline, pid: u32) {
        if self.processes.contains_key(&pid) {
            self.modules.report(format!(
                "process {pid} became privileged or not dumpable, and has left the session; use \
                 sudo to follow it"
            ));
            self.remove_process(timeline, pid);
        }
    }

    pub fn exit(&mut self, timeline: &mut Timeline, pid: u32, status: Option<i32>) {
        let is_negligible = |it: &&mut Process| {
            it.last_stack.is_none() && it.start_time + BRIEF_LIFE > timeline.time
        };
        if self.scope == Scope::Host
            && !timeline.has_switches
            && let Some(process) = self.processes.get_mut(&pid).filter(is_negligible)
        {
            process.has_status = true;
            self.resources
                .iter_mut()
                .for_each(|it| it.forget_process(process.id));
        }
        self.mark_exited(timeline.time, pid);
        // Two threads that exit at once may both report the process's exit.
        let process = self.processes.get_mut(&pid).filter(|it| !it.has_status);
        if let Some((process, status)) = process.zip(status) {
            process.has_status = true;
            timeline.push(Event::ProcessExit {
                time: timeline.time,
                process: process.id,
                status,
            });
        }
    }

    /// The thread is exiting. With switches, it ends only as it leaves its CPU for good.
    pub fn exit_thread(&mut self, timeline: &mut Timeline, key: TaskKey) {
        match self.threads.get(&key) {
            _ if timeline.has_switches => {}
            Some(thread) if self.resources.is_some() => {
                self.exiting_threads
                    .push_back((timeline.time, key, thread.id))
            }
            _ => self.end_thread(timeline, key, None),
        }
    }

    /// The thread has left its CPU for the last time. A list of tasks can be newer than unread
    /// records, so the key may already be a later thread's.
    pub fn end_at_last_switch(&mut self, timeline: &mut Timeline, key: TaskKey) {
        if (self.threads.get(&key)).is_none_or(|it| it.start_time <= timeline.time) {
            self.end_thread(timeline, key, None);
        }
    }

    pub fn end_thread(
        &mut self,
        timeline: &mut Timeline,
        key: TaskKey,
        successor: Option<ThreadId>,
    ) {
        self.note_change(key);
        let Some(thread) = self.threads.remove(&key) else {
            return;
        };
        timeline.end_thread(thread.id, successor);
        if self.by_tid.get(&thread.tid) == Some(&key) {
            self.by_tid.remove(&thread.tid);
        }
        if let Some(process) = self.processes.get_mut(&thread.pid) {
            process.threads.remove(&key);
            process
                .program
                .end_thread(thread.own_tid, thread.id, timeline.time);
            if process.exited && process.threads.is_empty() {
                self.remove_process(timeline, thread.pid);
            }
        }
        self.context.recording.release(thread.id);
    }

    /// Drops the exited threads and processes whose last records were lost, or never come.
    pub(super) fn forget_exited(&mut self, timeline: &mut Timeline) {
        while let Some((_, key, id)) = self
            .exiting_threads
            .pop_front_if(|(exit, ..)| *exit + THREAD_EXIT_TIME < timeline.time)
        {
            if self.threads.get(&key).is_some_and(|it| it.id == id) {
                self.end_thread(timeline, key, None);
            }
        }
        while let Some((_, pid, id)) = self
            .exited
            .pop_front_if(|(exit, ..)| *exit + EXIT_TIME < timeline.time)
        {
            match self.processes.get(&pid).filter(|process| process.id == id) {
                Some(process) if process.may_prove_a_crash => {
                    self.exited.push_back((timeline.time, pid, id))
                }
                Some(_) => self.remove_process(timeline, pid),
                None => {}
            }
        }
    }

    pub(super) fn mark_exited(&mut self, time: Time, pid: u32) {
        if let Some(process) = self
            .processes
            .get_mut(&pid)
            .filter(|process| !process.exited)
        {
            process.exited = true;
            self.resources
                .iter_mut()
                .for_each(|it| it.end_process(time, process.id, true));
            process.program.end(tracyd_sys::now());
            self.exited.push_back((time, pid, process.id));
        }
    }

    pub(super) fn remove_process(&mut self, timeline: &mut Timeline, pid: u32) {
        let Some(process) = self.processes.remove(&pid) else {
            return;
        };
        process.program.end(tracyd_sys::now());
        self.resources
            .iter_mut()
            .for_each(|it| it.end_process(timeline.time, process.id, true));
        for key in process.threads {
            self.end_thread(timeline, key, None);
        }
        self.context.recording.release(process.id);
    }
}
