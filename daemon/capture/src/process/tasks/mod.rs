//! The session's processes and threads, through fork, exec and exit.

mod files;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{Task, TaskKey, Usage};
use tracyd_program::PROFILER_THREAD;
use tracyd_recording::{self as recorded, Event, ProcessId, TaskState, ThreadId, ThreadKind, Time};

use super::loader::Loader;
use super::mapped_file::Audience;
use super::modules::Modules;
use super::program::{Program, SessionContext};
use crate::io_pool::JobQueue;
use crate::options::{CaptureOptions, OnProgram, Opening, Sampling, Scope};
use crate::resources::recorder::ResourceRecorder;
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;

/// An exited process is kept for this long, since it still frees its memory and its threads have
/// yet to leave their CPUs.
const EXIT_TIME: Time = 2_000_000_000;

/// Without switches, an exited thread is kept for this long, since it is still sampled while it ends.
const THREAD_EXIT_TIME: Time = 1_000_000_000;
/// A profile of the host without switches leaves out the processes that end sooner and have no sample.
const BRIEF_LIFE: Time = 1_000_000_000;

/// The record of an exec's end is taken for lost after this long.
const MAX_EXEC: Time = 2_000_000_000;

/// A followed thread.
pub struct Thread {
    pub id: ThreadId,
    pub pid: u32,
    /// Something in the recording shows it running its present program.
    pub has_history: bool,
    pub has_left_a_cpu: bool,
    pub tid: u32,
    /// Its counts when they were last seen.
    usage: Usage,
    own_tid: u32,
    start_time: Time,
}

/// A followed process.
pub struct Process {
    pub program: Arc<Program>,
    pub loader: Arc<Loader>,
    /// The process is in the middle of an exec, or is held before its first.
    pub in_exec: bool,
    /// The process is the child of `run` before its first exec, and so still a copy of tracyd.
    pub is_held: bool,
    /// A thread's name shows that its program has a Tracy client.
    pub has_client: bool,
    /// The process has exited, but a thread may still report a fault. So the session keeps it and
    /// waits.
    pub may_prove_a_crash: bool,
    pub id: ProcessId,
    start_time: Time,
    met_at: Time,
    exec_began: Option<Time>,
    /// Its user when it started its program. That is unknown during an exec.
    pub uid: Option<u32>,
    /// Set while a lazy capture only lists its mappings. It is how many records have added to the list.
    unopened: Option<usize>,
    /// When it last gave a stack. Only a capture that opens files at need notes that.
    last_stack: Option<Time>,
    is_kernel_thread: bool,
    threads: HashSet<TaskKey>,
    exited: bool,
    has_status: bool,
    is_hung: bool,
    /// Its cgroup is read once for each program. Until then it has its parent's.
    has_cgroup: bool,
    /// The user has been told that its queue is overdue.
    is_reported_overdue: bool,
}

impl Process {
    fn audience(&self, scope: Scope) -> Audience {
        match scope {
            Scope::HostByUser => Audience::User(self.uid),
            Scope::Host => Audience::User(Some(0)),
            Scope::Process(_) | Scope::Descendants => Audience::Session,
        }
    }

    pub fn has_open_files(&self) -> bool {
        self.unopened.is_none()
    }

    fn has_lost_exec(&self, time: Time) -> bool {
        !self.exited && (self.exec_began).is_some_and(|began| began + MAX_EXEC < time)
    }
}

/// The table of a capture's processes and threads.
pub struct Tasks {
    pub threads: HashMap<TaskKey, Thread>,
    pub processes: HashMap<u32, Process>,
    pub modules: Arc<Modules>,
    pub context: Arc<SessionContext>,
    /// Set if the capture is a profile.
    pub resources: Option<ResourceRecorder>,
    scope: Scope,
    opening: Opening,
    on_program: Option<OnProgram>,
    by_tid: HashMap<u32, TaskKey>,
    /// The exited processes, oldest first, each with the time of its exit and its pid.
    exited: VecDeque<(Time, u32, ProcessId)>,
    /// The same for the exited threads whose last switch no record will show.
    exiting_threads: VecDeque<(Time, TaskKey, ThreadId)>,
    /// The threads that records have changed since a list of tasks was requested, while that list
    /// is on its way. The list may be out of date on these.
    newer_than_list: Option<HashSet<TaskKey>>,
    closing_queue: Arc<JobQueue>,
    /// The processes that were found with a blocked thread, whose stack is yet to be read.
    found_blocked: VecDeque<u32>,
    /// Mappings that were dropped, since too many waited to be opened.
    pub dropped_mappings: u64,
    /// The processes whose exit is still to be handled. `/proc` has nothing on them any more.
    pub gone_by_now: HashSet<u32>,
}

impl Tasks {
    pub fn new(
        context: Arc<SessionContext>,
        modules: Modules,
        options: &mut CaptureOptions,
    ) -> Self {
        Self {
            threads: HashMap::default(),
            processes: HashMap::default(),
            modules: modules.into(),
            resources: matches!(options.sampling, Sampling::Profile { .. })
                .then(|| ResourceRecorder::new(&context.recording, options.upkeep_interval())),
            scope: options.scope,
            opening: options.opening,
            exiting_threads: VecDeque::new(),
            on_program: options.on_program.take(),
            by_tid: HashMap::default(),
            exited: VecDeque::new(),
            newer_than_list: None,
            closing_queue: context.pool.queue(),
            dropped_mappings: 0,
            found_blocked: VecDeque::new(),
            gone_by_now: HashSet::default(),
            context,
        }
    }

    /// The queues of the processes whose files are being opened.
    pub fn busy_queues(&self) -> Vec<Arc<JobQueue>> {
        let queues = self.processes.values().map(|it| &it.loader.queue);
        queues.filter(|it| it.is_busy()).cloned().collect()
    }

    /// Takes a process that was found with a blocked thread, once its files are open.
    pub fn take_found_process(&mut self) -> Option<u32> {
        let is_ready = |pid: &u32| {
            self.processes
                .get(pid)
                .is_none_or(|it| !it.loader.queue.is_busy())
        };
        let pid = self
            .found_blocked
            .remove(self.found_blocked.iter().position(is_ready)?)?;
        self.found_blocked.retain(|&it| it != pid);
        Some(pid)
    }

    /// Takes the messages for the user about files that could not be read.
    pub fn take_problems(&mut self) -> Vec<String> {
        let mut problems = self.modules.take_problems();
        problems.extend(
            self.resources
                .iter_mut()
                .flat_map(|it| it.notices.drain(..)),
        );
        for (pid, process) in &mut self.processes {
            if process.loader.queue.is_overdue()
                && !mem::replace(&mut process.is_reported_overdue, true)
            {
                problems.push(format!(
                    "the files of process {pid} are slow to open, and its stacks are unknown \
                     meanwhile; check its mounts, and that the service is not stopped"
                ));
            }
        }
        problems
    }

    /// Does the work that no record prompts. Call it a few times a second.
    pub fn upkeep(&mut self, timeline: &mut Timeline, time: Time) {
        self.forget_exited(timeline);
        self.review_files(time);
    }

    pub fn set_cgroup(&self, pid: u32, path: &str) {
        if let Some(process) = self.processes.get(&pid) {
            process.loader.set_cgroup(&process.program, path);
        }
    }

    /// Takes a thread's latest counts.
    #[inline]
    pub fn add_usage(&mut self, time: Time, key: TaskKey, usage: &Usage) {
        if let Some(thread) = self.threads.get_mut(&key) {
            let (pid, before) = (thread.pid, mem::replace(&mut thread.usage, *usage));
            self.add_process_usage(time, pid, usage, &before);
        }
    }

    pub fn add_process_usage(&mut self, time: Time, pid: u32, now: &Usage, before: &Usage) {
        let process = self.processes.get(&pid).filter(|it| !it.is_held);
        if let Some((process, resources)) = process.zip(self.resources.as_mut()) {
            resources.add_usage(time, process.id, now, before);
        }
    }

    pub fn any_alive(&self) -> bool {
        self.processes
            .values()
            .any(|process| (!process.exited || process.may_prove_a_crash) && !process.is_hung)
    }

    pub fn threads_of(&self, pid: u32) -> impl Iterator<Item = &Thread> {
        let keys = self
            .processes
            .get(&pid)
            .into_iter()
            .flat_map(|process| &process.threads);
        keys.filter_map(|key| self.threads.get(key))
    }

    /// Returns the thread of a process that has this id in its own pid namespace.
    pub fn thread_by_own_id(&self, pid: u32, own_tid: u32) -> Option<ThreadId> {
        let by_tid = self
            .by_tid
            .get(&own_tid)
            .and_then(|key| self.threads.get(key));
        let mut candidates = by_tid.into_iter().chain(self.threads_of(pid));
        candidates
            .find(|it| (it.pid, it.own_tid) == (pid, own_tid))
            .map(|it| it.id)
    }

    /// Stops the session from waiting for a process that has crashed and will never exit.
    pub fn give_up_on(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.is_hung = true;
        }
    }

    /// Adds a child that is held before it executes the program `name`.
    pub fn add_held(&mut self, timeline: &mut Timeline, task: &Task, name: &str) {
        let process = self.add_process(timeline, task, name, timeline.time);
        (process.in_exec, process.is_held) = (true, true);
        process.loader.open_root();
        // Its wait for the session to start is not the program's.
        self.add_thread(timeline, task, name, TaskState::Dead);
    }

    /// Whether some process needs [`reconcile`](Self::reconcile) to have stacks again.
    pub fn any_lost_exec(&self, time: Time) -> bool {
        self.processes.values().any(|it| it.has_lost_exec(time))
    }

    /// Call it before asking for a list, if records may be handled before that list comes.
    pub fn expect_list(&mut self) {
        self.newer_than_list = Some(HashSet::default());
    }

    pub fn expect_no_list(&mut self) {
        self.newer_than_list = None;
    }

    /// Brings the tables in line with a list of all followed threads.
    pub fn reconcile(&mut self, timeline: &mut Timeline, list: &[Task]) {
        let newer = self.newer_than_list.take().unwrap_or_default();
        for task in list.iter().filter(|task| !newer.contains(&task.key())) {
            if (self.processes.get(&task.pid)).is_some_and(|it| it.has_lost_exec(timeline.time)) {
                self.finish_exec(timeline, task);
            }
            match self.threads.get(&task.key()) {
                Some(thread) if thread.start_time == task.start_time => {
                    self.rename(task.pid, task.tid, &task.name())
                }
                // The key has been reused, and the records of the old thread's end and the new
                // one's start are still to come.
                Some(_) => {}
                None => {
                    let state = task_state(task.state());
                    if state != TaskState::Ready
                        && self.scope == Scope::Descendants
                        && self.found_blocked.back() != Some(&task.pid)
                    {
                        self.found_blocked.push_back(task.pid);
                    }
                    self.add(timeline, task, state);
                }
            }
        }
        let listed: HashSet<u32> = list.iter().map(|task| task.pid).collect();
        let gone = (self.processes.iter())
            .filter(|(pid, it)| !listed.contains(pid) && it.threads.is_disjoint(&newer));
        let gone: Vec<u32> = gone.map(|(&pid, _)| pid).collect();
        for pid in gone {
            self.mark_exited(timeline.time, pid);
        }
    }

    pub fn start(&mut self, timeline: &mut Timeline, task: &Task) {
        self.note_change(task.key());
        if self
            .threads
            .get(&task.key())
            .is_none_or(|thread| thread.start_time != task.start_time)
        {
            self.end_thread(timeline, task.key(), None);
            self.add(timeline, task, TaskState::Ready);
        }
    }

    pub fn begin_exec(&mut self, time: Time, pid: u32) {
        // A list of tasks can be newer than unread records. If the process was first met after this
        // exec, the mappings that were read then are already the new program's.
        let process = self.processes.get_mut(&pid);
        if let Some(process) = process.filter(|process| process.met_at <= time) {
            process.program.replace(time);
            let queue = &process.loader.queue;
            process.program = Program::new(&self.context, process.id, pid, queue, time);
            (process.in_exec, process.exec_began) = (true, Some(time));
            process.unopened = (self.opening != Opening::AtOnce).then_some(0);
            process.uid = None;
            process.has_client = false;
        }
    }

    pub fn finish_exec(&mut self, timeline: &mut Timeline, task: &Task) {
        let (key, name) = (task.key(), task.name());
        self.note_change(key);
        let Some(process) = self.processes.get_mut(&task.pid) else {
            return;
        };
        (process.in_exec, process.is_held, process.exec_began) = (false, false, None);
        (process.uid, process.has_cgroup) = (Some(task.uid), false);
        process.is_kernel_thread = false;
        if self.opening == Opening::AtOnce && !self.gone_by_now.contains(&task.pid) {
            process.loader.open_root();
        }
        let program = process.program.clone();
        self.context.recording.rename_process(process.id, &name);
        self.resources
            .iter_mut()
            .for_each(|it| it.exec(timeline.time, process.id));
        self.add_usage(timeline.time, key, &task.usage);
        match self.threads.get(&key) {
            Some(thread) if thread.tid == task.tid && !thread.has_history => {
                self.context.recording.rename_thread(thread.id, &name);
                program.add_thread(task.own_tid, timeline.time, thread.id);
            }
            // The thread gets a new id, so that its earlier events keep the old name.
            _ => {
                let id = self.announce_thread(timeline, task, &name, TaskState::Ready);
                self.end_thread(timeline, key, id);
                self.insert_thread(task, id);
            }
        }
        self.tell_of_program(&program, false);
    }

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

    pub fn rename(&mut self, pid: u32, tid: u32, name: &str) {
        let Some(&key) = self.by_tid.get(&tid) else {
            return;
        };
        self.note_change(key);
        if let Some((thread, process)) = self.threads.get(&key).zip(self.processes.get_mut(&pid)) {
            process.program.rename_from_kernel(thread.id, name);
            if process.is_kernel_thread {
                self.context
                    .recording
                    .rename_process(process.id, &format!("[{name}]"));
            }
            if name == PROFILER_THREAD {
                process.has_client = true;
                let program = process.program.clone();
                self.tell_of_program(&program, true);
            }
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
    fn forget_exited(&mut self, timeline: &mut Timeline) {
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

    fn add(&mut self, timeline: &mut Timeline, task: &Task, state: TaskState) {
        if matches!(self.scope, Scope::Process(pid) if pid != task.pid) {
            return;
        }
        let name = task.name();
        if self
            .processes
            .get(&task.pid)
            .is_some_and(|process| process.start_time == task.process_start_time)
        {
            self.add_thread(timeline, task, &name, state);
        } else {
            let parent = self
                .processes
                .get(&task.parent_pid)
                .filter(|_| task.parent_pid != task.pid);
            let unopened = (parent.filter(|_| self.opening != Opening::AtOnce))
                .map(|it| it.unopened.unwrap_or(0));
            let parent = parent.map(|it| (it.loader.clone(), it.program.clone()));
            let start = task.process_start_time;
            let process = self.add_process(timeline, task, &name, start);
            process.unopened = unopened;
            let (loader, program) = (process.loader.clone(), process.program.clone());
            self.add_thread(timeline, task, &name, state);
            match &parent {
                Some((parent_loader, parent)) => {
                    loader.inherit(&program, (parent_loader, parent), start)
                }
                None => self.find_files(timeline.time, task.pid),
            }
            self.tell_of_program(&program, false);
        }
        // A new thread has its creator's name, which says nothing of it.
        if task.parent_pid == 0 {
            self.rename(task.pid, task.tid, &name);
        }
    }

    fn add_process(
        &mut self,
        timeline: &mut Timeline,
        task: &Task,
        name: &str,
        start: Time,
    ) -> &mut Process {
        self.remove_process(timeline, task.pid);
        let is_kernel_thread = task.is_kernel_thread();
        let label = if is_kernel_thread {
            format!("[{name}]").into()
        } else {
            name.into()
        };
        let id = self
            .context
            .recording
            .add_process(recorded::Process::new(task.pid, label));
        tracing::trace!(pid = task.pid, name, "following a process");
        let parent = self.processes.get(&task.parent_pid).map(|it| it.id);
        self.resources
            .iter_mut()
            .for_each(|it| it.add_process(timeline.time, id, parent));
        let loader = Loader::new(task.pid, self.modules.clone());
        self.processes.entry(task.pid).or_insert(Process {
            program: Program::new(&self.context, id, task.pid, &loader.queue, start),
            loader,
            in_exec: false,
            is_held: false,
            id,
            start_time: task.process_start_time,
            met_at: task.time(),
            exec_began: None,
            uid: Some(task.uid),
            threads: HashSet::default(),
            exited: false,
            has_status: false,
            unopened: None,
            last_stack: None,
            is_kernel_thread,
            is_reported_overdue: false,
            is_hung: false,
            has_cgroup: false,
            has_client: false,
            may_prove_a_crash: false,
        })
    }

    fn add_thread(&mut self, timeline: &mut Timeline, task: &Task, name: &str, state: TaskState) {
        let id = self.announce_thread(timeline, task, name, state);
        self.insert_thread(task, id);
        self.add_usage(timeline.time, task.key(), &task.usage);
    }

    fn announce_thread(
        &self,
        timeline: &mut Timeline,
        task: &Task,
        name: &str,
        state: TaskState,
    ) -> Option<ThreadId> {
        let process = self.processes.get(&task.pid)?.id;
        let thread = recorded::Thread {
            process,
            tid: task.tid,
            name: name.into(),
            kind: ThreadKind::Profiled,
        };
        let thread = self.context.recording.add_thread(thread);
        if timeline.has_switches {
            timeline.push(Event::ThreadStart {
                time: timeline.time,
                thread,
                state,
            });
        }
        Some(thread)
    }

    fn insert_thread(&mut self, task: &Task, id: Option<ThreadId>) {
        let Some((id, process)) = id.zip(self.processes.get_mut(&task.pid)) else {
            return;
        };
        let &Task {
            pid,
            tid,
            own_tid,
            start_time,
            ..
        } = task;
        process.threads.insert(task.key());
        // Only the readers of Tracy clients look a program's threads up.
        if self.on_program.is_some() {
            process.program.add_thread(own_tid, start_time, id);
        }
        self.by_tid.insert(tid, task.key());
        self.threads.insert(
            task.key(),
            Thread {
                id,
                pid,
                has_history: false,
                has_left_a_cpu: false,
                usage: task.usage,
                tid,
                own_tid,
                start_time,
            },
        );
    }

    fn mark_exited(&mut self, time: Time, pid: u32) {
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

    fn remove_process(&mut self, timeline: &mut Timeline, pid: u32) {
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

    fn note_change(&mut self, key: TaskKey) {
        if let Some(newer) = &mut self.newer_than_list {
            newer.insert(key);
        }
    }

    fn tell_of_program(&self, program: &Arc<Program>, has_client: bool) {
        if let Some(on_program) = &self.on_program {
            on_program(program.clone(), has_client);
        }
    }
}

#[cfg(test)]
mod tests;
