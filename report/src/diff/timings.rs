//! Compares the medians of zones, GPU zones and frames.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Event, Source, ThreadId, Time};

use super::{Change, Measure, Shift, deviations};
use crate::activity::{Activity, Stretch, read_stretches};
use crate::frames::Frames;
use crate::gpu::GpuZones;
use crate::lengths::Lengths;
use crate::nesting::Nesting;
use crate::spans::Span;
use crate::{Scope, read_all};

/// Shorter stretches off the CPU are not taken out of zones, which bounds how many are kept.
const LEAST_STRETCH_NS: u64 = 20_000;
/// A median of fewer instances says little of its own spread.
const FEW: u64 = 10;
/// About what it costs to time a zone.
const RESOLUTION_NS: f64 = 100.0;

/// Ordered stretches, each with the time in those before it.
#[derive(Default)]
struct Ledger(Vec<(Span, u64)>);

impl Ledger {
    fn push(&mut self, span: Span) {
        self.0.push((span, self.before(Time::MAX)));
    }

    fn before(&self, time: Time) -> u64 {
        let begun = &self.0[..self.0.partition_point(|(span, _)| span.start < time)];
        begun.last().map_or(0, |(span, earlier)| {
            earlier.saturating_add(span.end.min(time).saturating_sub(span.start))
        })
    }

    fn between(&self, start: Time, end: Time) -> u64 {
        self.before(end).saturating_sub(self.before(start))
    }
}

#[derive(Default)]
struct Timing {
    /// For zones, without the time that they waited for a CPU.
    lengths: Lengths,
    /// The part of that which depends on when other threads got a CPU.
    exposed_ns: u64,
}

#[derive(Default)]
pub(super) struct Timings {
    timings: BTreeMap<(Measure, Arc<str>), Timing>,
    pub main_frames: u64,
    /// Instances of the zone that the filter names.
    pub chosen_zones: u64,
    /// The recording goes up to the program's exit, and neither a time range nor lost history cuts it.
    pub ran_to_exit: bool,
    /// Of the time that threads wanted a CPU, the part in which they had none.
    pub contention: f64,
}

impl Timings {
    pub fn of(scope: &Scope) -> Self {
        let (recording, mut found) = (scope.recording, Self::default());
        let ledgers = found.read_scheduling(scope);
        let (mut nesting, mut zones) = (Nesting::default(), Vec::<Timing>::new());
        let (mut frames, mut gpu_zones) = (Frames::default(), GpuZones::default());
        read_all(
            recording
                .cursor()
                .only(|it| matches!(it, Source::Client { .. })),
            |batch| {
                for event in &batch.events {
                    if let Event::Gpu { context, event } = *event {
                        gpu_zones.add(scope, (batch.lane, context), batch.origin, event);
                    }
                    frames.add(scope, batch, event);
                    if let Some(zone) = nesting.add(recording, batch.lane, batch.origin, event)
                        && zone.has_begin
                        && zone.has_end
                        && scope.has_zone(zone.thread, zone.start, zone.end)
                    {
                        let [ready, blocked] = ledgers.get(&zone.thread).map_or([0; 2], |both| {
                            both.each_ref().map(|it| it.between(zone.start, zone.end))
                        });
                        zones.resize_with(nesting.names.texts.len(), Timing::default);
                        let timing = &mut zones[zone.name];
                        timing
                            .lengths
                            .add((zone.end - zone.start).saturating_sub(ready));
                        timing.exposed_ns = timing.exposed_ns.saturating_add(blocked);
                    }
                }
            },
        );

        let whole = |lengths: Lengths| Timing {
            exposed_ns: lengths.total_ns,
            lengths,
        };
        for (name, timing) in nesting.names.texts.into_iter().zip(zones) {
            if scope.filter.zone.as_deref() == Some(&name) {
                found.chosen_zones = timing.lengths.count;
            }
            found.timings.insert((Measure::Zone, name), timing);
        }
        for (name, lengths) in gpu_zones.lengths() {
            found.timings.insert(
                (Measure::GpuZone, name),
                Timing {
                    lengths,
                    exposed_ns: 0,
                },
            );
        }
        // Of the processes that share a name for a set, the one with the most frames counts.
        let mut sets = Vec::from_iter(frames.sets.into_values());
        sets.sort_by_key(|set| set.lengths.count);
        for set in sets {
            let mut name = set.name;
            if name.is_empty() {
                (found.main_frames, name) = (set.lengths.count, "main frames".into());
            }
            found
                .timings
                .insert((Measure::Frame, name), whole(set.lengths));
        }
        if found.main_frames < FEW {
            found.main_frames = 0;
        }
        found
    }

    /// Returns when each thread was ready, and when it was blocked.
    fn read_scheduling(&mut self, scope: &Scope) -> HashMap<ThreadId, [Ledger; 2]> {
        let recording = scope.recording;
        let mut ledgers: HashMap<_, [Ledger; 2]> = HashMap::default();
        let (mut running_ns, mut ready_ns) = (0.0, 0.0);
        let has_zones = recording.totals().zones > 0;
        let on_stretch = |stretch: Stretch| {
            let (thread, start, end) = (stretch.thread, stretch.start, stretch.end);
            let ns = if scope.has_thread(thread) {
                end - start
            } else {
                0
            };
            match stretch.activity {
                Activity::Running => return running_ns += ns as f64,
                Activity::Ready(_) => ready_ns += ns as f64,
                Activity::Blocked(_) => {}
            }
            if has_zones && ns >= LEAST_STRETCH_NS {
                let ledger = usize::from(matches!(stretch.activity, Activity::Blocked(_)));
                ledgers.entry(thread).or_default()[ledger].push(Span { start, end });
            }
        };
        let on_event = |event: &Event| {
            if let Event::ProcessExit { process, .. } = *event {
                let pid = recording.process(process).map(|it| it.pid);
                self.ran_to_exit |= pid == Some(recording.info().pid);
            }
        };
        read_stretches(recording, on_event, on_stretch);
        self.ran_to_exit &= scope.filter.from_ns.is_none() && scope.filter.to_ns.is_none();
        self.ran_to_exit &= !recording.has_dropped_history();
        self.contention = ready_ns / f64::max(running_ns + ready_ns, 1.0);
        ledgers
    }
}

/// Only what both recordings have is compared. What is new shows in the functions.
pub(super) fn compare(
    [before, after]: &[Timings; 2],
    common: Shift,
    noise: f64,
    contention: f64,
) -> Vec<Change> {
    let both = before
        .timings
        .iter()
        .filter_map(|(key, it)| Some((key, [it, after.timings.get(key)?])));
    let both: Vec<_> = both
        .filter(|(_, sides)| sides.iter().all(|it| it.lengths.count > 0))
        .collect();
    let z = deviations(both.len());
    let mut longest = BTreeMap::new();
    let total = |sides: &[&Timing; 2]| {
        sides[0]
            .lengths
            .total_ns
            .max(sides[1].lengths.total_ns)
            .max(1)
    };
    for ((measure, _), sides) in &both {
        let longest = longest.entry(*measure).or_insert(0);
        *longest = total(sides).max(*longest);
    }
    let change = |((measure, name), sides): (&(Measure, Arc<str>), [&Timing; 2])| {
        let level =
            |timing: &Timing, share| (timing.lengths.quantile(share) as f64 + RESOLUTION_NS).ln();
        let raw = level(sides[1], 0.5) - level(sides[0], 0.5);
        // The ranks between which the true median lies, whatever the distribution.
        let [first, second] = sides.map(|it| {
            let reach = z / 2.0 / (it.lengths.count as f64).sqrt();
            (level(it, 0.5 + reach) - level(it, 0.5 - reach)) / 2.0
        });
        let exposed = sides.map(|it| it.exposed_ns as f64 / it.lengths.total_ns.max(1) as f64);
        let is_few = sides.iter().any(|it| it.lengths.count < FEW);
        let machine = if is_few {
            2.0 * noise
        } else {
            (noise / 2.0).hypot(common.margin)
        };
        let shift = Shift {
            // Not all of a zone scales with the machine, so the common shift only ever excuses.
            value: raw - common.value.clamp(raw.min(0.0), raw.max(0.0)),
            margin: first.hypot(second).hypot(machine)
                - (1.0 - contention.min(0.99) * exposed[0].max(exposed[1]).min(1.0)).ln(),
        };
        let medians = sides.map(|it| it.lengths.quantile(0.5) as f64);
        Change::new(
            *measure,
            name.clone(),
            medians,
            shift,
            total(&sides) as f64 / longest[measure] as f64,
        )
    };
    both.into_iter().map(change).collect()
}
