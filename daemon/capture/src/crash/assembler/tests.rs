//! Crashes whose threads report in any order, or not at all.

use nix::libc::{SIGABRT, SIGKILL, SIGSEGV};
use proptest::prelude::*;
use tracyd_ebpf::{SchedState, SignalFacts, StackCopy};
use tracyd_recording::{Frame, Module, ModuleId, ModuleKind, StackEnd};
use tracyd_test_support::for_all;
use zerocopy::FromZeros;

use super::*;
use crate::process::testing::{FIRST_ID, empty_table, task};

struct Scene {
    tasks: Tasks,
    timeline: Timeline,
    assembler: CrashAssembler,
    threads: Vec<ThreadId>,
    module: ModuleId,
}

impl Scene {
    fn new(threads: usize) -> Self {
        let (mut tasks, mut timeline) = empty_table();
        let list = (FIRST_ID..)
            .take(threads)
            .map(|tid| task(0, FIRST_ID, tid, 0));
        let list = Vec::from_iter(list);
        tasks.reconcile(&mut timeline, &list);
        Self {
            threads: list.iter().map(|it| tasks.threads[&it.key()].id).collect(),
            module: tasks.context.recording.add_module(Module {
                path: "game".into(),
                build_id: Vec::new(),
                kind: ModuleKind::Elf,
            }),
            assembler: CrashAssembler::default(),
            tasks,
            timeline,
        }
    }

    /// A thread's innermost frame comes first.
    fn frames(&self, offsets: &[usize]) -> Vec<Frame> {
        let frame = |&offset| Frame {
            module: self.module,
            offset: offset as u64,
        };
        offsets.iter().map(frame).collect()
    }

    fn capture(&mut self, thread: usize, phase: SignalPhase, signal: i32, offsets: &[usize]) {
        self.timeline.time += 1000;
        let mut facts = SignalFacts::new_zeroed();
        facts.number = signal;
        let stack = (self.frames(offsets), StackEnd::Complete);
        let state = ThreadAtSignal::new(self.timeline.time, facts, &StackCopy::NONE, stack);
        let thread = self.threads[thread];
        (self.assembler).captured(&self.tasks, &self.timeline, FIRST_ID, thread, phase, state);
        (self.assembler).review(&mut self.tasks, &mut self.timeline, false);
    }

    /// Ends the session, after the record of the process's exit if there is a `status`.
    fn finish(&mut self, status: Option<i32>) -> Vec<Arc<Crash>> {
        if let Some(status) = status {
            let exit = Task::new(0, FIRST_ID, FIRST_ID, SchedState(status as u16));
            (self.assembler).exited(&self.tasks, &mut self.timeline, &exit);
        }
        (self.assembler).review(&mut self.tasks, &mut self.timeline, true);
        self.tasks.context.recording.crashes()
    }

    fn stack_of(&self, crash: &Crash, thread: usize) -> Option<Vec<Frame>> {
        let found = crash
            .threads
            .iter()
            .find(|it| it.thread == self.threads[thread]);
        Some(frames_of(&self.tasks.context.recording, found.unwrap().stack.ok()?).0)
    }
}

/// The order in which threads report, each with whether its record arrives. Thread 0's always does.
fn reports() -> impl Strategy<Value = Vec<(usize, bool)>> {
    let threads = prop::collection::vec(any::<bool>(), 0..6);
    let numbered = threads.prop_map(|others| [true].into_iter().chain(others).enumerate());
    numbered.prop_map(Vec::from_iter).prop_shuffle()
}

#[test]
fn a_death_is_one_crash_with_the_true_fault_and_every_thread() {
    let cases = (reports(), any::<bool>(), any::<bool>());
    for_all(200, cases, |(reports, has_handler, exit_is_seen)| {
        const FAULT: usize = 100;
        const HANDLER: usize = 101;
        let mut scene = Scene::new(reports.len());
        let fatal = if has_handler { SIGABRT } else { SIGSEGV };
        if has_handler {
            scene.capture(0, SignalPhase::HandledFault, SIGSEGV, &[FAULT]);
        }
        for &(thread, arrives) in &reports {
            match thread {
                0 if has_handler => {
                    scene.capture(0, SignalPhase::FatalSignal, fatal, &[HANDLER, FAULT])
                }
                0 => scene.capture(0, SignalPhase::FatalSignal, fatal, &[FAULT]),
                _ if arrives => scene.capture(thread, SignalPhase::Killed, SIGKILL, &[thread]),
                _ => {}
            }
        }
        let crashes = scene.finish(exit_is_seen.then_some(fatal));
        let [crash] = &crashes[..] else {
            panic!("{crashes:?}")
        };
        assert_eq!(
            (crash.signal, crash.ending),
            (SIGSEGV, Ending::Signal(fatal))
        );
        assert_eq!(crash.threads.len(), reports.len());
        let crashed = crash
            .threads
            .iter()
            .filter(|it| it.crashed)
            .map(|it| it.thread);
        assert_eq!(Vec::from_iter(crashed), [scene.threads[0]]);
        for (thread, arrives) in reports {
            let expected = scene.frames(&[if thread == 0 { FAULT } else { thread }]);
            assert_eq!(scene.stack_of(crash, thread), arrives.then_some(expected));
        }
    });
}

#[test]
fn faults_that_a_handler_has_dealt_with_are_no_crash() {
    let cases = (prop::collection::vec(0..3usize, 1..10), 0..3);
    for_all(200, cases, |(faults, code)| {
        let mut scene = Scene::new(3);
        for &thread in &faults {
            scene.capture(thread, SignalPhase::HandledFault, SIGSEGV, &[thread]);
        }
        scene.capture(faults[0], SignalPhase::ExitAfterFault, 0, &[100]);
        assert!(scene.finish(Some(code << 8)).is_empty());
    });
}
