//! The stacks of all threads of one process, right now, for `tracyd stacks`.
//!
//! The stack of a thread that is off its CPU is read from the live process. A running thread is
//! sampled.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use foldhash::HashMap;
use tracyd_broker::{Broker, RingFds};
use tracyd_common::notifier::Notifier;
use tracyd_common::options::SNAPSHOT_PERIOD_NS;
use tracyd_recording::{
    Cursor, Event, Hold, Lane, Next, NoStack, Recording, Source, StackEnd, StackId, TaskState,
    ThreadId, ThreadStack,
};

use crate::capture::{Capture, CaptureConfig};
use crate::input::merge::Merge;
use crate::options::{CaptureOptions, Sampling, Scope};
use crate::process::program::Program;
use crate::session_info::session_info;
use crate::symbols::debug_files::DebugFiles;

const PAUSE: Duration = Duration::from_millis(2);
/// A thread that keeps waking may never give a stack. After both this long and [`MIN_ROUNDS`], it
/// is listed without one, with the reason.
const TIMEOUT: Duration = Duration::from_millis(300);
const MIN_ROUNDS: usize = 8;
const BUFFER_BYTES: u64 = 256 << 20;

/// The threads of a process, with the recording that names their stacks.
pub struct Snapshot {
    pub recording: Recording,
    pub threads: Vec<ThreadStack>,
    _stacks: Hold,
}

/// Runs a short capture of one process.
pub fn snapshot(
    broker: Arc<dyn Broker>,
    ring_fds: RingFds,
    pid: u32,
    shows_interpreter_frames: bool,
    debug_files: Arc<DebugFiles>,
    notices: Arc<dyn Notifier>,
) -> Result<Snapshot> {
    let start = tracyd_sys::now();
    let mut merge = Merge::open(ring_fds, start)?;
    let tasks = merge.follow(&*broker, &[pid])?;
    let info = session_info(pid.to_string(), pid, start, start, SNAPSHOT_PERIOD_NS)?;
    let recording = Recording::new(info, BUFFER_BYTES);
    let mut finder = StackFinder {
        pid,
        program: None,
        cursor: recording.cursor(),
        lane: recording.lane(Source::Daemon),
        hold: recording.empty_hold(),
        seen: HashMap::default(),
    };
    let capture = Capture::start(CaptureConfig {
        broker,
        merge,
        recording: recording.clone(),
        debug_files,
        notices,
        tasks,
        options: CaptureOptions {
            scope: Scope::Process(pid),
            sampling: Sampling::Snapshot,
            shows_interpreter_frames,
            ..CaptureOptions::default()
        },
    })?;
    let threads = until_all_are_seen(|| finder.round(&capture));
    capture.finish();
    let threads = threads?;
    ensure!(
        !finder.program.is_some_and(|it| it.was_replaced()),
        "process {pid} is just starting another program; try again"
    );
    ensure!(!threads.is_empty(), "process {pid} has exited");
    Ok(Snapshot {
        recording,
        threads,
        _stacks: finder.hold,
    })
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

/// Joins the stacks of sleeping threads with the samples of running ones.
struct StackFinder {
    pid: u32,
    /// The program that the first round found.
    program: Option<Arc<Program>>,
    cursor: Cursor,
    lane: Lane,
    hold: Hold,
    /// Where each thread last was, for when it is moving in the final round.
    seen: HashMap<ThreadId, (Option<TaskState>, StackId)>,
}

impl StackFinder {
    fn round(&mut self, capture: &Capture) -> Result<Vec<ThreadStack>> {
        let Some(inspection) = capture.inspect(self.pid) else {
            return Ok(Vec::new());
        };
        let inspection = inspection
            .map_err(|error| match error.kind() {
                ErrorKind::PermissionDenied => {
                    anyhow!("not permitted; run tracyd with sudo, or give it CAP_SYS_PTRACE")
                }
                _ => error.into(),
            })
            .with_context(|| format!("cannot read process {}", self.pid))?;
        self.program.get_or_insert(inspection.program.clone());
        let mut threads = inspection.intern(&mut self.lane);
        threads.retain(|thread| thread.stack != Err(NoStack::Exited));
        self.take_samples();
        for thread in &mut threads {
            match (thread.stack, self.seen.get(&thread.thread)) {
                (Ok(stack), _) => {
                    self.hold.add(stack);
                    self.seen.insert(thread.thread, (thread.state, stack));
                }
                (Err(_), Some(&(state, stack))) => {
                    (thread.state, thread.stack) = (state, Ok(stack))
                }
                (Err(_), None) => {}
            }
        }
        Ok(threads)
    }

    fn take_samples(&mut self) {
        let recording = self.lane.recording();
        while let Next::Batch(batch) = self.cursor.next(Duration::ZERO) {
            for event in &batch.events {
                if let Event::Sample { thread, stack, .. } = *event
                    && (recording.stack(stack)).is_some_and(|it| it.end != StackEnd::Unknown)
                {
                    self.seen.insert(thread, (Some(TaskState::Ready), stack));
                }
            }
        }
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
