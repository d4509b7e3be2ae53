//! Turns the kernel's records into the recording's events.

use std::sync::Arc;
use std::time::Duration;

use tracyd_ebpf::{Foreign, Hit, Record, SignalFacts, SignalPhase, StackCopy, TaskKey};
use tracyd_recording::{
    self as recorded, Event, Loss, StackId, TaskState, ThreadId, ThreadKind, Time,
};

use crate::crash::assembler::CrashAssembler;
use crate::crash::fault::ThreadAtSignal;
use crate::input::merge::Batch;
use crate::input::record::{Input, Sink};
use crate::input::sideband::Sideband;
use crate::io_pool::{JobQueue, OVERDUE_AFTER};
use crate::options::{CaptureOptions, OnCrash, OnExec, Sampling};
use crate::process::tasks::{Tasks, Thread};
use crate::rate_control::PeriodEstimator;
use crate::sched::foreign::ForeignThreads;
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;
use crate::symbols::kallsyms::Kallsyms;
use crate::unwind::parallel::{ParallelUnwinder, ProcessView};
use crate::unwind::walker::StackWalker;
use crate::uprobes::recorder::{HitRecorder, ThreadInCode};

/// Passes each record to the part of capture that it concerns.
pub struct Dispatcher {
    pub timeline: Timeline,
    pub tasks: Tasks,
    pub crashes: CrashAssembler,
    /// Set if the session has uprobes.
    pub hits: Option<HitRecorder>,
    /// Hits of threads whose start went unrecorded, or in files that were overdue.
    pub lost_hits: u64,
    /// Samples of threads whose start went unrecorded.
    pub stray_samples: u64,
    /// Samples whose stacks did not fit in the ring, or whose files were overdue. Their time is in
    /// the recording, as unknown.
    pub lost_samples: u64,
    /// Wait stacks that could not be unwound, since their files were overdue.
    pub lost_wait_stacks: u64,
    pub mappings_were_lost: bool,
    /// How long a sample waits for a file of its process to open.
    pub timeout: Duration,
    /// Set while the kernel may be throttling the sampling timers.
    pub estimator: Option<PeriodEstimator>,
    /// Set if the session's user may see kernel frames.
    kernel: Option<Arc<Kallsyms>>,
    /// Without context switches, no record shows a process's last thread leaving its CPU.
    has_switches: bool,
    on_exec: Option<(OnExec, Arc<JobQueue>)>,
    on_crash: Option<OnCrash>,
    foreign_threads: ForeignThreads,
    unknown_thread: Option<ThreadId>,
    stacks: StackWalker,
    parallel: ParallelUnwinder,
}

impl Dispatcher {
    pub fn new(
        timeline: Timeline,
        tasks: Tasks,
        kernel: Option<Arc<Kallsyms>>,
        hits: Option<HitRecorder>,
        options: &mut CaptureOptions,
    ) -> Self {
        let foreign_threads = ForeignThreads::new(timeline.lane.recording().clone());
        Self {
            on_exec: (options.on_exec.take()).map(|it| (it, tasks.context.pool.queue())),
            on_crash: options.on_crash.take(),
            has_switches: options.sampling != Sampling::Off,
            timeline,
            tasks,
            hits,
            lost_hits: 0,
            stray_samples: 0,
            lost_samples: 0,
            lost_wait_stacks: 0,
            timeout: OVERDUE_AFTER,
            kernel,
            crashes: CrashAssembler::default(),
            mappings_were_lost: false,
            estimator: None,
            foreign_threads,
            unknown_thread: None,
            stacks: StackWalker::default(),
            parallel: ParallelUnwinder::new(),
        }
    }

    /// Call it once for each batch, before the batch is drained.
    pub fn unwind_ahead(&mut self, batch: &Batch) {
        let view = ProcessView {
            tasks: &self.tasks,
            lane: &self.timeline.lane,
            kernel: self.kernel.as_deref(),
        };
        self.parallel.unwind_ahead(batch, view);
    }

    pub fn review_crashes(&mut self) {
        (self.crashes).review(&mut self.tasks, &mut self.timeline, false);
    }

    /// Records the crashes that are still open. It may block.
    pub fn finish_crashes(&mut self) {
        (self.crashes).review(&mut self.tasks, &mut self.timeline, true);
        self.tell_crashes();
    }

    /// Whether the files that a process has mapped are open, or are not worth waiting for.
    fn has_files(&self, pid: u32, timeout: Duration) -> bool {
        (self.tasks.processes.get(&pid)).is_none_or(|it| {
            !(it.loader.queue.is_busy() && it.loader.queue.is_worth_waiting_for(timeout))
        })
    }

    fn handle_probe(&mut self, cpu: u16, record: Record) {
        match record {
            Record::Sample {
                task,
                stack,
                kernel,
            } => self.sample(cpu, task, &stack, kernel),
            Record::LostSample { task } => {
                if let Some(estimator) = &mut self.estimator {
                    estimator.sample(self.timeline.time, cpu);
                }
                match self.tasks.threads.get(&task) {
                    Some(thread) => {
                        self.lost_samples += 1;
                        self.timeline.unknown_sample(thread.id);
                    }
                    None => self.stray_samples += 1,
                }
            }
            Record::Wait {
                task,
                stack,
                weight,
            } => match self.unwind(cpu, task, &stack, &[]) {
                Some((thread, Some(stack))) => self.timeline.wait(thread, stack, weight),
                Some((_, None)) => self.lost_wait_stacks += 1,
                None => {}
            },
            Record::Switch {
                from,
                to,
                state,
                foreign,
                to_others,
            } => {
                let arriving = match to_others {
                    true => Some(self.foreign_threads.stand_in(cpu)),
                    false => self.thread(to, foreign),
                };
                if let Some(estimator) = &mut self.estimator {
                    let is_followed = |task: Option<_>| {
                        task.is_some_and(|it| self.tasks.threads.contains_key(&it))
                    };
                    estimator.switch(self.timeline.time, cpu, is_followed(from), is_followed(to));
                }
                self.switch(cpu, from, arriving, task_state(state));
                if foreign.is_some() {
                    self.timeline.mark_foreign(cpu);
                }
            }
            Record::SwitchGap => self.timeline.lose_track(cpu),
            Record::FoundRunning {
                task,
                foreign,
                since,
            } => {
                let thread = self.foreign_threads.add_or_find(task, foreign);
                self.timeline.found_running(cpu, thread, since);
            }
            Record::Migration {
                task,
                from_cpu,
                to_cpu,
            } => {
                if let Some(thread) = self.tasks.threads.get(&task) {
                    self.timeline.push(Event::Migration {
                        time: self.timeline.time,
                        thread: thread.id,
                        from_cpu,
                        to_cpu,
                    });
                }
            }
            Record::Wakeup {
                task,
                waker,
                foreign,
            } => {
                let waker = self.thread(waker, foreign);
                if let Some(thread) = self.tasks.threads.get(&task) {
                    self.timeline.wake(cpu, thread.id, waker);
                }
            }
            Record::Hit(hit) => self.hit(&hit),
            Record::Start(task) => self.tasks.start(&mut self.timeline, &task),
            Record::Exec(task) => {
                self.tasks.finish_exec(&mut self.timeline, &task);
                if let Some((on_exec, queue)) = &self.on_exec {
                    let (on_exec, pid) = (on_exec.clone(), task.pid);
                    queue.push(move || on_exec(pid));
                }
            }
            Record::ProcessExit(task) => {
                self.crashes.exited(&self.tasks, &mut self.timeline, &task);
                (self.tasks).exit(&mut self.timeline, task.pid, Some(task.exit_status()));
                self.review_program(task.pid);
                if !self.has_switches {
                    self.tasks.end_thread(&mut self.timeline, task.key(), None);
                }
            }
            Record::ThreadExit(task) => self.tasks.end_thread(&mut self.timeline, task.key(), None),
            Record::ProcessLeft { pid } => {
                self.tasks.expel(&mut self.timeline, pid);
                self.hits.iter().for_each(|hits| hits.prober.expel(pid));
                self.review_program(pid);
            }
            Record::ProcessOwner(owner) => self.crashes.identified(&self.tasks, &owner),
            Record::SignalSent(signal) => self.crashes.sent(&self.tasks, signal),
            Record::Signal {
                phase,
                task,
                facts,
                stack,
            } => self.signal(task, phase, facts, &stack),
        }
    }

    fn switch(&mut self, cpu: u16, from: Option<TaskKey>, to: Option<ThreadId>, state: TaskState) {
        let is_running = |&thread: &ThreadId| self.timeline.is_running(cpu, thread);
        let stand_in = self.foreign_threads.known_stand_in(cpu).filter(is_running);
        let leaving = self.thread(from, None).or(stand_in);
        if let Some(thread) = from.and_then(|task| self.tasks.threads.get_mut(&task)) {
            // At its first switch, the thread may have been running since before the session.
            let had_left = std::mem::replace(&mut thread.has_left_a_cpu, true);
            self.timeline.missed_switches +=
                u64::from(had_left && !self.timeline.is_running(cpu, thread.id));
        }
        self.timeline.switch(cpu, leaving, to, state);
        if let (Some(task), TaskState::Dead) = (from, state) {
            if let Some((hits, thread)) = self.hits.as_mut().zip(self.tasks.threads.get(&task)) {
                hits.end_thread(self.timeline.time, thread.pid, thread.id);
            }
            self.tasks.end_at_last_switch(&mut self.timeline, task);
        }
    }

    fn review_program(&mut self, pid: u32) {
        if let Some(hits) = &mut self.hits {
            hits.review_program(self.timeline.time, pid);
        }
    }

    fn hit(&mut self, hit: &Hit) {
        let Some(hits) = &mut self.hits else { return };
        hits.note_lost(self.timeline.time, hit.lost);
        let thread = self.tasks.threads.get_mut(&hit.task);
        let process = (thread.as_ref()).and_then(|it| self.tasks.processes.get(&it.pid));
        let Some((thread, process)) = thread.zip(process) else {
            self.lost_hits += 1;
            return;
        };
        let code = process.program.code.read().unwrap();
        let Some(place) = code.locate_in_file(hit.address()) else {
            if process.loader.queue.is_busy() {
                self.lost_hits += 1;
                hits.lose_track(self.timeline.time);
            }
            return;
        };
        thread.has_history = true;
        let at = ThreadInCode {
            time: self.timeline.time,
            thread: thread.id,
            process,
            code: code.at(self.timeline.time),
            walker: &mut self.stacks,
        };
        hits.hit(at, place, hit);
    }

    /// Records `count` sampling periods of CPU time whose thread is unknown.
    pub fn add_unattributed_samples(&mut self, count: u64) {
        if count == 0 {
            return;
        }
        let recording = self.timeline.lane.recording();
        let thread = *self.unknown_thread.get_or_insert_with(|| {
            let name = Arc::<str>::from("[unknown]");
            recording.add_thread(recorded::Thread {
                process: recording.add_process(recorded::Process::new(0, name.clone())),
                tid: 0,
                name,
                kind: ThreadKind::Profiled,
            })
        });
        (0..count).for_each(|_| self.timeline.unknown_sample(thread));
    }

    fn sample(&mut self, cpu: u16, task: TaskKey, copy: &StackCopy, kernel: &[u64]) {
        if let Some(estimator) = &mut self.estimator {
            estimator.sample(self.timeline.time, cpu);
        }
        match self.unwind(cpu, task, copy, kernel) {
            Some((thread, Some(stack))) => self.timeline.sample(cpu, thread, stack),
            Some((thread, None)) => {
                self.lost_samples += 1;
                self.timeline.unknown_sample(thread);
            }
            // A thread that was already exiting when it was listed has no stack to lose.
            None => self.stray_samples += u64::from(copy.registers().is_some()),
        }
    }

    /// Gives `None` for a task that is not known, and no stack while its mappings are out of date.
    #[inline]
    fn unwind(
        &mut self,
        cpu: u16,
        task: TaskKey,
        copy: &StackCopy,
        addresses: &[u64],
    ) -> Option<(ThreadId, Option<StackId>)> {
        let ahead = self.parallel.take(cpu);
        let thread = self.tasks.threads.get_mut(&task)?;
        let process = self.tasks.processes.get(&thread.pid)?;
        if process.loader.queue.is_busy() {
            thread.has_history |= !process.in_exec;
            return Some((thread.id, None));
        }
        let code = process.program.code.read().unwrap();
        let space = (!process.in_exec).then_some(code.at(self.timeline.time));
        thread.has_history |= space.is_some();
        if let Some((hits, code)) = self
            .hits
            .as_mut()
            .filter(|it| it.has_open_calls(thread.pid))
            .zip(space)
        {
            let at = ThreadInCode {
                time: self.timeline.time,
                thread: thread.id,
                process,
                code,
                walker: &mut self.stacks,
            };
            hits.observe(at, copy);
        }
        let lane = &mut self.timeline.lane;
        let stack = ahead.and_then(|it| it.intern_if_current(space?, lane));
        let stack = stack.unwrap_or_else(|| {
            let kernel = self.kernel.as_deref();
            let (frames, end) = self.stacks.walk_sample(space, copy, kernel, addresses);
            lane.intern_stack(frames, end)
        });
        Some((thread.id, Some(stack)))
    }

    fn signal(&mut self, task: TaskKey, phase: SignalPhase, facts: SignalFacts, copy: &StackCopy) {
        let Some(&Thread { id, pid, .. }) = self.tasks.threads.get(&task) else {
            return;
        };
        let Some(process) = self.tasks.processes.get(&pid) else {
            return;
        };
        // If its files are overdue, the mappings so far still give a part of the stack.
        let code = process.program.code.read().unwrap();
        let mapped = (!process.in_exec).then_some(code.at(self.timeline.time));
        let frames = self.stacks.list(mapped, copy);
        let state = ThreadAtSignal::new(self.timeline.time, facts, copy, frames);
        self.crashes
            .captured(&self.tasks, &self.timeline, pid, id, phase, state);
    }

    /// Passes on the crashes that have been recorded since the last call.
    pub fn tell_crashes(&mut self) {
        for (id, identity) in std::mem::take(&mut self.crashes.recorded) {
            if let Some(on_crash) = &self.on_crash {
                on_crash(id, identity);
            }
        }
    }

    fn thread(&mut self, task: Option<TaskKey>, foreign: Option<Foreign>) -> Option<ThreadId> {
        let task = task?;
        if let Some(foreign) = foreign {
            return Some(self.foreign_threads.add_or_find(task, foreign));
        }
        self.tasks
            .threads
            .get(&task)
            .map(|thread| thread.id)
            .or_else(|| self.foreign_threads.known(task))
    }
}

impl Sink for Dispatcher {
    #[inline]
    fn is_ready(&mut self, record: &Record) -> bool {
        let pid_of = |task| self.tasks.threads.get(task).map(|thread| thread.pid);
        let dying = match record {
            Record::Sample { task, .. }
            | Record::Wait { task, .. }
            | Record::Hit(Hit { task, .. }) => {
                return self.tasks.context.pool.is_idle()
                    || pid_of(task).is_none_or(|pid| self.has_files(pid, self.timeout));
            }
            Record::Signal { task, .. } => pid_of(task),
            Record::ProcessExit(task) if task.is_kept_death() => Some(task.pid),
            _ => None,
        };
        // A crash's stacks are worth more than the samples that the pause may cost.
        dying.is_none_or(|pid| {
            self.tasks.open_files(self.timeline.time, pid);
            self.has_files(pid, OVERDUE_AFTER)
        })
    }

    #[inline]
    fn take(&mut self, time: Time, input: Input) {
        self.timeline.time = self.timeline.time.max(time);
        match input {
            Input::Probe { cpu, record } => self.handle_probe(cpu, record),
            Input::Unsampled { task } => {
                if let Some(thread) = self.tasks.threads.get(&task) {
                    self.timeline.unknown_sample(thread.id);
                }
            }
            Input::Unattributed { periods } => self.add_unattributed_samples(periods),
            Input::Exited { pid, status } => self.tasks.exit(&mut self.timeline, pid, status),
            Input::Sideband(Sideband::Mapped { pid, code }) => self.tasks.map(time, pid, code),
            Input::Sideband(Sideband::Renamed { pid, tid, name }) => {
                self.tasks.rename(pid, tid, &name)
            }
            Input::Sideband(Sideband::ExecBegan { pid, .. }) => {
                self.tasks.begin_exec(time, pid);
                self.review_program(pid);
            }
            Input::Sideband(Sideband::Lost { count }) => {
                self.timeline.lose(Loss::Mappings, count);
                self.mappings_were_lost = true;
            }
        }
    }
}
