//! Gathers the threads of a dying process into one crash.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};

use foldhash::HashMap;
use nix::libc::SIGABRT;
use tracyd_ebpf::{
    MessagePages, ProcessOwner, REGISTER_NAMES, Sender, SentSignal, SignalPhase, Task,
};
use tracyd_program::Target;
use tracyd_recording::{
    Crash, CrashDetails, CrashId, Ending, Hold, Killer, NoStack, ProcessId, ThreadId, ThreadStack,
    Time,
};

use super::fault::{ThreadAtSignal, frames_of};
use super::identity::Identity;
use super::message;
use crate::inspect::{self, Inspection};
use crate::process::program::Program;
use crate::process::tasks::Tasks;
use crate::sched::timeline::Timeline;
use crate::symbols::symbolizer::Images;
use crate::symbols::variables::VariableJob;

/// A process may take this long to die, or to get through Tracy's crash handler. Either can hang,
/// so the crash is then reported with the threads as they are.
const TIMEOUT: Time = 2_000_000_000;
/// A thread whose stack cannot be read, since it keeps running, is inspected again for this long
/// after its fault.
const MAX_HANG_CHECK_TIME: Time = 10_000_000_000;
/// The thread that frees a process's memory may report its fault only afterwards, so the session
/// waits this long for it. Past that, the death counts as a plain exit.
const MAX_EXIT: Time = 30_000_000_000;

/// What is known of a process that has had a fault or a fatal signal.
struct PendingCrash {
    program: Arc<Program>,
    images: Arc<Images>,
    /// Each thread's latest handled fault of each signal, oldest first.
    faults: HashMap<ThreadId, Vec<Fault>>,
    senders: Vec<SentSignal>,
    death: Option<Death>,
    identity: Identity,
    /// The crash in the recording, until it has been passed on.
    recorded: Option<CrashId>,
    is_reported: bool,
    inspection: Option<Receiver<io::Result<Inspection>>>,
}

struct Fault {
    state: ThreadAtSignal,
    may_be_hung: bool,
}

struct Death {
    since: Time,
    /// The process's threads when it began to die, each with its last snapshot.
    threads: Vec<(ThreadId, Option<(SignalPhase, ThreadAtSignal)>)>,
    index: HashMap<ThreadId, usize>,
    hold: Hold,
    lost_before: u64,
    /// The threads have been inspected after `TIMEOUT`. That walks all of the host's tasks, so it
    /// is done only once.
    was_overdue: bool,
}

struct Cause {
    thread: ThreadId,
    state: ThreadAtSignal,
}

/// Joins the signal and exit records of each dying process into one crash in the recording.
#[derive(Default)]
pub struct CrashAssembler {
    pending: HashMap<ProcessId, PendingCrash>,
    /// How many stacks the kernel has had no room for, as of the last poll and of the one before.
    lost: [u64; 2],
    pub recorded: Vec<(CrashId, Identity)>,
}

impl CrashAssembler {
    pub fn set_lost(&mut self, lost: u64) {
        self.lost = [lost, self.lost[0]];
    }

    pub fn identified(&mut self, tasks: &Tasks, owner: &ProcessOwner) {
        if let Some(pending_crash) = self.pending_crash(tasks, owner.pid) {
            let process = pending_crash.program.process();
            (tasks.context.recording).set_process_cgroup(process, &owner.cgroup());
            pending_crash.identity = Identity {
                exe: String::new(),
                cgroup: owner.cgroup(),
                uid: owner.ids.uid,
                real_uid: owner.real_uid,
                plain_user: owner.is_plain.then_some(owner.ids),
            };
        }
    }

    pub fn sent(&mut self, tasks: &Tasks, signal: SentSignal) {
        if let Some(pending_crash) = self.pending_crash(tasks, signal.pid) {
            pending_crash
                .senders
                .retain(|earlier| earlier.number != signal.number);
            pending_crash.senders.push(signal);
        }
    }

    pub fn captured(
        &mut self,
        tasks: &Tasks,
        timeline: &Timeline,
        pid: u32,
        thread: ThreadId,
        phase: SignalPhase,
        state: ThreadAtSignal,
    ) {
        let lost_before = self.lost[1];
        let Some(pending_crash) = self.pending_crash(tasks, pid) else {
            return;
        };
        if phase == SignalPhase::HandledFault {
            let faults = pending_crash.faults.entry(thread).or_default();
            faults.retain(|earlier| earlier.state.facts.number != state.facts.number);
            return faults.push(Fault {
                state,
                may_be_hung: true,
            });
        }
        // An inspection from before this moment would not show the thread as it is now.
        pending_crash.inspection = None;
        let death = pending_crash
            .death
            .get_or_insert_with(|| Death::new(tasks, timeline, pid, lost_before));
        *death.slot(thread) = Some((phase, state));
    }

    /// Has the message of a thread's abort looked for. The process's later records wait for that,
    /// as for any job of its queue.
    pub fn add_message(&mut self, tasks: &Tasks, pid: u32, thread: ThreadId, pages: &MessagePages) {
        if let Some(pending_crash) = self.pending_crash(tasks, pid)
            && let Some(state) = pending_crash.latest(thread)
            && let Some(stack) = state
                .stack
                .as_ref()
                .filter(|_| state.facts.number == SIGABRT)
            && let Some(process) = tasks.processes.get(&pid)
        {
            let code = process.program.code.read().unwrap();
            let find = message::of_abort(&code, stack.saved.clone(), pages);
            let message = state.message.clone();
            (process.loader.queue).push(move || _ = find().map(|it| message.set(it)));
        }
    }

    pub fn exited(&mut self, tasks: &Tasks, timeline: &mut Timeline, exit: &Task) {
        let (status, [lost, lost_before]) = (exit.exit_status(), self.lost);
        let is_by_signal = status & 0x7f != 0;
        let is_pending = tasks
            .processes
            .get(&exit.pid)
            .is_some_and(|process| self.pending.contains_key(&process.id));
        // A crash monitor captures only the deaths that it wants.
        let is_by_signal = is_by_signal && (is_pending || exit.is_kept_death());
        if (is_pending || is_by_signal)
            && let Some(pending_crash) = self.pending_crash(tasks, exit.pid)
        {
            if is_by_signal {
                pending_crash
                    .death
                    .get_or_insert_with(|| Death::new(tasks, timeline, exit.pid, lost_before));
            }
            pending_crash.conclude(timeline, Some(status), exit.was_out_of_memory(), lost, &[]);
            let recorded = pending_crash.take_recorded();
            self.recorded.extend(recorded);
        }
    }

    /// Reports the processes that take too long to die, and forgets those that are gone. It blocks
    /// only if `session_ends`.
    pub fn review(&mut self, tasks: &mut Tasks, timeline: &mut Timeline, session_ends: bool) {
        let now = timeline.time;
        self.pending.retain(|_, pending_crash| {
            let pid = pending_crash.program.pid();
            let process = tasks
                .processes
                .get(&pid)
                .filter(|it| Arc::ptr_eq(&it.program, &pending_crash.program));
            let has_client = process.is_some_and(|process| process.has_client);
            let is_there = process.is_some();
            let is_due = |death: &Death| !death.was_overdue && death.since + TIMEOUT < now;
            match &mut pending_crash.death {
                _ if pending_crash.is_reported => {}
                Some(death) if session_ends || !is_there || is_due(death) => {
                    // The process is writing a core file, or some thread is stuck in the kernel.
                    let is_whole = death.threads.iter().all(|(_, last)| last.is_some());
                    let stuck = match is_whole || !is_there {
                        true => Some(Vec::new()),
                        false => pending_crash.inspect(tasks, timeline, session_ends),
                    };
                    if let Some((stuck, death)) = stuck.zip(pending_crash.death.as_mut()) {
                        death.was_overdue = true;
                        pending_crash.conclude(timeline, None, false, self.lost[0], &stuck);
                    }
                }
                Some(_) => {}
                None => {
                    if !pending_crash.faults.is_empty() {
                        let living: foldhash::HashSet<ThreadId> =
                            tasks.threads_of(pid).map(|thread| thread.id).collect();
                        pending_crash
                            .faults
                            .retain(|thread, _| living.contains(thread));
                    }
                    if has_client && pending_crash.report_if_hung(tasks, timeline, session_ends) {
                        tasks.give_up_on(pid);
                    }
                }
            }
            if let Some(process) = tasks.processes.get_mut(&pid).filter(|_| is_there) {
                let is_open =
                    |death: &Death| !pending_crash.is_reported && now < death.since + MAX_EXIT;
                process.may_prove_a_crash = pending_crash.death.as_ref().is_some_and(is_open);
            }
            self.recorded.extend(pending_crash.take_recorded());
            is_there
        });
    }

    fn pending_crash(&mut self, tasks: &Tasks, pid: u32) -> Option<&mut PendingCrash> {
        let program = &tasks.processes.get(&pid)?.program;
        let new = || PendingCrash {
            program: program.clone(),
            images: tasks.modules.images.clone(),
            faults: HashMap::default(),
            senders: Vec::new(),
            death: None,
            is_reported: false,
            identity: Identity::default(),
            recorded: None,
            inspection: None,
        };
        let pending_crash = self.pending.entry(program.process()).or_insert_with(new);
        if !Arc::ptr_eq(&pending_crash.program, program) {
            *pending_crash = new();
        }
        Some(pending_crash)
    }
}

impl Death {
    fn new(tasks: &Tasks, timeline: &Timeline, pid: u32, lost_before: u64) -> Self {
        let hold = timeline.lane.recording().empty_hold();
        let mut death = Self {
            since: timeline.time,
            threads: Vec::new(),
            index: HashMap::default(),
            hold,
            lost_before,
            was_overdue: false,
        };
        tasks
            .threads_of(pid)
            .for_each(|thread| _ = death.slot(thread.id));
        death
    }

    fn slot(&mut self, thread: ThreadId) -> &mut Option<(SignalPhase, ThreadAtSignal)> {
        let index = *self.index.entry(thread).or_insert_with(|| {
            self.hold.add(thread);
            self.threads.push((thread, None));
            self.threads.len() - 1
        });
        &mut self.threads[index].1
    }

    fn captured(&self) -> impl Iterator<Item = (ThreadId, SignalPhase, &ThreadAtSignal)> {
        self.threads.iter().filter_map(|(thread, last)| {
            last.as_ref().map(|(phase, state)| (*thread, *phase, state))
        })
    }
}

impl PendingCrash {
    fn latest(&self, thread: ThreadId) -> Option<&ThreadAtSignal> {
        let last = (self.death.iter().flat_map(Death::captured)).find(|it| it.0 == thread);
        (last.map(|it| it.2)).or_else(|| Some(&self.faults.get(&thread)?.last()?.state))
    }

    /// Puts the crash in the recording, and has its variables read. A routine death keeps none of
    /// the program's data, since nobody expects a profile that ends by Ctrl-C to hold any.
    fn record(&mut self, timeline: &mut Timeline, mut crash: Crash, cause: Option<&Cause>) {
        let stack = (cause.and_then(|it| it.state.stack.clone())).filter(|_| !crash.is_routine());
        crash.details.is_pending = stack.is_some();
        let id = timeline.lane.push_crash(crash);
        if let Some(stack) = stack {
            let recording = timeline.lane.recording().clone();
            self.images
                .add_crash(VariableJob::new(recording, id, stack));
        }
        self.recorded = Some(id);
    }

    fn take_recorded(&mut self) -> Option<(CrashId, Identity)> {
        let id = self.recorded.take()?;
        let exe = self
            .program
            .code
            .read()
            .unwrap()
            .executable
            .as_deref()
            .unwrap_or_default()
            .into();
        Some((
            id,
            Identity {
                exe,
                ..self.identity.clone()
            },
        ))
    }

    /// Records the crash, if the death is one. `stuck` has the threads that never took the signal.
    fn conclude(
        &mut self,
        timeline: &mut Timeline,
        status: Option<i32>,
        out_of_memory: bool,
        lost: u64,
        stuck: &[ThreadStack],
    ) {
        let Some(death) = self.death.take().filter(|_| !self.is_reported) else {
            return;
        };
        let fatal = death
            .captured()
            .filter(|(_, phase, _)| *phase == SignalPhase::FatalSignal)
            .min_by_key(|(.., it)| it.time);
        let settled = death
            .captured()
            .map(|(.., it)| it.facts.exit_status)
            .find(|&status| status != 0);
        let status = status
            .or(settled)
            .or(fatal.map(|(.., it)| it.facts.number))
            .unwrap_or(0);
        let ending = match status & 0x7f {
            0 => Ending::Exit(status >> 8),
            signal => Ending::Signal(signal),
        };
        let fatal = fatal.map(|(thread, _, state)| Cause {
            thread,
            state: state.clone(),
        });
        let cause = self.handled_cause(&death, ending, fatal.as_ref()).or(fatal);
        let signal = match (&cause, ending) {
            (Some(cause), _) => cause.state.facts.number,
            (None, Ending::Signal(signal)) => signal,
            // The thread that had the fault may exit after the one that reported the process's
            // exit.
            (None, _) => return self.death = Some(death),
        };
        self.is_reported = true;
        let missing = if lost > death.lost_before {
            NoStack::BufferFull
        } else {
            NoStack::Exited
        };
        let stuck: HashMap<ThreadId, &ThreadStack> =
            stuck.iter().map(|it| (it.thread, it)).collect();
        let threads = death.threads.iter().map(|(thread, last)| {
            let stack = match (last, stuck.get(thread)) {
                (Some((_, state)), _) => Ok(timeline.lane.intern_stack(&state.frames, state.end)),
                (None, Some(stuck)) => stuck.stack.or(Err(NoStack::Stuck)),
                (None, None) => Err(missing),
            };
            let state = stuck
                .get(thread)
                .filter(|_| last.is_none())
                .and_then(|stuck| stuck.state);
            ThreadStack {
                thread: *thread,
                crashed: false,
                state,
                stack,
                waits_for: None,
            }
        });
        let threads = threads.collect();
        let mut crash = self.describe(
            timeline,
            death.since,
            signal,
            cause.as_ref(),
            ending,
            threads,
        );
        // An OOM victim can take so long to free its memory that it is reported before its exit.
        if out_of_memory || death.captured().any(|(.., it)| it.facts.is_out_of_memory()) {
            crash.killer = Some(Killer::OutOfMemory);
        }
        self.record(timeline, crash, cause.as_ref());
    }

    /// The earliest fault whose handler had not finished when the process ended.
    fn handled_cause(&self, death: &Death, ending: Ending, fatal: Option<&Cause>) -> Option<Cause> {
        let unfinished = death.captured().flat_map(|(thread, phase, last)| {
            // A thread that was merely killed inside a handler is not the cause if another thread
            // has a fatal fault, or if the process exits with 0.
            let is_bystander = phase == SignalPhase::Killed;
            let is_irrelevant = is_bystander
                && (ending == Ending::Exit(0)
                    || fatal.is_some_and(|it| it.state.fault_address().is_some()));
            let faults = self
                .faults
                .get(&thread)
                .filter(|_| !is_irrelevant)
                .into_iter()
                .flatten();
            let faults = faults
                .map(|fault| &fault.state)
                .filter(move |fault| fault.is_cause_of(last));
            faults.map(move |fault| (thread, fault, last))
        });
        let explains = |fault: &ThreadAtSignal| {
            matches!(ending, Ending::Signal(_)) || fault.may_explain_an_exit()
        };
        let (thread, fault, last) = unfinished
            .filter(|(_, fault, _)| explains(fault))
            .min_by_key(|(_, fault, _)| fault.time)?;
        Some(Cause {
            thread,
            state: fault.completed_from(last),
        })
    }

    fn report_if_hung(&mut self, tasks: &Tasks, timeline: &mut Timeline, may_block: bool) -> bool {
        let now = timeline.time;
        let is_due = |fault: &Fault| fault.may_be_hung && fault.state.time + TIMEOUT < now;
        if !self.faults.values().flatten().any(is_due) {
            // An inspection that was begun for an earlier fault says nothing of a later one.
            self.inspection = None;
            return false;
        }
        let Some(threads) = self.inspect(tasks, timeline, may_block) else {
            return false;
        };
        let recording = timeline.lane.recording();
        let mut hung: Vec<Cause> = Vec::new();
        for thread in &threads {
            let frames = thread.stack.ok().map(|id| frames_of(recording, id).0);
            for fault in self
                .faults
                .get_mut(&thread.thread)
                .into_iter()
                .flatten()
                .filter(|fault| is_due(fault))
            {
                fault.may_be_hung =
                    frames.is_none() && now < fault.state.time + MAX_HANG_CHECK_TIME;
                if frames
                    .as_ref()
                    .is_some_and(|frames| fault.state.is_interrupted_in(frames))
                {
                    hung.push(Cause {
                        thread: thread.thread,
                        state: fault.state.clone(),
                    });
                }
            }
        }
        let Some(cause) = hung.iter().min_by_key(|cause| cause.state.time) else {
            // The faults of threads that the inspection did not list expire too.
            self.faults
                .values_mut()
                .flatten()
                .for_each(|it| it.may_be_hung &= now < it.state.time + MAX_HANG_CHECK_TIME);
            return false;
        };
        self.is_reported = true;
        let crash = self.describe(
            timeline,
            now,
            cause.state.facts.number,
            Some(cause),
            Ending::Hung,
            threads,
        );
        self.record(timeline, crash, Some(cause));
        true
    }

    /// Starts an inspection, and returns `None` until it has finished. The list is empty if the
    /// process has just gone, or if its queue is overdue.
    fn inspect(
        &mut self,
        tasks: &Tasks,
        timeline: &mut Timeline,
        may_block: bool,
    ) -> Option<Vec<ThreadStack>> {
        let pid = self.program.pid();
        let queue = &tasks.processes.get(&pid)?.loader.queue;
        let inspection = self
            .inspection
            .take()
            .or_else(|| inspect::start(tasks, pid, tasks.context.folding.at_crash()))?;
        if may_block {
            queue.wait();
        }
        match inspection.try_recv() {
            Ok(Ok(inspection)) => Some(inspection.intern(&mut timeline.lane)),
            Err(TryRecvError::Empty) if !queue.is_overdue() => {
                self.inspection = Some(inspection);
                None
            }
            Ok(Err(_)) | Err(_) => Some(Vec::new()),
        }
    }

    fn describe(
        &self,
        timeline: &mut Timeline,
        time: Time,
        signal: i32,
        cause: Option<&Cause>,
        ending: Ending,
        mut threads: Vec<ThreadStack>,
    ) -> Crash {
        if let Some(Cause { thread, state }) = cause
            && let Some(crashed) = threads.iter_mut().find(|it| it.thread == *thread)
        {
            crashed.crashed = true;
            crashed.stack = Ok(timeline.lane.intern_stack(&state.frames, state.end));
        }
        threads.sort_by_key(|it| (!it.crashed, it.thread));
        let state = cause.map(|cause| &cause.state);
        let registers = state.into_iter().flat_map(|it| {
            REGISTER_NAMES
                .map(String::from)
                .into_iter()
                .zip(it.registers)
        });
        Crash {
            time: state.map_or(time, |it| it.time),
            process: self.program.process(),
            signal,
            code: state.map_or(0, |it| it.facts.code),
            address: state.and_then(ThreadAtSignal::fault_address),
            diagnosis: state.and_then(|it| it.diagnosis),
            killer: self.killer(signal, state),
            ending,
            registers: registers.collect(),
            threads,
            modules: self.program.code.read().unwrap().module_addresses(),
            details: CrashDetails {
                message: state.and_then(|it| it.message.get().cloned()),
                ..CrashDetails::default()
            },
        }
    }

    fn killer(&self, signal: i32, state: Option<&ThreadAtSignal>) -> Option<Killer> {
        let sender = self
            .senders
            .iter()
            .find(|sent| sent.number == signal)
            .map(|sent| sent.sender);
        match (sender, state.map(|it| it.facts.sender())) {
            (Some(Sender::Kernel), _) if state.is_none_or(|it| it.fault_address().is_none()) => {
                Some(Killer::Kernel)
            }
            // The signal that was delivered is not the one that another process once sent.
            (_, Some(None)) => None,
            (Some(Sender::Process { process, uid }), _) => Some(Killer::Process {
                pid: process.pid,
                uid,
                name: process.name().into(),
            }),
            (_, Some(Some((pid, uid)))) => Some(Killer::Process {
                pid,
                uid,
                name: String::new(),
            }),
            (_, None) => None,
        }
    }
}

#[cfg(test)]
mod tests;
