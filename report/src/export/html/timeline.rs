//! The frames, threads, zones and memory that the page draws over time.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use serde::Serialize;
use tracyd_common::text::counted;
use tracyd_recording::{Event, Source, ThreadId, Time};

use super::slices::{Grid, Series, SeriesData, Timing};
use super::tree::{shown, thread_label};
use crate::activity::{Activity, Stretch, read_stretches};
use crate::explain::MarkedFrames;
use crate::export::longest_zones::LongestZones;
use crate::names::thread_name;
use crate::spans::Span;
use crate::waits::tid;
use crate::{Percentiles, ProcessGroup, Report, Scope, ThreadTimes, Weight, add, read_all};

/// The page has at most this many of each at its full detail. It says what it leaves out.
const THREADS: usize = 48;
const ZONE_NAMES: usize = 100;
const ZONES: usize = 50_000;
const FRAMES: usize = 40_000;
const ENTRIES: usize = 60_000;
const MEMORY_POINTS: u64 = 1000;

/// The timeline as the page gets it. Times count from the start of the session.
#[derive(Serialize)]
pub(super) struct TimelineData {
    edges: Vec<i64>,
    /// Each is a frame's number, start and length.
    frames: Vec<[i64; 3]>,
    frame_thread: Option<String>,
    threads: Vec<Lane>,
    /// The running, ready and blocked time of the threads.
    states: SeriesData,
    zone_rows: Vec<ZoneRow>,
    /// The count, the total and the self time of the zone rows.
    zone_sums: SeriesData,
    zone_names: Vec<String>,
    /// Each is a time and the resident bytes of the process with the highest peak.
    memory: Vec<[i64; 2]>,
}

/// One thread or fiber, or all the threads that have no lane of their own.
#[derive(Serialize)]
struct Lane {
    label: String,
    tid: u32,
    /// Each is a zone's depth, name, start and length.
    zones: Vec<[i64; 4]>,
}

#[derive(Serialize)]
struct ZoneRow {
    name: String,
    is_partial: bool,
    #[serde(flatten)]
    lengths: Percentiles,
}

/// A timeline whose slices may still be joined.
pub(super) struct Timeline<'a> {
    scope: &'a Scope<'a>,
    report: &'a Report,
    frames: Vec<[i64; 3]>,
    frame_thread: Option<String>,
    lanes: Vec<Lane>,
    states: Series<'a, 3>,
    zone_sums: Series<'a, 3>,
    zone_names: Vec<String>,
    /// These say what was left out.
    pub omissions: Vec<String>,
}

/// Adds up the time of each thread within the filter.
pub(super) fn thread_times(scope: &Scope) -> HashMap<ThreadId, ThreadTimes> {
    let mut threads = HashMap::<_, ThreadTimes>::default();
    visit_states(scope, |thread, _, [running, ready, blocked]| {
        let times = threads.entry(thread).or_default();
        add(&mut times.running_ns, running);
        add(&mut times.ready_ns, ready);
        add(&mut times.blocked_ns, blocked);
    });
    threads
}

fn visit_states(scope: &Scope, mut visit: impl FnMut(ThreadId, Span, [u64; 3])) {
    let mut with_switches = HashSet::default();
    read_stretches(
        scope.recording,
        |_| {},
        |Stretch {
             thread,
             start,
             end,
             activity,
         }| {
            with_switches.insert(thread);
            let ns = scope.overlap(thread, start, end);
            let times = match activity {
                _ if ns == 0 => return,
                Activity::Running => [ns, 0, 0],
                Activity::Ready(_) => [0, ns, 0],
                Activity::Blocked(_) => [0, 0, ns],
            };
            visit(thread, Span { start, end }.within(scope.range), times);
        },
    );
    // Without switches, a thread is taken to run for as long as each sample stands for.
    scope.weighing(Weight::Cpu).visit_stacks(|it| {
        if !with_switches.contains(&it.thread) {
            let span = Span {
                start: it.time,
                end: it.time.saturating_add(it.weight),
            };
            visit(it.thread, span.within(scope.range), [it.weight, 0, 0]);
        }
    });
}

/// What a timeline is made from, besides the recording.
pub(super) struct Sources<'a> {
    pub report: &'a Report,
    pub threads: &'a HashMap<ThreadId, ThreadTimes>,
    pub frames: Option<&'a MarkedFrames>,
    /// The slowest frames or calls, in which shorter zones are drawn than elsewhere.
    pub slowest: &'a [Span],
}

impl<'a> Timeline<'a> {
    /// `divisor` makes the timeline smaller.
    pub fn read(
        scope: &'a Scope<'a>,
        grid: &'a Grid,
        sources: &Sources<'a>,
        divisor: usize,
    ) -> Self {
        let series = || Series::new(grid, Timing::Spread, ENTRIES / divisor);
        let mut timeline = Self {
            scope,
            report: sources.report,
            frames: Vec::new(),
            frame_thread: None,
            lanes: Vec::new(),
            states: series(),
            zone_sums: series(),
            zone_names: Vec::new(),
            omissions: Vec::new(),
        };
        if let Some(frames) = sources.frames {
            timeline.add_frames(frames, FRAMES / divisor);
        }
        let zones = timeline.read_zones(sources.slowest, ZONES / divisor);
        let lanes = timeline.add_lanes(sources, &zones);
        timeline.add_zones(&lanes, &zones);
        let others = lanes.len();
        visit_states(scope, |thread, span, times| {
            timeline.states.add(
                span,
                lanes.get(&thread).copied().unwrap_or(others) as u32,
                times,
            );
        });
        timeline
    }

    fn offset(&self, time: Time) -> i64 {
        time.wrapping_sub(self.scope.recording.info().start) as i64
    }

    fn label(&self, thread: ThreadId) -> String {
        let recording = self.scope.recording;
        let process = self
            .report
            .has_several_processes()
            .then(|| ProcessGroup::of_thread(recording, thread));
        thread_label(&thread_name(recording, thread), process.as_ref())
    }

    fn add_frames(&mut self, frames: &MarkedFrames, most: usize) {
        let numbered = Vec::from_iter((frames.first_number..).zip(&frames.spans));
        let step = numbered.len().div_ceil(most.max(1)).max(1);
        let longest = numbered
            .chunks(step)
            .filter_map(|it| it.iter().max_by_key(|it| it.1.length()));
        self.frames = longest
            .map(|&(number, span)| [number as i64, self.offset(span.start), span.length() as i64])
            .collect();
        self.frame_thread = Some(self.label(frames.thread));
        if step > 1 {
            self.omissions.push(format!(
                "The timeline draws the longest of every {step} frames."
            ));
        }
    }

    /// Also adds up the zones of the listed names.
    fn read_zones(&mut self, slowest: &[Span], most: usize) -> LongestZones {
        let listed = HashMap::from_iter(
            self.report
                .zones
                .iter()
                .take(ZONE_NAMES)
                .map(|it| &it.name)
                .zip(0..),
        );
        // Zones come by the million, so each row's sums wait here until a zone begins in another slice.
        let mut pending = vec![(Span { start: 0, end: 0 }, [0; 3]); listed.len()];
        let (mut rows, sums) = (Vec::<Option<usize>>::new(), &mut self.zone_sums);
        let zones = LongestZones::read(self.scope, most, slowest, |zone, names| {
            rows.extend(names[rows.len()..].iter().map(|it| listed.get(it).copied()));
            let Some(row) = rows[zone.data] else { return };
            let (slice, values) = &mut pending[row];
            if !(slice.start..slice.end).contains(&zone.start) {
                sums.add(
                    Span::instant(slice.start),
                    row as u32,
                    std::mem::take(values),
                );
                *slice = sums.slice_at(zone.start);
            }
            let more = [zone.has_begin.into(), zone.end - zone.start, zone.self_ns];
            values
                .iter_mut()
                .zip(more)
                .for_each(|(sum, value)| add(sum, value));
        });
        for (row, (slice, values)) in (0..).zip(pending) {
            sums.add(Span::instant(slice.start), row, values);
        }
        if zones.omitted > 0 {
            let (drawn, all) = (zones.zones.len(), zones.zones.len() as u64 + zones.omitted);
            self.omissions.push(format!(
                "The timeline draws {drawn} of {all} zones: the longest, and more of those in the slowest frames or calls. The table of zones counts all."
            ));
        }
        if let more @ 1.. = self.report.zones.len() - listed.len() {
            self.omissions.push(format!(
                "The table of zones leaves out the {} with the least time.",
                counted(more as u64, "name")
            ));
        }
        zones
    }

    /// Returns the lane of each thread that has one.
    fn add_lanes(&mut self, sources: &Sources, zones: &LongestZones) -> HashMap<ThreadId, usize> {
        let mut threads = HashMap::from_iter(
            sources
                .threads
                .iter()
                .map(|(&id, it)| (id, (false, it.running_ns))),
        );
        zones
            .zones
            .iter()
            .for_each(|it| threads.entry(it.thread).or_default().0 = true);
        let mut threads = Vec::from_iter(threads);
        let marks_frames = |thread| sources.frames.is_some_and(|it| it.thread == thread);
        threads.sort_unstable_by_key(|&(id, rank)| (!marks_frames(id), Reverse(rank), id));
        let lane = |&(id, _): &(ThreadId, _)| Lane {
            label: self.label(id),
            tid: tid(self.scope.recording, id),
            zones: Vec::new(),
        };
        self.lanes = threads.iter().take(THREADS).map(lane).collect();
        if let more @ 1.. = threads.len() - self.lanes.len() {
            let label = counted(more as u64, "other thread");
            self.omissions.push(format!(
                "The last row of threads is the sum of {label}, without their zones."
            ));
            self.lanes.push(Lane {
                label,
                tid: 0,
                zones: Vec::new(),
            });
        }
        threads
            .iter()
            .take(THREADS)
            .map(|it| it.0)
            .zip(0..)
            .collect()
    }

    fn add_zones(&mut self, lanes: &HashMap<ThreadId, usize>, zones: &LongestZones) {
        let mut names = HashMap::default();
        for of_thread in zones.zones.chunk_by(|a, b| a.thread == b.thread) {
            let Some(&lane) = lanes.get(&of_thread[0].thread) else {
                continue;
            };
            let mut open_ends = Vec::new();
            for zone in of_thread {
                while open_ends.pop_if(|end| *end <= zone.start).is_some() {}
                let name = *names.entry(zone.name).or_insert_with(|| {
                    self.zone_names.push(shown(&zones.names[zone.name]));
                    self.zone_names.len() as i64 - 1
                });
                let drawn = [
                    open_ends.len() as i64,
                    name,
                    self.offset(zone.start),
                    (zone.end.0 - zone.start) as i64,
                ];
                self.lanes[lane].zones.push(drawn);
                open_ends.push(zone.end.0);
            }
        }
    }

    fn memory(&self) -> Vec<[i64; 2]> {
        let (recording, covered) = (self.scope.recording, self.scope.covered());
        let first = self.report.processes.first();
        let wanted = first.map(|it| (it.process.pid, it.process.host.clone()));
        let (step, mut highest) = (
            covered.length() / MEMORY_POINTS + 1,
            std::collections::BTreeMap::new(),
        );
        read_all(
            recording.cursor().only(|it| it == Source::Resources),
            |batch| {
                for event in &batch.events {
                    if let Event::Usage {
                        time,
                        process,
                        usage,
                    } = *event
                        && (covered.start..=covered.end).contains(&time)
                        && recording.process(process).map(|it| (it.pid, it.host)) == wanted
                    {
                        let point = highest.entry(time / step).or_insert((0, time));
                        *point = (usage.resident_bytes, time).max(*point);
                    }
                }
            },
        );
        highest
            .into_values()
            .map(|(bytes, time)| [self.offset(time), bytes as i64])
            .collect()
    }

    pub fn level(&self) -> u32 {
        self.states.level().max(self.zone_sums.level())
    }

    pub fn finish(self, grid: &Grid, level: u32) -> TimelineData {
        let zone_rows = self.report.zones.iter().take(ZONE_NAMES).map(|it| ZoneRow {
            name: shown(&it.name),
            is_partial: it.figures.partial > 0,
            lengths: it.figures.lengths,
        });
        TimelineData {
            edges: grid
                .edges(level)
                .into_iter()
                .map(|it| self.offset(it))
                .collect(),
            memory: self.memory(),
            zone_rows: zone_rows.collect(),
            frames: self.frames,
            frame_thread: self.frame_thread,
            threads: self.lanes,
            states: self.states.finish(level),
            zone_sums: self.zone_sums.finish(level),
            zone_names: self.zone_names,
        }
    }
}
