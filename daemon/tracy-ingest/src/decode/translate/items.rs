//! Translates each kind of item that a client sends.

use std::mem;

use tracyd_protocol::{FrameMarkKind, Item, KeyedString, MessageMetadata};
use tracyd_recording::{Event, FrameMark, GpuEvent, MemoryEvent, Severity, ThreadId};

use super::Translator;
use crate::decode::payloads::{self, RawStack};
use crate::validate::Rule;

/// The protocol has one bit more for a size than a viewer does, so larger sizes are clamped.
const MAX_ALLOCATION: u64 = (1 << 47) - 1;

impl Translator {
    /// Asks for the names that an item will need, ahead of its turn.
    pub fn prefetch(&mut self, item: &Item) {
        let (kind, address) = match *item {
            Item::ZoneBegin { location, .. }
            | Item::LockAnnounce { location, .. }
            | Item::LockMark { location, .. }
            | Item::GpuZoneBegin {
                location: Some(location),
                ..
            } => {
                self.static_location(location);
                return;
            }
            Item::Plot { name, .. } | Item::PlotConfig { name, .. } => {
                (KeyedString::PlotName, name)
            }
            Item::FrameMark { name, .. } => (KeyedString::FrameName, name),
            Item::FiberEnter { fiber, .. } => (KeyedString::FiberName, fiber),
            Item::Message {
                literal: Some(name),
                ..
            }
            | Item::CrashReport { text: name, .. }
            | Item::MemNamePayload { name }
            | Item::MemDiscard { name, .. }
            | Item::ParamSetup { name, .. } => (KeyedString::String, name),
            _ => return,
        };
        self.names.text(kind, address);
    }

    /// Translates one item. Returns `None`, with nothing changed, while the item waits for a name.
    #[rustfmt::skip]
    pub fn translate(&mut self, item: Item) -> Option<()> {
        let out = &mut self.validator.out;
        match item {
            Item::ThreadContext { thread } => self.switch_context(thread),
            Item::SingleString(bytes) => {
                let text = self.string.fill(out);
                text.clear();
                text.push_str(&String::from_utf8_lossy(bytes));
            }
            Item::SourceLocationPayload { color, line, function, file, name } => {
                self.location.fill(out).set(color, line, [function, file, name]);
            }
            Item::CallstackPayload(payload) => payloads::read_addresses(payload, &mut self.addresses, out),
            Item::CallstackAllocPayload(payload) => payloads::read_script(payload, &mut self.script, out),
            Item::MemNamePayload { name } => *self.pool.fill(out) = name,
            Item::FrameImageData(pixels) => pixels.clone_into(self.image.fill(out)),
            Item::Callstack => {
                let addresses = self.addresses.take("call stack event", out).map(mem::take);
                self.context.stack = addresses.map(|addresses| RawStack { addresses, script: Vec::new() });
            }
            Item::CallstackAlloc => {
                let addresses = self.addresses.take_if_full().map(mem::take).unwrap_or_default();
                let script = self.script.take("call stack event", out).map(mem::take);
                self.context.stack = script.map(|script| RawStack { addresses, script });
            }
            Item::CallstackSerial => {
                if let Some(addresses) = self.addresses.take("call stack event", out) {
                    mem::swap(addresses, &mut self.serial_stack.fill(out).addresses);
                }
            }

            Item::ZoneBegin { time, location, callstack } => {
                let location = self.static_location(location)?;
                self.zone_begin(time, location, callstack);
            }
            Item::ZoneBeginAlloc { time, callstack } => {
                let location = self.dynamic_location("zone");
                self.zone_begin(time, location, callstack);
            }
            Item::ZoneEnd { time } => self.zone_end(time),
            Item::ZoneValidation { id } => self.context.zone = id,
            Item::ZoneText => self.zone_string("zone text", |thread, text| Event::ZoneText { thread, text }),
            Item::ZoneName => self.zone_string("zone name", |thread, name| Event::ZoneName { thread, name }),
            Item::ZoneColor { color } => {
                let actor = self.untimed_actor();
                self.validator.zones().detail("zone color", actor, |thread| Event::ZoneColor { thread, color });
            }
            Item::ZoneValue { value } => {
                let actor = self.untimed_actor();
                self.validator.zones().detail("zone value", actor, |thread| Event::ZoneValue { thread, value });
            }

            Item::Message { time, literal, color, metadata, callstack } => {
                let literal = match literal {
                    Some(address) => Some(self.names.text(KeyedString::String, address)?),
                    None => None,
                };
                self.message(time, literal, color, severity(metadata), callstack);
            }
            Item::CrashReport { time, text } => {
                let text = self.names.text(KeyedString::String, text)?;
                let text = format!("Tracy's crash handler: {}", text.trim_end()).into();
                self.message(time, Some(text), None, Severity::Fatal, self.context.stack.is_some());
            }
            Item::AppInfo { time } => {
                let time = self.time(time);
                self.with_string("app info", |validator, text| _ = validator.out.lane.push(&Event::AppInfo { time, text }));
            }

            Item::FrameMark { time, name, kind } => {
                let set = if name == 0 { None } else { Some(self.name(KeyedString::FrameName, name)?) };
                let mark = match kind {
                    FrameMarkKind::Continuous => FrameMark::Boundary,
                    FrameMarkKind::Start => FrameMark::Start,
                    FrameMarkKind::End => FrameMark::End,
                };
                if set.is_none() {
                    self.target.note_own_frames();
                }
                let time = self.time(time);
                self.validator.frames().mark(time, set, mark);
            }
            Item::FrameVsync { time, id } => {
                let set = self.names.intern(&format!("Vsync {id}"), &mut out.lane);
                let time = self.time(time);
                self.validator.frames().mark(time, Some(set), FrameMark::Boundary);
            }
            Item::FrameImage { frame, width, height, flip } => {
                if let Some(pixels) = self.image.take("frame image", out) {
                    self.validator.frames().image(frame, (width, height), flip, pixels);
                }
            }

            Item::Plot { value, .. } if !value.to_f64().is_finite() => out.fault(Rule::PlotNotFinite, None),
            Item::Plot { name, time, value } => {
                let (plot, time) = (self.name(KeyedString::PlotName, name)?, self.time(time));
                self.push(Event::Plot { time, plot, value: value.to_f64() });
            }
            Item::PlotConfig { name, format, step, fill, color } => {
                const FORMATS: u8 = 4;
                let plot = self.name(KeyedString::PlotName, name)?;
                let format = if format < FORMATS { format } else { 0 };
                self.push(Event::PlotConfig { plot, format, step, fill, color });
            }
            Item::ParamSetup { index, name, kind, value } => {
                let name = self.name(KeyedString::String, name)?;
                self.push(Event::Parameter { index, name, kind, value });
            }

            Item::LockAnnounce { id, time, location, shared } => {
                let (location, time) = (self.static_location(location)?, self.time(time));
                self.validator.locks().announce(id, time, location, shared);
            }
            Item::LockTerminate { id, time } => {
                let time = self.time(time);
                self.validator.locks().terminate(id, time);
            }
            Item::LockWait { thread, id, time, shared } => {
                let (time, thread) = self.time_and_thread(time, thread);
                self.validator.locks().wait(id, time, thread, shared);
            }
            Item::LockObtain { thread, id, time, shared } => {
                let (time, thread) = self.time_and_thread(time, thread);
                self.validator.locks().obtain(id, time, thread, shared);
            }
            Item::LockRelease { id, time } => {
                let time = self.time(time);
                self.validator.locks().release(id, time, None);
            }
            Item::LockSharedRelease { thread, id, time } => {
                let (time, thread) = self.time_and_thread(time, thread);
                self.validator.locks().release(id, time, Some(thread));
            }
            Item::LockMark { thread, id, location } => {
                let location = self.static_location(location)?;
                self.validator.locks().mark(id, self.threads.latest(thread), location);
            }
            Item::LockName { id } => self.with_string("lock name", |validator, name| validator.locks().name(id, name)),

            Item::MemAlloc { time, thread, address, size, named, callstack } => {
                self.pool_event(time, thread, named, MemoryEvent::Alloc { address, size: size.min(MAX_ALLOCATION) }, callstack)?;
            }
            Item::MemFree { time, thread, address, named, callstack } => {
                self.pool_event(time, thread, named, MemoryEvent::Free { address }, callstack)?;
            }
            Item::MemDiscard { time, thread, name, callstack } => {
                let pool = if name == 0 { None } else { Some(self.name(KeyedString::String, name)?) };
                self.memory(time, thread, pool, MemoryEvent::Discard, callstack);
            }

            Item::GpuNewContext { cpu_time, gpu_time, thread, period, context, calibrated, api } => {
                let time = self.time(cpu_time);
                let thread = (thread != 0).then(|| self.threads.at(thread, time));
                self.validator.gpu().create_context(context, GpuEvent::Context { time, gpu_time, tick_ns: period, thread, api, calibrated });
            }
            Item::GpuZoneBegin { time, thread, query, context, location, callstack, serial } => {
                let location = match location {
                    Some(address) => self.static_location(address)?,
                    None => self.dynamic_location("GPU zone"),
                };
                let (time, thread) = self.gpu_time_and_thread(time, thread, context);
                let stack = match (callstack, serial) {
                    (false, _) => None,
                    (true, false) => self.thread_stack("GPU zone", time),
                    (true, true) => self.serial_stack("GPU zone", time),
                };
                self.validator.gpu().event(context, GpuEvent::ZoneBegin { time, thread, query, location, stack });
            }
            Item::GpuZoneEnd { time, thread, query, context, .. } => {
                let (time, thread) = self.gpu_time_and_thread(time, thread, context);
                self.validator.gpu().event(context, GpuEvent::ZoneEnd { time, thread, query });
            }
            Item::GpuTime { gpu_time, query, context } => self.validator.gpu().event(context, GpuEvent::Time { query, gpu_time }),
            Item::GpuCalibration { gpu_time, cpu_time, cpu_delta, context } => {
                let time = self.time(cpu_time);
                self.validator.gpu().event(context, GpuEvent::Calibration { time, gpu_time, cpu_delta_ns: cpu_delta });
            }
            Item::GpuTimeSync { gpu_time, cpu_time, context } => {
                let time = self.time(cpu_time);
                self.validator.gpu().event(context, GpuEvent::Sync { time, gpu_time });
            }
            Item::GpuContextName { context } => {
                self.with_string("GPU context name", |validator, name| validator.gpu().name(context, GpuEvent::Name { name }));
            }
            Item::GpuAnnotationName { note, context } => {
                self.with_string("GPU annotation name", |validator, name| validator.gpu().name(context, GpuEvent::AnnotationName { note, name }));
            }
            Item::GpuZoneAnnotation { note, value, thread, query, context } => {
                match self.validator.gpu().bound_thread(context).or(self.threads.latest(thread)) {
                    Some(thread) => self.validator.gpu().event(context, GpuEvent::Annotation { thread, query, note, value }),
                    None => self.validator.out.unpaired(Rule::NoOpenZone { event: "GPU annotation" }, None),
                }
            }

            Item::FiberEnter { time, fiber, thread, group } => {
                let name = self.names.text(KeyedString::FiberName, fiber)?;
                let (time, thread) = self.time_and_thread(time, thread);
                match self.threads.fiber(fiber, name) {
                    Some(fiber) => self.validator.zones().fiber_enter(time, thread, fiber, group),
                    None => self.validator.zones().fiber_refused(time, thread),
                }
            }
            Item::FiberLeave { time, thread } => {
                let (time, thread) = self.time_and_thread(time, thread);
                self.validator.zones().fiber_leave(time, thread);
            }
            Item::ThreadGroupHint { thread, group } => {
                // It comes with each answer about the thread's name.
                let is_new = |&thread: &ThreadId| out.lane.state().thread(thread).is_none_or(|it| it.group != Some(group));
                if let Some(thread) = self.threads.latest(thread).filter(is_new) {
                    self.push(Event::ThreadGroup { thread, group });
                }
            }

            Item::SectionEnter { time, id, category } => {
                let time = self.time(time);
                self.with_string("section", |validator, text| validator.sections().enter(time, id, category, text));
            }
            Item::SectionLeave { time, id } => {
                let time = self.time(time);
                self.validator.sections().leave(time, id);
            }
            Item::SectionSetup { category } => {
                self.with_string("section setup", |validator, name| _ = validator.out.lane.push(&Event::SectionSetup { category, name }));
            }

            Item::CallstackSample { .. } => {
                self.addresses.take_if_full();
                self.system_events += 1;
            }
            Item::ContextSwitch { .. } | Item::ThreadWakeup { .. } | Item::HwSample { .. } => self.system_events += 1,
            // Every client describes the machine without being asked, which is no event of the
            // program.
            Item::TidToPid { .. } | Item::SysTime { .. } | Item::SysPower { .. } | Item::CpuTopology { .. } => {}
            // These were handled as they arrived.
            Item::KeepAlive | Item::Terminate | Item::Crash | Item::String { .. } | Item::SourceLocation { .. } => {}
            Item::SecondString(_) | Item::CallstackFrameSize { .. } | Item::CallstackFrame { .. }
            | Item::SymbolInformation { .. } | Item::SymbolCode { .. } | Item::SourceCode { .. } | Item::AckNoop
            | Item::AckSourceCodeNotAvailable { .. } | Item::AckSymbolCodeNotAvailable => out.fault(Rule::UnaskedAnswer, None),
        }
        Some(())
    }
}

fn severity(metadata: MessageMetadata) -> Severity {
    match metadata.severity() {
        0 => Severity::Trace,
        1 => Severity::Debug,
        3 => Severity::Warning,
        4 => Severity::Error,
        5 => Severity::Fatal,
        _ => Severity::Info,
    }
}
