//! Drops the mappings that a program has unmapped, of which the kernel has no record.

use std::ops::Range;

use tracyd_recording::Time;

use super::mappings::Code;
use crate::input::mapped_code::MappedCode;

/// The kernel reports no unmapping, so mappings pile up. At this many more than twice those that
/// the last pruning left, the maps are read anew and the files of dead mappings are closed.
const SLACK: usize = 256;
/// Pruning waits this long after the maps were read, for earlier stacks that are still in the
/// rings.
const DELAY: Time = 500_000_000;

/// Decides when to read a program's maps anew, and drops what those no longer show.
#[derive(Default)]
pub struct Pruner {
    mappings: usize,
    left_by_last: usize,
    is_reading_maps: bool,
    /// When the next pruning is due, and the ranges to keep: those in the maps, and all mapped
    /// since.
    pending: Option<(Time, Vec<Range<u64>>)>,
}

impl Pruner {
    /// Call it after `mapped` has been added to `code`.
    pub fn note(&mut self, mapped: &MappedCode, code: &Code) {
        self.mappings = code.space.mapping_count();
        if let Some((_, live)) = &mut self.pending {
            live.push(mapped.start..mapped.end);
        }
    }

    /// Whether to read the maps now, and then call [`begin`](Self::begin).
    pub fn take_request_for_maps(&mut self) -> bool {
        let is_crowded = self.pending.is_none() && self.mappings > 2 * self.left_by_last + SLACK;
        is_crowded && !std::mem::replace(&mut self.is_reading_maps, true)
    }

    /// Schedules a pruning. `maps` is empty if they could not be read.
    pub fn begin(&mut self, maps: &[MappedCode]) {
        (self.left_by_last, self.is_reading_maps) = (self.mappings, false);
        let live = maps.iter().map(|it| it.start..it.end).collect();
        self.pending = (!maps.is_empty()).then(|| (tracyd_sys::now() + DELAY, live));
    }

    pub fn is_due(&self, time: Time) -> bool {
        self.pending.as_ref().is_some_and(|(due, _)| *due <= time)
    }

    pub fn finish(&mut self, code: &mut Code, time: Time) {
        let Some((_, mut live)) = self.pending.take_if(|(due, _)| *due <= time) else {
            return;
        };
        live.sort_unstable_by_key(|range| range.start);
        live.dedup_by(|next, joined| {
            let touches = next.start <= joined.end;
            if touches {
                joined.end = joined.end.max(next.end);
            }
            touches
        });
        code.retain(|range| {
            let next = live.get(live.partition_point(|it| it.end <= range.start));
            next.is_some_and(|it| it.start < range.end)
        });
        self.mappings = code.space.mapping_count();
        self.left_by_last = self.mappings;
    }
}
