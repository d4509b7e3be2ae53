//! The session's processes and threads, through fork, exec and exit.

mod end;
mod files;
mod start;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{Task, TaskKey, Usage};
use tracyd_program::PROFILER_THREAD;
use tracyd_recording::{ProcessId, TaskState, ThreadId, Time};

use super::loader::Loader;
use super::mapped_file::Audience;
use super::modules::Modules;
use super::program::{Program, SessionContext};
use crate::io_pool::JobQueue;
use crate::options::{CaptureOptions, OnProgram, Opening, Sampling, Scope};
use crate::resources::recorder::ResourceRecorder;
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;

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
