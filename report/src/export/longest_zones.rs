//! Picks the zones for a timeline that has no room for all.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use tracyd_recording::{Source, ThreadId};

use crate::Scope;
use crate::named_zones::{NamedZone, NamedZones};
use crate::spans::Span;

/// A zone that touches a favoured span counts as this many times as long.
const FAVOUR: u64 = 1000;

/// One zone. They sort by thread, and then so that each comes before those within it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KeptZone {
    pub thread: ThreadId,
    pub start: u64,
    pub end: Reverse<u64>,
    /// This indexes [`LongestZones::names`].
    pub name: usize,
}

/// The longest zones within a filter. A zone is never shorter than one within it, so they nest as all do.
pub(super) struct LongestZones {
    pub zones: Vec<KeptZone>,
    pub names: Vec<Arc<str>>,
    pub omitted: u64,
}

impl LongestZones {
    /// Keeps `most` zones. It passes every zone to `visit`, with the names so far.
    pub fn read(
        scope: &Scope,
        most: usize,
        favoured: &[Span],
        mut visit: impl FnMut(&NamedZone, &[Arc<str>]),
    ) -> Self {
        let (recording, mut named_zones) = (scope.recording, NamedZones::default());
        let (mut kept, mut all) = (BinaryHeap::new(), 0u64);
        let mut add = |zone: NamedZone, names: &[Arc<str>]| {
            let NamedZone {
                thread,
                start,
                end,
                data: name,
                ..
            } = zone;
            if !scope.has_zone(thread, start, end) {
                return;
            }
            visit(&zone, names);
            all += 1;
            let is_favoured = favoured.iter().any(|it| start < it.end && it.start < end);
            let rank = (end - start).saturating_mul(if is_favoured { FAVOUR } else { 1 });
            let item = Reverse((
                rank,
                KeptZone {
                    thread,
                    start,
                    end: Reverse(end),
                    name,
                },
            ));
            if kept.len() < most {
                kept.push(item);
            } else if let Some(mut shortest) = kept.peek_mut().filter(|it| it.0.0 < rank) {
                *shortest = item;
            }
        };
        recording
            .cursor()
            .only(Source::may_have_zones)
            .merged()
            .read_all(|batch| {
                for event in &batch.events {
                    if let Some(zone) = named_zones.add(recording, batch.lane, batch.origin, event)
                    {
                        add(zone, &named_zones.names.texts);
                    }
                }
            });
        for zone in named_zones.close_all(recording.end_time()) {
            add(zone, &named_zones.names.texts);
        }
        let mut zones = Vec::from_iter(kept.into_iter().map(|it| it.0.1));
        zones.sort_unstable();
        Self {
            omitted: all - zones.len() as u64,
            zones,
            names: named_zones.names.texts,
        }
    }
}
