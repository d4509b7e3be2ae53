//! Zones by name.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::Serialize;

use crate::lengths::Lengths;
use crate::nesting::ClosedZone;
use crate::{Percentiles, Scope, add};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Zone {
    pub name: Arc<str>,
    /// Of zones whose begin is in the recording.
    pub count: u64,
    pub total_ns: u64,
    /// Without the zones within it.
    pub self_ns: u64,
    /// How often a zone's begin or end is missing. `total_ns` has the part that is known.
    pub partial: u64,
    /// Of those that are not partial.
    #[serde(flatten)]
    pub lengths: Percentiles,
}

/// Indexed by the numbers of the names.
#[derive(Default)]
pub(crate) struct Zones(Vec<(Zone, Lengths)>);

impl Zones {
    #[inline]
    pub fn add(&mut self, scope: &Scope, zone: ClosedZone) {
        if !scope.has_zone(zone.thread, zone.start, zone.end) {
            return;
        }
        if zone.name >= self.0.len() {
            self.0.resize_with(zone.name + 1, Default::default);
        }
        let (total, lengths) = &mut self.0[zone.name];
        total.count += u64::from(zone.has_begin);
        add(&mut total.total_ns, zone.end - zone.start);
        add(&mut total.self_ns, zone.self_ns);
        match zone.has_begin && zone.has_end {
            true => lengths.add(zone.end - zone.start),
            false => total.partial += 1,
        }
    }

    /// Longest first.
    pub fn finish(self, names: Vec<Arc<str>>) -> Vec<Zone> {
        let named = self
            .0
            .into_iter()
            .zip(names)
            .map(|((zone, lengths), name)| Zone {
                name,
                lengths: lengths.percentiles(),
                ..zone
            });
        let mut zones: Vec<_> = named.filter(|zone| zone.count + zone.partial > 0).collect();
        zones.sort_by_key(|zone| Reverse(zone.total_ns));
        zones
    }
}
