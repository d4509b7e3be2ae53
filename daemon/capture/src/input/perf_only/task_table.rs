//! Tracks the followed threads in the perf-only mode, and translates perf's records into the
//! probes'.

use std::os::fd::OwnedFd;

use fastrand::Rng;
use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{Record, SchedState, StackCopy, Task, TaskKey};
use tracyd_recording::Time;
use tracyd_sys::perf;

use super::charged_time::ChargedTime;
use super::cpu_time::CpuTime;
use super::procs;
use super::usage::UsagePoller;
use crate::input::perf_record::{ForkRecord, PerfEvent, PerfRecord};
use crate::input::record::Input;
use crate::input::sideband::Sideband;

const READY: SchedState = SchedState(0);
/// perf does not distinguish kinds of sleep.
const ASLEEP: SchedState = SchedState(1);
/// A thread inherits its events up to this long before the record of its start.
const MAX_FORK: Time = 100_000_000;

/// The followed threads of the perf-only mode. With probes, the kernel keeps this set.
pub struct TaskTable {
    pub cpu_time: CpuTime,
    pub(super) charged_time: ChargedTime,
    usage: UsagePoller,
    /// The session ends with the next batch.
    pub is_ending: bool,
    threads: HashMap<u32, Member>,
    /// The threads of each process, without those that the last list lacked.
    living: HashMap<u32, HashSet<u32>>,
}

struct Member {
    task: Task,
    /// Its registers are still those of its previous program.
    in_exec: bool,
    /// The id of the event that counts, by CPU and, for a timer, by period. A thread that starts
    /// during an attach may inherit an event and get one of its own too.
    events: HashMap<(u16, Option<u64>), u64>,
    /// An event from [`perf::open_uninherited`], with the time when it was opened. A thread gets
    /// one once it has started another.
    uninherited: Option<(Time, OwnedFd)>,
}

impl TaskTable {
    pub(super) fn new(period_ns: u64) -> Self {
        Self {
            cpu_time: CpuTime::new(period_ns, Rng::new()),
            charged_time: ChargedTime::default(),
            usage: UsagePoller::default(),
            is_ending: false,
            threads: HashMap::default(),
            living: HashMap::default(),
        }
    }

    pub(super) fn processes(&self) -> impl Iterator<Item = u32> {
        self.living.keys().copied()
    }

    /// Adds the threads that `/proc` has now. Those that were known keep their description.
    pub(super) fn list(&mut self, found: impl Iterator<Item = Task>) -> Vec<Task> {
        // The last records of a thread that has just gone are still to come.
        let before = std::mem::take(&mut self.living);
        let was_living = |task: &Task| {
            before
                .get(&task.pid)
                .is_some_and(|it| it.contains(&task.tid))
        };
        for (tid, _) in self.threads.extract_if(|_, it| !was_living(&it.task)) {
            // Its exit was lost, and with it the end of its running time.
            self.cpu_time.end(0, tid, &mut |_, _| {});
        }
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

    pub(crate) fn translate(
        &mut self,
        time: Time,
        record: PerfRecord,
        out: &mut dyn FnMut(Time, Input),
    ) {
        self.cpu_time.advance(time, &mut unsampled(out));
        let out = &mut |input: Input| out(time, input);
        let timer = match &record.event {
            PerfEvent::Sample(sample) => Some(sample.period_ns),
            _ => None,
        };
        let cpu = record.cpu;
        let mut member = self.threads.get_mut(&record.tid);
        if let Some(member) = &mut member
            && *member.events.entry((cpu, timer)).or_insert(record.event_id) != record.event_id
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
                to_others: false,
            },
        };
        match record.event {
            PerfEvent::Sample(sample) => {
                let period_ns = sample.period_ns;
                if member.is_some() && !self.cpu_time.sample(time, cpu, record.tid, period_ns) {
                    return;
                }
                let in_exec = member.is_some_and(|member| {
                    member.in_exec &= sample.in_kernel;
                    member.in_exec
                });
                let record = Record::Sample {
                    task: key,
                    weight: 1,
                    stack: if in_exec {
                        StackCopy::NONE
                    } else {
                        sample.copy()
                    },
                    kernel: &sample.kernel,
                    usage: None,
                };
                out(Input::Probe { cpu, record });
            }
            PerfEvent::SwitchIn => {
                self.cpu_time.switch(time, cpu, member.map(|_| record.tid));
                out(switch(None, Some(key), READY));
            }
            PerfEvent::SwitchOut { is_preempted } => {
                self.cpu_time.switch(time, cpu, None);
                out(switch(
                    Some(key),
                    None,
                    if is_preempted { READY } else { ASLEEP },
                ));
            }
            PerfEvent::Start(fork) => self.start(time, &fork, out),
            PerfEvent::Exit(fork) => self.exit(time, fork.tid, out),
            PerfEvent::Sideband(Sideband::ExecBegan { pid, name }) => {
                self.exec(time, pid, name, out)
            }
            PerfEvent::Sideband(sideband) => {
                match (&sideband, member) {
                    // The vDSO is the last thing that an exec maps.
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

    /// Notes that the switches on `cpu` are missing from `time` until its ring was drained.
    pub(crate) fn lose_track(&mut self, time: Time, cpu: u16, out: &mut dyn FnMut(Time, Input)) {
        self.cpu_time.advance(time, &mut unsampled(out));
        self.cpu_time.lose_track(time..tracyd_sys::now(), cpu);
        let record = Record::SwitchGap;
        out(time, Input::Probe { cpu, record });
    }

    /// Reports the unsampled time. Call it once every record up to `horizon` has been translated.
    pub(crate) fn end_batch(&mut self, horizon: Time, out: &mut dyn FnMut(Time, Input)) {
        self.cpu_time.advance(horizon, &mut unsampled(out));
        if self.is_ending {
            for &tid in self.threads.keys() {
                self.cpu_time.end(horizon, tid, &mut unsampled(out));
            }
        }
        let living = self.living.iter().filter_map(|(&pid, threads)| {
            let member = self.threads.get(threads.iter().next()?)?;
            Some((member.task.process_start_time, pid))
        });
        if let Some(charged_ns) = self.charged_time.poll(horizon, self.is_ending, living) {
            let periods = self.cpu_time.catch_up(horizon, charged_ns);
            out(horizon, Input::Unattributed { periods });
            self.usage.poll(&self.living, |input| out(horizon, input));
        }
    }

    fn start(&mut self, time: Time, fork: &ForkRecord, out: &mut dyn FnMut(Input)) {
        match self.threads.get(&fork.tid) {
            // A list from `/proc` is newer than this record, and already has the thread.
            Some(known) if known.task.time() >= time => return,
            Some(_) => self.exit(time, fork.tid, out),
            None => {}
        }
        self.keep_timers_apart(time, fork);
        if fork.pid == fork.tid {
            self.usage.start(fork.pid);
        }
        let mut task = Task::new(time, fork.pid, fork.tid, READY);
        (task.parent_pid, task.own_tid) = (fork.parent_pid, procs::own_id(fork.pid, fork.tid));
        let sibling = self.living.get(&fork.pid).into_iter().flatten().next();
        let creator = self.threads.get(&fork.parent_tid);
        if let Some(related) = creator.or_else(|| self.threads.get(sibling?)) {
            task.set_name(&related.task.name());
            if related.task.pid == fork.pid {
                task.process_start_time = related.task.process_start_time;
            }
        }
        tell(Record::Start(self.add(task, false)), out);
    }

    /// Keeps the kernel from swapping the timers of a new thread and its creator. Errors are
    /// ignored, since either thread may be gone by now.
    fn keep_timers_apart(&mut self, time: Time, fork: &ForkRecord) {
        let creator = self.threads.get_mut(&fork.parent_tid);
        let held = creator.and_then(|creator| {
            let open = || {
                Some((
                    tracyd_sys::now(),
                    perf::open_uninherited(fork.parent_tid).ok()?,
                ))
            };
            creator.uninherited = creator.uninherited.take().or_else(open);
            creator.uninherited.as_ref()
        });
        if held.is_none_or(|&(since, _)| time <= since + MAX_FORK) {
            let _ = perf::open_uninherited(fork.tid);
        }
    }

    fn exit(&mut self, time: Time, tid: u32, out: &mut dyn FnMut(Input)) {
        let out_now = &mut |_, input: Input| out(input);
        self.cpu_time.end(time, tid, &mut unsampled(out_now));
        let Some(Member { task, .. }) = self.threads.remove(&tid) else {
            return;
        };
        if let Some(living) = self.living.get_mut(&task.pid)
            && living.remove(&tid)
            && living.is_empty()
        {
            self.living.remove(&task.pid);
        }
        // A list that came before this record may have dropped the process already.
        if !self.living.contains_key(&task.pid) {
            let (pid, status) = (task.pid, procs::exit_status(task.pid));
            if let Some(usage) = status.and_then(|_| self.usage.read(pid, [pid].into_iter())) {
                out(usage);
            }
            out(Input::Exited { pid, status });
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
        self.usage.exec(pid, *callers.first().unwrap_or(&pid));
        out(Input::Sideband(Sideband::ExecBegan { pid, name }));
        tell(Record::Exec(task), out);
        for tid in callers.into_iter().filter(|&tid| tid != pid) {
            self.exit(time, tid, out);
        }
    }

    fn add(&mut self, task: Task, in_exec: bool) -> Task {
        self.living.entry(task.pid).or_default().insert(task.tid);
        let member = Member {
            task,
            in_exec,
            events: HashMap::default(),
            uninherited: None,
        };
        self.threads.insert(task.tid, member);
        task
    }
}

fn unsampled(out: &mut dyn FnMut(Time, Input)) -> impl FnMut(Time, u32) {
    |time, tid| {
        if let Some(task) = TaskKey::new(tid.into()) {
            out(time, Input::Unsampled { task });
        }
    }
}

fn tell(record: Record, out: &mut dyn FnMut(Input)) {
    out(Input::Probe { cpu: 0, record });
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tracyd_test_support::wait_for;

    use super::*;

    #[test]
    fn a_process_that_a_list_lacked_before_its_exit_was_read_has_its_status_and_usage() {
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let (mut table, pid) = (TaskTable::new(1_000_000), child.id());
        assert_eq!(table.list(procs::threads(pid).into_iter()).len(), 1);
        child.kill().unwrap();
        wait_for("its end", || (!procs::is_alive(pid)).then_some(()));
        assert!(table.list(procs::threads(pid).into_iter()).is_empty());

        let (mut statuses, mut faults) = (Vec::new(), 0);
        table.usage.start(pid);
        table.exit(tracyd_sys::now(), pid, &mut |input| match input {
            Input::Exited { status, .. } => statuses.push(status),
            Input::Usage { now, before, .. } => faults += now.faults - before.faults,
            _ => {}
        });
        child.wait().unwrap();
        assert_eq!(statuses, [Some(nix::libc::SIGKILL)]);
        assert!(faults > 0);
    }
}
