//! Turns the kernel's records into the recording's events.

mod samples;
mod stacks;

use std::sync::Arc;
use std::time::Duration;

use tracyd_ebpf::{Foreign, Hit, Record, TaskKey};
use tracyd_recording::{Event, Loss, NameId, TaskState, ThreadId, Time};

use crate::crash::assembler::CrashAssembler;
use crate::input::record::{Input, Sink};
use crate::input::sideband::Sideband;
use crate::io_pool::{JobQueue, OVERDUE_AFTER};
use crate::options::{CaptureOptions, OnCrash, OnExec};
use crate::process::tasks::Tasks;
use crate::rate_control::PeriodEstimator;
use crate::sched::foreign::ForeignThreads;
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;
use crate::scripts::sources::SourceOrigins;
use crate::scripts::survey::Survey;
use crate::symbols::kallsyms::Kallsyms;
use crate::thinning::ThinningCount;
use crate::unwind::missing_pages::MissingPages;
use crate::unwind::parallel::ParallelUnwinder;
use crate::unwind::walker::StackWalker;
use crate::uprobes::recorder::{HitRecorder, ThreadInCode};

/// Passes each record to the part of capture that it concerns.
pub struct Dispatcher {
    pub timeline: Timeline,
    pub tasks: Tasks,
    pub crashes: CrashAssembler,
    /// Set if the session has uprobes.
    pub hits: Option<HitRecorder>,
    /// Set if there are samples.
    survey: Option<Survey>,
    /// Set if source files are kept.
    script_sources: Option<Arc<SourceOrigins>>,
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
    pub thinning: ThinningCount,
    /// How long a sample waits for a file of its process to open.
    pub timeout: Duration,
    /// Set while the kernel may be throttling the sampling timers.
    pub estimator: Option<PeriodEstimator>,
    /// Set if the session's user may see kernel frames.
    kernel: Option<Arc<Kallsyms>>,
    on_exec: Option<(OnExec, Arc<JobQueue>)>,
    on_crash: Option<OnCrash>,
    foreign_threads: ForeignThreads,
    unknown_thread: Option<ThreadId>,
    /// The names of the user's perf events, by their indexes.
    event_names: Vec<NameId>,
    last_allocation: Time,
    stacks: StackWalker,
    pub missing_pages: MissingPages,
    parallel: ParallelUnwinder,
}

impl Dispatcher {
    pub fn new(
        mut timeline: Timeline,
        tasks: Tasks,
        kernel: Option<Arc<Kallsyms>>,
        hits: Option<HitRecorder>,
        survey: Option<Survey>,
        script_sources: Option<Arc<SourceOrigins>>,
        options: &mut CaptureOptions,
    ) -> Self {
        let foreign_threads = ForeignThreads::new(timeline.lane.recording().clone());
        let events = &tasks.context.recording.info().sampled.events;
        Self {
            event_names: events
                .iter()
                .map(|it| timeline.lane.intern_name(it))
                .collect(),
            on_exec: (options.on_exec.take()).map(|it| (it, tasks.context.pool.queue())),
            on_crash: options.on_crash.take(),
            stacks: StackWalker::new(&tasks.context),
            missing_pages: MissingPages::new(&tasks.context),
            timeline,
            tasks,
            hits,
            survey,
            script_sources,
            lost_hits: 0,
            stray_samples: 0,
            lost_samples: 0,
            lost_wait_stacks: 0,
            timeout: OVERDUE_AFTER,
            kernel,
            crashes: CrashAssembler::default(),
            mappings_were_lost: false,
            thinning: ThinningCount::default(),
            estimator: None,
            foreign_threads,
            unknown_thread: None,
            last_allocation: 0,
            parallel: ParallelUnwinder::new(),
        }
    }

    /// Returns messages for the user about interpreters whose frames are missing.
    pub fn review_interpreters(&mut self, is_last: bool) -> Vec<String> {
        let Some(survey) = &mut self.survey else {
            return Vec::new();
        };
        let found = if is_last {
            survey.finish(&self.tasks)
        } else {
            survey.upkeep(&self.tasks)
        };
        [found, survey.review(&self.stacks.read_counts, is_last)].concat()
    }

    fn note_new_code(&mut self, pid: u32) {
        self.survey.iter_mut().for_each(|it| it.note_change(pid));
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
                weight,
                stack,
                kernel,
                usage,
            } => {
                usage.inspect(|it| self.tasks.add_usage(self.timeline.time, task, it));
                let unwound = self.unwind(cpu, task, &stack, kernel);
                // A thread that was already exiting when it was listed has no stack to lose.
                if unwound.is_some() || stack.registers().is_some() {
                    self.sample(cpu, unwound, weight);
                }
            }
            Record::Weighted {
                task,
                stack,
                kernel,
                usage,
                what,
            } => {
                self.tasks.add_usage(self.timeline.time, task, usage);
                self.weighted_sample(cpu, task, stack.as_ref(), kernel, what);
            }
            Record::Memory { task, change } => {
                let process = (self.tasks.threads.get(&task))
                    .and_then(|it| self.tasks.processes.get(&it.pid));
                if let Some((process, resources)) = process.zip(self.tasks.resources.as_mut()) {
                    resources.change(self.timeline.time, process.id, change);
                }
            }
            Record::LostSample { task, weight } => {
                let thread = self.tasks.threads.get(&task);
                self.sample(cpu, thread.map(|it| (it.id, None)), weight);
            }
            Record::Wait {
                task,
                stack,
                kernel,
                usage,
                weight,
            } => {
                self.tasks.add_usage(self.timeline.time, task, usage);
                match self.unwind(cpu, task, &stack, kernel) {
                    Some((thread, Some(stack))) => self.timeline.wait(thread, stack, weight),
                    Some((_, None)) => self.lost_wait_stacks += 1,
                    None => {}
                }
            }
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
            Record::Start(task) => {
                if task.pid == task.tid {
                    self.note_new_code(task.pid);
                }
                self.tasks.start(&mut self.timeline, &task);
            }
            Record::Exec(task) => {
                self.tasks.finish_exec(&mut self.timeline, &task);
                if let Some((on_exec, queue)) = &self.on_exec {
                    let (on_exec, pid) = (on_exec.clone(), task.pid);
                    queue.push(move || on_exec(pid));
                }
            }
            Record::ProcessExit(task) => {
                self.tasks
                    .add_usage(self.timeline.time, task.key(), &task.usage);
                self.crashes.exited(&self.tasks, &mut self.timeline, &task);
                (self.tasks).exit(&mut self.timeline, task.pid, Some(task.exit_status()));
                self.review_program(task.pid);
                self.tasks.exit_thread(&mut self.timeline, task.key());
            }
            Record::ThreadExit(task) => {
                self.tasks
                    .add_usage(self.timeline.time, task.key(), &task.usage);
                self.tasks.exit_thread(&mut self.timeline, task.key());
            }
            Record::Cgroup { pid, path } => self.tasks.set_cgroup(pid, &path),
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
            Record::Message { task, pages } => {
                if let Some(thread) = self.tasks.threads.get(&task) {
                    (self.crashes).add_message(&self.tasks, thread.pid, thread.id, &pages);
                }
            }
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
        if let Some((task, stack, _)) = record.sampled_stack() {
            self.tasks
                .note_stack(self.timeline.time, task, stack.registers().is_some());
        }
        let pid_of = |task| self.tasks.threads.get(task).map(|thread| thread.pid);
        let has_files = |task| {
            self.tasks.context.pool.is_idle()
                || pid_of(task).is_none_or(|pid| self.has_files(pid, self.timeout))
        };
        if let Some((task, stack, _)) = record.sampled_stack() {
            return has_files(&task) && !(stack.has_holes() && self.awaits_pages(task, stack));
        }
        let dying = match record {
            Record::Hit(Hit { task, .. }) => return has_files(task),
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
                    self.timeline.unknown_samples(thread.id, 1);
                }
            }
            Input::Unattributed { periods } => self.add_unattributed_samples(periods),
            Input::Usage { pid, now, before } => {
                self.tasks
                    .add_process_usage(self.timeline.time, pid, &now, &before)
            }
            Input::Exited { pid, status } => self.tasks.exit(&mut self.timeline, pid, status),
            Input::Sideband(Sideband::Mapped { pid, code }) => {
                if code.has_file() {
                    self.note_new_code(pid);
                }
                self.tasks.map(time, pid, code);
            }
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
