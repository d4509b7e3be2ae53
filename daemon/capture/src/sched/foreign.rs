//! Tasks outside the session, which appear where they wake a followed thread or compete with one.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_ebpf::{Foreign, TaskKey};
use tracyd_recording::{Process, ProcessId, Recording, Thread, ThreadId, ThreadKind};

/// No record tells when a foreign task ends, so all are forgotten at this count.
const MAX_REMEMBERED: usize = 4096;
const OTHERS: &str = "[other programs]";

/// Gives the tasks outside the session their threads and processes in the recording.
pub struct ForeignThreads {
    recording: Recording,
    threads: HashMap<TaskKey, (Foreign, ThreadId)>,
    /// The key is the pid and the name, since pids are reused, and are 0 outside tracyd's pid
    /// namespace.
    processes: HashMap<(u32, Arc<str>), ProcessId>,
    /// By CPU, the thread that stands for the tasks that are not told apart.
    stand_ins: HashMap<u16, ThreadId>,
}

impl ForeignThreads {
    pub fn new(recording: Recording) -> Self {
        Self {
            recording,
            threads: HashMap::default(),
            processes: HashMap::default(),
            stand_ins: HashMap::default(),
        }
    }

    pub fn known(&self, task: TaskKey) -> Option<ThreadId> {
        self.threads.get(&task).map(|&(_, id)| id)
    }

    pub fn add_or_find(&mut self, task: TaskKey, foreign: Foreign) -> ThreadId {
        match self.threads.get(&task) {
            Some(&(known, id)) if known == foreign => return id,
            Some(&(_, earlier)) => self.recording.release(earlier),
            None => {}
        }
        if self.threads.len().max(self.processes.len()) >= MAX_REMEMBERED {
            self.threads
                .drain()
                .for_each(|(_, (_, id))| self.recording.release(id));
            self.processes
                .drain()
                .for_each(|(_, id)| self.recording.release(id));
        }
        // A restricted session gets no names of other users' tasks.
        let shown = |name: Cow<str>| Arc::from(if name.is_empty() { "other" } else { &name });
        let process = (foreign.pid, shown(foreign.process_name()));
        let id = self.add(process, foreign.tid, shown(foreign.name()));
        self.threads.insert(task, (foreign, id));
        id
    }

    /// The thread that `cpu` runs while it is busy with tasks whose switches are not recorded.
    pub fn stand_in(&mut self, cpu: u16) -> ThreadId {
        self.known_stand_in(cpu).unwrap_or_else(|| {
            let id = self.add((0, OTHERS.into()), 0, OTHERS.into());
            self.stand_ins.insert(cpu, id);
            id
        })
    }

    pub fn known_stand_in(&self, cpu: u16) -> Option<ThreadId> {
        self.stand_ins.get(&cpu).copied()
    }

    fn add(&mut self, process: (u32, Arc<str>), tid: u32, name: Arc<str>) -> ThreadId {
        let add_process = |(pid, name): &(u32, Arc<str>)| {
            let (pid, name) = (*pid, name.clone());
            self.recording.add_process(Process::new(pid, name))
        };
        let process = *self
            .processes
            .entry(process)
            .or_insert_with_key(add_process);
        self.recording.add_thread(Thread {
            process,
            tid,
            name,
            kind: ThreadKind::Foreign,
        })
    }
}
