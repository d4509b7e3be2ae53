//! Blocked time by thread, waker and stack.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Recording, StackId, ThreadId};

use crate::activity::{Block, Stretch, Waker};
use crate::names::thread_name;
use crate::thinning::{Blocked, Thinning};
use crate::{Callers, ProcessGroup, add};

/// The waits of one thread that have the same waker and the same stack.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Wait {
    pub process: Arc<str>,
    pub pid: u32,
    pub thread: Arc<str>,
    pub tid: u32,
    /// A thread's name, `[interrupt]`, or empty when no wake-up was seen.
    pub waker: Arc<str>,
    /// This is 0 unless the waker is a thread.
    pub waker_tid: u32,
    pub count: u64,
    pub total_ns: u64,
    /// The part of `total_ns` in waits whose own stack was not taken, because there were so many.
    pub estimated_ns: u64,
    /// Whether the thread had nothing to do. An explanation's waits never count as idle.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub idle: bool,
    /// This is empty for the waits that have no stack.
    #[serde(flatten)]
    pub stack: Callers,
}

/// Waits are grouped by thread, waker and stack.
pub(crate) type WaitKey = (ThreadId, Waker, Option<StackId>);

/// The sums of one group of waits.
#[derive(Clone, Copy, Default)]
pub(crate) struct WaitTotal {
    pub count: u64,
    pub total_ns: u64,
    pub estimated_ns: u64,
}

impl Wait {
    pub(crate) fn new(
        recording: &Recording,
        (thread, waker, stack): WaitKey,
        total: WaitTotal,
    ) -> Self {
        let (waker, waker_tid) = match waker {
            Waker::Unseen => (Arc::default(), 0),
            Waker::Interrupt => ("[interrupt]".into(), 0),
            Waker::Thread(waker) => (thread_name(recording, waker), tid(recording, waker)),
        };
        let process = ProcessGroup::of_thread(recording, thread);
        Self {
            process: process.name,
            pid: process.pid,
            thread: thread_name(recording, thread),
            tid: tid(recording, thread),
            waker,
            waker_tid,
            count: total.count,
            total_ns: total.total_ns,
            estimated_ns: total.estimated_ns,
            idle: false,
            stack: Callers::of(recording, stack),
        }
    }
}

pub(crate) fn tid(recording: &Recording, thread: ThreadId) -> u32 {
    recording.thread(thread).map_or(0, |thread| thread.tid)
}

/// Adds up waits by group.
#[derive(Default)]
pub(crate) struct Waits {
    thinning: Thinning,
    totals: HashMap<WaitKey, WaitTotal>,
}

impl Waits {
    pub fn add(&mut self, stretch: &Stretch, block: Block, total_ns: u64) {
        if let Some(wait) = self.thinning.add(stretch, block, total_ns) {
            self.count(wait);
        }
    }

    fn count(&mut self, wait: Blocked) {
        let total = self
            .totals
            .entry((wait.thread, wait.waker, wait.stack))
            .or_default();
        total.count += wait.count;
        add(&mut total.total_ns, wait.total_ns);
        add(
            &mut total.estimated_ns,
            wait.total_ns * u64::from(wait.is_estimate),
        );
    }

    /// Returns the groups, longest first.
    pub fn finish(mut self) -> Vec<(WaitKey, WaitTotal)> {
        std::mem::take(&mut self.thinning).finish(|wait| self.count(wait));
        let mut waits = Vec::from_iter(self.totals);
        waits.sort_unstable_by_key(|(key, total)| (Reverse(total.total_ns), *key));
        waits
    }
}
