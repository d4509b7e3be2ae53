//! The session's processes and threads, through fork, exec and exit.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{Task, TaskKey};
use tracyd_program::PROFILER_THREAD;
use tracyd_recording::{self as recorded, Event, ProcessId, TaskState, ThreadId, ThreadKind, Time};
use tracyd_sys::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use tracyd_sys::procfs::ProcResource;

use super::mappings::Code;
use super::modules::{Modules, Reader};
use super::program::{Program, SessionContext};
use super::prune::Pruner;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;

/// An exiting process still frees its memory, and its threads still have to leave their CPUs.
const EXIT_TIME: Time = 2_000_000_000;

/// A crash monitor opens no file of a process this young, unless it crashes: most are gone by then.
/// The probes have the same figure.
const SHORT_LIFE: Time = 500_000_000;
const MAX_UNOPENED: usize = 256;

/// The record of an exec's end is taken for lost after this long.
const MAX_EXEC: Time = 2_000_000_000;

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

pub struct Process {
    pub program: Arc<Program>,
    /// Between two programs, or not yet released to run its first.
    pub in_exec: bool,
    /// A thread's name shows that its program has a Tracy client.
    pub has_client: bool,
    /// Although it has exited, a thread has yet to say how. It is kept, and waited for.
    pub may_prove_a_crash: bool,
    pub id: ProcessId,
    start_time: Time,
    met_at: Time,
    exec_began: Option<Time>,
    root: Option<Arc<Root>>,
    /// When it started its program. Unknown during an exec.
    uid: Option<u32>,
    /// Mappings that a crash monitor has not looked into yet.
    unopened: Option<Vec<MappedCode>>,
    prune: Pruner,
    threads: HashSet<TaskKey>,
    exited: bool,
    has_status: bool,
    is_hung: bool,
}

impl Process {
    fn has_lost_exec(&self, time: Time) -> bool {
        !self.exited && (self.exec_began).is_some_and(|began| began + MAX_EXEC < time)
    }
}

/// Is told of a program that may have a Tracy client, and whether a thread's name says so.
pub type OnProgram = Box<dyn Fn(&Arc<Program>, bool) + Send + Sync>;

pub struct Tasks {
    pub threads: HashMap<TaskKey, Thread>,
    pub processes: HashMap<u32, Process>,
    pub modules: Modules,
    pub is_watching: bool,
    by_tid: HashMap<u32, TaskKey>,
    /// When each exited, its pid, and which process had that.
    exited: VecDeque<(Time, u32, ProcessId)>,
    context: Arc<SessionContext>,
    on_program: OnProgram,
}

impl Tasks {
    pub fn new(context: Arc<SessionContext>, modules: Modules, on_program: OnProgram) -> Self {
        Self {
            threads: HashMap::default(),
            processes: HashMap::default(),
            modules,
            by_tid: HashMap::default(),
            is_watching: false,
            exited: VecDeque::new(),
            context,
            on_program,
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

    /// The process has crashed and will never exit, so the session does not wait for that.
    pub fn give_up_on(&mut self, pid: u32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.is_hung = true;
        }
    }

    /// Takes in a child that waits to run the program `name`.
    pub fn add_held(&mut self, timeline: &mut Timeline, task: &Task, name: &str) {
        let root = self.open_root(task.pid);
        self.add_process(timeline, task, name, Code::new(timeline.time), root)
            .in_exec = true;
        self.add_thread(timeline, task, name, task_state(task.state()));
    }

    /// Whether some process needs [`reconcile`](Self::reconcile) to have stacks again.
    pub fn any_lost_exec(&self, time: Time) -> bool {
        self.processes.values().any(|it| it.has_lost_exec(time))
    }

    /// Brings the tables in line with a list of all followed threads.
    pub fn reconcile(&mut self, timeline: &mut Timeline, list: &[Task]) {
        for task in list {
            if (self.processes.get(&task.pid)).is_some_and(|it| it.has_lost_exec(timeline.time)) {
                self.finish_exec(timeline, task);
            }
            match self.threads.get(&task.key()) {
                Some(thread) if thread.start_time == task.start_time => {
                    self.rename(task.pid, task.tid, &task.name())
                }
                // The records of the end of one and the start of the other are still to come.
                Some(_) => {}
                None => self.add(timeline, task, task_state(task.state())),
            }
        }
        let listed: HashSet<u32> = list.iter().map(|task| task.pid).collect();
        let gone: Vec<u32> = self
            .processes
            .keys()
            .filter(|pid| !listed.contains(pid))
            .copied()
            .collect();
        for pid in gone {
            self.mark_exited(timeline.time, pid);
        }
    }

    pub fn start(&mut self, timeline: &mut Timeline, task: &Task) {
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
        // A list overtakes the rings. An exec from before it may have ended unrecorded, and the
        // mappings that were read then are already the new program's.
        let process = self.processes.get_mut(&pid);
        if let Some(process) = process.filter(|process| process.met_at <= time) {
            process.program.code.read().unwrap().end(time);
            process.program.end();
            process.program = Program::new(&self.context, process.id, pid, Code::new(time));
            (process.in_exec, process.exec_began) = (true, Some(time));
            process.unopened = self.is_watching.then(Vec::new);
            process.uid = None;
            process.has_client = false;
            process.prune = Pruner::default();
        }
    }

    pub fn finish_exec(&mut self, timeline: &mut Timeline, task: &Task) {
        let (key, name, root) = (
            task.key(),
            task.name(),
            if self.is_watching {
                None
            } else {
                self.open_root(task.pid)
            },
        );
        let Some(process) = self.processes.get_mut(&task.pid) else {
            return;
        };
        (process.in_exec, process.exec_began) = (false, None);
        process.uid = Some(task.uid);
        process.root = root.or(process.root.take());
        let program = process.program.clone();
        self.context.recording.rename_process(process.id, &name);
        match self.threads.get(&key) {
            Some(thread) if thread.tid == task.tid && !thread.has_history => {
                self.context.recording.rename_thread(thread.id, &name);
                program.add_thread(task.own_tid, timeline.time, thread.id);
            }
            // What it did so far stays under its old name.
            _ => {
                let id = self.announce_thread(timeline, task, &name, TaskState::Ready);
                self.end_thread(timeline, key, id);
                self.insert_thread(task, id);
            }
        }
        (self.on_program)(&program, false);
    }

    pub fn map(&mut self, time: Time, pid: u32, mapped: &MappedCode) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        if let Some(unopened) = &mut process.unopened {
            unopened.push(mapped.clone());
            if unopened.len() > MAX_UNOPENED {
                self.open_files(time, pid);
            }
        } else {
            let mut code = process.program.code.write().unwrap();
            let reader = match self.is_watching {
                true => Reader::User(process.uid),
                false => Reader::Session,
            };
            let root = process.root.as_ref();
            code.map(&mut self.modules, pid, root, reader, mapped, time);
            process.prune.note(mapped, &code);
        }
    }

    /// Does for one process what a crash monitor has put off.
    pub fn open_files(&mut self, time: Time, pid: u32) {
        let Some(unopened) = self
            .processes
            .get_mut(&pid)
            .and_then(|process| process.unopened.take())
        else {
            return;
        };
        if let (Some(root), Some(process)) = (self.open_root(pid), self.processes.get_mut(&pid)) {
            process.root = Some(root);
        }
        for mapped in &unopened {
            self.map(time, pid, mapped);
        }
    }

    /// The files of a lasting process may be replaced, or lie in a mount namespace that ends with it.
    pub fn open_files_of_lasting(&mut self, time: Time) {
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

    /// The probes have stopped following it.
    pub fn expel(&mut self, timeline: &mut Timeline, pid: u32) {
        if self.processes.contains_key(&pid) {
            self.modules.problems.push(format!("process {pid} became privileged or not dumpable, and has left the session; use sudo to follow it"));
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
            self.read_mappings(time, pid);
        }
    }

    pub fn sweep_mappings(&mut self, time: Time) {
        let mut crowded = Vec::new();
        for (&pid, process) in self.processes.iter_mut().filter(|(_, it)| !it.exited) {
            if process.prune.is_due(time) {
                (process.prune).finish(&mut process.program.code.write().unwrap());
            }
            crowded.extend(process.prune.wants_maps().then_some(pid));
        }
        for pid in crowded {
            let maps = self.list_mappings(pid);
            (self.processes.entry(pid)).and_modify(|it| it.prune.begin(&maps));
        }
    }

    pub fn rename(&mut self, pid: u32, tid: u32, name: &str) {
        let thread = self.by_tid.get(&tid).and_then(|key| self.threads.get(key));
        if let Some((thread, process)) = thread.zip(self.processes.get_mut(&pid)) {
            process.program.rename_from_kernel(thread.id, name);
            if name == PROFILER_THREAD {
                process.has_client = true;
                (self.on_program)(&process.program, true);
            }
        }
    }

    pub fn exit(&mut self, timeline: &mut Timeline, pid: u32, status: Option<i32>) {
        self.mark_exited(timeline.time, pid);
        // Two threads that leave at once may both take themselves for the last.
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

    /// A list overtakes the rings, so the key may be a later thread's by now.
    pub fn left_for_good(&mut self, timeline: &mut Timeline, key: TaskKey) {
        if self
            .threads
            .get(&key)
            .is_some_and(|it| it.start_time <= timeline.time)
        {
            self.end_thread(timeline, key, None);
        }
    }

    pub fn end_thread(
        &mut self,
        timeline: &mut Timeline,
        key: TaskKey,
        successor: Option<ThreadId>,
    ) {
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
    pub fn forget_exited(&mut self, timeline: &mut Timeline) {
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
            let start = task.process_start_time;
            let inherited = parent.map(|it| {
                let code = it.program.code.read().unwrap();
                let code = code.fork(&self.modules, task.pid, it.root.as_ref(), start);
                (code, it.root.clone())
            });
            let unopened = parent
                .filter(|_| self.is_watching)
                .map(|it| it.unopened.clone().unwrap_or_default());
            let is_fork = inherited.is_some();
            let (code, root) =
                inherited.unwrap_or_else(|| (Code::new(start), self.open_root(task.pid)));
            let process = self.add_process(timeline, task, &name, code, root);
            process.unopened = unopened;
            let program = process.program.clone();
            self.add_thread(timeline, task, &name, state);
            if !is_fork {
                self.read_mappings(timeline.time, task.pid);
            }
            (self.on_program)(&program, false);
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
        code: Code,
        root: Option<Arc<Root>>,
    ) -> &mut Process {
        self.remove_process(timeline, task.pid);
        let id = self
            .context
            .recording
            .add_process(recorded::Process::new(task.pid, name.into()));
        self.processes.entry(task.pid).or_insert(Process {
            program: Program::new(&self.context, id, task.pid, code),
            in_exec: false,
            id,
            start_time: task.process_start_time,
            met_at: task.time(),
            exec_began: None,
            root,
            uid: Some(task.uid),
            threads: HashSet::default(),
            exited: false,
            has_status: false,
            unopened: None,
            prune: Pruner::default(),
            is_hung: false,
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
        if !self.is_watching {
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
            process.program.end();
            self.exited.push_back((time, pid, process.id));
        }
    }

    fn remove_process(&mut self, timeline: &mut Timeline, pid: u32) {
        let Some(process) = self.processes.remove(&pid) else {
            return;
        };
        process.program.end();
        for key in process.threads {
            self.end_thread(timeline, key, None);
        }
        self.context.recording.release(process.id);
    }

    fn read_mappings(&mut self, time: Time, pid: u32) {
        for mapped in &self.list_mappings(pid) {
            self.map(time, pid, mapped);
        }
    }

    fn list_mappings(&mut self, pid: u32) -> Vec<MappedCode> {
        // The first thread may have exited, and its entry then shows no mappings.
        let tids: Vec<u32> = self.threads_of(pid).map(|thread| thread.tid).collect();
        let entries = tids.iter().map(|tid| format!("task/{tid}/maps"));
        let read = |entry: String| {
            self.context
                .broker
                .open(pid, &ProcResource::Proc(entry))
                .and_then(MappedCode::list)
        };
        let mut mappings = Vec::new();
        for entry in ["maps".to_owned()].into_iter().chain(entries) {
            match read(entry) {
                Ok(list) => mappings.extend(list),
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                    let fix = "run tracyd with sudo, or give it CAP_SYS_PTRACE";
                    self.modules.problems.push(format!(
                        "not permitted to read the mappings of process {pid}; {fix}"
                    ));
                    break;
                }
                Err(error) if is_out_of_descriptors(&error) => {
                    self.modules.problems.push(format!(
                        "cannot read the mappings of process {pid} ({error}); {MORE_DESCRIPTORS}"
                    ));
                    break;
                }
                // It is exiting.
                Err(_) => {}
            }
            if !mappings.is_empty() {
                break;
            }
        }
        mappings
    }

    fn open_root(&self, pid: u32) -> Option<Arc<Root>> {
        let directory = self.context.broker.open(pid, &ProcResource::Root);
        directory.and_then(Root::new).ok().map(Arc::new)
    }
}
