//! Decodes the bytes of a frame into items.

use crate::item::{FrameMarkKind, HwSampleKind, KeyedString, PlotValue};
use crate::wire::{LENGTH16_BIAS, Reader, References, Width};
use crate::{Item, Kind, MessageMetadata, RawZones, ScriptFrames, Version, ZoneRun};

/// An item could not be decoded, so the rest of the stream cannot be either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("item type {0} does not exist in this protocol version")]
    UnknownTag(u8),
    #[error("a {0:?} item is malformed, or runs past the end of its frame")]
    Malformed(Kind),
}

/// Decodes the frames of one connection, in order.
#[derive(Clone, Debug)]
pub struct Decoder {
    version: Version,
    references: References,
}

/// The items of one frame. Ends after the first error.
pub struct Items<'d, 'a> {
    decoder: &'d mut Decoder,
    rest: &'a [u8],
}

impl<'a> Iterator for Items<'_, 'a> {
    type Item = Result<Item<'a>, DecodeError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.decoder.decode(&mut self.rest)
    }
}

impl Decoder {
    pub fn new(version: Version) -> Self {
        Self {
            version,
            references: References::default(),
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn items<'d, 'a>(&'d mut self, frame: &'a [u8]) -> Items<'d, 'a> {
        Items {
            decoder: self,
            rest: frame,
        }
    }

    /// A quicker way through the zones at the front of `frame`. The decoder stays where it is
    /// until [`pass`](Self::pass).
    #[inline]
    pub fn zones<'a>(&self, frame: &'a [u8]) -> ZoneRun<'a> {
        ZoneRun {
            version: self.version,
            time: self.references.thread,
            rest: frame,
        }
    }

    /// Moves on to where `run` begins, and gives the frame from there.
    #[inline]
    pub fn pass<'a>(&mut self, run: ZoneRun<'a>) -> &'a [u8] {
        self.references.thread = run.time;
        run.rest
    }

    /// Takes all the plain begins and ends of zones off the front of `frame`.
    #[inline]
    pub fn raw_zones<'a>(&mut self, frame: &mut &'a [u8]) -> RawZones<'a> {
        let mut run = self.zones(frame).skip_short();
        while let Some((_, rest)) = run.split_first() {
            run = rest.skip_short();
        }
        let bytes = &frame[..frame.len() - run.rest.len()];
        *frame = self.pass(run);
        RawZones {
            bytes,
            last_time: run.time,
        }
    }

    /// Takes one item off the front of `frame`, which an error leaves empty.
    ///
    /// Zones are decoded inline, so that the caller's `match` on the item merges with the one here.
    #[inline(always)]
    pub fn decode<'a>(&mut self, frame: &mut &'a [u8]) -> Option<Result<Item<'a>, DecodeError>> {
        let (&tag, rest) = std::mem::take(frame).split_first()?;
        let Some(kind) = self.version.kind(tag) else {
            return Some(Err(DecodeError::UnknownTag(tag)));
        };
        let mut reader = Reader(rest);
        let item = match kind {
            Kind::ZoneBegin16 => self.zone_begin(&mut reader, Width::Short, false),
            Kind::ZoneEnd16 => self.zone_end(&mut reader, Width::Short),
            Kind::ZoneBegin => self.zone_begin(&mut reader, Width::Full, false),
            Kind::ZoneEnd => self.zone_end(&mut reader, Width::Full),
            _ => {
                // A second reader, so that the first never leaves the registers.
                let mut escaping = Reader(rest);
                let item = self.any(kind, &mut escaping);
                reader = escaping;
                item
            }
        };
        let Some(item) = item else {
            return Some(Err(DecodeError::Malformed(kind)));
        };
        *frame = reader.0;
        Some(Ok(item))
    }

    #[inline(always)]
    fn zone_begin<'a>(
        &mut self,
        r: &mut Reader,
        width: Width,
        callstack: bool,
    ) -> Option<Item<'a>> {
        let delta = r.delta(width, self.version)?;
        let time = advance(&mut self.references.thread, delta);
        Some(Item::ZoneBegin {
            time,
            location: r.u64()?,
            callstack,
        })
    }

    #[inline(always)]
    fn zone_end<'a>(&mut self, r: &mut Reader, width: Width) -> Option<Item<'a>> {
        let delta = r.delta(width, self.version)?;
        Some(Item::ZoneEnd {
            time: advance(&mut self.references.thread, delta),
        })
    }

    fn sample<'a>(&mut self, r: &mut Reader, width: Width, at_switch: bool) -> Option<Item<'a>> {
        let (thread, delta) = if self.version.is_packed() {
            (r.u32()?, r.delta(width, self.version)?)
        } else {
            let delta = r.i64()?;
            (r.u32()?, delta)
        };
        let time = advance(&mut self.references.context, delta);
        Some(Item::CallstackSample {
            time,
            thread,
            at_switch,
        })
    }

    fn message<'a>(
        &self,
        r: &mut Reader,
        literal: bool,
        color: bool,
        callstack: bool,
    ) -> Option<Item<'a>> {
        let time = r.i64()?;
        let color = if color { Some(r.color()?) } else { None };
        let (literal, metadata) = match (literal, self.version.has_message_metadata()) {
            (true, true) => {
                let tagged = r.u64()?;
                (Some(tagged >> 8), MessageMetadata(tagged as u8))
            }
            (true, false) => (Some(r.u64()?), MessageMetadata::PLAIN),
            (false, true) => (None, MessageMetadata(r.u8()?)),
            (false, false) => (None, MessageMetadata::PLAIN),
        };
        Some(Item::Message {
            time,
            literal,
            color,
            metadata,
            callstack,
        })
    }

    fn gpu_zone_begin<'a>(
        &mut self,
        r: &mut Reader,
        alloc: bool,
        callstack: bool,
        serial: bool,
    ) -> Option<Item<'a>> {
        Some(Item::GpuZoneBegin {
            time: advance(self.references.gpu_zone(serial), r.i64()?),
            thread: r.u32()?,
            query: r.u16()?,
            context: r.u8()?,
            location: if alloc { None } else { Some(r.u64()?) },
            callstack,
            serial,
        })
    }

    fn long_string<'a>(&self, r: &mut Reader<'a>) -> Option<&'a [u8]> {
        let bias = if self.version.is_packed() {
            LENGTH16_BIAS
        } else {
            0
        };
        let len = usize::from(r.u16()?) + bias;
        r.bytes(len)
    }

    /// Fields are read in the order in which they are written here.
    #[inline(never)]
    #[rustfmt::skip]
    fn any<'a>(&mut self, kind: Kind, r: &mut Reader<'a>) -> Option<Item<'a>> {
        use Kind as K;
        let References { thread: by_thread, serial, context, gpu } = &mut self.references;
        let (groups, details) = (self.version.has_groups(), self.version.has_scheduler_details());
        Some(match kind {
            K::ThreadContext => {
                *by_thread = 0;
                Item::ThreadContext { thread: r.u32()? }
            }
            K::KeepAlive => Item::KeepAlive,
            K::Terminate => Item::Terminate,
            K::Crash => Item::Crash,
            K::CrashReport => Item::CrashReport { time: r.i64()?, text: r.u64()? },

            K::SingleStringData => Item::SingleString(self.long_string(r)?),
            K::SecondStringData => Item::SecondString(self.long_string(r)?),
            K::SingleStringData8 => Item::SingleString(short_string(r)?),
            K::SecondStringData8 => Item::SecondString(short_string(r)?),
            K::SourceLocationPayload => {
                let mut p = Reader(payload(r)?);
                Item::SourceLocationPayload { color: p.u32()?, line: p.u32()?, function: p.until_nul()?, file: p.until_nul()?, name: p.0 }
            }
            K::CallstackPayload => match payload(r)?.as_chunks() {
                (addresses, []) => Item::CallstackPayload(addresses),
                _ => return None,
            },
            K::CallstackAllocPayload => Item::CallstackAllocPayload(ScriptFrames::parse(payload(r)?)?),
            K::MemNamePayload => Item::MemNamePayload { name: r.u64()? },
            K::FrameImageData => Item::FrameImageData(r.u64().and_then(|_| r.bytes32())?),
            K::Callstack => Item::Callstack,
            K::CallstackAlloc => Item::CallstackAlloc,
            K::CallstackSerial => Item::CallstackSerial,

            K::ZoneBegin => self.zone_begin(r, Width::Full, false)?,
            K::ZoneBegin32 => self.zone_begin(r, Width::Medium, false)?,
            K::ZoneBegin16 => self.zone_begin(r, Width::Short, false)?,
            K::ZoneBeginCallstack => self.zone_begin(r, Width::Full, true)?,
            K::ZoneBeginCallstack32 => self.zone_begin(r, Width::Medium, true)?,
            K::ZoneBeginCallstack16 => self.zone_begin(r, Width::Short, true)?,
            K::ZoneBeginAllocSrcLoc | K::ZoneBeginAllocSrcLocCallstack => Item::ZoneBeginAlloc { time: advance(by_thread, r.i64()?), callstack: kind == K::ZoneBeginAllocSrcLocCallstack },
            K::ZoneEnd => self.zone_end(r, Width::Full)?,
            K::ZoneEnd32 => self.zone_end(r, Width::Medium)?,
            K::ZoneEnd16 => self.zone_end(r, Width::Short)?,
            K::ZoneValidation => Item::ZoneValidation { id: r.u32()? },
            K::ZoneText => Item::ZoneText,
            K::ZoneName => Item::ZoneName,
            K::ZoneColor => Item::ZoneColor { color: r.color()? },
            K::ZoneValue => Item::ZoneValue { value: r.u64()? },

            K::Message => self.message(r, false, false, false)?,
            K::MessageColor => self.message(r, false, true, false)?,
            K::MessageCallstack => self.message(r, false, false, true)?,
            K::MessageColorCallstack => self.message(r, false, true, true)?,
            K::MessageLiteral => self.message(r, true, false, false)?,
            K::MessageLiteralColor => self.message(r, true, true, false)?,
            K::MessageLiteralCallstack => self.message(r, true, false, true)?,
            K::MessageLiteralColorCallstack => self.message(r, true, true, true)?,
            K::MessageAppInfo => Item::AppInfo { time: r.i64()? },

            K::FrameMarkMsg => frame_mark(r, FrameMarkKind::Continuous)?,
            K::FrameMarkMsgStart => frame_mark(r, FrameMarkKind::Start)?,
            K::FrameMarkMsgEnd => frame_mark(r, FrameMarkKind::End)?,
            K::FrameVsync => Item::FrameVsync { time: r.i64()?, id: r.u32()? },
            K::FrameImage => Item::FrameImage { frame: r.u32()?, width: r.u16()?, height: r.u16()?, flip: r.bool()? },

            K::PlotDataInt => Item::Plot { name: r.u64()?, time: advance(by_thread, r.i64()?), value: PlotValue::Int(r.i64()?) },
            K::PlotDataFloat => Item::Plot { name: r.u64()?, time: advance(by_thread, r.i64()?), value: PlotValue::Float(r.f32()?) },
            K::PlotDataDouble => Item::Plot { name: r.u64()?, time: advance(by_thread, r.i64()?), value: PlotValue::Double(r.f64()?) },
            K::PlotConfig => Item::PlotConfig { name: r.u64()?, format: r.u8()?, step: r.bool()?, fill: r.bool()?, color: r.u32()? },

            K::LockAnnounce => Item::LockAnnounce { id: r.u32()?, time: r.i64()?, location: r.u64()?, shared: r.bool()? },
            K::LockTerminate => Item::LockTerminate { id: r.u32()?, time: r.i64()? },
            K::LockWait | K::LockSharedWait => Item::LockWait { thread: r.u32()?, id: r.u32()?, time: advance(serial, r.i64()?), shared: kind == K::LockSharedWait },
            K::LockObtain | K::LockSharedObtain => Item::LockObtain { thread: r.u32()?, id: r.u32()?, time: advance(serial, r.i64()?), shared: kind == K::LockSharedObtain },
            K::LockRelease => Item::LockRelease { id: r.u32()?, time: advance(serial, r.i64()?) },
            K::LockSharedRelease => Item::LockSharedRelease { id: r.u32()?, time: advance(serial, r.i64()?), thread: r.u32()? },
            K::LockMark => Item::LockMark { thread: r.u32()?, id: r.u32()?, location: r.u64()? },
            K::LockName => Item::LockName { id: r.u32()? },

            K::MemAlloc | K::MemAllocNamed | K::MemAllocCallstack | K::MemAllocCallstackNamed => Item::MemAlloc {
                time: advance(serial, r.i64()?), thread: r.u32()?, address: r.u64()?, size: r.u48()?,
                named: matches!(kind, K::MemAllocNamed | K::MemAllocCallstackNamed),
                callstack: matches!(kind, K::MemAllocCallstack | K::MemAllocCallstackNamed),
            },
            K::MemFree | K::MemFreeNamed | K::MemFreeCallstack | K::MemFreeCallstackNamed => Item::MemFree {
                time: advance(serial, r.i64()?), thread: r.u32()?, address: r.u64()?,
                named: matches!(kind, K::MemFreeNamed | K::MemFreeCallstackNamed),
                callstack: matches!(kind, K::MemFreeCallstack | K::MemFreeCallstackNamed),
            },
            K::MemDiscard | K::MemDiscardCallstack => Item::MemDiscard { time: advance(serial, r.i64()?), thread: r.u32()?, name: r.u64()?, callstack: kind == K::MemDiscardCallstack },

            K::GpuNewContext => Item::GpuNewContext { cpu_time: r.i64()?, gpu_time: r.i64()?, thread: r.u32()?, period: r.f32()?, context: r.u8()?, calibrated: r.u8()? & 1 != 0, api: r.u8()? },
            K::GpuZoneBegin => self.gpu_zone_begin(r, false, false, false)?,
            K::GpuZoneBeginCallstack => self.gpu_zone_begin(r, false, true, false)?,
            K::GpuZoneBeginAllocSrcLoc => self.gpu_zone_begin(r, true, false, false)?,
            K::GpuZoneBeginAllocSrcLocCallstack => self.gpu_zone_begin(r, true, true, false)?,
            K::GpuZoneBeginSerial => self.gpu_zone_begin(r, false, false, true)?,
            K::GpuZoneBeginCallstackSerial => self.gpu_zone_begin(r, false, true, true)?,
            K::GpuZoneBeginAllocSrcLocSerial => self.gpu_zone_begin(r, true, false, true)?,
            K::GpuZoneBeginAllocSrcLocCallstackSerial => self.gpu_zone_begin(r, true, true, true)?,
            K::GpuZoneEnd | K::GpuZoneEndSerial => {
                let serial = kind == K::GpuZoneEndSerial;
                Item::GpuZoneEnd { time: advance(self.references.gpu_zone(serial), r.i64()?), thread: r.u32()?, query: r.u16()?, context: r.u8()?, serial }
            }
            K::GpuTime => Item::GpuTime { gpu_time: advance(gpu, r.i64()?), query: r.u16()?, context: r.u8()? },
            K::GpuCalibration => Item::GpuCalibration { gpu_time: r.i64()?, cpu_time: r.i64()?, cpu_delta: r.i64()?, context: r.u8()? },
            K::GpuTimeSync => Item::GpuTimeSync { gpu_time: r.i64()?, cpu_time: r.i64()?, context: r.u8()? },
            K::GpuContextName => Item::GpuContextName { context: r.u8()? },
            K::GpuAnnotationName => Item::GpuAnnotationName { note: r.i64()?, context: r.u8()? },
            K::GpuZoneAnnotation => Item::GpuZoneAnnotation { note: r.i64()?, value: r.f64()?, thread: r.u32()?, query: r.u16()?, context: r.u8()? },

            K::FiberEnter => Item::FiberEnter { time: advance(by_thread, r.i64()?), fiber: r.u64()?, thread: r.u32()?, group: if groups { r.i32()? } else { 0 } },
            K::FiberLeave => Item::FiberLeave { time: advance(by_thread, r.i64()?), thread: r.u32()? },
            K::ThreadGroupHint => Item::ThreadGroupHint { thread: r.u32()?, group: r.i32()? },

            K::SectionEnter => Item::SectionEnter { time: advance(by_thread, r.i64()?), id: r.u32()?, category: r.u16()? },
            K::SectionLeave => Item::SectionLeave { time: advance(by_thread, r.i64()?), id: r.u32()? },
            K::SectionSetup => Item::SectionSetup { category: r.u16()? },

            K::CallstackSample => self.sample(r, Width::Full, false)?,
            K::CallstackSample32 => self.sample(r, Width::Medium, false)?,
            K::CallstackSample16 => self.sample(r, Width::Short, false)?,
            K::CallstackSampleContextSwitch => self.sample(r, Width::Full, true)?,
            K::CallstackSampleContextSwitch32 => self.sample(r, Width::Medium, true)?,
            K::CallstackSampleContextSwitch16 => self.sample(r, Width::Short, true)?,
            K::ContextSwitch => Item::ContextSwitch {
                time: advance(context, r.i64()?), old_thread: r.u32()?, new_thread: r.u32()?,
                cpu: r.u8()?, reason: r.u8()?, state: r.u8()?,
                previous_c_state: if details { r.u8()? } else { 0 },
                new_priority: if details { r.i8()? } else { 0 },
                old_priority: if details { r.i8()? } else { 0 },
            },
            K::ThreadWakeup => Item::ThreadWakeup {
                time: advance(context, r.i64()?), thread: r.u32()?,
                cpu: if details { r.u8()? } else { 0 },
                adjust_reason: if details { r.i8()? } else { 0 },
                adjust_increment: if details { r.i8()? } else { 0 },
            },
            K::TidToPid => Item::TidToPid { tid: r.u64()?, pid: r.u64()? },
            K::HwSampleCpuCycle => hw_sample(r, HwSampleKind::CpuCycle)?,
            K::HwSampleInstructionRetired => hw_sample(r, HwSampleKind::InstructionRetired)?,
            K::HwSampleCacheReference => hw_sample(r, HwSampleKind::CacheReference)?,
            K::HwSampleCacheMiss => hw_sample(r, HwSampleKind::CacheMiss)?,
            K::HwSampleBranchRetired => hw_sample(r, HwSampleKind::BranchRetired)?,
            K::HwSampleBranchMiss => hw_sample(r, HwSampleKind::BranchMiss)?,
            K::SysTimeReport => Item::SysTime { time: r.i64()?, percent: r.f32()? },
            K::SysPowerReport => Item::SysPower { time: r.i64()?, microjoules: r.u64()?, name: r.u64()? },
            K::CpuTopology => Item::CpuTopology { package: r.u32()?, die: if groups { r.u32()? } else { 0 }, core: r.u32()?, cpu: r.u32()? },
            K::ParamSetup => Item::ParamSetup { index: r.u32()?, name: r.u64()?, kind: r.u8()?, value: r.i32()? },

            K::StringData => keyed(r, KeyedString::String)?,
            K::ThreadName => keyed(r, KeyedString::ThreadName)?,
            K::PlotName => keyed(r, KeyedString::PlotName)?,
            K::FrameName => keyed(r, KeyedString::FrameName)?,
            K::FiberName => keyed(r, KeyedString::FiberName)?,
            K::ExternalName => keyed(r, KeyedString::ExternalName)?,
            K::ExternalThreadName => keyed(r, KeyedString::ExternalThreadName)?,
            K::SourceLocation => Item::SourceLocation { name: r.u64()?, function: r.u64()?, file: r.u64()?, line: r.u32()?, color: r.color()? },
            K::CallstackFrameSize => Item::CallstackFrameSize { address: r.u64()?, count: r.u8()? },
            K::CallstackFrame => Item::CallstackFrame { line: r.u32()?, symbol: r.u64()?, symbol_size: r.u32()? },
            K::SymbolInformation => Item::SymbolInformation { line: r.u32()?, symbol: r.u64()? },
            K::SymbolCode => Item::SymbolCode { symbol: r.u64()?, code: r.bytes32()? },
            K::SourceCode => Item::SourceCode { id: r.u64()? as u32, text: r.bytes32()? },
            K::AckServerQueryNoop => Item::AckNoop,
            K::AckSourceCodeNotAvailable => Item::AckSourceCodeNotAvailable { id: r.u32()? },
            K::AckSymbolCodeNotAvailable => Item::AckSymbolCodeNotAvailable,

            // These have tags, but never leave the client.
            K::ExternalNameMetadata | K::SymbolCodeMetadata | K::SourceCodeMetadata => return None,
        })
    }
}

#[inline(always)]
fn advance(reference: &mut i64, delta: i64) -> i64 {
    *reference = reference.wrapping_add(delta);
    *reference
}

fn short_string<'a>(r: &mut Reader<'a>) -> Option<&'a [u8]> {
    let len = r.u8()?;
    r.bytes(len.into())
}

/// Payloads have a key as answers do, which nothing reads.
fn payload<'a>(r: &mut Reader<'a>) -> Option<&'a [u8]> {
    r.u64()?;
    r.bytes16()
}

fn keyed<'a>(r: &mut Reader<'a>, kind: KeyedString) -> Option<Item<'a>> {
    Some(Item::String {
        kind,
        id: r.u64()?,
        text: r.bytes16()?,
    })
}

fn frame_mark<'a>(r: &mut Reader, kind: FrameMarkKind) -> Option<Item<'a>> {
    Some(Item::FrameMark {
        time: r.i64()?,
        name: r.u64()?,
        kind,
    })
}

fn hw_sample<'a>(r: &mut Reader, kind: HwSampleKind) -> Option<Item<'a>> {
    Some(Item::HwSample {
        kind,
        address: r.u64()?,
        time: r.i64()?,
    })
}
