//! The task table beside a model of the kernel, which reuses ids and delivers its lists late.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;
use tracyd_recording::{Event, Next};
use tracyd_test_support::for_all;

use super::end::EXIT_TIME;
use super::*;
use crate::process::testing::{FIRST_ID, empty_table, task};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Fork,
    Spawn,
    Exec,
    EndThread,
    EndProcess,
    TakeList,
    DeliverList,
}

/// Each step comes with the thread that takes it, and whether its records are lost.
fn steps(loss: f64) -> impl Strategy<Value = Vec<(Step, Index, bool)>> {
    use Step::*;
    let step = prop::sample::select(
        &[
            Fork,
            Fork,
            Spawn,
            Spawn,
            Exec,
            EndThread,
            EndProcess,
            TakeList,
            DeliverList,
        ][..],
    );
    prop::collection::vec((step, any::<Index>(), prop::bool::weighted(loss)), 0..60)
}

struct Kernel {
    tasks: Tasks,
    timeline: Timeline,
    /// The living threads, by id.
    threads: BTreeMap<u32, Task>,
    /// Threads whose end was lost. Their ids are not given out again.
    unreported: BTreeSet<u32>,
    list: Option<Vec<Task>>,
}

impl Kernel {
    fn new() -> Self {
        let (mut tasks, mut timeline) = empty_table();
        let first = task(0, FIRST_ID, FIRST_ID, 0);
        tasks.reconcile(&mut timeline, &[first]);
        Self {
            tasks,
            timeline,
            threads: BTreeMap::from([(FIRST_ID, first)]),
            unreported: BTreeSet::new(),
            list: None,
        }
    }

    fn step(&mut self, (step, actor, is_lost): (Step, Index, bool)) {
        self.timeline.time += 1000;
        let (time, living) = (
            self.timeline.time,
            Vec::from_iter(self.threads.values().copied()),
        );
        let actor = *actor.get(&living);
        let siblings = Vec::from_iter(living.iter().filter(|it| it.pid == actor.pid));
        let is_free = |id: &u32| !self.threads.contains_key(id) && !self.unreported.contains(id);
        let id = (FIRST_ID..).find(is_free).unwrap();
        match step {
            Step::Fork | Step::Spawn => {
                let mut new = match step {
                    Step::Fork => task(time, id, id, time),
                    _ => task(time, actor.pid, id, actor.process_start_time),
                };
                self.threads.insert(id, new);
                new.parent_pid = actor.pid;
                if !is_lost {
                    self.tasks.start(&mut self.timeline, &new);
                }
            }
            Step::Exec if siblings.len() == 1 => {
                self.tasks.begin_exec(time, actor.pid);
                self.tasks.finish_exec(&mut self.timeline, &actor);
            }
            Step::EndThread if actor.tid != actor.pid => {
                self.threads.remove(&actor.tid);
                self.tasks
                    .end_at_last_switch(&mut self.timeline, actor.key());
            }
            Step::EndProcess if actor.pid != FIRST_ID => {
                self.threads.retain(|_, it| it.pid != actor.pid);
                if is_lost {
                    return self.unreported.extend(siblings.iter().map(|it| it.tid));
                }
                self.tasks.exit(&mut self.timeline, actor.pid, Some(0));
                for thread in siblings {
                    self.tasks
                        .end_at_last_switch(&mut self.timeline, thread.key());
                }
            }
            Step::TakeList => {
                self.tasks.expect_list();
                self.list = Some(living);
            }
            Step::DeliverList => {
                if let Some(list) = self.list.take() {
                    self.tasks.reconcile(&mut self.timeline, &list);
                }
            }
            Step::Exec | Step::EndThread | Step::EndProcess => {}
        }
    }

    fn assert_table_is_true(&self) {
        let known = BTreeSet::from_iter(self.tasks.threads.values().map(|it| (it.pid, it.tid)));
        let living = BTreeSet::from_iter(self.threads.values().map(|it| (it.pid, it.tid)));
        assert_eq!(known, living);
        let processes = self
            .tasks
            .processes
            .iter()
            .map(|(&pid, it)| (pid, it.exited));
        let pids = living.iter().map(|&(pid, _)| (pid, false));
        assert_eq!(BTreeSet::from_iter(processes), BTreeSet::from_iter(pids));
    }

    /// Each thread of the table must have been announced once, as a thread of its own process.
    fn assert_recording_agrees(&mut self) {
        self.timeline.lane.flush();
        let recording = &self.tasks.context.recording;
        let (mut cursor, mut started) = (recording.cursor(), BTreeSet::new());
        while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
            for event in &batch.events {
                if let Event::ThreadStart { thread, .. } = *event {
                    assert!(started.insert(thread));
                }
            }
        }
        for thread in self.tasks.threads.values() {
            let recorded = recording.thread(thread.id).unwrap();
            let process = self.tasks.processes[&thread.pid].id;
            assert_eq!((recorded.tid, recorded.process), (thread.tid, process));
            assert!(started.remove(&thread.id));
        }
    }
}

#[test]
fn a_list_that_comes_late_undoes_no_record() {
    let cases = steps(0.0);
    for_all(200, cases, |steps| {
        let mut kernel = Kernel::new();
        for step in steps {
            kernel.step(step);
            kernel.assert_table_is_true();
        }
        kernel.assert_recording_agrees();
    });
}

#[test]
fn a_fresh_list_makes_up_for_lost_records() {
    let cases = steps(0.3);
    for_all(200, cases, |steps| {
        let mut kernel = Kernel::new();
        steps.into_iter().for_each(|step| kernel.step(step));
        let list = Vec::from_iter(kernel.threads.values().copied());
        kernel.tasks.expect_list();
        kernel.tasks.reconcile(&mut kernel.timeline, &list);
        kernel.timeline.time += EXIT_TIME + 1;
        kernel.tasks.forget_exited(&mut kernel.timeline);
        kernel.assert_table_is_true();
        kernel.assert_recording_agrees();
    });
}
