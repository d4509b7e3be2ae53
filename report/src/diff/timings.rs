//! The lengths of one run's zones, GPU zones and frames.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tracyd_recording::{Event, Source};

use super::Measure;
use super::estimate::Amount;
use super::schedule::Schedule;
use crate::frames::Frames;
use crate::gpu::GpuZones;
use crate::histogram::Histogram;
use crate::named_zones::NamedZones;
use crate::names::zone_name;
use crate::zones::is_untimed_in;
use crate::{Scope, add, read_all};

/// Fewer frames are no unit of work.
const MIN_FRAMES: u64 = 10;
/// About what it costs to time a zone.
const RESOLUTION_NS: f64 = 100.0;
/// The error of a median is read off this many standard errors away, to notice a second mode.
const REACH: f64 = 3.0;
/// The standard deviation that one instance is assumed to have between runs, as a part of it.
const INSTANCE_DEVIATION: f64 = 0.25;

/// The zones, GPU zones and frames of one run.
#[derive(Default)]
pub(super) struct Timings {
    pub by_name: BTreeMap<(Measure, Arc<str>), Timing>,
    pub main_frames: u64,
    /// The timing of the zone that the filter names.
    pub chosen_zone: Option<Timing>,
    /// The zones of probed functions that had calls which were not timed.
    pub calls_missing: BTreeSet<Arc<str>>,
}

/// The instances of one zone, or one set of frames. A zone's length is without its `ready_ns`.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub median: Amount,
    pub count: u64,
    pub total_ns: u64,
    /// The time that they waited for a CPU.
    pub ready_ns: u64,
}

#[derive(Default)]
struct Instances {
    lengths: Histogram,
    ready_ns: u64,
    /// The part of the lengths that may depend on when some thread got a CPU.
    exposed_ns: u64,
}

impl Timings {
    pub fn read(scope: &Scope, schedule: &Schedule) -> Self {
        let (recording, mut found) = (scope.recording, Self::default());
        let (mut named_zones, mut zones) = (NamedZones::default(), Vec::<Instances>::new());
        let (mut frames, mut gpu_zones) = (Frames::default(), GpuZones::default());
        read_all(recording.cursor().only(Source::may_have_zones), |batch| {
            for event in &batch.events {
                if let Event::Gpu { context, event } = *event {
                    gpu_zones.add(scope, (batch.lane, context), batch.origin, event);
                }
                if let Event::Untimed { time, location } = *event
                    && is_untimed_in(scope, batch, time)
                {
                    found.calls_missing.insert(zone_name(recording, location));
                }
                frames.add(scope, batch, event);
                if let Some(zone) = named_zones.add(recording, batch.lane, batch.origin, event)
                    && zone.has_begin
                    && zone.has_end
                    && scope.has_zone(zone.thread, zone.start, zone.end)
                {
                    let thread = schedule.threads.get(&zone.thread);
                    let [ready, blocked] = thread.map_or([0; 2], |it| {
                        [&it.ready, &it.blocked].map(|it| it.between(zone.start, zone.end))
                    });
                    zones.resize_with(named_zones.names.texts.len(), Instances::default);
                    let all = &mut zones[zone.data];
                    all.lengths
                        .add((zone.end - zone.start).saturating_sub(ready));
                    add(&mut all.ready_ns, ready);
                    add(&mut all.exposed_ns, blocked);
                }
            }
        });

        let mut insert = |measure, name, instances: Instances| {
            if instances.lengths.count > 0 {
                let timing = instances.timing(schedule.contention);
                found.by_name.insert((measure, name), timing);
            }
        };
        let whole = |lengths, exposed_ns| Instances {
            lengths,
            ready_ns: 0,
            exposed_ns,
        };
        for (name, instances) in named_zones.names.texts.into_iter().zip(zones) {
            insert(Measure::Zone, name, instances);
        }
        for (name, lengths) in gpu_zones.lengths() {
            insert(Measure::GpuZone, name, whole(lengths, 0));
        }
        // Of the processes that share a name for a set, the one with the most frames counts.
        let mut sets = Vec::from_iter(frames.sets.into_values());
        sets.sort_by_key(|set| set.lengths.count);
        for set in sets {
            let (mut name, total_ns) = (set.name, set.lengths.total_ns);
            if name.is_empty() {
                (found.main_frames, name) = (set.lengths.count, "main frames".into());
            }
            insert(Measure::Frame, name, whole(set.lengths, total_ns));
        }
        if found.main_frames < MIN_FRAMES {
            found.main_frames = 0;
        }
        let chosen = |name: &str| found.by_name.get(&(Measure::Zone, name.into())).copied();
        found.chosen_zone = scope.filter.zone.as_deref().and_then(chosen);
        found
    }
}

impl Instances {
    fn timing(&self, contention: f64) -> Timing {
        let Histogram {
            count, total_ns, ..
        } = self.lengths;
        let quantile = |share| self.lengths.quantile(share) as f64;
        // The true median lies between these ranks, whatever the distribution.
        let ranks = REACH / 2.0 / (count as f64).sqrt();
        let error = (quantile(0.5 + ranks) - quantile(0.5 - ranks)) / 2.0 / REACH;
        let ns = quantile(0.5);
        let exposure = (self.exposed_ns as f64 / total_ns.max(1) as f64).min(1.0);
        Timing {
            median: Amount {
                ns,
                variance: error.max(RESOLUTION_NS / REACH).powi(2),
                assumed_variance: (INSTANCE_DEVIATION * ns).powi(2) / count as f64,
                unknown_ns: 0.0,
                delay_ns: ns * exposure * contention,
            },
            count,
            total_ns,
            ready_ns: self.ready_ns,
        }
    }
}
