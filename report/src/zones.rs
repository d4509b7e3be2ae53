//! Zones by name.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{Batch, ProcessId, Recording, ThreadId, Time};

use crate::histogram::Histogram;
use crate::named_zones::NamedZone;
use crate::processes::{self, Figures, InProcess, process_of};
use crate::{Percentiles, Scope, add};

/// All the zones of one name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Zone {
    pub name: Arc<str>,
    #[serde(flatten)]
    pub figures: ZoneFigures,
    /// The longest first.
    pub processes: Vec<InProcess<ZoneFigures>>,
}

/// How often some zones ran, and for how long.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ZoneFigures {
    /// This counts the zones whose begin is in the recording.
    pub count: u64,
    pub total_ns: u64,
    /// The time outside the zones within them.
    pub self_ns: u64,
    /// How often a zone's begin or end is missing. `total_ns` has the part that is known.
    pub partial: u64,
    /// Whether some calls of a probed function have no zone, so that the count and the totals are
    /// too low. `partial` is then at least 1.
    pub calls_missing: bool,
    /// The lengths of those that are not partial.
    #[serde(flatten)]
    pub lengths: Percentiles,
}

#[derive(Default)]
struct ZoneTally(ZoneFigures, Histogram);

impl ZoneTally {
    fn finish(self) -> ZoneFigures {
        let lengths = self.1.percentiles();
        let partial = self.0.partial.max(self.0.calls_missing.into());
        ZoneFigures {
            lengths,
            partial,
            ..self.0
        }
    }
}

impl Figures for ZoneTally {
    fn total_ns(&self) -> u64 {
        self.0.total_ns
    }

    fn merge(&mut self, other: &Self) {
        self.0.count += other.0.count;
        self.0.partial += other.0.partial;
        self.0.calls_missing |= other.0.calls_missing;
        add(&mut self.0.total_ns, other.0.total_ns);
        add(&mut self.0.self_ns, other.0.self_ns);
        self.1.merge(&other.1);
    }
}

/// Whether the calls that the batch's process did not time from `time` on may lie in the scope.
pub(crate) fn is_untimed_in(scope: &Scope, batch: &Batch, time: Time) -> bool {
    time < scope.range.end && (batch.source.process()).is_none_or(|it| scope.has_process(it))
}

/// Adds up zones by name and process.
#[derive(Default)]
pub(crate) struct Zones {
    /// The key is the number of the name, and the process.
    tallies: HashMap<(usize, Option<ProcessId>), ZoneTally>,
    /// Zones come in runs of one thread.
    last_thread: Option<ThreadId>,
    last_process: Option<ProcessId>,
}

impl Zones {
    #[inline]
    pub fn add(&mut self, scope: &Scope, zone: NamedZone) {
        if !scope.has_zone(zone.thread, zone.start, zone.end) {
            return;
        }
        if self.last_thread.replace(zone.thread) != Some(zone.thread) {
            self.last_process = process_of(scope.recording, zone.thread);
        }
        let key = (zone.data, self.last_process);
        let ZoneTally(total, lengths) = self.tallies.entry(key).or_default();
        total.count += u64::from(zone.has_begin);
        add(&mut total.total_ns, zone.end - zone.start);
        add(&mut total.self_ns, zone.self_ns);
        match zone.has_begin && zone.has_end {
            true => lengths.add(zone.end - zone.start),
            false => total.partial += 1,
        }
    }

    /// Marks the zone of this name in the batch's process as missing calls from `time` on.
    pub fn add_untimed(&mut self, scope: &Scope, batch: &Batch, time: Time, name: usize) {
        if is_untimed_in(scope, batch, time) {
            let key = (name, batch.source.process());
            self.tallies.entry(key).or_default().0.calls_missing = true;
        }
    }

    /// Returns the zones, longest first.
    pub fn finish(self, recording: &Recording, names: &[Arc<str>]) -> Vec<Zone> {
        let zones = processes::by_name(recording, &self.tallies).map(|(name, all, each)| Zone {
            name: names[name].clone(),
            figures: all.finish(),
            processes: InProcess::list(each, ZoneTally::finish),
        });
        let mut zones = Vec::from_iter(zones);
        zones.sort_by_key(|zone| Reverse(zone.figures.total_ns));
        zones
    }
}
