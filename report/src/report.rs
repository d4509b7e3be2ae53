//! All of a recording's figures, from one pass over it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use tracyd_recording::{
    Batch, Cursor, Event, FaultTotal, FrameMark, LockEvent, Loss, MemoryEvent, Recording,
    SampleKind, Sampled, ThreadId,
};

use crate::frames::Frames;
use crate::gpu::GpuZones;
use crate::named_zones::{MAX_NAMES, NamedZones};
use crate::names::session_name;
use crate::profile::instructions_per_cycle;
use crate::samples::{SampleCounts, SampleLists};
use crate::scheduling::Scheduling;
use crate::usage::UsageTotals;
use crate::zones::Zones;
use crate::{
    BusyThread, CrashReport, Explanation, Filter, FrameSet, Function, FunctionDetail, GpuZone,
    Group, Label, ModuleTime, ProcessUsage, Profile, Samples, Scope, ThreadTimes, Wait, Zone, add,
};

/// Bounds the size of a report. It lists the first notes, each cut to `MAX_NOTE_CHARACTERS`, and
/// `counts.notes` counts all.
const MAX_NOTES: usize = 1000;
const MAX_NOTE_CHARACTERS: usize = 4096;

/// All the figures of a recording. It serialises to the output of `tracyd report --json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub session: Session,
    pub filter: Filter,
    pub samples: Samples,
    /// The hottest first.
    pub functions: Vec<Function>,
    /// The functions that spend most of their time in others, by their total.
    pub callers: Vec<Function>,
    /// The hottest first.
    pub modules: Vec<ModuleTime>,
    /// The CPU time by what the processes belong to, the busiest first.
    pub groups: BTreeMap<Label, Vec<Group>>,
    /// The caller fills this in, if it wants one function explained.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<FunctionDetail>,
    /// These are of the filter's weight, unless that is a time. The caller's choice comes first.
    pub profiles: Vec<Profile>,
    /// It is known if the session has sampled both events.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions_per_cycle: Option<f64>,
    /// The one with the highest peak first.
    pub processes: Vec<ProcessUsage>,
    pub processes_omitted: u64,
    pub threads: Vec<ThreadTimes>,
    /// The longest first.
    pub waits: Vec<Wait>,
    pub waits_omitted: u64,
    /// The thread with the longest stretch first.
    pub busy_stretches: Vec<BusyThread>,
    pub busy_threads_omitted: u64,
    pub zones: Vec<Zone>,
    pub gpu_zones: Vec<GpuZone>,
    pub frames: Vec<FrameSet>,
    /// The explanation of the zone that the filter names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<Explanation>,
    /// The caller fills this in, if it wants frames explained.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slowest_frames: Option<Explanation>,
    pub counts: Counts,
    pub faults: Vec<Fault>,
    /// The oldest first.
    pub crashes: Vec<CrashReport>,
    /// How many older crashes had to make room.
    pub crashes_omitted: u64,
    /// The counts of lost events, by cause. A cause that lost nothing is left out.
    pub losses: BTreeMap<&'static str, u64>,
    pub notes: Vec<Note>,
    /// What is wrong with the file.
    pub warnings: Vec<String>,
}

/// What a report says of the session as a whole.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Session {
    pub name: String,
    pub pid: u32,
    pub host: String,
    pub start_unix_ns: u64,
    pub duration_ns: u64,
    pub sampling_period_ns: u64,
    /// These two include the history that is gone, and the samples that stand for unknown time.
    pub samples: u64,
    pub zones: u64,
    pub sampled: Sampled,
}

/// The numbers of events of each kind in the history that is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub events: u64,
    pub frames: u64,
    pub messages: u64,
    /// The number of points in all plots.
    pub plots: u64,
    /// Locks that were announced, and how often they were obtained.
    pub locks: u64,
    pub lock_acquisitions: u64,
    pub allocations: u64,
    pub wakeups: u64,
    /// These two include those that the lists have no room for.
    pub notes: u64,
    pub faults: u64,
}

/// A rule of Tracy's protocol that one client broke at one place.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    pub pid: u32,
    /// The rule and the place.
    pub message: String,
    pub rule: Arc<str>,
    pub count: u64,
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
}

impl From<FaultTotal> for Fault {
    fn from(total: FaultTotal) -> Self {
        let message = match &total.location {
            Some(place) => {
                let name = place.zone_name();
                format!("{}: {name} at {}:{}", total.rule, place.file, place.line)
            }
            None => total.rule.to_string(),
        };
        let place = total.location.map(|it| (it.function, it.file, it.line));
        let (function, file, line) = place.unwrap_or_default();
        Self {
            pid: total.pid,
            message,
            rule: total.rule,
            count: total.count,
            function,
            file,
            line,
        }
    }
}

/// Something that tracyd recorded for the reader to know.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    /// This counts from the start of the session.
    pub time_ns: u64,
    pub text: String,
}

impl Report {
    /// Faults and losses are those of the whole session; the rest covers the history that is kept.
    pub fn of(recording: &Recording) -> Self {
        Self::within(&Scope::whole(recording))
    }

    /// Counts, notes, faults, crashes and losses are not filtered.
    pub fn within(scope: &Scope) -> Self {
        Self::reading(scope, scope.recording.cursor())
    }

    pub(crate) fn reading(scope: &Scope, cursor: Cursor) -> Self {
        let recording = scope.recording;
        let mut pass = Pass {
            scope,
            named_zones: NamedZones::default(),
            frames: Frames::default(),
            samples: SampleCounts::new(recording),
            scheduling: Scheduling::new(scope),
            zones: Zones::default(),
            gpu_zones: GpuZones::default(),
            usage: UsageTotals::default(),
            counts: Counts::default(),
            losses: BTreeMap::new(),
            notes: Vec::new(),
            last_zone_thread: None,
        };
        cursor.merged().read_all(|batch| pass.add(batch));
        pass.finish()
    }
}

struct Pass<'a> {
    scope: &'a Scope<'a>,
    named_zones: NamedZones,
    frames: Frames,
    samples: SampleCounts,
    scheduling: Scheduling<'a>,
    zones: Zones,
    gpu_zones: GpuZones,
    usage: UsageTotals,
    counts: Counts,
    losses: BTreeMap<Loss, u64>,
    notes: Vec<Note>,
    last_zone_thread: Option<ThreadId>,
}

impl Pass<'_> {
    fn add(&mut self, batch: &Batch) {
        let (scope, lane, origin) = (self.scope, batch.lane, batch.origin);
        let real = u64::from(!batch.is_synthetic());
        self.counts.events += real * batch.events.len() as u64;
        for event in &batch.events {
            match *event {
                Event::ZoneBegin { thread, .. } => {
                    if self.last_zone_thread.replace(thread) != Some(thread) {
                        self.scheduling.note_thread(thread);
                    }
                    self.named_zones.add(scope.recording, lane, origin, event);
                }
                Event::Untimed { time, location } => {
                    let name = self.named_zones.name_of(scope.recording, location);
                    self.zones.add_untimed(scope, batch, time, name);
                }
                Event::ZoneEnd { .. } | Event::ZoneName { .. } | Event::ZoneCut { .. } => {
                    if let Some(zone) = self.named_zones.add(scope.recording, lane, origin, event) {
                        self.zones.add(scope, zone);
                    }
                }
                Event::Sample {
                    time,
                    thread,
                    stack,
                    kind: SampleKind::CpuTime,
                    weight,
                    ..
                } if scope.has(thread, time) => {
                    self.samples.add(thread, stack, weight);
                    let ns = self.samples.period_ns.saturating_mul(weight);
                    self.scheduling.add_sample(thread, stack, ns);
                }
                Event::SamplingPeriod { period_ns, .. } => self.samples.period_ns = period_ns,
                Event::Usage {
                    time,
                    process,
                    usage,
                } => self.usage.add(scope, time, process, usage),
                Event::Gpu { context, event } => {
                    (self.gpu_zones).add(scope, (lane, context), origin, event);
                }
                _ => {
                    self.scheduling.add(lane, origin, event);
                    self.frames.add(scope, batch, event);
                    self.count(event, real);
                }
            }
        }
    }

    fn count(&mut self, event: &Event, real: u64) {
        let counts = &mut self.counts;
        match *event {
            Event::Frame { mark, .. } if mark != FrameMark::End => counts.frames += real,
            Event::Message { .. } => counts.messages += real,
            Event::Plot { .. } => counts.plots += real,
            Event::Wakeup { .. } => counts.wakeups += real,
            Event::Lock { event, .. } => match event {
                // A checkpoint announces only the locks that have not been seen.
                LockEvent::Announce { .. } => counts.locks += 1,
                LockEvent::Obtain { .. } => counts.lock_acquisitions += real,
                _ => {}
            },
            Event::Memory {
                event: MemoryEvent::Alloc { .. },
                ..
            } => counts.allocations += real,
            Event::Loss { cause, count, .. } => add(self.losses.entry(cause).or_default(), count),
            Event::Note { time, text } => {
                counts.notes += 1;
                if self.notes.len() < MAX_NOTES {
                    self.notes.push(Note {
                        time_ns: time.saturating_sub(self.scope.recording.info().start),
                        text: text.chars().take(MAX_NOTE_CHARACTERS).collect(),
                    });
                }
            }
            _ => {}
        }
    }

    fn finish(mut self) -> Report {
        let (recording, info) = (self.scope.recording, self.scope.recording.info());
        for zone in self.named_zones.close_all(recording.end_time()) {
            self.zones.add(self.scope, zone);
        }
        let totals = recording.totals();
        // The totals have the losses in history that is gone; damage may have cost the totals.
        for (&cause, &count) in &totals.losses {
            let seen = self.losses.entry(cause).or_default();
            *seen = count.max(*seen);
        }
        let SampleLists {
            mut samples,
            by_thread,
            functions,
            callers,
            modules,
            groups,
        } = self.samples.finish(recording);
        samples.lost = self.losses.get(&Loss::Samples).copied().unwrap_or(0);
        let scheduling = self.scheduling.finish(&by_thread);
        let losses = self.losses.into_iter().filter(|&(_, count)| count > 0);
        self.counts.faults = totals.faults;
        self.notes.sort_by_key(|note| note.time_ns);
        let mut last_notes = samples.hints.clone();
        if let count @ 1.. = self.named_zones.ignored_names() {
            last_notes.push(format!("{count} zones go by their place in the source, since a report holds {MAX_NAMES} names; put ids in a zone's text"));
        }
        for text in last_notes {
            self.counts.notes += 1;
            self.notes.push(Note {
                time_ns: recording.end_time().saturating_sub(info.start),
                text,
            });
        }
        let crashes = CrashReport::all(recording);
        let (processes, processes_omitted) = self.usage.finish();
        Report {
            profiles: Profile::all(self.scope),
            instructions_per_cycle: instructions_per_cycle(self.scope),
            processes,
            processes_omitted,
            session: Session {
                name: session_name(recording),
                pid: info.pid,
                host: info.host.clone(),
                start_unix_ns: info.start_unix_ns,
                duration_ns: recording.end_time().saturating_sub(info.start),
                sampling_period_ns: info.sampling_period_ns,
                samples: totals.samples,
                zones: totals.zones,
                sampled: info.sampled.clone(),
            },
            samples,
            filter: self.scope.filter.clone(),
            functions,
            callers,
            modules,
            groups,
            function: None,
            threads: scheduling.threads,
            waits: scheduling.waits,
            waits_omitted: scheduling.waits_omitted,
            busy_stretches: scheduling.busy_stretches,
            busy_threads_omitted: scheduling.busy_threads_omitted,
            zones: self.zones.finish(recording, &self.named_zones.names.texts),
            frames: self.frames.finish(),
            zone: Explanation::of_zone(self.scope),
            slowest_frames: None,
            gpu_zones: self.gpu_zones.finish(recording),
            counts: self.counts,
            faults: recording.faults().into_iter().map(Fault::from).collect(),
            crashes_omitted: totals.crashes.saturating_sub(crashes.len() as u64),
            crashes,
            losses: losses.map(|(cause, count)| (key(cause), count)).collect(),
            notes: self.notes,
            warnings: recording.warnings(),
        }
    }
}

impl Report {
    /// The crashes that deserve a report, and the routine deaths of the program's descendants, oldest first.
    pub(crate) fn crashes_and_routine_deaths(&self) -> (Vec<&CrashReport>, Vec<&CrashReport>) {
        let is_asked_for = |crash: &CrashReport| {
            let mut names = self.filter.processes.iter();
            crash.pid == self.session.pid
                || names.any(|it| *it == *crash.process || it.parse() == Ok(crash.pid))
        };
        // A death whose exit went unseen is recorded late.
        let mut crashes = Vec::from_iter(&self.crashes);
        crashes.sort_by_key(|it| it.unix_ns);
        (crashes.into_iter()).partition(|it| !it.is_routine || is_asked_for(it))
    }

    /// Whether rows must say which process they are about.
    pub(crate) fn has_several_processes(&self) -> bool {
        let mut pids = self
            .threads
            .iter()
            .filter(|it| it.pid != 0)
            .map(|it| (it.pid, &it.host));
        pids.next()
            .is_some_and(|first| pids.any(|pid| pid != first))
    }
}

pub(crate) const HISTORY: &str = "history";
pub(crate) const PROBE_HITS: &str = "probe_hits";

fn key(cause: Loss) -> &'static str {
    match cause {
        Loss::Samples => "samples",
        Loss::Switches => "switches",
        Loss::UnreportedSwitches => "unreported_switches",
        Loss::WaitStacks => "wait_stacks",
        Loss::Lifecycle => "lifecycle_events",
        Loss::Mappings => "mappings",
        Loss::ClientSystemEvents => "client_system_events",
        Loss::ClientEvents => "client_events",
        Loss::History => HISTORY,
        Loss::Listings => "listings",
        Loss::ProbeHits => PROBE_HITS,
        Loss::MemoryEvents => "memory_events",
        Loss::PerfEvents => "perf_events",
        Loss::Damage => "damaged_events",
        Loss::UnknownEvents => "unknown_events",
        Loss::PartlyUnknownEvents => "partly_unknown_events",
        Loss::Other => "other_events",
    }
}
