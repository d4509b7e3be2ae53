//! Turns the kernel's records into the recording's events.

use tracyd_ebpf::{Foreign, Record, StackCopy, TaskKey};
use tracyd_recording::{Loss, StackId, TaskState, ThreadId, Time};

use super::crashes::Crashes;
use super::fault::{Snapshot, frames_of};
use super::merge::Input;
use super::schedule::task_state;
use super::sideband::Sideband;
use super::stacks::Stacks;
use super::strangers::Strangers;
use super::tasks::Tasks;
use super::timeline::Timeline;

pub struct Tracker {
    pub timeline: Timeline,
    pub tasks: Tasks,
    pub crashes: Crashes,
    /// Samples of threads whose start went unrecorded.
    pub stray_samples: u64,
    pub mappings_were_lost: bool,
    strangers: Strangers,
    stacks: Stacks,
}

impl Tracker {
    pub fn new(timeline: Timeline, tasks: Tasks) -> Self {
        let strangers = Strangers::new(timeline.lane.recording().clone());
        Self {
            timeline,
            tasks,
            stray_samples: 0,
            crashes: Crashes::default(),
            mappings_were_lost: false,
            strangers,
            stacks: Stacks::default(),
        }
    }

    #[inline]
    pub fn handle(&mut self, time: Time, input: Input) {
        self.timeline.time = self.timeline.time.max(time);
        match input {
            Input::Probe { cpu, record } => self.handle_probe(cpu, record),
            Input::Sideband(Sideband::Mapped { pid, code }) => self.tasks.map(time, pid, &code),
            Input::Sideband(Sideband::Renamed { pid, tid, name }) => {
                self.tasks.rename(pid, tid, &name)
            }
            Input::Sideband(Sideband::ExecBegan { pid }) => self.tasks.begin_exec(pid),
            Input::Sideband(Sideband::Lost { count }) => {
                self.timeline.lose(Loss::Mappings, count);
                self.mappings_were_lost = true;
            }
        }
    }

    pub fn review_crashes(&mut self, session_ends: bool) {
        self.crashes.review(
            &mut self.tasks,
            &mut self.timeline,
            &mut self.stacks,
            session_ends,
        );
    }

    fn handle_probe(&mut self, cpu: u16, record: Record) {
        match record {
            Record::Sample { task, stack } => self.sample(cpu, task, &stack),
            Record::Switch {
                from,
                to,
                state,
                foreign,
            } => {
                let state = task_state(state);
                let (leaving, arriving) = (self.thread(from, None), self.thread(to, foreign));
                self.timeline.switch(cpu, leaving, arriving, state);
                if let (Some(task), TaskState::Dead) = (from, state) {
                    self.tasks.end_thread(&mut self.timeline, task, None);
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
            Record::Start(task) => self.tasks.start(&mut self.timeline, &task),
            Record::Exec(task) => self.tasks.finish_exec(&mut self.timeline, &task),
            Record::ProcessExit(task) => {
                self.crashes.exited(&self.tasks, &mut self.timeline, &task);
                self.tasks.exit(&mut self.timeline, &task);
            }
            Record::SignalSent(signal) => self.crashes.sent(&self.tasks, signal),
            Record::Signal {
                moment,
                task,
                facts,
                stack: copy,
            } => {
                if let Some((pid, thread, stack)) = self.unwind(task, &copy) {
                    let frames = frames_of(self.timeline.lane.recording(), stack);
                    let snapshot = Snapshot::new(self.timeline.time, facts, &copy, frames);
                    self.crashes.captured(
                        &self.tasks,
                        &self.timeline,
                        pid,
                        thread,
                        moment,
                        snapshot,
                    );
                }
            }
        }
    }

    fn sample(&mut self, cpu: u16, task: TaskKey, copy: &StackCopy) {
        match self.unwind(task, copy) {
            Some((_, thread, stack)) => self.timeline.sample(cpu, thread, stack),
            // A thread that was already exiting when it was listed has no stack to lose.
            None => self.stray_samples += u64::from(copy.registers().is_some()),
        }
    }

    /// The task's process id, its thread and its stack, if the task is known.
    #[inline]
    fn unwind(&mut self, task: TaskKey, copy: &StackCopy) -> Option<(u32, ThreadId, StackId)> {
        let thread = self.tasks.threads.get_mut(&task)?;
        let process = self.tasks.processes.get(&thread.pid)?;
        let code = process.program.code.read().unwrap();
        let space = (!process.in_exec).then_some(&code.space);
        thread.has_history |= space.is_some();
        Some((
            thread.pid,
            thread.id,
            self.stacks.intern(&mut self.timeline.lane, space, copy),
        ))
    }

    fn thread(&mut self, task: Option<TaskKey>, foreign: Option<Foreign>) -> Option<ThreadId> {
        let task = task?;
        if let Some(foreign) = foreign {
            return Some(self.strangers.meet(task, foreign));
        }
        self.tasks
            .threads
            .get(&task)
            .map(|thread| thread.id)
            .or_else(|| self.strangers.known(task))
    }
}
