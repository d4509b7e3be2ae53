//! Every thread of one process, right now. Like a session, it needs no privilege.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, ensure};
use foldhash::HashMap;
use tracyd_broker::{Broker, RingFds};
use tracyd_common::notifier::Notifier;
use tracyd_common::options::SNAPSHOT_PERIOD_NS;
use tracyd_ebpf::Record;
use tracyd_recording::{NoStack, Recording, Source, StackId, TaskState, ThreadId, ThreadStack};

use crate::files::copies::FileCopies;
use crate::input::merge::{Merge, follow};
use crate::input::record::Input;
use crate::input::sideband::Sideband;
use crate::inspect::off_cpu_stacks;
use crate::process::modules::Modules;
use crate::process::program::SessionContext;
use crate::process::tasks::Tasks;
use crate::sched::timeline::Timeline;
use crate::symbols::symbolizer::{Images, Symbolizer};
use crate::unwind::walker::StackWalker;
use crate::{DebugFiles, session_info};

const PAUSE: Duration = Duration::from_millis(2);
/// A thread is given up on after both this long and this many rounds.
const TIMEOUT: Duration = Duration::from_millis(300);
const MIN_ROUNDS: usize = 8;
/// The recording only lends its dictionary.
const BUFFER_BYTES: u64 = 256 << 20;

/// A thread that is off its CPU is read where it stands. One that runs is caught by the sampler.
pub fn snapshot(
    broker: Arc<dyn Broker>,
    ring_fds: RingFds,
    pid: u32,
    debug_files: Arc<DebugFiles>,
    notices: Arc<dyn Notifier>,
) -> Result<(Recording, Vec<ThreadStack>)> {
    let start = tracyd_sys::now();
    let merge = Merge::open(ring_fds, start)?;
    let mut listed = follow(&*broker, &[pid])?;
    listed.retain(|task| task.pid == pid);
    let info = session_info(pid.to_string(), pid, start, start, SNAPSHOT_PERIOD_NS)?;
    let recording = Recording::new(info, BUFFER_BYTES);
    let images = Arc::new(Images::default());
    let mut watch = Watch {
        tasks: Tasks::new(
            Arc::new(SessionContext::new(broker.clone(), recording.clone())),
            Modules::new(
                broker.clone(),
                debug_files.owner().clone(),
                recording.clone(),
                images.clone(),
                // A snapshot is over in a moment.
                Arc::new(FileCopies::new(0)),
            ),
            Box::new(|_, _| {}),
        ),
        timeline: Timeline::new(recording.lane(Source::Kernel), start),
        stacks: StackWalker::default(),
        seen: HashMap::default(),
        merge,
        broker,
        pid,
    };
    watch.tasks.reconcile(&mut watch.timeline, &listed);
    let threads = until_all_are_seen(|| watch.round())?;
    ensure!(!threads.is_empty(), "process {pid} has exited");
    for problem in &watch.tasks.modules.problems {
        notices.tell(problem);
    }
    Symbolizer::start(recording.clone(), images, debug_files, notices, false)?.finish();
    Ok((recording, threads))
}

fn until_all_are_seen(
    mut round: impl FnMut() -> Result<Vec<ThreadStack>>,
) -> Result<Vec<ThreadStack>> {
    let start = Instant::now();
    let mut rounds = 0;
    loop {
        let threads = round()?;
        rounds += 1;
        if threads.iter().all(|thread| thread.stack.is_ok())
            || (rounds >= MIN_ROUNDS && start.elapsed() > TIMEOUT)
        {
            return Ok(threads);
        }
        thread::sleep(PAUSE);
    }
}

struct Watch {
    broker: Arc<dyn Broker>,
    pid: u32,
    merge: Merge,
    tasks: Tasks,
    timeline: Timeline,
    stacks: StackWalker,
    /// Where each thread last was, for when it is moving in the final round.
    seen: HashMap<ThreadId, (Option<TaskState>, StackId)>,
}

impl Watch {
    fn round(&mut self) -> Result<Vec<ThreadStack>> {
        let (pid, lane) = (self.pid, &mut self.timeline.lane);
        let threads = off_cpu_stacks(&*self.broker, pid, &self.tasks, &mut self.stacks, lane);
        let mut threads = threads
            .map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => {
                    anyhow!("not permitted; run tracyd with sudo, or give it CAP_SYS_PTRACE")
                }
                _ => error.into(),
            })
            .with_context(|| format!("cannot read process {pid}"))?;
        threads.retain(|thread| thread.stack != Err(NoStack::Exited));
        self.take_samples()?;
        for thread in &mut threads {
            match (thread.stack, self.seen.get(&thread.thread)) {
                (Ok(stack), _) => _ = self.seen.insert(thread.thread, (thread.state, stack)),
                (Err(_), Some(&(state, stack))) => {
                    (thread.state, thread.stack) = (state, Ok(stack));
                }
                (Err(_), None) => {}
            }
        }
        Ok(threads)
    }

    fn take_samples(&mut self) -> Result<()> {
        let (pid, tasks, timeline) = (self.pid, &mut self.tasks, &mut self.timeline);
        let mut has_execed = false;
        self.merge
            .batch(tracyd_sys::now())
            .drain(|time, input| match input {
                Input::Probe { record, .. } => match record {
                    Record::Sample { task, stack, .. } => {
                        let known = tasks.threads.get(&task).zip(tasks.processes.get(&pid));
                        if let Some((thread, process)) = known {
                            let code = process.program.code.read().unwrap();
                            let (frames, end) =
                                self.stacks
                                    .walk_sample(Some(code.at(time)), &stack, None, &[]);
                            let stack = timeline.lane.intern_stack(frames, end);
                            self.seen.insert(thread.id, (Some(TaskState::Ready), stack));
                        }
                    }
                    // Its key may be that of a thread which has ended since it was listed.
                    Record::Start(task)
                        if (tasks.threads.get(&task.key()))
                            .is_some_and(|it| it.tid != task.tid) =>
                    {
                        tasks.threads.remove(&task.key());
                    }
                    _ => {}
                },
                Input::Sideband(Sideband::Mapped { pid, code }) => tasks.map(time, pid, &code),
                Input::Sideband(Sideband::ExecBegan { pid: other, .. }) => {
                    has_execed |= other == pid
                }
                Input::Sideband(_)
                | Input::Exited { .. }
                | Input::Unsampled { .. }
                | Input::Unattributed { .. } => {}
            });
        ensure!(
            !has_execed,
            "process {pid} is just starting another program; try again"
        );
        Ok(())
    }
}

#[cfg(test)]
mod limits {
    use tracyd_report::ThreadsReport;

    use super::*;

    #[test]
    fn a_thread_that_never_holds_still_is_listed_with_the_reason() {
        let recording = Recording::new(Default::default(), 1 << 20);
        let process = recording.add_process(tracyd_recording::Process::new(1, "game".into()));
        let thread = recording.add_thread(tracyd_recording::Thread {
            process,
            tid: 1,
            name: "restless".into(),
            kind: tracyd_recording::ThreadKind::Profiled,
        });
        let moving = ThreadStack {
            thread,
            crashed: false,
            state: None,
            stack: Err(NoStack::Moving),
            waits_for: None,
        };
        let mut rounds = 0;
        let threads = until_all_are_seen(|| {
            rounds += 1;
            Ok(vec![moving.clone()])
        });
        let report = ThreadsReport::of(&recording, &threads.unwrap());
        assert!(rounds >= MIN_ROUNDS);
        assert_eq!(report.threads[0].stack_end, "moving");
    }
}
