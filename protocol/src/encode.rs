//! Encodes items as the bytes of a frame.

use crate::item::{FrameMarkKind, HwSampleKind, KeyedString, PlotValue};
use crate::wire::{LENGTH16_BIAS, MAX_FRAME_SIZE, References, TIME32_BIAS, TIME64_BIAS, put};
use crate::{Item, Kind, RawZones, Version};

/// Why an item was not encoded. The stream is as it was before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    #[error("this protocol version has no {0:?} item")]
    Unsupported(Kind),
    #[error("the data is too long for a {0:?} item")]
    TooLong(Kind),
}

/// Encodes the items of one connection, in order.
#[derive(Clone, Debug)]
pub struct Encoder {
    version: Version,
    references: References,
}

/// Tag, key and length of an item with a 32-bit length.
const LARGE_HEADER_SIZE: usize = 13;

impl Encoder {
    /// The most bytes of source, code or image that one item holds.
    pub const MAX_DATA_SIZE: usize = MAX_FRAME_SIZE - LARGE_HEADER_SIZE;

    pub fn new(version: Version) -> Self {
        Self {
            version,
            references: References::default(),
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Appends `item` to `out`. An item's payloads are sent before it, so ask
    /// [`Version::carries`] before sending those of an item that some versions lack.
    #[inline]
    pub fn encode(&mut self, item: &Item, out: &mut Vec<u8>) -> Result<(), EncodeError> {
        use Kind as K;
        let mut sink = Sink {
            version: self.version,
            out,
        };
        match *item {
            Item::ZoneBegin {
                time,
                location,
                callstack,
            } => {
                let kinds = if callstack {
                    [
                        K::ZoneBeginCallstack16,
                        K::ZoneBeginCallstack32,
                        K::ZoneBeginCallstack,
                    ]
                } else {
                    [K::ZoneBegin16, K::ZoneBegin32, K::ZoneBegin]
                };
                sink.packed_time(kinds, &[], delta(&mut self.references.thread, time))?;
                put!(out; location);
                Ok(())
            }
            Item::ZoneEnd { time } => {
                let kinds = [K::ZoneEnd16, K::ZoneEnd32, K::ZoneEnd];
                sink.packed_time(kinds, &[], delta(&mut self.references.thread, time))
            }
            _ => self.other(item, sink),
        }
    }

    /// As [`encode`](Self::encode) does, but in one write for the usual form.
    #[inline(always)]
    pub(crate) fn put_plain_zone(&mut self, time: i64, location: Option<u64>, out: &mut Vec<u8>) {
        let (kind, len) = match location {
            Some(_) => (Kind::ZoneBegin16, 11),
            None => (Kind::ZoneEnd16, 3),
        };
        let delta = u16::try_from(time.wrapping_sub(self.references.thread));
        let (Some(tag), Ok(delta)) = (self.version.tag(kind), delta) else {
            return self.wide_edge(time, location, out);
        };
        self.references.thread = time;
        let fields = u128::from(location.unwrap_or(0)) << 24 | u128::from(delta) << 8;
        put!(out; fields | u128::from(tag));
        out.truncate(out.len() - size_of::<u128>() + len);
    }

    #[inline(never)]
    fn wide_edge(&mut self, time: i64, location: Option<u64>, out: &mut Vec<u8>) {
        let item = location.map_or(Item::ZoneEnd { time }, |location| Item::ZoneBegin {
            time,
            location,
            callstack: false,
        });
        self.encode(&item, out).expect("every version has zones");
    }

    #[inline]
    pub(crate) fn copy(&mut self, zones: RawZones, out: &mut Vec<u8>) {
        out.extend_from_slice(zones.bytes);
        self.references.thread = zones.last_time;
    }

    #[rustfmt::skip]
    fn other(&mut self, item: &Item, mut sink: Sink) -> Result<(), EncodeError> {
        use Kind as K;
        // The fields are evaluated after the tag is found, so a refused item moves no reference.
        macro_rules! emit {
            ($kind:expr $(, $field:expr)*) => {{
                sink.tag($kind)?;
                put!(sink.out; $($field),*);
            }};
        }
        let version = self.version;
        let References { thread: by_thread, serial, context, gpu } = &mut self.references;
        match *item {
            Item::ZoneBegin { .. } | Item::ZoneEnd { .. } => self.encode(item, sink.out)?,
            Item::ThreadContext { thread } => {
                *by_thread = 0;
                emit!(K::ThreadContext, thread);
            }
            Item::KeepAlive => emit!(K::KeepAlive),
            Item::Terminate => emit!(K::Terminate),
            Item::Crash => emit!(K::Crash),
            Item::CrashReport { time, text } => emit!(K::CrashReport, time, text),

            Item::SingleString(text) => sink.string(K::SingleStringData8, K::SingleStringData, text)?,
            Item::SecondString(text) => sink.string(K::SecondStringData8, K::SecondStringData, text)?,
            Item::SourceLocationPayload { color, line, function, file, name } => {
                sink.keyed(K::SourceLocationPayload, 0, &[&color.to_le_bytes(), &line.to_le_bytes(), function, &[0], file, &[0], name])?;
            }
            Item::CallstackPayload(addresses) => sink.keyed(K::CallstackPayload, 0, &[addresses.as_flattened()])?,
            Item::CallstackAllocPayload(frames) => sink.keyed(K::CallstackAllocPayload, 0, &[frames.0])?,
            Item::MemNamePayload { name } => emit!(K::MemNamePayload, name),
            Item::FrameImageData(data) => sink.large(K::FrameImageData, 0, data)?,
            Item::Callstack => emit!(K::Callstack),
            Item::CallstackAlloc => emit!(K::CallstackAlloc),
            Item::CallstackSerial => emit!(K::CallstackSerial),

            Item::ZoneBeginAlloc { time, callstack } => emit!(pick([K::ZoneBeginAllocSrcLoc, K::ZoneBeginAllocSrcLocCallstack], [callstack]), delta(by_thread, time)),
            Item::ZoneValidation { id } => emit!(K::ZoneValidation, id),
            Item::ZoneText => emit!(K::ZoneText),
            Item::ZoneName => emit!(K::ZoneName),
            Item::ZoneColor { color } => emit!(K::ZoneColor, Low::<3>(color.into())),
            Item::ZoneValue { value } => emit!(K::ZoneValue, value),

            Item::Message { time, literal, color, metadata, callstack } => {
                let kinds = [
                    K::Message, K::MessageColor, K::MessageCallstack, K::MessageColorCallstack,
                    K::MessageLiteral, K::MessageLiteralColor, K::MessageLiteralCallstack, K::MessageLiteralColorCallstack,
                ];
                emit!(pick(kinds, [literal.is_some(), callstack, color.is_some()]), time);
                if let Some(color) = color {
                    put!(sink.out; Low::<3>(color.into()));
                }
                match (literal, version.has_message_metadata()) {
                    (Some(text), true) => put!(sink.out; text << 8 | u64::from(metadata.0)),
                    (Some(text), false) => put!(sink.out; text),
                    (None, true) => put!(sink.out; metadata.0),
                    (None, false) => {}
                }
            }
            Item::AppInfo { time } => emit!(K::MessageAppInfo, time),

            Item::FrameMark { time, name, kind: FrameMarkKind::Continuous } => emit!(K::FrameMarkMsg, time, name),
            Item::FrameMark { time, name, kind: FrameMarkKind::Start } => emit!(K::FrameMarkMsgStart, time, name),
            Item::FrameMark { time, name, kind: FrameMarkKind::End } => emit!(K::FrameMarkMsgEnd, time, name),
            Item::FrameVsync { time, id } => emit!(K::FrameVsync, time, id),
            Item::FrameImage { frame, width, height, flip } => emit!(K::FrameImage, frame, width, height, u8::from(flip)),

            Item::Plot { name, time, value: PlotValue::Int(value) } => emit!(K::PlotDataInt, name, delta(by_thread, time), value),
            Item::Plot { name, time, value: PlotValue::Float(value) } => emit!(K::PlotDataFloat, name, delta(by_thread, time), value),
            Item::Plot { name, time, value: PlotValue::Double(value) } => emit!(K::PlotDataDouble, name, delta(by_thread, time), value),
            Item::PlotConfig { name, format, step, fill, color } => emit!(K::PlotConfig, name, format, u8::from(step), u8::from(fill), color),

            Item::LockAnnounce { id, time, location, shared } => emit!(K::LockAnnounce, id, time, location, u8::from(shared)),
            Item::LockTerminate { id, time } => emit!(K::LockTerminate, id, time),
            Item::LockWait { thread, id, time, shared } => emit!(pick([K::LockWait, K::LockSharedWait], [shared]), thread, id, delta(serial, time)),
            Item::LockObtain { thread, id, time, shared } => emit!(pick([K::LockObtain, K::LockSharedObtain], [shared]), thread, id, delta(serial, time)),
            Item::LockRelease { id, time } => emit!(K::LockRelease, id, delta(serial, time)),
            Item::LockSharedRelease { thread, id, time } => emit!(K::LockSharedRelease, id, delta(serial, time), thread),
            Item::LockMark { thread, id, location } => emit!(K::LockMark, thread, id, location),
            Item::LockName { id } => emit!(K::LockName, id),

            Item::MemAlloc { time, thread, address, size, named, callstack } => {
                let kinds = [K::MemAlloc, K::MemAllocNamed, K::MemAllocCallstack, K::MemAllocCallstackNamed];
                emit!(pick(kinds, [callstack, named]), delta(serial, time), thread, address, Low::<6>(size));
            }
            Item::MemFree { time, thread, address, named, callstack } => {
                let kinds = [K::MemFree, K::MemFreeNamed, K::MemFreeCallstack, K::MemFreeCallstackNamed];
                emit!(pick(kinds, [callstack, named]), delta(serial, time), thread, address);
            }
            Item::MemDiscard { time, thread, name, callstack } => emit!(pick([K::MemDiscard, K::MemDiscardCallstack], [callstack]), delta(serial, time), thread, name),

            Item::GpuNewContext { cpu_time, gpu_time, thread, period, context, calibrated, api } => emit!(K::GpuNewContext, cpu_time, gpu_time, thread, period, context, u8::from(calibrated), api),
            Item::GpuZoneBegin { time, thread, query, context, location, callstack, serial } => {
                let kinds = [
                    K::GpuZoneBegin, K::GpuZoneBeginCallstack, K::GpuZoneBeginAllocSrcLoc, K::GpuZoneBeginAllocSrcLocCallstack,
                    K::GpuZoneBeginSerial, K::GpuZoneBeginCallstackSerial, K::GpuZoneBeginAllocSrcLocSerial, K::GpuZoneBeginAllocSrcLocCallstackSerial,
                ];
                emit!(pick(kinds, [serial, location.is_none(), callstack]), delta(self.references.gpu_zone(serial), time), thread, query, context);
                if let Some(location) = location {
                    put!(sink.out; location);
                }
            }
            Item::GpuZoneEnd { time, thread, query, context, serial } => emit!(pick([K::GpuZoneEnd, K::GpuZoneEndSerial], [serial]), delta(self.references.gpu_zone(serial), time), thread, query, context),
            Item::GpuTime { gpu_time, query, context } => emit!(K::GpuTime, delta(gpu, gpu_time), query, context),
            Item::GpuCalibration { gpu_time, cpu_time, cpu_delta, context } => emit!(K::GpuCalibration, gpu_time, cpu_time, cpu_delta, context),
            Item::GpuTimeSync { gpu_time, cpu_time, context } => emit!(K::GpuTimeSync, gpu_time, cpu_time, context),
            Item::GpuContextName { context } => emit!(K::GpuContextName, context),
            Item::GpuAnnotationName { note, context } => emit!(K::GpuAnnotationName, note, context),
            Item::GpuZoneAnnotation { note, value, thread, query, context } => emit!(K::GpuZoneAnnotation, note, value, thread, query, context),

            Item::FiberEnter { time, fiber, thread, group } if version.has_groups() => emit!(K::FiberEnter, delta(by_thread, time), fiber, thread, group),
            Item::FiberEnter { time, fiber, thread, .. } => emit!(K::FiberEnter, delta(by_thread, time), fiber, thread),
            Item::FiberLeave { time, thread } => emit!(K::FiberLeave, delta(by_thread, time), thread),
            Item::ThreadGroupHint { thread, group } => emit!(K::ThreadGroupHint, thread, group),

            Item::SectionEnter { time, id, category } => emit!(K::SectionEnter, delta(by_thread, time), id, category),
            Item::SectionLeave { time, id } => emit!(K::SectionLeave, delta(by_thread, time), id),
            Item::SectionSetup { category } => emit!(K::SectionSetup, category),

            Item::CallstackSample { time, thread, at_switch } => {
                let kinds = if at_switch {
                    [K::CallstackSampleContextSwitch16, K::CallstackSampleContextSwitch32, K::CallstackSampleContextSwitch]
                } else {
                    [K::CallstackSample16, K::CallstackSample32, K::CallstackSample]
                };
                if version.is_packed() {
                    sink.packed_time(kinds, &thread.to_le_bytes(), delta(context, time))?;
                } else {
                    emit!(kinds[2], delta(context, time), thread);
                }
            }
            Item::ContextSwitch { time, old_thread, new_thread, cpu, reason, state, previous_c_state, new_priority, old_priority } => {
                emit!(K::ContextSwitch, delta(context, time), old_thread, new_thread, cpu, reason, state);
                if version.has_scheduler_details() {
                    put!(sink.out; previous_c_state, new_priority, old_priority);
                }
            }
            Item::ThreadWakeup { time, thread, cpu, adjust_reason, adjust_increment } => {
                emit!(K::ThreadWakeup, delta(context, time), thread);
                if version.has_scheduler_details() {
                    put!(sink.out; cpu, adjust_reason, adjust_increment);
                }
            }
            Item::TidToPid { tid, pid } => emit!(K::TidToPid, tid, pid),
            Item::HwSample { kind, address, time } => {
                let kind = match kind {
                    HwSampleKind::CpuCycle => K::HwSampleCpuCycle,
                    HwSampleKind::InstructionRetired => K::HwSampleInstructionRetired,
                    HwSampleKind::CacheReference => K::HwSampleCacheReference,
                    HwSampleKind::CacheMiss => K::HwSampleCacheMiss,
                    HwSampleKind::BranchRetired => K::HwSampleBranchRetired,
                    HwSampleKind::BranchMiss => K::HwSampleBranchMiss,
                };
                emit!(kind, address, time);
            }
            Item::SysTime { time, percent } => emit!(K::SysTimeReport, time, percent),
            Item::SysPower { time, microjoules, name } => emit!(K::SysPowerReport, time, microjoules, name),
            Item::CpuTopology { package, die, core, cpu } if version.has_groups() => emit!(K::CpuTopology, package, die, core, cpu),
            Item::CpuTopology { package, core, cpu, .. } => emit!(K::CpuTopology, package, core, cpu),
            Item::ParamSetup { index, name, kind, value } => emit!(K::ParamSetup, index, name, kind, value),

            Item::String { kind, id, text } => {
                let kind = match kind {
                    KeyedString::String => K::StringData,
                    KeyedString::ThreadName => K::ThreadName,
                    KeyedString::PlotName => K::PlotName,
                    KeyedString::FrameName => K::FrameName,
                    KeyedString::FiberName => K::FiberName,
                    KeyedString::ExternalName => K::ExternalName,
                    KeyedString::ExternalThreadName => K::ExternalThreadName,
                };
                sink.keyed(kind, id, &[text])?;
            }
            Item::SourceLocation { name, function, file, line, color } => emit!(K::SourceLocation, name, function, file, line, Low::<3>(color.into())),
            Item::CallstackFrameSize { address, count } => emit!(K::CallstackFrameSize, address, count),
            Item::CallstackFrame { line, symbol, symbol_size } => emit!(K::CallstackFrame, line, symbol, symbol_size),
            Item::SymbolInformation { line, symbol } => emit!(K::SymbolInformation, line, symbol),
            Item::SymbolCode { symbol, code } => sink.large(K::SymbolCode, symbol, code)?,
            Item::SourceCode { id, text } => sink.large(K::SourceCode, id.into(), text)?,
            Item::AckNoop => emit!(K::AckServerQueryNoop),
            Item::AckSourceCodeNotAvailable { id } => emit!(K::AckSourceCodeNotAvailable, id),
            Item::AckSymbolCodeNotAvailable => emit!(K::AckSymbolCodeNotAvailable),
        }
        Ok(())
    }
}

/// Each method appends all of its bytes or, on an error, none.
struct Sink<'a> {
    version: Version,
    out: &'a mut Vec<u8>,
}

impl Sink<'_> {
    #[inline]
    fn tag(&mut self, kind: Kind) -> Result<(), EncodeError> {
        self.out.push(
            self.version
                .tag(kind)
                .ok_or(EncodeError::Unsupported(kind))?,
        );
        Ok(())
    }

    /// The tag of the narrowest form that holds `delta`, then `prefix`, then the delta.
    #[inline]
    fn packed_time(
        &mut self,
        [short, medium, full]: [Kind; 3],
        prefix: &[u8],
        delta: i64,
    ) -> Result<(), EncodeError> {
        let (kind, value, width) = match delta {
            _ if !self.version.is_packed() => (full, delta, 8),
            ..0 => (full, delta, 8),
            0..TIME32_BIAS => (short, delta, 2),
            TIME32_BIAS..TIME64_BIAS => (medium, delta - TIME32_BIAS, 4),
            TIME64_BIAS.. => (full, delta - TIME64_BIAS, 8),
        };
        self.tag(kind)?;
        self.out.extend_from_slice(prefix);
        // A copy of constant size needs no call.
        put!(self.out; value);
        self.out.truncate(self.out.len() - 8 + width);
        Ok(())
    }

    fn string(&mut self, short: Kind, long: Kind, text: &[u8]) -> Result<(), EncodeError> {
        let bias = if self.version.is_packed() {
            LENGTH16_BIAS
        } else {
            0
        };
        if let Some(len) = text.len().checked_sub(bias) {
            let len = u16::try_from(len).map_err(|_| EncodeError::TooLong(long))?;
            self.tag(long)?;
            put!(self.out; len);
        } else {
            self.tag(short)?;
            put!(self.out; text.len() as u8);
        }
        self.out.extend_from_slice(text);
        Ok(())
    }

    fn keyed(&mut self, kind: Kind, key: u64, parts: &[&[u8]]) -> Result<(), EncodeError> {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        let len = u16::try_from(len).map_err(|_| EncodeError::TooLong(kind))?;
        self.tag(kind)?;
        put!(self.out; key, len);
        for part in parts {
            self.out.extend_from_slice(part);
        }
        Ok(())
    }

    fn large(&mut self, kind: Kind, key: u64, data: &[u8]) -> Result<(), EncodeError> {
        if data.len() > Encoder::MAX_DATA_SIZE {
            return Err(EncodeError::TooLong(kind));
        }
        self.tag(kind)?;
        put!(self.out; key, data.len() as u32);
        self.out.extend_from_slice(data);
        Ok(())
    }
}

/// The low `N` bytes of a number, as a field.
struct Low<const N: usize>(u64);

impl<const N: usize> Low<N> {
    fn to_le_bytes(&self) -> [u8; N] {
        std::array::from_fn(|index| self.0.to_le_bytes()[index])
    }
}

/// The kind whose index is `flags` read as a binary number.
fn pick<const K: usize, const F: usize>(kinds: [Kind; K], flags: [bool; F]) -> Kind {
    const { assert!(K == 1 << F) };
    kinds[flags
        .into_iter()
        .fold(0, |index, flag| index << 1 | usize::from(flag))]
}

#[inline]
fn delta(reference: &mut i64, time: i64) -> i64 {
    time.wrapping_sub(std::mem::replace(reference, time))
}
