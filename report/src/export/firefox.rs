//! A profile in the Firefox Profiler's processed format.

use std::io::{self, Write};
use std::time::Duration;

use foldhash::HashMap;
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, CounterHandle, CpuDelta, Frame, FrameFlags, FrameInfo,
    MarkerLocations, MarkerTiming, ProcessHandle, Profile, ReferenceTimestamp, SamplingInterval,
    StackHandle, StaticSchemaMarker, StaticSchemaMarkerField, StringHandle, ThreadHandle,
    Timestamp, WeightType,
};
use tracyd_common::text::printable;
use tracyd_recording::{Event, ModuleKind, ProcessId, Source, StackId, ThreadId, Time};

use super::entry::StackEntry;
use super::longest_zones::LongestZones;
use crate::explain::MarkedFrames;
use crate::names::{UNKNOWN, session_name, thread_name};
use crate::processes::process_of;
use crate::spans::Span;
use crate::waits::tid;
use crate::{
    ClientPool, ProcessGroup, SampleRepeats, Scope, Unit, UsagePlot, Weight, WeightedStack,
    read_all,
};

/// The profiler loads a whole profile as one string, so there are only so many of each. It gets the
/// longest zones and the first points of plots, and a marker counts the others.
const MAX_ZONES: usize = 500_000;
const MAX_POINTS: u64 = 1_000_000;

pub(super) fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = Writer::new(scope);
    writer.add_samples();
    let omitted = [
        (writer.add_zones(), "short zones"),
        (writer.add_counters(), "points of plots"),
    ];
    writer.add_frames();
    let first = writer.threads.iter().min_by_key(|it| it.0).map(|it| *it.0);
    for (thread, (count, what)) in omitted
        .into_iter()
        .filter(|it| it.0 > 0)
        .filter_map(|it| Some((first?, it)))
    {
        let text =
            format!("tracyd left out {count} {what}; narrow the export with --from and --to");
        writer.add_marker(thread, scope.covered(), &text);
    }
    Ok(serde_json::to_writer(out, &writer.profile)?)
}

struct Writer<'a> {
    scope: &'a Scope<'a>,
    profile: Profile,
    /// These are of native code, the kernel, scripts and zones.
    categories: [CategoryHandle; 4],
    processes: HashMap<Option<ProcessId>, ProcessHandle>,
    threads: HashMap<ThreadId, ThreadHandle>,
    stacks: HashMap<(ThreadId, Option<StackId>, Option<ClientPool>), Option<StackHandle>>,
}

impl<'a> Writer<'a> {
    fn new(scope: &'a Scope<'a>) -> Self {
        let info = scope.recording.info();
        // No time may precede the reference, and a client's zones may precede the session.
        let origin = info
            .start_unix_ns
            .saturating_sub(info.start.saturating_sub(info.origin));
        let mut profile = Profile::new(
            &printable(&session_name(scope.recording)),
            ReferenceTimestamp::from_duration_since_unix_epoch(Duration::from_nanos(origin)),
            SamplingInterval::from_nanos(info.sampling_period_ns),
        );
        profile.set_symbolicated(true);
        let categories = [
            ("Native", CategoryColor::Blue),
            ("Kernel", CategoryColor::Orange),
            ("Script", CategoryColor::Yellow),
            ("Zone", CategoryColor::Green),
        ];
        Self {
            scope,
            categories: categories.map(|(name, color)| profile.add_category(name, color)),
            profile,
            processes: HashMap::default(),
            threads: HashMap::default(),
            stacks: HashMap::default(),
        }
    }

    fn timestamp(&self, time: Time) -> Timestamp {
        Timestamp::from_nanos_since_reference(
            time.saturating_sub(self.scope.recording.info().origin),
        )
    }

    fn process(&mut self, id: Option<ProcessId>) -> ProcessHandle {
        let start = self.timestamp(self.scope.covered().start);
        *self.processes.entry(id).or_insert_with(|| {
            let process = ProcessGroup::of(self.scope.recording, id);
            self.profile
                .add_process(&printable(&process.name), process.pid, start)
        })
    }

    fn thread(&mut self, id: ThreadId) -> ThreadHandle {
        if let Some(&thread) = self.threads.get(&id) {
            return thread;
        }
        let recording = self.scope.recording;
        let (process, tid) = (self.process(process_of(recording, id)), tid(recording, id));
        let is_main = tid == ProcessGroup::of_thread(recording, id).pid;
        let thread = self.profile.add_thread(
            process,
            tid,
            self.timestamp(self.scope.covered().start),
            is_main,
        );
        self.profile
            .set_thread_name(thread, &printable(&thread_name(recording, id)));
        self.profile.set_thread_samples_weight_type(
            thread,
            match self.scope.filter.weight.unit() {
                Unit::Bytes => WeightType::Bytes,
                Unit::Nanoseconds | Unit::Events => WeightType::Samples,
            },
        );
        *self.threads.entry(id).or_insert(thread)
    }

    fn stack(
        &mut self,
        id: ThreadId,
        stack: Option<StackId>,
        pool: Option<ClientPool>,
    ) -> Option<StackHandle> {
        if let Some(&known) = self.stacks.get(&(id, stack, pool)) {
            return known;
        }
        let (recording, thread, mut parent) = (self.scope.recording, self.thread(id), None);
        for entry in StackEntry::all_of(recording, stack, pool).into_iter().rev() {
            let module = entry
                .place(recording)
                .and_then(|it| recording.module(it.module));
            let category = match module.map(|it| it.kind) {
                Some(ModuleKind::Kernel) => self.categories[1],
                Some(ModuleKind::Script) => self.categories[2],
                _ => self.categories[0],
            };
            for line in entry.lines(recording).into_iter().rev() {
                let frame = Frame::Label(self.profile.intern_string(&printable(&line.function)));
                let frame = FrameInfo {
                    frame,
                    category_pair: category.into(),
                    flags: FrameFlags::empty(),
                };
                let frame = self.profile.intern_frame(thread, frame);
                parent = Some(self.profile.intern_stack(thread, parent, frame));
            }
        }
        *self.stacks.entry((id, stack, pool)).or_insert(parent)
    }

    /// Times count in sampling periods, since the profiler multiplies a weight by the interval.
    fn add_samples(&mut self) {
        let (scope, weight) = (self.scope, &self.scope.filter.weight);
        let unit = if weight.is_time() {
            scope.recording.info().sampling_period_ns
        } else {
            1
        };
        let mut repeats = HashMap::default();
        scope.visit_stacks(
            |WeightedStack {
                 thread,
                 stack,
                 pool,
                 time,
                 weight: amount,
                 ..
             }| {
                /// A weight has 32 bits, so a larger one takes up to this many samples.
                const MAX_PARTS: u64 = 1024;
                let mut left = repeats
                    .entry(thread)
                    .or_insert_with(|| SampleRepeats::new(unit))
                    .units(amount);
                let (stack, thread) = (self.stack(thread, stack, pool), self.thread(thread));
                let cpu = CpuDelta::from_nanos(if *weight == Weight::Cpu { amount } else { 0 });
                for _ in 0..left.div_ceil(i32::MAX as u64).min(MAX_PARTS) {
                    let part = i32::try_from(left).unwrap_or(i32::MAX);
                    self.profile
                        .add_sample(thread, self.timestamp(time), stack, cpu, part);
                    left -= part as u64;
                }
            },
        );
    }

    fn add_marker(&mut self, thread: ThreadId, span: Span, name: &str) {
        let timing = MarkerTiming::Interval(self.timestamp(span.start), self.timestamp(span.end));
        let marker = ZoneMarker(
            self.profile.intern_string(&printable(name)),
            self.categories[3],
        );
        let thread = self.thread(thread);
        self.profile.add_marker(thread, timing, marker);
    }

    /// Returns how many are left out.
    fn add_zones(&mut self) -> u64 {
        let zones = LongestZones::read(self.scope, MAX_ZONES, &[], |_, _| {});
        for zone in &zones.zones {
            self.add_marker(
                zone.thread,
                Span {
                    start: zone.start,
                    end: zone.end.0,
                },
                &zones.names[zone.name],
            );
        }
        zones.omitted
    }

    fn add_frames(&mut self) {
        if let Ok(frames) = MarkedFrames::find(self.scope, None) {
            frames
                .spans
                .iter()
                .for_each(|&span| self.add_marker(frames.thread, span, "Frame"));
        }
    }

    /// Returns how many points are left out.
    fn add_counters(&mut self) -> u64 {
        let (scope, recording) = (self.scope, self.scope.recording);
        let (mut counters, mut points) = (HashMap::<_, (CounterHandle, f64)>::default(), 0u64);
        // A counter's samples are its changes.
        let mut add = |process: Option<ProcessId>, name: &str, category, time, value: f64| {
            if !(scope.has_time(time)
                && process.is_none_or(|it| scope.has_process(it))
                && value.is_finite())
            {
                return;
            }
            points += 1;
            if points <= MAX_POINTS {
                let (counter, last) =
                    counters
                        .entry((process, name.to_owned()))
                        .or_insert_with(|| {
                            let (process, name) = (self.process(process), printable(name));
                            (
                                self.profile.add_counter(process, &name, category, &name),
                                0.0,
                            )
                        });
                let change = value - std::mem::replace(last, value);
                self.profile
                    .add_counter_sample(*counter, self.timestamp(time), change, 0);
            }
        };
        for sources in [|it| it == Source::Resources, Source::may_have_zones] {
            read_all(recording.cursor().only(sources), |batch| {
                for event in &batch.events {
                    match *event {
                        Event::Plot { time, plot, value } => {
                            add(
                                batch.source.process(),
                                recording.name(plot).as_deref().unwrap_or(UNKNOWN),
                                "Plot",
                                time,
                                value,
                            );
                        }
                        Event::Usage {
                            time,
                            process,
                            usage,
                        } => {
                            add(
                                Some(process),
                                UsagePlot::Resident.name(),
                                "Memory",
                                time,
                                usage.resident_bytes as f64,
                            );
                        }
                        _ => {}
                    }
                }
            });
        }
        // The profiler shows a counter beside a thread of its process, so that must have one.
        for (id, process) in &self.processes {
            if !self
                .threads
                .keys()
                .any(|&it| process_of(recording, it) == *id)
            {
                let pid = ProcessGroup::of(recording, *id).pid;
                self.profile
                    .add_thread(*process, pid, self.timestamp(scope.covered().start), true);
            }
        }
        points.saturating_sub(MAX_POINTS)
    }
}

/// A zone or a frame, with its name and its category.
struct ZoneMarker(StringHandle, CategoryHandle);

impl StaticSchemaMarker for ZoneMarker {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Zone";
    const LOCATIONS: MarkerLocations =
        MarkerLocations::MARKER_CHART.union(MarkerLocations::MARKER_TABLE);
    const CHART_LABEL: Option<&'static str> = Some("{marker.name}");
    const FIELDS: &'static [StaticSchemaMarkerField] = &[];

    fn name(&self, _: &mut Profile) -> StringHandle {
        self.0
    }

    fn category(&self, _: &mut Profile) -> CategoryHandle {
        self.1
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        unreachable!("it has no fields")
    }

    fn number_field_value(&self, _: u32) -> f64 {
        unreachable!("it has no fields")
    }
}
