//! Adds the processes and threads that start or are found, and follows a process through an exec.

use foldhash::HashSet;
use tracyd_ebpf::Task;
use tracyd_recording::{self as recorded, Event, TaskState, ThreadId, ThreadKind, Time};

use super::{Process, Tasks, Thread};
use crate::options::{Opening, Scope};
use crate::process::loader::Loader;
use crate::process::program::Program;
use crate::sched::timeline::Timeline;

impl Tasks {
    /// Adds a child that is held before it executes the program `name`.
    pub fn add_held(&mut self, timeline: &mut Timeline, task: &Task, name: &str) {
        let process = self.add_process(timeline, task, name, timeline.time);
        (process.in_exec, process.is_held) = (true, true);
        process.loader.open_root();
        // Its wait for the session to start is not the program's.
        self.add_thread(timeline, task, name, TaskState::Dead);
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

    pub(super) fn add(&mut self, timeline: &mut Timeline, task: &Task, state: TaskState) {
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
}
