//! The session's processes and threads, through fork, exec and exit.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{Task, TaskKey};
use tracyd_program::PROFILER_THREAD;
use tracyd_recording::{self as recorded, Event, ProcessId, TaskState, ThreadId, ThreadKind, Time};

use super::loader::Loader;
use super::mapped_file::Audience;
use super::modules::Modules;
use super::program::{Program, SessionContext};
use crate::input::mapped_code::MappedCode;
use crate::io_pool::JobQueue;
use crate::options::{CaptureOptions, OnProgram, Scope};
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;

/// An exited process is kept for this long, since it still frees its memory and its threads have
/// yet to leave their CPUs.
const EXIT_TIME: Time = 2_000_000_000;

/// A lazy capture opens no file of a process this young, unless it crashes, since most are gone by
/// then. The probes have the same figure.
const SHORT_LIFE: Time = 500_000_000;
/// Past this many mappings, even a young process's files are opened, to bound the list.
const MAX_UNOPENED: usize = 256;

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
    own_tid: u32,
    start_time: Time,
}

/// A followed process.
pub struct Process {
    pub program: Arc<Program>,
    pub loader: Arc<Loader>,
    /// The process is in the middle of an exec, or is held before its first.
    pub in_exec: bool,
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
    uid: Option<u32>,
    /// The mappings whose files a lazy capture has not opened yet.
    unopened: Option<Vec<MappedCode>>,
    threads: HashSet<TaskKey>,
    exited: bool,
    has_status: bool,
    is_hung: bool,
    /// Its cgroup is read at the first upkeep of each program. Until then it has its parent's.
    has_cgroup: bool,
    /// The user has been told that its queue is overdue.
    is_reported_overdue: bool,
}

impl Process {
    fn audience(&self, scope: Scope) -> Audience {
        match scope {
            Scope::Host => Audience::User(self.uid),
            Scope::Process(_) | Scope::Descendants => Audience::Session,
        }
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
    scope: Scope,
    opens_lazily: bool,
    on_program: Option<OnProgram>,
    by_tid: HashMap<u32, TaskKey>,
    /// The exited processes, oldest first, each with the time of its exit and its pid.
    exited: VecDeque<(Time, u32, ProcessId)>,
    /// The threads that records have changed since a list of tasks was requested, while that list
    /// is on its way. The list may be out of date on these.
    newer_than_list: Option<HashSet<TaskKey>>,
    closing_queue: Arc<JobQueue>,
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
            scope: options.scope,
            opens_lazily: options.opens_lazily,
            on_program: options.on_program.take(),
            by_tid: HashMap::default(),
            exited: VecDeque::new(),
            newer_than_list: None,
            closing_queue: context.pool.queue(),
            dropped_mappings: 0,
            gone_by_now: HashSet::default(),
            context,
        }
    }

    /// The queues of the processes whose files are being opened.
    pub fn busy_queues(&self) -> Vec<Arc<JobQueue>> {
        let queues = self.processes.values().map(|it| &it.loader.queue);
        queues.filter(|it| it.is_busy()).cloned().collect()
    }

    /// Takes the messages for the user about files that could not be read.
    pub fn take_problems(&mut self) -> Vec<String> {
        let mut problems = self.modules.take_problems();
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
        self.open_files_of_lasting(time);
        for (&pid, process) in self.processes.iter().filter(|(_, it)| !it.exited) {
            (process.loader).prune(&process.program, || self.tids(pid), time);
        }
        for process in self
            .processes
            .values_mut()
            .filter(|it| !it.exited && it.unopened.is_none())
        {
            if !mem::replace(&mut process.has_cgroup, true) {
                process.loader.read_cgroup(&process.program);
            }
        }
        if !self.closing_queue.is_busy() {
            let (modules, at_once) = (self.modules.clone(), self.opens_lazily);
            (self.closing_queue).push(move || modules.close_idle(time, at_once));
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

    /// Stops the session from waiting for a process that has crashed and will never exit.
    pub fn give_up_on(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.is_hung = true;
        }
    }

    /// Adds a child that is held before it executes the program `name`.
    pub fn add_held(&mut self, timeline: &mut Timeline, task: &Task, name: &str) {
        let process = self.add_process(timeline, task, name, timeline.time);
        process.in_exec = true;
        process.loader.open_root();
        self.add_thread(timeline, task, name, task_state(task.state()));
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
                None => self.add(timeline, task, task_state(task.state())),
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
            process.unopened = self.opens_lazily.then(Vec::new);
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
        (process.in_exec, process.exec_began) = (false, None);
        (process.uid, process.has_cgroup) = (Some(task.uid), false);
        if !self.opens_lazily && !self.gone_by_now.contains(&task.pid) {
            process.loader.open_root();
        }
        let program = process.program.clone();
        self.context.recording.rename_process(process.id, &name);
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

    pub fn map(&mut self, time: Time, pid: u32, mapped: MappedCode) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        if let Some(unopened) = &mut process.unopened {
            unopened.push(mapped);
            if unopened.len() > MAX_UNOPENED {
                self.open_files(time, pid);
            }
        } else {
            let audience = process.audience(self.scope);
            let is_taken = process.loader.map(&process.program, audience, mapped, time);
            self.dropped_mappings += u64::from(!is_taken);
        }
    }

    /// Starts to open the files of one process, if a lazy capture has put that off.
    pub fn open_files(&mut self, time: Time, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        if let Some(unopened) = process.unopened.take() {
            process.loader.open_root();
            for mapped in unopened {
                self.map(time, pid, mapped);
            }
        }
    }

    /// Opens the files of processes older than `SHORT_LIFE`. By the time of a crash, those may have
    /// been replaced, or lie in a mount namespace that has ended.
    fn open_files_of_lasting(&mut self, time: Time) {
        let is_due = |it: &Process| {
            it.unopened.is_some() && !it.exited && !it.in_exec && it.start_time + SHORT_LIFE < time
        };
        let due: Vec<u32> = self
            .processes
            .iter()
            .filter(|(_, it)| is_due(it))
            .map(|(&pid, _)| pid)
            .collect();
        for pid in due {
            self.open_files(time, pid);
        }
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

    /// Reads every process's mappings anew, after records of them were lost.
    pub fn reread_mappings(&mut self, time: Time) {
        let pids: Vec<u32> = self
            .processes
            .iter()
            .filter(|(_, it)| !it.exited)
            .map(|(&pid, _)| pid)
            .collect();
        for pid in pids {
            self.open_files(time, pid);
            self.read_mappings(time, pid);
        }
    }

    pub fn rename(&mut self, pid: u32, tid: u32, name: &str) {
        let Some(&key) = self.by_tid.get(&tid) else {
            return;
        };
        self.note_change(key);
        if let Some((thread, process)) = self.threads.get(&key).zip(self.processes.get_mut(&pid)) {
            process.program.rename_from_kernel(thread.id, name);
            if name == PROFILER_THREAD {
                process.has_client = true;
                let program = process.program.clone();
                self.tell_of_program(&program, true);
            }
        }
    }

    pub fn exit(&mut self, timeline: &mut Timeline, pid: u32, status: Option<i32>) {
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

    /// Drops the exited processes whose last records were lost.
    fn forget_exited(&mut self, timeline: &mut Timeline) {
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
            let unopened = (parent.filter(|_| self.opens_lazily))
                .map(|it| it.unopened.clone().unwrap_or_default());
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
                None => {
                    loader.open_root();
                    self.read_mappings(timeline.time, task.pid);
                }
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
        let id = self
            .context
            .recording
            .add_process(recorded::Process::new(task.pid, name.into()));
        tracing::trace!(pid = task.pid, name, "following a process");
        let loader = Loader::new(task.pid, self.modules.clone());
        self.processes.entry(task.pid).or_insert(Process {
            program: Program::new(&self.context, id, task.pid, &loader.queue, start),
            loader,
            in_exec: false,
            id,
            start_time: task.process_start_time,
            met_at: task.time(),
            exec_began: None,
            uid: Some(task.uid),
            threads: HashSet::default(),
            exited: false,
            has_status: false,
            unopened: None,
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
        timeline.push(Event::ThreadStart {
            time: timeline.time,
            thread,
            state,
        });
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
            process.program.end(tracyd_sys::now());
            self.exited.push_back((time, pid, process.id));
        }
    }

    fn remove_process(&mut self, timeline: &mut Timeline, pid: u32) {
        let Some(process) = self.processes.remove(&pid) else {
            return;
        };
        process.program.end(tracyd_sys::now());
        for key in process.threads {
            self.end_thread(timeline, key, None);
        }
        self.context.recording.release(process.id);
    }

    fn read_mappings(&self, time: Time, pid: u32) {
        if let Some(process) = self.processes.get(&pid) {
            let audience = process.audience(self.scope);
            (process.loader).read_mappings(&process.program, audience, self.tids(pid), time);
        }
    }

    fn tids(&self, pid: u32) -> Vec<u32> {
        self.threads_of(pid).map(|thread| thread.tid).collect()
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
