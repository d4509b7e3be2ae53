//! GPU contexts: their open zones, busy query ids and clocks.

use foldhash::HashMap;
use tracyd_protocol::Item;

use super::context::{Context, INT48_LIMIT};
use super::model::{GpuContext, GpuZone, Span};
use super::rejection::Checked;

const UNKNOWN: &str = "the GPU context was not created";
/// A timestamp this far before the previous one is taken for a counter that wrapped.
const WRAP_THRESHOLD: i64 = 1 << 31;

/// Checks GPU events, and keeps the state of each context.
#[derive(Default)]
pub struct Gpu(HashMap<u8, State>);

struct State {
    bound_to_thread: bool,
    clock: Clock,
    /// Indices of zones, by thread.
    open: HashMap<u32, Vec<usize>>,
    /// Indices of zones, by query id.
    busy: HashMap<u16, usize>,
}

impl Gpu {
    pub fn check(&mut self, cx: &mut Context, item: Item) -> Checked {
        match item {
            Item::GpuNewContext {
                cpu_time,
                gpu_time,
                thread,
                period,
                context,
                calibrated,
                api,
            } => {
                require!(api != 0, "a GPU context has no API");
                let mut clock = Clock::new(period);
                clock.anchor(gpu_time, cx.any_time(cpu_time));
                let state = State {
                    bound_to_thread: thread != 0,
                    clock,
                    open: HashMap::default(),
                    busy: HashMap::default(),
                };
                let earlier = self.0.insert(context, state);
                require!(earlier.is_none(), "a GPU context is created twice");
                let shown = cx.model.gpu_contexts.entry(context).or_default();
                (shown.api, shown.calibrated) = (api, calibrated);
            }
            Item::GpuZoneBegin {
                time,
                thread,
                query,
                context,
                location,
                callstack,
                serial,
            } => {
                let location = cx.location(location)?;
                cx.model.locations[location].gpu_zones += 1;
                cx.model.counts.gpu_zones += 1;
                let mut zone = GpuZone {
                    location: cx.model.locations[location].location.clone(),
                    thread: thread.into(),
                    query,
                    depth: 0,
                    cpu_time: Span::open(cx.time(time)?),
                    gpu_time: None,
                    stack: cx.event_stack(callstack, serial)?,
                };
                let keep = cx.keep_events;
                let (state, shown) = self.context(cx, context)?;
                let track = if state.bound_to_thread { 0 } else { thread };
                let open = state.open.entry(track).or_default();
                zone.depth = open.len();
                open.push(shown.zones.len());
                state.occupy(query, shown.zones.len())?;
                shown.zones.extend(keep.then_some(zone));
            }
            Item::GpuZoneEnd {
                time,
                thread,
                query,
                context,
                ..
            } => {
                let time = cx.time(time)?;
                let (state, shown) = self.context(cx, context)?;
                let index = state.open.get_mut(&thread).and_then(Vec::pop);
                let index = index.ok_or("no GPU zone is open")?;
                state.occupy(query, index)?;
                if let Some(zone) = shown.zones.get_mut(index) {
                    zone.cpu_time.end = Some(time);
                }
            }
            Item::GpuTime {
                gpu_time,
                query,
                context,
            } => {
                let (state, shown) = self.context(cx, context)?;
                let index = state.busy.remove(&query);
                let index = index.ok_or("a GPU time has no query")?;
                let time = state.clock.convert(gpu_time);
                require!(
                    time < INT48_LIMIT,
                    "the GPU time {time} ns is off the timeline"
                );
                if let Some(zone) = shown.zones.get_mut(index) {
                    // The first to arrive counts as the start, whichever query it answers.
                    match &mut zone.gpu_time {
                        Some(span) if span.start >= 0 => span.end = Some(time),
                        unstarted => *unstarted = Some(Span::open(time)),
                    }
                }
            }
            Item::GpuCalibration {
                gpu_time,
                cpu_time,
                cpu_delta,
                context,
            } => {
                let cpu_time = cx.any_time(cpu_time);
                let (state, shown) = self.context(cx, context)?;
                require!(shown.calibrated, "the GPU context takes no calibration");
                state.clock.calibrate(gpu_time, cpu_time, cpu_delta);
            }
            Item::GpuTimeSync {
                gpu_time,
                cpu_time,
                context,
            } => {
                let cpu_time = cx.any_time(cpu_time);
                let (State { clock, .. }, shown) = self.context(cx, context)?;
                if !shown.calibrated {
                    clock.anchor(gpu_time, cpu_time);
                }
                clock.wraps = Wraps::default();
            }
            Item::GpuContextName { context } => {
                let name = cx.slots.single.take()?;
                self.context(cx, context)?.1.name = name;
            }
            Item::GpuAnnotationName { note, context } => {
                let name = cx.slots.single.take()?;
                self.context(cx, context)?.1.note_names.insert(note, name);
            }
            Item::GpuZoneAnnotation {
                note,
                value,
                query,
                context,
                ..
            } => {
                let (_, shown) = self.context(cx, context)?;
                shown.notes.insert((query, note), value);
            }
            _ => unreachable!("not an event of a GPU context"),
        }
        Ok(())
    }

    fn context<'a>(
        &mut self,
        cx: &'a mut Context,
        id: u8,
    ) -> Checked<(&mut State, &'a mut GpuContext)> {
        let shown = cx.model.gpu_contexts.get_mut(&id);
        Ok(self.0.get_mut(&id).zip(shown).ok_or(UNKNOWN)?)
    }
}

impl State {
    fn occupy(&mut self, query: u16, zone: usize) -> Checked {
        let earlier = self.busy.insert(query, zone);
        require!(earlier.is_none(), "a GPU query id is still busy");
        Ok(())
    }
}

/// A line through one instant that is known on both clocks.
struct Clock {
    period: f32,
    gpu_ns: i64,
    cpu_ns: i64,
    slope: f64,
    wraps: Wraps,
}

#[derive(Default)]
struct Wraps {
    last_ticks: i64,
    size: i64,
    count: i64,
}

impl Clock {
    fn new(period: f32) -> Self {
        Self {
            period,
            gpu_ns: 0,
            cpu_ns: 0,
            slope: 1.0,
            wraps: Wraps::default(),
        }
    }

    fn anchor(&mut self, ticks: i64, cpu_ns: i64) {
        (self.gpu_ns, self.cpu_ns) = (self.nanoseconds(ticks), cpu_ns);
    }

    fn calibrate(&mut self, ticks: i64, cpu_ns: i64, cpu_delta: i64) {
        self.slope = cpu_delta as f64 / self.since_anchor(ticks);
        self.anchor(ticks, cpu_ns);
    }

    fn convert(&mut self, ticks: i64) -> i64 {
        let wraps = &mut self.wraps;
        if ticks < wraps.last_ticks.wrapping_sub(WRAP_THRESHOLD) {
            if wraps.size == 0 {
                wraps.size = 1i64.wrapping_shl(64 - wraps.last_ticks.leading_zeros());
            }
            wraps.count += 1;
        }
        wraps.last_ticks = ticks;
        let ticks = ticks.wrapping_add(wraps.size.wrapping_mul(wraps.count));
        let elapsed = self.since_anchor(ticks) * self.slope;
        self.cpu_ns.saturating_add(elapsed as i64)
    }

    fn since_anchor(&self, ticks: i64) -> f64 {
        self.nanoseconds(ticks).wrapping_sub(self.gpu_ns) as f64
    }

    fn nanoseconds(&self, ticks: i64) -> i64 {
        if self.period == 1.0 {
            ticks
        } else {
            (f64::from(self.period) * ticks as f64) as i64
        }
    }
}
