//! Turns the kernel's records into the recording's events.

use std::sync::Arc;
use std::time::Duration;

use tracyd_ebpf::{Foreign, Hit, Record, SignalFacts, SignalPhase, StackCopy, TaskKey, Weighted};
use tracyd_recording::{
    self as recorded, Event, Loss, NameId, SampleKind, StackEnd, StackId, TaskState, ThreadId,
    ThreadKind, Time,
};
use tracyd_symbolize::Registers;

use crate::crash::assembler::CrashAssembler;
use crate::crash::fault::ThreadAtSignal;
use crate::input::merge::Batch;
use crate::input::record::{Input, Sink};
use crate::input::sideband::Sideband;
use crate::io_pool::{JobQueue, OVERDUE_AFTER};
use crate::options::{CaptureOptions, OnCrash, OnExec};
use crate::process::mappings::{Code, CodeAt};
use crate::process::tasks::{Process, Tasks, Thread};
use crate::rate_control::PeriodEstimator;
use crate::resources::recorder::SampledAt;
use crate::sched::foreign::ForeignThreads;
use crate::sched::schedule::task_state;
use crate::sched::timeline::Timeline;
use crate::scripts::sources::{SourceOrigin, SourceOrigins};
use crate::scripts::survey::Survey;
use crate::symbols::kallsyms::Kallsyms;
use crate::thinning::ThinningCount;
use crate::unwind::missing_pages::MissingPages;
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

    /// Call it once for each batch, before the batch is drained.
    pub fn unwind_ahead(&mut self, batch: &Batch) {
        self.stacks.names.trim();
        let view = ProcessView {
            tasks: &self.tasks,
            lane: &self.timeline.lane,
            kernel: self.kernel.as_deref(),
        };
        self.parallel.unwind_ahead(batch, view);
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

    /// Tells the annotator where to find the source files of a stack that has script frames.
    fn note_scripts(&self, process: &Process, code: &Code, copy: &StackCopy) {
        if let Some(origins) = &self.script_sources
            && copy.scripts().is_some_and(|it| !it.is_empty())
            && process.program.begins_scripts()
        {
            let origin = SourceOrigin {
                program: Arc::downgrade(&process.program),
                root: process.loader.root(),
                uid: process.uid,
                start: code.start(),
            };
            origins.lock().unwrap().insert(process.id, origin);
        }
    }

    /// Whether a heap sample has come within the last second.
    pub fn is_allocating(&self) -> bool {
        self.last_allocation + 1_000_000_000 > self.timeline.time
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

    /// Whether pages that the stack needs and the probe could not read are being fetched.
    fn awaits_pages(&mut self, task: TaskKey, copy: &StackCopy) -> bool {
        if self.missing_pages.is_fetching() {
            return true;
        }
        let lack = self.tasks.threads.get(&task).and_then(|thread| {
            let process = self.tasks.processes.get(&thread.pid)?;
            let code = process.program.code.read().unwrap();
            let filled = self.missing_pages.filling(thread.pid, copy);
            let end = (self.stacks).walk_filled(code.at(self.timeline.time), copy, &filled);
            Some((
                (thread.pid, thread.tid),
                filled.lack.get().filter(|_| end.is_none())?,
            ))
        });
        // The ring buffers must not overflow for the sake of a few outer frames.
        lack.is_some_and(|(thread, lack)| {
            self.timeout == OVERDUE_AFTER && self.missing_pages.request(thread, lack)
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
        self.timeline.unknown_samples(thread, count);
    }

    /// Records `weight` periods of CPU time, with their thread and its stack as far as those are known.
    fn sample(&mut self, cpu: u16, unwound: Option<(ThreadId, Option<StackId>)>, weight: u64) {
        if let Some(estimator) = &mut self.estimator {
            estimator.sample(self.timeline.time, cpu, weight);
        }
        self.thinning.add(weight);
        match unwound {
            Some((thread, Some(stack))) => self.timeline.sample(cpu, thread, stack, weight),
            Some((thread, None)) => {
                self.lost_samples += weight;
                self.timeline.unknown_samples(thread, weight);
            }
            None => self.stray_samples += weight,
        }
    }

    /// Records a sample of memory or of a perf event. One without a stack still counts.
    fn weighted_sample(
        &mut self,
        cpu: u16,
        task: TaskKey,
        copy: Option<&StackCopy>,
        kernel: &[u64],
        what: Weighted,
    ) {
        let stack = copy.and_then(|copy| self.unwind(cpu, task, copy, kernel)?.1);
        let Some(thread) = self.tasks.threads.get(&task) else {
            return;
        };
        // Before its exec, the child of `run` is a copy of tracyd.
        let process = self
            .tasks
            .processes
            .get(&thread.pid)
            .filter(|it| !it.is_held);
        let Some((process, resources)) = process.zip(self.tasks.resources.as_mut()) else {
            return;
        };
        let (time, thread, lane) = (self.timeline.time, thread.id, &mut self.timeline.lane);
        let stack = stack.unwrap_or_else(|| lane.intern_stack(&[], StackEnd::Unknown));
        let at = SampledAt {
            time,
            cpu,
            process: process.id,
            thread,
            stack,
        };
        match what {
            Weighted::Growth { range, bytes } => resources.add_growth(at, range, bytes),
            Weighted::Heap(message) => {
                self.last_allocation = time;
                resources.add_allocation(at, &message);
            }
            Weighted::PerfEvent {
                index,
                count: weight,
            } => {
                if let Some(&name) = self.event_names.get(index) {
                    let (kind, cpu) = (SampleKind::PerfEvent { name }, Some(cpu));
                    lane.push(&Event::Sample {
                        time,
                        thread,
                        stack,
                        kind,
                        weight,
                        cpu,
                    });
                }
            }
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
        let time = self.timeline.time;
        let (id, pid, lane) = (thread.id, thread.pid, &mut self.timeline.lane);
        let stack = ahead.and_then(|it| it.intern_if_current(space?, lane));
        let stack = stack.unwrap_or_else(|| {
            let filled = copy
                .has_holes()
                .then(|| self.missing_pages.filling(pid, copy));
            let kernel = (self.kernel.as_deref(), addresses);
            let find_thread = |tid| self.tasks.thread_by_own_id(pid, tid);
            let (frames, end) =
                self.stacks
                    .walk_sample(space, (copy, filled.as_ref()), kernel, &find_thread);
            // The walk passes over an innermost frame that is in no mapping.
            let is_unmapped = |(code, registers): (CodeAt, _)| {
                code.space()
                    .locate(Registers::new(registers).ip())
                    .is_none()
            };
            if end == StackEnd::UnmappedCode || space.zip(copy.registers()).is_some_and(is_unmapped)
            {
                self.tasks.note_unmapped_code(time, process);
            }
            lane.intern_stack(frames, end)
        });
        self.note_scripts(process, &code, copy);
        Some((id, Some(stack)))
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
        let find_thread = |tid| self.tasks.thread_by_own_id(pid, tid);
        let (frames, stack) = if phase == SignalPhase::Killed {
            (self.stacks.list(mapped, copy, &find_thread), None)
        } else {
            let (frames, stack) = self.stacks.list_at_fault(mapped, copy, &find_thread);
            (frames, Some(stack))
        };
        let mut state = ThreadAtSignal::new(self.timeline.time, facts, copy, frames);
        state.stack = stack;
        state.script_frames = Some(self.stacks.names.hold.clone());
        self.note_scripts(process, &code, copy);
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
