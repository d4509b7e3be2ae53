//! Copies the lanes other than the kernel's, each to a lane of its own, with its gaps where they are.

use std::collections::BTreeMap;
use std::time::Duration;

use super::copier::Copier;
use crate::codec::Rewriter;
use crate::{
    Batch, Cursor, Event, Lane, LaneId, Loss, Next, Origin, Recording, Source, Time, VANISHED_LANES,
};

/// Copies the lanes of one input.
pub(super) struct LaneCopier {
    /// It is `None` at the end of the input.
    cursor: Option<Cursor>,
    /// The latest time that the cursor has reached, on any lane of the input.
    reached: Time,
    lanes: BTreeMap<LaneId, CopiedLane>,
}

struct CopiedLane {
    lane: Lane,
    /// The events that are missing before the next one.
    missing: u64,
}

impl LaneCopier {
    pub fn new(source: &Recording) -> Self {
        Self {
            cursor: Some(source.cursor()),
            reached: source.info().start,
            lanes: BTreeMap::new(),
        }
    }

    pub fn next_time(&self, copier: &Copier) -> Option<Time> {
        self.cursor.as_ref().map(|_| copier.time(self.reached))
    }

    pub fn copy_until(&mut self, end: Time, copier: &mut Copier) {
        while let Some(cursor) = self
            .cursor
            .as_mut()
            .filter(|_| copier.time(self.reached) <= end)
        {
            let Next::Batch(batch) = cursor.next(Duration::ZERO) else {
                self.cursor = None;
                break;
            };
            self.reached = batch
                .events
                .iter()
                .filter_map(Event::time)
                .fold(self.reached, Time::max);
            if batch.source != Source::Kernel {
                let open = || CopiedLane {
                    lane: copier.target.lane(copier.source(batch.source)),
                    missing: 0,
                };
                self.lanes
                    .entry(batch.lane)
                    .or_insert_with(open)
                    .copy(&batch, copier);
                if batch.origin == Origin::End || batch.lane == VANISHED_LANES {
                    self.lanes.remove(&batch.lane);
                }
                copier.target.wait_for_writer();
            }
        }
        self.lanes.values_mut().for_each(|it| it.lane.end_chunk(0));
    }
}

impl CopiedLane {
    fn copy(&mut self, batch: &Batch, copier: &mut Copier) {
        if batch.origin == Origin::Recorded && self.missing > 0 {
            self.lane.end_chunk(std::mem::take(&mut self.missing));
        }
        for &event in &batch.events {
            match (batch.origin, copier.event(event)) {
                (Origin::End, _) => {}
                (Origin::Gap, Event::Loss { cause, count, time })
                    if batch.lane != VANISHED_LANES =>
                {
                    // The gap itself counts as lost history, so damage has to be named.
                    let is_damage = cause != Loss::History;
                    if is_damage {
                        self.lane.push(&Event::Loss { time, cause, count });
                    }
                    self.missing = self
                        .missing
                        .saturating_add(if is_damage { 1 } else { count });
                }
                (Origin::Gap | Origin::Checkpoint, event) if batch.lane != VANISHED_LANES => {
                    self.lane.apply_missing(&event)
                }
                (_, event) => copier.push(&event, &mut self.lane),
            }
        }
    }
}
