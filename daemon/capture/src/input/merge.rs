//! Joins the kernel's many rings into one sequence, in order of time.
//!
//! A record is published before anything that it causes can happen. So when every ring is read
//! after some moment, the records up to that moment are complete in cause and effect. One from a
//! CPU that stalled inside a probe may still come late, and takes the time of its predecessor.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::io::Read;

use anyhow::Result;
use tracyd_broker::{Broker, RingFds};
use tracyd_ebpf::{Backlog, Losses, Record, Rings, Task};
use tracyd_recording::Time;

use super::bpf::BpfInput;
use super::perf_only::{PerfOnly, TaskTable};
use super::record::{Input, OwnedRecord};

/// Follows processes, and lists the threads of all that are followed.
pub fn follow(broker: &dyn Broker, pids: &[u32]) -> std::io::Result<Vec<Task>> {
    let mut bytes = Vec::new();
    broker.follow(pids)?.read_to_end(&mut bytes)?;
    Ok(Task::list(&bytes).collect())
}

pub struct Merge {
    source: Source,
    owned: VecDeque<(Time, OwnedRecord)>,
    latest: Time,
}

enum Source {
    Probes(Box<BpfInput>),
    PerfOnly(Box<PerfOnly>),
}

impl Merge {
    /// Nothing gets a time before `start`.
    pub fn open(ring_fds: RingFds, start: Time) -> Result<Self> {
        Ok(Self::of(
            Source::Probes(BpfInput::open(ring_fds)?.into()),
            start,
        ))
    }

    /// Does with perf's own samples and records what it can without the probes.
    pub fn without_probes(perf_only: PerfOnly, start: Time) -> Self {
        Self::of(Source::PerfOnly(perf_only.into()), start)
    }

    fn of(source: Source, start: Time) -> Self {
        Self {
            source,
            owned: VecDeque::new(),
            latest: start,
        }
    }

    /// Reads these in place of the probes' own rings.
    pub fn with_rings(mut self, rings: Rings) -> Self {
        if let Some(bpf) = self.bpf() {
            bpf.rings = rings;
        }
        self
    }

    pub(crate) fn bpf(&mut self) -> Option<&mut BpfInput> {
        match &mut self.source {
            Source::Probes(bpf) => Some(bpf),
            Source::PerfOnly(_) => None,
        }
    }

    /// Follows processes, and lists the threads of all that are followed.
    pub fn follow(&mut self, broker: &dyn Broker, pids: &[u32]) -> Result<Vec<Task>> {
        match &mut self.source {
            Source::Probes(bpf) => {
                let tasks = self::follow(broker, pids)?;
                bpf.has_more_to_follow = tasks.iter().any(Task::is_newly_followed);
                Ok(tasks)
            }
            Source::PerfOnly(perf_only) => perf_only.follow(pids),
        }
    }

    pub(crate) fn samples_in_kernel(&self) -> bool {
        match &self.source {
            Source::Probes(_) => true,
            Source::PerfOnly(perf_only) => perf_only.in_kernel,
        }
    }

    /// The time that each sample stands for from now on.
    pub(crate) fn set_period(&mut self, period_ns: u64) {
        if let Source::PerfOnly(perf_only) = &mut self.source {
            perf_only.task_table.cpu_time.set_period(period_ns);
        }
    }

    /// The next batch is the last.
    pub(crate) fn finish(&mut self) {
        if let Source::PerfOnly(perf_only) = &mut self.source {
            perf_only.task_table.is_ending = true;
        }
    }

    /// Too slow to ask at every poll.
    pub fn losses(&mut self) -> Losses {
        match &mut self.source {
            Source::Probes(bpf) => bpf.rings.losses(),
            Source::PerfOnly(perf_only) => perf_only.losses(),
        }
    }

    /// Whether the threads and their mappings must be listed anew, although no record says so.
    pub fn is_out_of_date(&mut self) -> bool {
        match &mut self.source {
            Source::Probes(bpf) => std::mem::take(&mut bpf.has_more_to_follow),
            Source::PerfOnly(perf_only) => perf_only.is_out_of_date(),
        }
    }

    /// All records up to `horizon`, a moment that is past.
    pub fn batch(&mut self, horizon: Time) -> Batch<'_> {
        let owned = &mut self.owned;
        let (perf_fullness, backlogs, task_table) = match &mut self.source {
            Source::Probes(bpf) => {
                let fullness = bpf.collect(owned);
                (fullness, bpf.rings.backlogs().collect(), None)
            }
            Source::PerfOnly(perf_only) => (
                perf_only.collect(owned),
                Vec::new(),
                Some(&mut perf_only.task_table),
            ),
        };
        owned.make_contiguous().sort_by_key(|(time, _)| *time);
        Batch {
            horizon,
            perf_fullness,
            backlogs,
            owned,
            task_table,
            latest: &mut self.latest,
        }
    }
}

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

    /// They may go on past the horizon.
    pub fn backlogs(&self) -> &[Backlog<'a>] {
        &self.backlogs
    }

    /// How full the fullest ring is, from 0 to 1.
    pub fn fullness(&self) -> f32 {
        (self.backlogs.iter().map(Backlog::fullness)).fold(self.perf_fullness, f32::max)
    }

    /// The same, of the probes' rings for stacks.
    pub fn stack_fullness(&self) -> f32 {
        let rings = self.backlogs.iter().filter(|it| it.holds_stacks());
        rings.map(Backlog::fullness).fold(0.0, f32::max)
    }

    /// Passes on its records, in order of time.
    pub fn drain(self, mut take: impl FnMut(Time, Input)) {
        let Self {
            horizon,
            mut backlogs,
            owned,
            mut task_table,
            latest,
            ..
        } = self;
        let mut oldest: BinaryHeap<Reverse<(Time, usize)>> = (backlogs.iter().enumerate())
            .filter_map(|(index, backlog)| Some(Reverse((backlog.peek()?.0, index))))
            .collect();
        let mut pass_on = |time: Time, input: Input| {
            *latest = time.max(*latest);
            take(*latest, input);
        };
        loop {
            let next = oldest.peek_mut().filter(|next| next.0.0 <= horizon);
            let limit = next.as_ref().map_or(horizon, |next| next.0.0);
            while let Some((time, owned)) = owned.pop_front_if(|(time, _)| *time <= limit) {
                match owned {
                    OwnedRecord::Sideband(record) => pass_on(time, Input::Sideband(record)),
                    OwnedRecord::PerfOnly(record) => {
                        if let Some(task_table) = &mut task_table {
                            task_table.translate(time, record, &mut pass_on);
                        }
                    }
                    OwnedRecord::Gap { cpu } => {
                        if let Some(task_table) = &mut task_table {
                            task_table.lose_track(time, cpu, &mut pass_on);
                        }
                    }
                    OwnedRecord::Probe(bytes) => {
                        if let Some((time, record)) = Record::parse(&bytes) {
                            pass_on(time, Input::Probe { cpu: 0, record });
                        }
                    }
                }
            }
            let Some(mut next) = next else { break };
            let backlog = &mut backlogs[next.0.1];
            if let Some((time, record)) = backlog.peek().and_then(|(_, bytes)| Record::parse(bytes))
            {
                pass_on(
                    time,
                    Input::Probe {
                        cpu: backlog.cpu(),
                        record,
                    },
                );
            }
            backlog.pop();
            match backlog.peek() {
                Some((time, _)) => next.0.0 = time,
                None => drop(PeekMut::pop(next)),
            }
        }
        if let Some(task_table) = task_table {
            task_table.end_batch(horizon, &mut pass_on);
        }
    }
}
