//! Who is followed, which the probes would know in the kernel. It puts perf's records in their terms.

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{Record, SchedState, StackCopy, Task, TaskKey};
use tracyd_recording::Time;

use super::procs;
use super::records::{Kin, PerfRecord, What};
use crate::capture::merge::Input;
use crate::capture::sideband::Sideband;

const READY: SchedState = SchedState(0);
/// perf tells no kind of sleep from another.
const ASLEEP: SchedState = SchedState(1);

#[derive(Default)]
pub struct Roster {
    threads: HashMap<u32, Member>,
    /// The threads of each process, without those that the last list lacked.
    living: HashMap<u32, HashSet<u32>>,
}

struct Member {
    task: Task,
    /// Its registers are still those of its previous program.
    in_exec: bool,
    /// A thread that starts during an attach may inherit an event and get one of its own too. This
    /// has the one that counts, by CPU and by whether it samples.
    events: HashMap<(u16, bool), u64>,
}

impl Roster {
    pub(super) fn processes(&self) -> impl Iterator<Item = u32> {
        self.living.keys().copied()
    }

    /// Takes in the threads that `/proc` has now. Those that were known keep their description.
    pub(super) fn list(&mut self, found: impl Iterator<Item = Task>) -> Vec<Task> {
        // The last records of a thread that has just gone are still to come.
        let before = std::mem::take(&mut self.living);
        let was_living = |task: &Task| {
            before
                .get(&task.pid)
                .is_some_and(|it| it.contains(&task.tid))
        };
        self.threads.retain(|_, member| was_living(&member.task));
        let mut enter = |mut task: Task| {
            let sibling = before.get(&task.pid).into_iter().flatten().next();
            if let Some(sibling) = sibling.and_then(|tid| self.threads.get(tid)) {
                task.process_start_time = sibling.task.process_start_time;
            }
            match self.threads.get_mut(&task.tid) {
                Some(known) if known.task.pid == task.pid => {
                    known.task.set_name(&task.name());
                    self.living.entry(task.pid).or_default().insert(task.tid);
                    known.task
                }
                _ => self.add(task, false),
            }
        };
        found.map(&mut enter).collect()
    }

    pub(in crate::capture) fn translate(
        &mut self,
        time: Time,
        record: PerfRecord,
        out: &mut dyn FnMut(Input),
    ) {
        let (cpu, is_sample) = (record.cpu, matches!(record.what, What::Sample(_)));
        let mut member = self.threads.get_mut(&record.tid);
        if let Some(member) = &mut member
            && *member
                .events
                .entry((cpu, is_sample))
                .or_insert(record.event_id)
                != record.event_id
        {
            return;
        }
        let Some(key) = TaskKey::new(record.tid.into()) else {
            return;
        };
        let switch = |from, to, state| Input::Probe {
            cpu,
            record: Record::Switch {
                from,
                to,
                state,
                foreign: None,
            },
        };
        match record.what {
            What::Sample(sample) => {
                let in_exec = member.is_some_and(|member| {
                    member.in_exec &= sample.in_kernel;
                    member.in_exec
                });
                let record = Record::Sample {
                    task: key,
                    stack: if in_exec {
                        StackCopy::NONE
                    } else {
                        sample.copy()
                    },
                    kernel: &sample.kernel,
                };
                out(Input::Probe { cpu, record });
            }
            What::SwitchIn => out(switch(None, Some(key), READY)),
            What::SwitchOut { is_preempted } => {
                out(switch(
                    Some(key),
                    None,
                    if is_preempted { READY } else { ASLEEP },
                ));
            }
            What::Start(kin) => self.start(time, &kin, out),
            What::Exit(kin) => self.exit(kin.tid, out),
            What::Sideband(Sideband::ExecBegan { pid, name }) => self.exec(time, pid, name, out),
            What::Sideband(sideband) => {
                match (&sideband, member) {
                    // The last that an exec maps.
                    (Sideband::Mapped { code, .. }, Some(member)) => {
                        member.in_exec &= !code.is_vdso()
                    }
                    (Sideband::Renamed { tid, name, .. }, _) => {
                        self.threads
                            .entry(*tid)
                            .and_modify(|it| it.task.set_name(name));
                    }
                    _ => {}
                }
                out(Input::Sideband(sideband));
            }
        }
    }

    fn start(&mut self, time: Time, kin: &Kin, out: &mut dyn FnMut(Input)) {
        match self.threads.get(&kin.tid) {
            // A list has overtaken the rings.
            Some(known) if known.task.time() >= time => return,
            Some(_) => self.exit(kin.tid, out),
            None => {}
        }
        let mut task = Task::new(time, kin.pid, kin.tid, READY);
        (task.parent_pid, task.own_tid) = (kin.parent_pid, procs::own_id(kin.pid, kin.tid));
        let sibling = self.living.get(&kin.pid).into_iter().flatten().next();
        let creator = self.threads.get(&kin.parent_tid);
        if let Some(kindred) = creator.or_else(|| self.threads.get(sibling?)) {
            task.set_name(&kindred.task.name());
            if kindred.task.pid == kin.pid {
                task.process_start_time = kindred.task.process_start_time;
            }
        }
        tell(Record::Start(self.add(task, false)), out);
    }

    fn exit(&mut self, tid: u32, out: &mut dyn FnMut(Input)) {
        let Some(Member { task, .. }) = self.threads.remove(&tid) else {
            return;
        };
        if let Some(living) = self.living.get_mut(&task.pid)
            && living.remove(&tid)
            && living.is_empty()
        {
            self.living.remove(&task.pid);
            out(Input::Exited { pid: task.pid });
        }
        tell(Record::ThreadExit(task), out);
    }

    /// The thread that calls exec takes over the id of the first, once all others have exited.
    fn exec(&mut self, time: Time, pid: u32, name: String, out: &mut dyn FnMut(Input)) {
        let callers = self.living.get(&pid).into_iter().flatten();
        let callers: Vec<u32> = callers.copied().collect();
        let Some(caller) = self.threads.get(callers.first().unwrap_or(&pid)) else {
            return;
        };
        let mut task = Task::new(time, pid, pid, READY);
        task.own_tid = procs::own_id(pid, pid);
        task.process_start_time = caller.task.process_start_time;
        task.start_time = self.threads.get(&pid).map_or(time, |it| it.task.start_time);
        task.set_name(&name);
        match self.threads.get_mut(&pid) {
            Some(first) => (first.task, first.in_exec) = (task, true),
            None => _ = self.add(task, true),
        }
        out(Input::Sideband(Sideband::ExecBegan { pid, name }));
        tell(Record::Exec(task), out);
        for tid in callers.into_iter().filter(|&tid| tid != pid) {
            self.exit(tid, out);
        }
    }

    fn add(&mut self, task: Task, in_exec: bool) -> Task {
        self.living.entry(task.pid).or_default().insert(task.tid);
        let member = Member {
            task,
            in_exec,
            events: HashMap::default(),
        };
        self.threads.insert(task.tid, member);
        task
    }
}

fn tell(record: Record, out: &mut dyn FnMut(Input)) {
    out(Input::Probe { cpu: 0, record });
}
