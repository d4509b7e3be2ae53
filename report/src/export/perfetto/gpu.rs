//! GPU zones, moved to the CPU's clock.

use foldhash::HashMap;
use tracyd_recording::{Batch, Event, GpuEvent, LaneId, LocationId, ProcessId, Time};

use super::trace::{Trace, Track};
use crate::gpu_pairer::GpuPairer;
use crate::names::zone_name;

/// Bounds the tracks of one context. A zone that overlaps this many others is left out, and counted
/// on the `tracyd` track.
const MAX_ROWS: usize = 256;
/// A time further than this from the recording is a driver's garbage. Its zone is left out, and
/// counted on the `tracyd` track.
const MAX_STRAY_NS: u64 = 60_000_000_000;

#[derive(Default)]
struct GpuTracks {
    name: Option<String>,
    tick_ns: f64,
    /// One instant, on the CPU's clock and in ticks.
    anchor: (Time, i64),
    zones: GpuPairer<LocationId, Time>,
    /// A GPU's zones need not nest, so each takes the first track that is free from its start on.
    /// Perfetto shows tracks of one name as one.
    rows: Vec<(Track, Time)>,
    /// Zones that found no row.
    crowded_out: u64,
}

/// Writes GPU zones as slices, on tracks of their contexts.
#[derive(Default)]
pub struct GpuSlices {
    contexts: HashMap<(LaneId, u8), GpuTracks>,
    begun: u64,
    placed: u64,
}

impl GpuSlices {
    /// A line for each cause for which zones were left out.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        let crowded_out: u64 = self.contexts.values().map(|it| it.crowded_out).sum();
        let untimed = self.begun.saturating_sub(self.placed + crowded_out);
        let causes = [
            (untimed, "for lack of usable times".into()),
            (
                crowded_out,
                format!("since over {MAX_ROWS} of one context overlap"),
            ),
        ];
        let causes = causes.into_iter().filter(|(count, _)| *count > 0);
        causes.map(|(count, cause)| format!("{count} GPU zones are left out, {cause}"))
    }

    pub fn add(
        &mut self,
        trace: &mut Trace,
        batch: &Batch,
        process: Option<ProcessId>,
        event: &Event,
    ) {
        let Event::Gpu { context: id, event } = *event else {
            return;
        };
        let context = self.contexts.entry((batch.lane, id)).or_default();
        match event {
            GpuEvent::Context {
                time,
                gpu_time,
                tick_ns,
                thread,
                ..
            } => {
                (context.tick_ns, context.zones.is_bound) = (tick_ns.into(), thread.is_some());
                context.anchor = (time, gpu_time);
            }
            GpuEvent::Calibration { time, gpu_time, .. } | GpuEvent::Sync { time, gpu_time } => {
                context.anchor = (time, gpu_time);
            }
            GpuEvent::Name { name } => context.name = Some(name.into()),
            GpuEvent::ZoneBegin {
                time,
                thread,
                query,
                location,
                ..
            } => {
                let is_wanted = !batch.is_synthetic() && trace.scope.has(thread, time);
                self.begun += u64::from(is_wanted);
                context
                    .zones
                    .begin(thread, query, is_wanted.then_some(location));
            }
            GpuEvent::ZoneEnd { thread, query, .. } => context.zones.end(thread, query),
            GpuEvent::Time { query, gpu_time } => {
                let time = context
                    .cpu_time(trace, gpu_time)
                    .filter(|_| !batch.is_synthetic());
                if let Some(zone) = context.zones.time(query, time) {
                    self.placed += u64::from(context.place(trace, process, id, zone).is_some());
                }
            }
            GpuEvent::AnnotationName { .. } | GpuEvent::Annotation { .. } => {}
        }
    }
}

impl GpuTracks {
    fn cpu_time(&self, trace: &Trace, ticks: i64) -> Option<Time> {
        let elapsed = ticks.checked_sub(self.anchor.1)? as f64 * self.tick_ns;
        let time = self.anchor.0.checked_add_signed(elapsed.round() as i64)?;
        let earliest = trace.recording.info().origin.saturating_sub(MAX_STRAY_NS);
        let latest = trace.recording.end_time().saturating_add(MAX_STRAY_NS);
        (earliest..=latest).contains(&time).then_some(time)
    }

    /// Writes the zone. Returns `None` if it is left out.
    fn place(
        &mut self,
        trace: &mut Trace,
        process: Option<ProcessId>,
        id: u8,
        (location, start, end): (LocationId, Time, Time),
    ) -> Option<()> {
        let free = self.rows.iter().position(|&(_, until)| until <= start);
        let row = free.unwrap_or(self.rows.len());
        if end < start || row == MAX_ROWS {
            self.crowded_out += u64::from(end >= start);
            return None;
        }
        if free.is_none() {
            let name = self.name.get_or_insert_with(|| format!("context {id}"));
            self.rows
                .push((trace.track(process, &format!("GPU: {name}")), end));
        }
        self.rows[row].1 = end;
        let name = zone_name(trace.recording, location);
        trace.slice(self.rows[row].0, start, end, &name);
        Some(())
    }
}
