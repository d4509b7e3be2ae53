//! GPU contexts, with their open zones and busy queries.

use std::collections::BTreeMap;

use super::room::{ITEM_BYTES, Room};
use crate::{GpuEvent, LocationId, StackId, ThreadId, Time};

/// Bounds the search for a context's innermost zone. A further begin is refused, and counted as
/// lost.
pub const MAX_OPEN_GPU_ZONES: usize = 4096;
/// The size of a context, most of which is the bits of its queries.
const CONTEXT_BYTES: usize = 9 << 10;

/// The state of one GPU context.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuState {
    /// This is set for a context that is bound to one thread.
    pub thread: Option<ThreadId>,
    pub calibrated: bool,
    pub tick_ns: f32,
    pub name: Option<Box<str>>,
    pub last_time: Time,
    pub last_gpu_time: i64,
    /// The open zones of all threads, in the order that they began.
    pub zones: Vec<OpenGpuZone>,
    creation: GpuEvent<'static>,
    last_calibration: Option<Calibration>,
    last_sync: Option<GpuEvent<'static>>,
    annotation_names: BTreeMap<i64, Option<Box<str>>>,
    /// One bit for each query.
    busy: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Calibration {
    time: Time,
    gpu_time: i64,
    /// The sum of all deltas. A reader that skips some needs the time since the last that it saw.
    since_creation_ns: i64,
}

/// A GPU zone that has begun on the CPU and not ended there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenGpuZone {
    pub time: Time,
    pub thread: ThreadId,
    pub query: u16,
    pub location: LocationId,
    pub stack: Option<StackId>,
    /// When the GPU began it, once that is known.
    pub gpu_time: Option<i64>,
}

pub(super) fn apply(
    contexts: &mut BTreeMap<u8, GpuState>,
    context: u8,
    event: GpuEvent,
    room: &mut Room,
) -> Option<()> {
    if let Some(state) = contexts.get_mut(&context) {
        return state.apply(event, room);
    }
    let state = GpuState::new(event)?;
    room.take(CONTEXT_BYTES)?;
    contexts.insert(context, state);
    Some(())
}

impl GpuState {
    fn new(event: GpuEvent) -> Option<Self> {
        let GpuEvent::Context {
            time,
            gpu_time,
            tick_ns,
            thread,
            api,
            calibrated,
        } = event
        else {
            return None;
        };
        Some(Self {
            thread,
            calibrated,
            tick_ns,
            name: None,
            last_time: time,
            last_gpu_time: gpu_time,
            zones: Vec::new(),
            creation: GpuEvent::Context {
                time,
                gpu_time,
                tick_ns,
                thread,
                api,
                calibrated,
            },
            last_calibration: None,
            last_sync: None,
            annotation_names: BTreeMap::new(),
            busy: vec![0; (1 << u16::BITS) / 64],
        })
    }

    /// Whether a zone's begin or end holds `query` and still waits for its time.
    pub fn is_busy(&self, query: u16) -> bool {
        self.busy[usize::from(query / 64)] >> (query % 64) & 1 == 1
    }

    /// The zone that an end from `thread` would close.
    pub fn innermost(&self, thread: ThreadId) -> Option<&OpenGpuZone> {
        Some(&self.zones[self.innermost_index(thread)?])
    }

    fn innermost_index(&self, thread: ThreadId) -> Option<usize> {
        let is_bound = self.thread.is_some();
        (self.zones.iter()).rposition(|zone| is_bound || zone.thread == thread)
    }

    fn calibrated_ns(&self) -> i64 {
        self.last_calibration.map_or(0, |it| it.since_creation_ns)
    }

    fn toggle(&mut self, query: u16) {
        self.busy[usize::from(query / 64)] ^= 1 << (query % 64);
    }

    fn apply(&mut self, event: GpuEvent, room: &mut Room) -> Option<()> {
        match event {
            GpuEvent::Name { name } => room.rename(&mut self.name, name)?,
            GpuEvent::ZoneBegin {
                time,
                thread,
                query,
                location,
                stack,
            } if !self.is_busy(query) && self.zones.len() < MAX_OPEN_GPU_ZONES => {
                // One item for the zone, and one for its query.
                room.take(2 * ITEM_BYTES)?;
                self.toggle(query);
                self.zones.push(OpenGpuZone {
                    time,
                    thread,
                    query,
                    location,
                    stack,
                    gpu_time: None,
                });
            }
            GpuEvent::ZoneEnd { thread, query, .. } if !self.is_busy(query) => {
                self.zones.remove(self.innermost_index(thread)?);
                self.toggle(query);
            }
            GpuEvent::Time { query, gpu_time } if self.is_busy(query) => {
                self.toggle(query);
                room.give_back(ITEM_BYTES);
                self.last_gpu_time = gpu_time;
                let mut waiting = self.zones.iter_mut().filter(|it| it.gpu_time.is_none());
                if let Some(zone) = waiting.find(|zone| zone.query == query) {
                    zone.gpu_time = Some(gpu_time);
                }
            }
            GpuEvent::Calibration {
                time,
                gpu_time,
                cpu_delta_ns,
            } => {
                self.last_calibration = Some(Calibration {
                    time,
                    gpu_time,
                    since_creation_ns: self.calibrated_ns().wrapping_add(cpu_delta_ns),
                });
            }
            GpuEvent::Sync { time, gpu_time } => {
                self.last_sync = Some(GpuEvent::Sync { time, gpu_time });
            }
            GpuEvent::AnnotationName { note, name } => {
                if !self.annotation_names.contains_key(&note) {
                    room.take(ITEM_BYTES)?;
                }
                room.rename(self.annotation_names.entry(note).or_default(), name)?;
            }
            GpuEvent::Annotation { .. } => {}
            GpuEvent::Context { .. }
            | GpuEvent::ZoneBegin { .. }
            | GpuEvent::ZoneEnd { .. }
            | GpuEvent::Time { .. } => return None,
        }
        self.last_time = self.last_time.max(event.time().unwrap_or(0));
        Some(())
    }

    /// Zones that have ended are left out, even if their times are still to come.
    pub(super) fn reopen(&self, before: Option<&Self>, emit: &mut dyn FnMut(GpuEvent)) {
        if before.is_none() {
            emit(self.creation);
        }
        if let Some(name) = &self.name {
            emit(GpuEvent::Name { name });
        }
        for (&note, name) in &self.annotation_names {
            if let Some(name) = name {
                emit(GpuEvent::AnnotationName { note, name });
            }
        }
        if let Some(last) = self.last_calibration
            && before.is_none_or(|before| before.last_calibration != Some(last))
        {
            let seen_ns = before.map_or(0, Self::calibrated_ns);
            emit(GpuEvent::Calibration {
                time: last.time,
                gpu_time: last.gpu_time,
                cpu_delta_ns: last.since_creation_ns.wrapping_sub(seen_ns),
            });
        }
        if let Some(event) = self.last_sync
            && before.is_none_or(|before| before.last_sync != Some(event))
        {
            emit(event);
        }
        for zone in &self.zones {
            let query = zone.query;
            emit(GpuEvent::ZoneBegin {
                time: zone.time.max(before.map_or(0, |before| before.last_time)),
                thread: zone.thread,
                query,
                location: zone.location,
                stack: zone.stack,
            });
            if let Some(began) = zone.gpu_time {
                let gpu_time = before.map_or(began, |before| began.max(before.last_gpu_time));
                emit(GpuEvent::Time { query, gpu_time });
            }
        }
    }

    pub(super) fn close(&self, earliest: Time, emit: &mut dyn FnMut(GpuEvent)) {
        let (time, gpu_time) = (self.last_time.max(earliest), self.last_gpu_time);
        let busy_words = (0..=u16::MAX).step_by(64).zip(&self.busy);
        for (first, _) in busy_words.filter(|&(_, &word)| word != 0) {
            for query in (first..=first + 63).filter(|&query| self.is_busy(query)) {
                emit(GpuEvent::Time { query, gpu_time });
            }
        }
        for &OpenGpuZone { thread, query, .. } in self.zones.iter().rev() {
            emit(GpuEvent::ZoneEnd {
                time,
                thread,
                query,
            });
            emit(GpuEvent::Time { query, gpu_time });
        }
    }
}
