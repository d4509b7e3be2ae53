//! Tells the processes of a session apart in all that adds up their time.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{ProcessId, Recording, ThreadId};

use crate::add;
use crate::names::UNKNOWN;

/// Up to this many processes of one name each have rows of their own.
/// More would crowd a report, so they share rows.
const MAX_APART: usize = 8;
/// Of more processes of one name, only the first has its own rows, and each that has at least this
/// part of their time. The thousand compilers of a build are worth reading only together.
const APART_DIVISOR: u64 = 10;

/// The process that a row is about, or the many of one name that share it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct ProcessGroup {
    #[serde(rename = "process")]
    pub name: Arc<str>,
    /// The pid is 0 for several processes, or for one that is unknown.
    pub pid: u32,
    pub process_count: u64,
    /// It is set in a recording of several hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Arc<str>>,
}

impl ProcessGroup {
    pub(crate) fn of(recording: &Recording, id: Option<ProcessId>) -> Self {
        let process = id.and_then(|id| recording.process(id));
        let (name, pid, host) =
            process.map_or((UNKNOWN.into(), 0, None), |it| (it.name, it.pid, it.host));
        Self {
            name,
            pid,
            process_count: 1,
            host,
        }
    }

    pub(crate) fn of_thread(recording: &Recording, thread: ThreadId) -> Self {
        Self::of(recording, process_of(recording, thread))
    }

    pub(crate) fn is_known(&self) -> bool {
        self.pid != 0 || self.process_count > 1
    }
}

impl fmt::Display for ProcessGroup {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.pid, self.process_count) {
            (0, count @ 2..) => write!(out, "{}, {count} processes", self.name),
            (0, _) => write!(out, "{}", self.name),
            (pid, _) => write!(out, "{} {pid}", self.name),
        }?;
        self.host
            .iter()
            .try_for_each(|host| write!(out, " on {host}"))
    }
}

pub(crate) fn process_of(recording: &Recording, thread: ThreadId) -> Option<ProcessId> {
    recording.thread(thread).map(|thread| thread.process)
}

/// The groups that some processes fall into.
pub(crate) struct Grouping {
    pub groups: Vec<ProcessGroup>,
    indexes: HashMap<Option<ProcessId>, usize>,
}

impl Grouping {
    /// A process may come any number of times, each with a part of its time.
    pub fn new(
        recording: &Recording,
        times: impl Iterator<Item = (Option<ProcessId>, u64)>,
    ) -> Self {
        let mut totals = BTreeMap::new();
        times.for_each(|(process, ns)| add(totals.entry(process).or_default(), ns));
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (id, ns) in totals {
            let process = ProcessGroup::of(recording, id);
            let namesakes = by_name
                .entry((process.name.clone(), process.host.clone()))
                .or_default();
            namesakes.push((id, ns, process));
        }
        let (mut groups, mut indexes) = (Vec::<ProcessGroup>::new(), HashMap::default());
        for namesakes in by_name.into_values() {
            let all_ns = namesakes.iter().map(|it| it.1).fold(0, u64::saturating_add);
            let (are_few, mut pool) = (namesakes.len() <= MAX_APART, None::<usize>);
            for (place, (id, ns, process)) in namesakes.into_iter().enumerate() {
                let is_apart = are_few || place == 0 || ns > all_ns / APART_DIVISOR;
                if let Some(pool) = pool.filter(|_| !is_apart) {
                    indexes.insert(id, pool);
                    groups[pool].pid = 0;
                    groups[pool].process_count += 1;
                } else {
                    pool = pool.or((!is_apart).then_some(groups.len()));
                    indexes.insert(id, groups.len());
                    groups.push(process);
                }
            }
        }
        // Beside a single process, time whose process is unknown needs no rows of its own.
        if groups.iter().filter(|it| it.is_known()).count() == 1 {
            groups.retain(ProcessGroup::is_known);
            indexes.values_mut().for_each(|index| *index = 0);
        }
        Self { groups, indexes }
    }

    pub fn of_threads(recording: &Recording, times: impl Iterator<Item = (ThreadId, u64)>) -> Self {
        let times = times.map(|(thread, ns)| (process_of(recording, thread), ns));
        Self::new(recording, times)
    }

    /// The index of the group of a process that was passed in.
    pub fn index(&self, process: Option<ProcessId>) -> usize {
        self.indexes[&process]
    }

    /// Returns the thread's group, or `None` if there is no other process to tell it from.
    pub fn label(&self, recording: &Recording, thread: ThreadId) -> Option<&ProcessGroup> {
        let group = &self.groups[self.index(process_of(recording, thread))];
        let mut known = self.groups.iter().filter(|it| it.is_known());
        (group.is_known() && known.nth(1).is_some()).then_some(group)
    }
}

/// Figures that are kept for each process, and added up over several.
pub(crate) trait Figures: Default {
    fn total_ns(&self) -> u64;
    fn merge(&mut self, other: &Self);
}

/// For the number of each name: its figures in all processes, and in each group, longest first.
pub(crate) fn by_name<T: Figures>(
    recording: &Recording,
    figures: &HashMap<(usize, Option<ProcessId>), T>,
) -> impl Iterator<Item = (usize, T, Vec<(ProcessGroup, T)>)> {
    let times = figures.iter().map(|(key, it)| (key.1, it.total_ns()));
    let grouping = Grouping::new(recording, times);
    let mut names = BTreeMap::<usize, (T, BTreeMap<usize, T>)>::new();
    for (&(name, process), own) in figures {
        let (all, groups) = names.entry(name).or_default();
        all.merge(own);
        groups
            .entry(grouping.index(process))
            .or_default()
            .merge(own);
    }
    names.into_iter().map(move |(name, (all, groups))| {
        let named = |(index, it): (usize, T)| (grouping.groups[index].clone(), it);
        let mut groups = Vec::from_iter(groups.into_iter().map(named));
        groups.sort_by_key(|(_, it)| std::cmp::Reverse(it.total_ns()));
        (name, all, groups)
    })
}

/// The figures of a zone in one process, or in one group of them.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct InProcess<T> {
    #[serde(flatten)]
    pub process: ProcessGroup,
    #[serde(flatten)]
    pub figures: T,
}

impl<T> InProcess<T> {
    pub(crate) fn list<F>(each: Vec<(ProcessGroup, F)>, finish: fn(F) -> T) -> Vec<Self> {
        let finished = each.into_iter().map(|(process, it)| (process, finish(it)));
        Vec::from_iter(finished.map(|(process, figures)| Self { process, figures }))
    }
}
