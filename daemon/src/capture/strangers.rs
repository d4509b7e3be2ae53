//! Tasks outside the session, which appear where they wake or displace a followed thread.

use foldhash::HashMap;
use tracyd_ebpf::{Foreign, TaskKey};
use tracyd_recording::{Process, ProcessId, Recording, Thread, ThreadId, ThreadKind};

/// No record tells when one ends, so all are forgotten at this count.
const MAX_REMEMBERED: usize = 4096;

pub struct Strangers {
    recording: Recording,
    threads: HashMap<TaskKey, (Foreign, ThreadId)>,
    processes: HashMap<u32, ProcessId>,
}

impl Strangers {
    pub fn new(recording: Recording) -> Self {
        Self {
            recording,
            threads: HashMap::default(),
            processes: HashMap::default(),
        }
    }

    pub fn known(&self, task: TaskKey) -> Option<ThreadId> {
        self.threads.get(&task).map(|&(_, id)| id)
    }

    pub fn meet(&mut self, task: TaskKey, foreign: Foreign) -> ThreadId {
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
        let Foreign { pid, tid, .. } = foreign;
        let name = match foreign.name() {
            name if name.is_empty() => "other".into(),
            name => name.into(),
        };
        let add_process = || {
            self.recording.add_process(Process {
                pid,
                name: Clone::clone(&name),
            })
        };
        let process = *self.processes.entry(pid).or_insert_with(add_process);
        let id = self.recording.add_thread(Thread {
            process,
            tid,
            name,
            kind: ThreadKind::Foreign,
        });
        self.threads.insert(task, (foreign, id));
        id
    }
}
