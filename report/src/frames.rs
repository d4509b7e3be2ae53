//! The frames that programs mark, by set.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use tracyd_recording::{Batch, Event, FrameMark, LaneId, NameId, Origin, ProcessId, Time};

use crate::histogram::Histogram;
use crate::names::UNKNOWN;
use crate::spans::Span;
use crate::{Percentiles, Scope};

/// The number and the lengths of the frames of one set.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FrameSet {
    pub pid: u32,
    /// The name is empty for the program's main frames.
    pub name: Arc<str>,
    pub count: u64,
    pub total_ns: u64,
    #[serde(flatten)]
    pub lengths: Percentiles,
}

/// The running sums of one set of frames.
pub(crate) struct MarkedSet {
    /// `None` if the lane is not that of one process.
    pub process: Option<ProcessId>,
    pub pid: u32,
    pub name: Arc<str>,
    pub lengths: Histogram,
    /// How many frames have begun, within the filter or not. As in the viewer, the first of the
    /// main frames is the one before any mark.
    begun: u64,
    open_since: Option<Time>,
}

/// A set of frames goes by its lane and its name.
pub(crate) type SetKey = (LaneId, Option<NameId>);

/// Turns frame marks into frames, and adds them up by set.
#[derive(Default)]
pub(crate) struct Frames {
    pub sets: BTreeMap<SetKey, MarkedSet>,
}

impl Frames {
    /// Returns the frame that the event ends, with its number, if it is whole and in scope.
    pub fn add(
        &mut self,
        scope: &Scope,
        batch: &Batch,
        event: &Event,
    ) -> Option<(SetKey, u64, Span)> {
        if let (Event::Loss { .. }, Origin::Gap) | (Event::FrameCut { .. }, _) =
            (event, batch.origin)
        {
            let of_lane = self
                .sets
                .range_mut((batch.lane, None)..=(batch.lane, Some(NameId(u32::MAX))));
            of_lane.for_each(|(_, set)| set.open_since = None);
        }
        let Event::Frame { time, set, mark } = *event else {
            return None;
        };
        let process = batch.source.process();
        if batch.is_synthetic() || process.is_some_and(|it| !scope.has_process(it)) {
            return None;
        }
        let (key, recording) = ((batch.lane, set), scope.recording);
        let set = self.sets.entry(key).or_insert_with(|| MarkedSet {
            process,
            pid: process
                .and_then(|it| recording.process(it))
                .map_or(0, |it| it.pid),
            name: set.map_or(Arc::default(), |id| {
                recording.name(id).unwrap_or(UNKNOWN.into())
            }),
            lengths: Histogram::default(),
            begun: u64::from(key.1.is_none()),
            open_since: None,
        });
        let (number, begins) = (set.begun, mark != FrameMark::End);
        set.begun += u64::from(begins);
        let start = std::mem::replace(&mut set.open_since, begins.then_some(time))?;
        (mark != FrameMark::Start && scope.has_time(start)).then(|| {
            let span = Span {
                start,
                end: time.max(start),
            };
            set.lengths.add(span.length());
            (key, number, span)
        })
    }

    pub fn finish(self) -> Vec<FrameSet> {
        let sets = self.sets.into_values().filter(|set| set.lengths.count > 0);
        let totals = sets.map(|set| FrameSet {
            pid: set.pid,
            name: set.name,
            count: set.lengths.count,
            total_ns: set.lengths.total_ns,
            lengths: set.lengths.percentiles(),
        });
        totals.collect()
    }
}
