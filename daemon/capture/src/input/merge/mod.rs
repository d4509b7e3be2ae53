//! Joins the kernel's many rings into one sequence, in order of time.
//!
//! A record is published before anything that it causes can happen. So when every ring is read
//! after some moment, the records up to that moment are complete in cause and effect. One from a
//! CPU that stalled inside a probe may still come late, and takes the time of its predecessor.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::io::Read;
use std::sync::{Arc, mpsc};

use anyhow::Result;
use tracyd_broker::{Broker, RingFds};
use tracyd_ebpf::{Backlog, Losses, Record, Rings, StackCopy, Task};
use tracyd_recording::Time;

use super::bpf::BpfInput;
use super::owned_record::OwnedRecord;
use super::perf_only::{PerfOnly, TaskTable};
use super::record::{Input, Sink};
use crate::io_pool::JobQueue;

/// Follows processes, and lists the threads of all that are followed.
pub fn follow(broker: &dyn Broker, pids: &[u32]) -> std::io::Result<Vec<Task>> {
    let mut bytes = Vec::new();
    broker.follow(pids)?.read_to_end(&mut bytes)?;
    Ok(Task::list(&bytes).collect())
}

/// During a pause, copying stops at this many records, since each may hold a stack. Later ones stay
/// in their rings.
const MAX_OWNED_IN_PAUSE: usize = 4096;

/// Reads the kernel's rings in rounds.
///
/// A round is `begin_round`, `collect` once the sideband is no longer awaited, and then a `batch`,
/// repeated until one has been drained whole.
pub struct Merge {
    source: KernelInput,
    owned: VecDeque<(Time, OwnedRecord)>,
    /// How full the fullest of perf's rings was when they were last copied.
    perf_fullness: f32,
    latest: Time,
}

enum KernelInput {
    Probes(Box<BpfInput>),
    PerfOnly(Box<PerfOnly>),
}

impl Merge {
    /// Reads the probes' rings. No record gets a time before `start`.
    pub fn open(ring_fds: RingFds, start: Time) -> Result<Self> {
        Ok(Self::of(
            KernelInput::Probes(BpfInput::open(ring_fds)?.into()),
            start,
        ))
    }

    /// Reads only perf's own samples and records, for the perf-only mode.
    pub fn without_probes(perf_only: PerfOnly, start: Time) -> Self {
        Self::of(KernelInput::PerfOnly(perf_only.into()), start)
    }

    fn of(source: KernelInput, start: Time) -> Self {
        Self {
            source,
            owned: VecDeque::new(),
            perf_fullness: 0.0,
            latest: start,
        }
    }

    /// Reads `rings` in place of the probes' own.
    pub fn with_rings(mut self, rings: Rings) -> Self {
        if let Some(bpf) = self.bpf() {
            bpf.rings = rings;
        }
        self
    }

    pub(crate) fn bpf(&mut self) -> Option<&mut BpfInput> {
        match &mut self.source {
            KernelInput::Probes(bpf) => Some(bpf),
            KernelInput::PerfOnly(_) => None,
        }
    }

    /// Follows processes, and lists the threads of all that are followed.
    pub fn follow(&mut self, broker: &dyn Broker, pids: &[u32]) -> Result<Vec<Task>> {
        let tasks = match &mut self.source {
            KernelInput::Probes(_) => follow(broker, pids)?,
            KernelInput::PerfOnly(perf_only) => perf_only.follow(pids)?,
        };
        self.note_list(&tasks);
        Ok(tasks)
    }

    /// Starts [`follow`](Self::follow) without waiting for the broker. Pass the result to
    /// [`note_list`](Self::note_list).
    pub(crate) fn start_following(
        &mut self,
        pids: Vec<u32>,
        broker: &Arc<dyn Broker>,
        queue: &Arc<JobQueue>,
    ) -> mpsc::Receiver<Result<Vec<Task>>> {
        let KernelInput::PerfOnly(perf_only) = &mut self.source else {
            let broker = broker.clone();
            return queue.call(move || Ok(follow(&*broker, &pids)?));
        };
        let (sender, list) = mpsc::channel();
        sender
            .send(perf_only.follow(&pids))
            .expect("the receiver is here");
        list
    }

    pub(crate) fn note_list(&mut self, tasks: &[Task]) {
        if let Some(bpf) = self.bpf() {
            bpf.has_more_to_follow = tasks.iter().any(Task::is_newly_followed);
        }
    }

    pub(crate) fn samples_in_kernel(&self) -> bool {
        match &self.source {
            KernelInput::Probes(_) => true,
            KernelInput::PerfOnly(perf_only) => perf_only.in_kernel,
        }
    }

    /// Sets the time that each sample stands for from now on.
    pub(crate) fn set_period(&mut self, period_ns: u64) {
        if let KernelInput::PerfOnly(perf_only) = &mut self.source {
            perf_only.task_table.cpu_time.set_period(period_ns);
        }
    }

    /// Marks the next batch as the last.
    pub(crate) fn finish(&mut self) {
        if let KernelInput::PerfOnly(perf_only) = &mut self.source {
            perf_only.task_table.is_ending = true;
        }
    }

    /// Returns the totals of lost records. This is too slow to call in every round.
    pub fn losses(&mut self) -> Losses {
        match &mut self.source {
            KernelInput::Probes(bpf) => bpf.rings.losses(),
            KernelInput::PerfOnly(perf_only) => perf_only.losses(),
        }
    }

    /// Whether the threads and their mappings must be listed anew, although no record says so.
    pub fn is_out_of_date(&mut self) -> bool {
        match &mut self.source {
            KernelInput::Probes(bpf) => std::mem::take(&mut bpf.has_more_to_follow),
            KernelInput::PerfOnly(perf_only) => perf_only.is_out_of_date(),
        }
    }

    /// Asks the service's sideband router for its records, if there is one.
    pub(crate) fn begin_round(&mut self) {
        if let Some(routed) = self.bpf().and_then(|bpf| bpf.routed.as_mut()) {
            routed.ask();
        }
    }

    pub(crate) fn awaits_sideband(&mut self) -> bool {
        (self.bpf().and_then(|bpf| bpf.routed.as_mut())).is_some_and(|it| it.is_awaited())
    }

    /// Copies the records that are not read in place.
    pub(crate) fn collect(&mut self) {
        self.perf_fullness = match &mut self.source {
            KernelInput::Probes(bpf) => bpf.collect(&mut self.owned),
            KernelInput::PerfOnly(perf_only) => perf_only.collect(&mut self.owned),
        };
        self.owned.make_contiguous().sort_by_key(|(time, _)| *time);
    }

    /// The probes' records that were copied, and not yet passed on.
    fn copied_records(&self) -> impl Iterator<Item = Record<'_>> {
        self.owned.iter().filter_map(|(_, owned)| match owned {
            OwnedRecord::Probe(bytes) => Some(Record::parse(bytes)?.1),
            _ => None,
        })
    }

    /// The processes whose exit is among the copied records.
    pub(crate) fn exited_processes(&self) -> impl Iterator<Item = u32> {
        self.copied_records().filter_map(|record| match record {
            Record::ProcessExit(task) => Some(task.pid),
            _ => None,
        })
    }

    /// Whether an exec was copied, but was too young for the last batch.
    pub(crate) fn holds_exec(&self) -> bool {
        (self.copied_records()).any(|record| matches!(record, Record::Exec(_)))
    }

    /// Keeps the smaller rings from filling while a round has paused.
    pub(crate) fn collect_during_pause(&mut self) {
        if self.owned.len() < MAX_OWNED_IN_PAUSE {
            self.collect();
        }
    }

    /// How near the input is to losing records, from 0 to 1.
    pub(crate) fn fullness(&mut self) -> f32 {
        let is_at_limit = self.owned.len() >= MAX_OWNED_IN_PAUSE;
        self.batch(0).fullness().max(is_at_limit.into())
    }

    /// The records up to `horizon`, a moment that was past when the round began.
    pub(crate) fn batch(&mut self, horizon: Time) -> Batch<'_> {
        let (backlogs, task_table) = match &mut self.source {
            KernelInput::Probes(bpf) => (bpf.rings.backlogs().collect(), None),
            KernelInput::PerfOnly(perf_only) => (Vec::new(), Some(&mut perf_only.task_table)),
        };
        Batch {
            horizon,
            perf_fullness: self.perf_fullness,
            backlogs,
            owned: &mut self.owned,
            task_table,
            latest: &mut self.latest,
        }
    }
}

/// The records that are ready to be merged.
pub struct Batch<'a> {
    horizon: Time,
    perf_fullness: f32,
    backlogs: Vec<Backlog<'a>>,
    owned: &'a mut VecDeque<(Time, OwnedRecord)>,
    task_table: Option<&'a mut TaskTable>,
    latest: &'a mut Time,
}

impl<'a> Batch<'a> {
    pub fn horizon(&self) -> Time {
        self.horizon
    }

    /// The unread records of each ring, which may go on past the horizon.
    pub fn backlogs(&self) -> &[Backlog<'a>] {
        &self.backlogs
    }

    /// How full the fullest ring is, from 0 to 1.
    pub fn fullness(&self) -> f32 {
        (self.backlogs.iter().map(Backlog::fullness)).fold(self.perf_fullness, f32::max)
    }

    /// Passes on its records in order of time, up to the first for which `sink` is not ready.
    /// Returns whether it has passed on all.
    pub fn drain(mut self, sink: &mut impl Sink) -> bool {
        let mut backlogs = std::mem::take(&mut self.backlogs);
        let mut oldest: BinaryHeap<Reverse<(Time, usize)>> = (backlogs.iter().enumerate())
            .filter_map(|(index, backlog)| Some(Reverse((backlog.peek()?.0, index))))
            .collect();
        loop {
            let next = oldest.peek_mut().filter(|next| next.0.0 <= self.horizon);
            let limit = next.as_ref().map_or(self.horizon, |next| next.0.0);
            while let Some((time, owned)) = self.owned.pop_front_if(|(time, _)| *time <= limit) {
                if let Err(owned) = self.offer_owned(time, owned, sink) {
                    self.owned.push_front((time, owned));
                    return false;
                }
            }
            let Some(mut next) = next else { break };
            let backlog = &mut backlogs[next.0.1];
            if let Some((_, bytes)) = backlog.peek()
                && !self.offer(backlog.cpu(), bytes, sink)
            {
                return false;
            }
            backlog.pop();
            match backlog.peek() {
                Some((time, _)) => next.0.0 = time,
                None => drop(PeekMut::pop(next)),
            }
        }
        if let Some(task_table) = self.task_table {
            task_table.end_batch(self.horizon, &mut in_order(self.latest, sink));
        }
        true
    }

    /// Returns false if the sink is not ready for this record of the probes.
    #[inline]
    fn offer(&mut self, cpu: u16, bytes: &[u8], sink: &mut impl Sink) -> bool {
        let Some((time, record)) = Record::parse(bytes) else {
            return true;
        };
        let is_ready = sink.is_ready(&record);
        if is_ready {
            in_order(self.latest, sink)(time, Input::Probe { cpu, record });
        }
        is_ready
    }

    /// Gives the record back if the sink is not ready for it.
    fn offer_owned(
        &mut self,
        time: Time,
        owned: OwnedRecord,
        sink: &mut impl Sink,
    ) -> Result<(), OwnedRecord> {
        match (owned, &mut self.task_table) {
            (OwnedRecord::Probe(bytes), _) => {
                if !self.offer(0, &bytes, sink) {
                    return Err(OwnedRecord::Probe(bytes));
                }
            }
            (OwnedRecord::Sideband(record), _) => {
                in_order(self.latest, sink)(time, Input::Sideband(record));
            }
            (OwnedRecord::PerfOnly(record), Some(task_table)) => {
                let sample = record.sampled_task().map(|task| Record::Sample {
                    task,
                    weight: 1,
                    stack: StackCopy::NONE,
                    kernel: &[],
                    usage: None,
                });
                if sample.is_some_and(|sample| !sink.is_ready(&sample)) {
                    return Err(OwnedRecord::PerfOnly(record));
                }
                task_table.translate(time, record, &mut in_order(self.latest, sink));
            }
            (OwnedRecord::Gap { cpu }, Some(task_table)) => {
                task_table.lose_track(time, cpu, &mut in_order(self.latest, sink));
            }
            (OwnedRecord::PerfOnly(_) | OwnedRecord::Gap { .. }, None) => {}
        }
        Ok(())
    }
}

/// Gives a record that comes late the time of the one before it.
#[inline]
fn in_order(latest: &mut Time, sink: &mut impl Sink) -> impl FnMut(Time, Input) {
    move |time, input| {
        *latest = time.max(*latest);
        sink.take(*latest, input);
    }
}

#[cfg(test)]
mod tests;
