//! The GPU contexts of one lane.

use foldhash::HashMap;
use tracyd_protocol::{Item, Kind};
use tracyd_recording::{GpuEvent, ThreadId};

use super::gpu_clock::GpuClock;
use super::omissions::Omission;
use super::output::Ticks;
use super::timeline::Timeline;

/// What a viewer that has no name for an API is told: Vulkan, or OpenGL for a context that is
/// bound to a thread. The context is then named after its real API.
const VULKAN: u8 = 2;
const OPENGL: u8 = 1;
const LATER_APIS: [&str; 5] = ["Metal", "Custom", "CUDA", "Rocprof", "WebGPU"];
const FIRST_LATER_API: u8 = 6;

/// The GPU contexts of one lane, as the viewer knows them. The viewer holds 256, and the events of
/// further ones are counted.
#[derive(Default)]
pub struct Gpus(HashMap<u8, AnnouncedContext>);

#[derive(Default)]
struct AnnouncedContext {
    id: u8,
    is_bound: bool,
    clock: GpuClock,
    /// Why the viewer gets no more events of this context. A zone cannot be left out in part, since
    /// its queries would stay busy.
    failure: Option<Omission>,
    /// The open zones of each thread, or of all threads if the context is bound.
    open: HashMap<Option<ThreadId>, Vec<SentGpuZone>>,
    zones: u64,
    /// The viewer takes a zone's first time for its start, so an end that the GPU reports first
    /// waits for it. These are the zones without a start, by the start's query.
    unstarted: HashMap<u16, Unstarted>,
    /// The query of the start that each such end waits for.
    early_ends: HashMap<u16, u16>,
}

struct SentGpuZone {
    number: u64,
    query: u16,
    tid: u32,
}

struct Unstarted {
    number: u64,
    end_query: Option<u16>,
    end_time: Option<i64>,
}

impl Gpus {
    pub fn handle(&mut self, key: u8, event: GpuEvent, t: &mut Timeline) -> Option<()> {
        let is_late = event.time().is_some_and(|time| t.out.is_past_end(time));
        let context = self.0.entry(key).or_insert_with(|| {
            let created = if is_late {
                Err(Omission::TooLate)
            } else {
                AnnouncedContext::create(event, t)
            };
            created.unwrap_or_else(|cause| AnnouncedContext {
                failure: Some(cause),
                ..AnnouncedContext::default()
            })
        });
        context.failure = context.failure.or(is_late.then_some(Omission::TooLate));
        match context.failure {
            None => context.handle(event, t),
            Some(cause) => t.out.omit(cause),
        }
    }
}

impl AnnouncedContext {
    fn create(event: GpuEvent, t: &mut Timeline) -> Result<Self, Omission> {
        let GpuEvent::Context {
            time,
            gpu_time,
            tick_ns,
            thread,
            api,
            calibrated,
        } = event
        else {
            return Err(Omission::Unpaired);
        };
        let id = u8::try_from(t.issued.gpu_contexts).map_err(|_| Omission::GpuContexts)?;
        t.issued.gpu_contexts += 1;
        let is_known_api = (1..=t.out.writer.version().max_gpu_api()).contains(&api);
        let context = Item::GpuNewContext {
            // Not moved onto the timeline: it relates the two clocks.
            cpu_time: time as Ticks,
            gpu_time,
            thread: thread.map_or(0, |thread| t.actor_tid(thread)),
            period: tick_ns,
            context: id,
            calibrated,
            api: match thread {
                _ if is_known_api => api,
                Some(_) => OPENGL,
                None => VULKAN,
            },
        };
        t.out.send(context);
        if !is_known_api {
            let name = LATER_APIS.get(usize::from(api.wrapping_sub(FIRST_LATER_API)));
            t.out.send_with_text(
                name.unwrap_or(&"Unknown API"),
                Item::GpuContextName { context: id },
            );
        }
        Ok(Self {
            id,
            is_bound: thread.is_some(),
            clock: GpuClock::new(tick_ns, calibrated, gpu_time, t.out.offset(time)),
            ..Self::default()
        })
    }

    fn handle(&mut self, event: GpuEvent, t: &mut Timeline) -> Option<()> {
        let context = self.id;
        match event {
            GpuEvent::Context { .. } => {}
            GpuEvent::Name { name } => t.out.send_with_text(name, Item::GpuContextName { context }),
            GpuEvent::ZoneBegin {
                time,
                thread,
                query,
                location,
                stack,
            } => {
                let (time, tid) = (t.out.place(time)?, t.actor_tid(thread));
                self.free_query(query, t)?;
                self.zones += 1;
                let number = self.zones;
                self.open_zones(thread)
                    .push(SentGpuZone { number, query, tid });
                self.unstarted.insert(
                    query,
                    Unstarted {
                        number,
                        end_query: None,
                        end_time: None,
                    },
                );
                let callstack = t.park_stack(stack, Item::CallstackSerial);
                let location = t.names.place(location, &t.recording, &mut t.out).id();
                t.out.send(Item::GpuZoneBegin {
                    time,
                    thread: tid,
                    query,
                    context,
                    location,
                    callstack,
                    serial: true,
                });
            }
            GpuEvent::ZoneEnd {
                time,
                thread,
                query,
            } => {
                let time = t.out.place(time)?;
                let zone = self.open_zones(thread).pop();
                if self.open_zones(thread).is_empty() {
                    self.open.remove(&Some(thread));
                }
                let zone = t.out.paired(zone)?;
                self.free_query(query, t)?;
                if let Some(start) = self
                    .unstarted
                    .get_mut(&zone.query)
                    .filter(|start| start.number == zone.number)
                {
                    start.end_query = Some(query);
                    self.early_ends.insert(query, zone.query);
                }
                let thread = if self.is_bound { 0 } else { zone.tid };
                t.out.send(Item::GpuZoneEnd {
                    time,
                    thread,
                    query,
                    context,
                    serial: true,
                });
            }
            GpuEvent::Time { query, gpu_time } => match self.early_ends.get(&query) {
                Some(start) => self.unstarted.get_mut(start)?.end_time = Some(gpu_time),
                None => {
                    self.send_time(query, gpu_time, t)?;
                    self.start(query, t);
                }
            },
            GpuEvent::Calibration {
                time,
                gpu_time,
                cpu_delta_ns,
            } => {
                t.out.paired(self.clock.is_calibrated().then_some(()))?;
                let calibrated = self
                    .clock
                    .calibrate(gpu_time, t.out.offset(time), cpu_delta_ns);
                calibrated.or_else(|| t.out.omit(Omission::GpuTimes))?;
                t.out.send(Item::GpuCalibration {
                    gpu_time,
                    cpu_time: time as Ticks,
                    cpu_delta: cpu_delta_ns,
                    context,
                });
            }
            GpuEvent::Sync { time, gpu_time } => {
                t.out.require(Kind::GpuTimeSync, Omission::OldGpuSync)?;
                self.clock.synchronize(gpu_time, t.out.offset(time));
                t.out.send(Item::GpuTimeSync {
                    gpu_time,
                    cpu_time: time as Ticks,
                    context,
                });
            }
            GpuEvent::AnnotationName { note, name } => {
                t.out
                    .require(Kind::GpuAnnotationName, Omission::OldGpuAnnotations)?;
                t.out
                    .send_with_text(name, Item::GpuAnnotationName { note, context });
            }
            GpuEvent::Annotation {
                thread,
                query,
                note,
                value,
            } => {
                t.out
                    .require(Kind::GpuZoneAnnotation, Omission::OldGpuAnnotations)?;
                let thread = t.actor_tid(thread);
                t.out.send(Item::GpuZoneAnnotation {
                    note,
                    value,
                    thread,
                    query,
                    context,
                });
            }
        }
        Some(())
    }

    fn open_zones(&mut self, thread: ThreadId) -> &mut Vec<SentGpuZone> {
        self.open
            .entry((!self.is_bound).then_some(thread))
            .or_default()
    }

    /// Lets the end of the zone that starts with `query` wait no longer.
    fn start(&mut self, query: u16, t: &mut Timeline) -> Option<()> {
        let Unstarted {
            end_query,
            end_time,
            ..
        } = self.unstarted.remove(&query)?;
        self.early_ends.remove(&end_query?);
        self.send_time(end_query?, end_time?, t)
    }

    /// The client has freed `query`, but the viewer has not if its time still waits.
    fn free_query(&mut self, query: u16, t: &mut Timeline) -> Option<()> {
        if let Some(&start) = self.early_ends.get(&query) {
            self.start(start, t);
        }
        self.failure.is_none().then_some(())
    }

    fn send_time(&mut self, query: u16, ticks: i64, t: &mut Timeline) -> Option<()> {
        let Some(gpu_time) = self.clock.admit(ticks) else {
            self.failure = Some(Omission::GpuClock);
            return t.out.omit(Omission::GpuClock);
        };
        if gpu_time != ticks {
            t.out.omissions.count(Omission::GpuTimes);
        }
        t.out.send(Item::GpuTime {
            gpu_time,
            query,
            context: self.id,
        });
        Some(())
    }
}
