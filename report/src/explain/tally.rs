//! Adds up what threads did during groups of spans.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Event, Recording, SampleKind, Stack, StackId, ThreadId};

use crate::activity::{Activities, Activity, Stretch, Waker};
use crate::functions::{FunctionTable, Identity, Labels};
use crate::hot_path::{HotPath, StackTimes};
use crate::named_zones::{NamedZone, NamedZones};
use crate::names::{UNKNOWN, root_name, thread_name};
use crate::occupancy::Occupancy;
use crate::processes::ProcessGroup;
use crate::spans::Span;
use crate::stacks::stack_of;
use crate::waits::{WaitKey, WaitTotal, Waits};
use crate::{Callers, Wait, add, read_all};

/// Keeps an explanation short. Each list of a breakdown has only so many of its largest entries.
const MAX_ENTRIES: usize = 20;
/// Less than this part of the difference from the typical is not worth a mention.
const MIN_EXCESS: f64 = 0.05;

/// What the instances of a group did, all together. Each list has the longest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Breakdown {
    pub count: u64,
    pub total_ns: u64,
    pub running_ns: u64,
    pub ready_ns: u64,
    pub blocked_ns: u64,
    /// The time before the session, in a gap, or in a fiber that no thread ran.
    pub unknown_ns: u64,
    /// The functions that were sampled, each with its most frequent stack.
    pub running: Vec<Share>,
    pub hot_path: HotPath,
    /// The threads that had the CPU meanwhile, each for as long as it did, and the rest as unknown.
    pub ready: Vec<Share>,
    pub waits: Vec<Wait>,
    /// The same waits, with those of all threads together, as a server with a process for each
    /// connection needs them.
    #[serde(skip)]
    pub(crate) pooled_waits: Vec<Wait>,
    pub zones: Vec<Share>,
    /// Where they took longer than the typical ones.
    pub excess: Vec<Excess>,
}

/// A share is the time of one function, one competing thread or one zone in a breakdown.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Share {
    pub name: Arc<str>,
    /// The name of a thread's process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Arc<str>>,
    pub total_ns: u64,
    #[serde(flatten)]
    pub stack: Option<Callers>,
}

/// A part is the kind of time that an [`Excess`] is of.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Running,
    Ready,
    Blocked,
    Zone,
}

/// An excess is something that took longer in a group of instances than in the typical ones.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Excess {
    pub part: Part,
    /// The function, the thread that had the CPU, the waker, or the zone.
    pub name: Arc<str>,
    /// The name of the process of the thread that had the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<Arc<str>>,
    /// This time and the next are for one instance.
    pub mean_ns: u64,
    pub typical_ns: u64,
    #[serde(flatten)]
    pub stack: Option<Callers>,
}

/// The running sums of one group of instances, by id.
#[derive(Default)]
pub(super) struct GroupTally {
    pub count: u64,
    pub total_ns: u64,
    /// The longest wait that a thread ended, with that thread.
    pub handoff: Option<(ThreadId, Span)>,
    running_ns: u64,
    samples: StackTimes,
    rivals: HashMap<Option<ThreadId>, u64>,
    waits: Waits,
    zones: HashMap<usize, u64>,
}

impl GroupTally {
    fn add(&mut self, stretch: &Stretch, part: Span, occupancy: &Occupancy) {
        match stretch.activity {
            Activity::Running => add(&mut self.running_ns, part.length()),
            Activity::Ready(cpu) => occupancy.visit(cpu, part, |rival, ns| {
                add(self.rivals.entry(rival).or_default(), ns);
            }),
            Activity::Blocked(block) => {
                self.waits.add(stretch, block, part.length());
                if let Waker::Thread(waker) = block.waker
                    && self
                        .handoff
                        .is_none_or(|(_, it)| it.length() < part.length())
                {
                    self.handoff = Some((waker, part));
                }
            }
        }
    }
}

/// Calls back with each group that the thread's span touches, and the part that does.
pub(super) type GroupsOf<'a> = &'a dyn Fn(ThreadId, Span, &mut dyn FnMut(usize, Span));

/// Reads the recording once. `subject` is left out of the zones.
pub(super) fn fill(
    recording: &Recording,
    mut tallies: Vec<GroupTally>,
    groups_of: GroupsOf,
    subject: Option<&str>,
) -> Vec<GroupTotals> {
    let (mut activities, mut named_zones) = (Activities::default(), NamedZones::default());
    let subject = subject.map(|name| named_zones.names.number(name.into()));
    let on_stretch = |tallies: &mut [GroupTally], stretch: Stretch, occupancy: &Occupancy| {
        let Stretch {
            thread, start, end, ..
        } = stretch;
        groups_of(thread, Span { start, end }, &mut |group, part| {
            tallies[group].add(&stretch, part, occupancy)
        });
    };
    let on_zone = |tallies: &mut [GroupTally], zone: NamedZone| {
        let NamedZone {
            data: name,
            thread,
            start,
            end,
            ..
        } = zone;
        if Some(name) != subject {
            groups_of(thread, Span { start, end }, &mut |group, part| {
                // Around a zone there are others, which explain nothing of it.
                if subject.is_none() || part.length() == end - start {
                    add(tallies[group].zones.entry(name).or_default(), part.length());
                }
            });
        }
    };
    let mut occupancy = Occupancy::default();
    let mut period = recording.info().sampling_period_ns;
    read_all(recording.cursor(), |batch| {
        let (lane, origin) = (batch.lane, batch.origin);
        for event in &batch.events {
            match *event {
                Event::SamplingPeriod { period_ns, .. } => period = period_ns,
                Event::Sample {
                    time,
                    thread,
                    stack,
                    kind: SampleKind::CpuTime,
                    weight,
                    ..
                } => {
                    groups_of(thread, Span::instant(time), &mut |group, _| {
                        (tallies[group].samples).add(stack, period.saturating_mul(weight));
                    });
                }
                _ => match named_zones.add(recording, lane, origin, event) {
                    Some(zone) => on_zone(&mut tallies, zone),
                    None => {
                        let visit = &mut |it| on_stretch(&mut tallies, it, &occupancy);
                        activities.add(lane, origin, event, visit);
                        occupancy.add(event, recording, &activities);
                    }
                },
            }
        }
    });
    activities.finish(recording, &mut |it| {
        on_stretch(&mut tallies, it, &occupancy)
    });
    let stacks = tallies
        .iter()
        .flat_map(|it| it.samples.by_stack.keys().copied());
    let mut functions = FunctionTable::default();
    let leaves = leaf_labels(recording, stacks, &mut functions);
    let totals = tallies.into_iter();
    totals
        .map(|it| {
            GroupTotals::new(
                recording,
                it,
                &named_zones.names.texts,
                &leaves,
                &mut functions,
            )
        })
        .collect()
}

/// Returns the label of each stack's innermost function. All groups need the same labels, since
/// they are compared by them.
fn leaf_labels(
    recording: &Recording,
    stacks: impl Iterator<Item = StackId>,
    table: &mut FunctionTable,
) -> HashMap<StackId, Arc<str>> {
    let leaves = Vec::from_iter(stacks.map(|id| {
        let Stack { frames, end } = stack_of(recording, id);
        match frames.first() {
            Some(&leaf) => (id, table.of_frame(recording, leaf)[0]),
            None => (
                id,
                table.number(Identity::named(root_name(end).unwrap_or(UNKNOWN))),
            ),
        }
    }));
    let labels = Labels::of(leaves.iter().map(|it| &table.functions[it.1]));
    (leaves
        .into_iter()
        .map(|(id, leaf)| (id, labels.label(&table.functions[leaf]))))
    .collect()
}

/// Times by name and, for a thread, by the name of its process. Each comes with the stack that has
/// most of it, and that stack's time.
type ByName = BTreeMap<(Arc<str>, Option<Arc<str>>), (u64, Option<(u64, StackId)>)>;

/// A finished tally, with names in place of ids.
pub(super) struct GroupTotals {
    pub handoff: Option<(ThreadId, Span)>,
    count: u64,
    total_ns: u64,
    running_ns: u64,
    functions: ByName,
    hot_path: HotPath,
    rivals: ByName,
    zones: ByName,
    waits: Vec<(WaitKey, WaitTotal)>,
}

impl GroupTotals {
    fn new(
        recording: &Recording,
        tally: GroupTally,
        zone_names: &[Arc<str>],
        leaves: &HashMap<StackId, Arc<str>>,
        function_names: &mut FunctionTable,
    ) -> Self {
        let hot_path = tally.samples.hot_path(recording, function_names);
        let (mut functions, mut rivals) = (ByName::new(), ByName::new());
        for (stack, ns) in tally.samples.by_stack {
            let name = leaves[&stack].clone();
            let (total, heaviest) = functions.entry((name, None)).or_default();
            add(total, ns);
            *heaviest = Some((ns, stack)).max(*heaviest);
        }
        for (rival, ns) in tally.rivals {
            let name = rival.map_or(UNKNOWN.into(), |it| thread_name(recording, it));
            let process = rival.map(|it| ProcessGroup::of_thread(recording, it).name);
            add(&mut rivals.entry((name, process)).or_default().0, ns);
        }
        let zones = tally.zones.into_iter();
        Self {
            handoff: tally.handoff,
            count: tally.count,
            total_ns: tally.total_ns,
            running_ns: tally.running_ns,
            functions,
            hot_path,
            rivals,
            zones: zones
                .map(|(name, ns)| ((zone_names[name].clone(), None), (ns, None)))
                .collect(),
            waits: tally.waits.finish(),
        }
    }

    pub fn breakdown(&self, recording: &Recording, typical: Option<&Self>) -> Breakdown {
        let shares = |totals: &ByName| {
            let mut totals = Vec::from_iter(totals);
            totals.sort_by_key(|(_, (ns, _))| Reverse(*ns));
            let longest = totals.into_iter().take(MAX_ENTRIES);
            let shares = longest.map(|((name, process), &(total_ns, stack))| Share {
                name: name.clone(),
                process: process.clone(),
                total_ns,
                stack: stack.map(|(_, stack)| Callers::of(recording, Some(stack))),
            });
            shares.collect()
        };
        let ready_ns = self
            .rivals
            .values()
            .map(|it| it.0)
            .fold(0, u64::saturating_add);
        let blocked_ns = self
            .waits
            .iter()
            .map(|it| it.1.total_ns)
            .fold(0, u64::saturating_add);
        let known = [self.running_ns, ready_ns, blocked_ns].into_iter();
        let waits = self.waits.iter().take(MAX_ENTRIES);
        Breakdown {
            count: self.count,
            total_ns: self.total_ns,
            running_ns: self.running_ns,
            ready_ns,
            blocked_ns,
            unknown_ns: known.fold(self.total_ns, u64::saturating_sub),
            running: shares(&self.functions),
            hot_path: self.hot_path.clone(),
            pooled_waits: self.pooled_waits(recording),
            ready: shares(&self.rivals),
            waits: waits
                .map(|&(key, total)| Wait::new(recording, key, total))
                .collect(),
            zones: shares(&self.zones),
            excess: typical.map_or(Vec::new(), |typical| self.excess(recording, typical)),
        }
    }

    /// Joins the waits that have the same stack and a waker of the same name.
    fn pooled_waits(&self, recording: &Recording) -> Vec<Wait> {
        let mut pools = BTreeMap::<_, (WaitKey, WaitTotal)>::new();
        for &(key @ (_, waker, stack), total) in &self.waits {
            let waker = match waker {
                Waker::Thread(thread) => Ok(thread_name(recording, thread)),
                other => Err(other),
            };
            let (_, sum) = pools
                .entry((stack, waker))
                .or_insert((key, WaitTotal::default()));
            add(&mut sum.count, total.count);
            add(&mut sum.total_ns, total.total_ns);
            add(&mut sum.estimated_ns, total.estimated_ns);
        }
        let mut pools = Vec::from_iter(pools.into_values());
        pools.sort_by_key(|(_, sum)| Reverse(sum.total_ns));
        let longest = pools.into_iter().take(MAX_ENTRIES);
        Vec::from_iter(longest.map(|(key, sum)| Wait::new(recording, key, sum)))
    }

    fn excess(&self, recording: &Recording, typical: &Self) -> Vec<Excess> {
        let means = |own: u64, usual: u64| (own / self.count.max(1), usual / typical.count.max(1));
        let (length, typical_length) = means(self.total_ns, typical.total_ns);
        let least = (length.saturating_sub(typical_length) as f64 * MIN_EXCESS) as u64;
        let notable = |own, usual| {
            Some(means(own, usual)).filter(|&(own, usual)| own.saturating_sub(usual) > least)
        };
        let mut found = Vec::new();
        // One sample more or less is chance.
        let two_samples = recording.info().sampling_period_ns.saturating_mul(2);
        for (part, own, usual, least_ns) in [
            (
                Part::Running,
                &self.functions,
                &typical.functions,
                two_samples,
            ),
            (Part::Ready, &self.rivals, &typical.rivals, 0),
            (Part::Zone, &self.zones, &typical.zones, 0),
        ] {
            for (key, &(ns, stack)) in own.iter().filter(|(_, it)| it.0 >= least_ns) {
                if let Some((mean_ns, typical_ns)) =
                    notable(ns, usual.get(key).map_or(0, |it| it.0))
                {
                    let stack = stack.map(|(_, stack)| Callers::of(recording, Some(stack)));
                    found.push(Excess {
                        part,
                        name: key.0.clone(),
                        process: key.1.clone(),
                        mean_ns,
                        typical_ns,
                        stack,
                    });
                }
            }
        }
        // Whichever thread of a pool waits or wakes, it is the same wait.
        let by_stack = |totals: &Self| {
            let mut sums: BTreeMap<_, (u64, WaitKey)> = BTreeMap::new();
            for &(key, total) in &totals.waits {
                let same = (key.2, matches!(key.1, Waker::Thread(_)));
                add(&mut sums.entry(same).or_insert((0, key)).0, total.total_ns);
            }
            sums
        };
        let usual = by_stack(typical);
        for (same, (ns, key)) in by_stack(self) {
            if let Some((mean_ns, typical_ns)) = notable(ns, usual.get(&same).map_or(0, |it| it.0))
            {
                let Wait {
                    waker: name, stack, ..
                } = Wait::new(recording, key, WaitTotal::default());
                found.push(Excess {
                    part: Part::Blocked,
                    name,
                    process: None,
                    mean_ns,
                    typical_ns,
                    stack: Some(stack),
                });
            }
        }
        found.sort_by_key(|it| (it.part == Part::Zone, Reverse(it.mean_ns - it.typical_ns)));
        found.truncate(MAX_ENTRIES);
        found
    }
}
