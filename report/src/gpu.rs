//! GPU zones by name. Their times come later than they do, each under the number of a query.

use std::cell::Cell;
use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{GpuEvent, LaneId, Origin, ThreadId};

use crate::lengths::Lengths;
use crate::names::Names;
use crate::{Percentiles, Scope};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct GpuZone {
    pub name: Arc<str>,
    pub count: u64,
    pub total_ns: u64,
    /// Those of `count` that lack a begin or an end from the GPU, and so are not in `total_ns`.
    pub missing_times: u64,
    #[serde(flatten)]
    pub lengths: Percentiles,
}

struct Pending {
    name: usize,
    /// Of its begin and its end.
    ticks: [Cell<Option<i64>>; 2],
}

#[derive(Default)]
struct Context {
    tick_ns: f64,
    is_bound: bool,
    /// `None` stands for a zone whose begin is not in the recording.
    open: HashMap<Option<ThreadId>, Vec<Option<Rc<Pending>>>>,
    queries: HashMap<u16, (Rc<Pending>, usize)>,
}

impl Context {
    fn open_on(&mut self, thread: ThreadId) -> &mut Vec<Option<Rc<Pending>>> {
        let thread = (!self.is_bound).then_some(thread);
        self.open.entry(thread).or_default()
    }
}

#[derive(Default)]
pub(crate) struct GpuZones {
    names: Names,
    /// With how many began.
    totals: Vec<(u64, Lengths)>,
    contexts: HashMap<(LaneId, u8), Context>,
}

impl GpuZones {
    pub fn add(&mut self, scope: &Scope, id: (LaneId, u8), origin: Origin, event: GpuEvent) {
        let is_recorded = origin == Origin::Recorded;
        let context = self.contexts.entry(id).or_default();
        match event {
            GpuEvent::Context {
                tick_ns, thread, ..
            } => (context.tick_ns, context.is_bound) = (tick_ns.into(), thread.is_some()),
            GpuEvent::ZoneBegin { time, thread, .. }
                if !(is_recorded && scope.has_zone(thread, time, time)) =>
            {
                context.open_on(thread).push(None)
            }
            GpuEvent::ZoneBegin {
                thread,
                query,
                location,
                ..
            } => {
                let name = self.names.of_zone(scope.recording, location);
                self.totals
                    .resize_with(self.names.texts.len(), Default::default);
                self.totals[name].0 += 1;
                let ticks = Default::default();
                let zone = Rc::new(Pending { name, ticks });
                context.queries.insert(query, (zone.clone(), 0));
                context.open_on(thread).push(Some(zone));
            }
            GpuEvent::ZoneEnd { thread, query, .. } => {
                if let Some(Some(zone)) = context.open_on(thread).pop() {
                    context.queries.insert(query, (zone, 1));
                }
            }
            GpuEvent::Time { query, gpu_time } => {
                let answered = context.queries.remove(&query).filter(|_| is_recorded);
                let Some((zone, side)) = answered else {
                    return;
                };
                zone.ticks[side].set(Some(gpu_time));
                if let [Some(begin), Some(end)] = zone.ticks.each_ref().map(Cell::get)
                    && begin <= end
                {
                    let elapsed_ns = end.abs_diff(begin) as f64 * context.tick_ns;
                    self.totals[zone.name].1.add(elapsed_ns.round() as u64);
                }
            }
            _ => {}
        }
    }

    pub fn lengths(self) -> impl Iterator<Item = (Arc<str>, Lengths)> {
        self.names
            .texts
            .into_iter()
            .zip(self.totals.into_iter().map(|it| it.1))
    }

    /// Longest first.
    pub fn finish(self) -> Vec<GpuZone> {
        let named = (self.totals.into_iter()).zip(self.names.texts);
        let mut zones: Vec<_> = named
            .map(|((count, lengths), name)| GpuZone {
                name,
                count,
                total_ns: lengths.total_ns,
                missing_times: count - lengths.count,
                lengths: lengths.percentiles(),
            })
            .collect();
        zones.sort_by_key(|zone| Reverse(zone.total_ns));
        zones
    }
}
