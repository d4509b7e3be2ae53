//! GPU zones by name. Their times come later than they do, each under the number of a query.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{GpuEvent, LaneId, Origin, ProcessId, Recording};

use crate::gpu_pairer::GpuPairer;
use crate::histogram::Histogram;
use crate::named_zones::Locations;
use crate::names::NameTable;
use crate::processes::{self, Figures, InProcess, process_of};
use crate::{Percentiles, Scope};

/// All the GPU zones of one name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct GpuZone {
    pub name: Arc<str>,
    #[serde(flatten)]
    pub figures: GpuZoneFigures,
    /// The longest first.
    pub processes: Vec<InProcess<GpuZoneFigures>>,
}

/// How often some GPU zones ran, and for how long.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct GpuZoneFigures {
    pub count: u64,
    pub total_ns: u64,
    /// Those of `count` that lack a begin or an end from the GPU, and so are not in `total_ns`.
    pub missing_times: u64,
    #[serde(flatten)]
    pub lengths: Percentiles,
}

/// How many began, and the lengths of those that were timed.
#[derive(Default)]
struct GpuZoneTally(u64, Histogram);

impl GpuZoneTally {
    fn finish(self) -> GpuZoneFigures {
        let Self(count, lengths) = self;
        GpuZoneFigures {
            count,
            total_ns: lengths.total_ns,
            missing_times: count - lengths.count,
            lengths: lengths.percentiles(),
        }
    }
}

impl Figures for GpuZoneTally {
    fn total_ns(&self) -> u64 {
        self.1.total_ns
    }

    fn merge(&mut self, other: &Self) {
        self.0 += other.0;
        self.1.merge(&other.1);
    }
}

/// The number of a name, and a process.
type GpuZoneKey = (usize, Option<ProcessId>);

#[derive(Default)]
struct TimedContext {
    tick_ns: f64,
    zones: GpuPairer<GpuZoneKey, i64>,
}

/// Matches GPU zones with their times, and adds them up by name and process.
#[derive(Default)]
pub(crate) struct GpuZones {
    names: NameTable,
    locations: Locations,
    tallies: HashMap<GpuZoneKey, GpuZoneTally>,
    contexts: HashMap<(LaneId, u8), TimedContext>,
}

impl GpuZones {
    pub fn add(&mut self, scope: &Scope, id: (LaneId, u8), origin: Origin, event: GpuEvent) {
        let is_recorded = origin == Origin::Recorded;
        let context = self.contexts.entry(id).or_default();
        match event {
            GpuEvent::Context {
                tick_ns, thread, ..
            } => (context.tick_ns, context.zones.is_bound) = (tick_ns.into(), thread.is_some()),
            GpuEvent::ZoneBegin {
                time,
                thread,
                query,
                location,
                ..
            } => {
                let key = (is_recorded && scope.has_zone(thread, time, time)).then(|| {
                    let name = self
                        .locations
                        .name(scope.recording, &mut self.names, location);
                    let key = (name, process_of(scope.recording, thread));
                    self.tallies.entry(key).or_default().0 += 1;
                    key
                });
                context.zones.begin(thread, query, key);
            }
            GpuEvent::ZoneEnd { thread, query, .. } => context.zones.end(thread, query),
            GpuEvent::Time { query, gpu_time } => {
                if let Some((key, begin, end)) =
                    context.zones.time(query, is_recorded.then_some(gpu_time))
                    && begin <= end
                {
                    let elapsed_ns = end.abs_diff(begin) as f64 * context.tick_ns;
                    let GpuZoneTally(_, lengths) = self.tallies.entry(key).or_default();
                    lengths.add(elapsed_ns.round() as u64);
                }
            }
            _ => {}
        }
    }

    /// Returns the lengths for each name, in all processes together.
    pub fn lengths(self) -> impl Iterator<Item = (Arc<str>, Histogram)> {
        let mut lengths = vec![Histogram::default(); self.names.texts.len()];
        (self.tallies.iter()).for_each(|(key, tally)| lengths[key.0].merge(&tally.1));
        self.names.texts.into_iter().zip(lengths)
    }

    /// Returns the zones, longest first.
    pub fn finish(self, recording: &Recording) -> Vec<GpuZone> {
        let zones = processes::by_name(recording, &self.tallies).map(|(name, all, each)| GpuZone {
            name: self.names.texts[name].clone(),
            figures: all.finish(),
            processes: InProcess::list(each, GpuZoneTally::finish),
        });
        let mut zones = Vec::from_iter(zones);
        zones.sort_by_key(|zone| Reverse(zone.figures.total_ns));
        zones
    }
}
