//! Unwinds the stacks of samples, waits and signals, in the mappings that their processes had then.

use std::sync::Arc;

use tracyd_ebpf::{SignalFacts, SignalPhase, StackCopy, TaskKey};
use tracyd_recording::{StackEnd, StackId, ThreadId};
use tracyd_symbolize::Registers;

use super::Dispatcher;
use crate::crash::fault::ThreadAtSignal;
use crate::input::merge::Batch;
use crate::io_pool::OVERDUE_AFTER;
use crate::process::mappings::{Code, CodeAt};
use crate::process::tasks::{Process, Thread};
use crate::scripts::sources::SourceOrigin;
use crate::unwind::parallel::ProcessView;
use crate::uprobes::recorder::ThreadInCode;

impl Dispatcher {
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

    /// Whether pages that the stack needs and the probe could not read are being fetched.
    pub(super) fn awaits_pages(&mut self, task: TaskKey, copy: &StackCopy) -> bool {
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

    /// Gives `None` for a task that is not known, and no stack while its mappings are out of date.
    #[inline]
    pub(super) fn unwind(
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

    pub(super) fn signal(
        &mut self,
        task: TaskKey,
        phase: SignalPhase,
        facts: SignalFacts,
        copy: &StackCopy,
    ) {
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
}
