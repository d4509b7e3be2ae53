//! The version-neutral form of everything that a client sends inside frames.

use crate::wire::{Reader, put};

/// One item of a client's stream.
///
/// Times are absolute ticks of the client's clock. Colours are `0xRRGGBB`. A `u64` called `name`,
/// `text`, `location` or the like is an id to be resolved with a [`Query`](crate::Query). A field
/// that a version lacks decodes as 0, and is left out when encoding.
///
/// Payloads are items of their own, which come before the event that uses them. `callstack: true`
/// says that an event takes the stack left by [`Item::Callstack`] or, for memory and serial GPU
/// events, by [`Item::CallstackSerial`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[rustfmt::skip]
pub enum Item<'a> {
    /// Names the thread of the zones, messages and stacks that follow.
    ThreadContext { thread: u32 },
    KeepAlive,
    Terminate,
    Crash,
    CrashReport { time: i64, text: u64 },

    SingleString(&'a [u8]),
    SecondString(&'a [u8]),
    /// An empty `name` means none.
    SourceLocationPayload { color: u32, line: u32, function: &'a [u8], file: &'a [u8], name: &'a [u8] },
    /// Little-endian addresses, innermost first.
    CallstackPayload(&'a [[u8; 8]]),
    CallstackAllocPayload(ScriptFrames<'a>),
    MemNamePayload { name: u64 },
    FrameImageData(&'a [u8]),
    /// Parks the stack payload for the current thread.
    Callstack,
    /// Like `Callstack`, after a `CallstackAllocPayload`.
    CallstackAlloc,
    CallstackSerial,

    ZoneBegin { time: i64, location: u64, callstack: bool },
    /// Takes a `SourceLocationPayload`.
    ZoneBeginAlloc { time: i64, callstack: bool },
    ZoneEnd { time: i64 },
    ZoneValidation { id: u32 },
    /// Takes a `SingleString`.
    ZoneText,
    /// Takes a `SingleString`.
    ZoneName,
    ZoneColor { color: u32 },
    ZoneValue { value: u64 },

    /// Takes a `SingleString` unless `literal` holds the id of its text.
    Message { time: i64, literal: Option<u64>, color: Option<u32>, metadata: MessageMetadata, callstack: bool },
    /// Takes a `SingleString`.
    AppInfo { time: i64 },

    /// `name` is 0 for the main frame set.
    FrameMark { time: i64, name: u64, kind: FrameMarkKind },
    FrameVsync { time: i64, id: u32 },
    /// Takes a `FrameImageData`.
    FrameImage { frame: u32, width: u16, height: u16, flip: bool },

    Plot { name: u64, time: i64, value: PlotValue },
    PlotConfig { name: u64, format: u8, step: bool, fill: bool, color: u32 },

    LockAnnounce { id: u32, time: i64, location: u64, shared: bool },
    LockTerminate { id: u32, time: i64 },
    LockWait { thread: u32, id: u32, time: i64, shared: bool },
    LockObtain { thread: u32, id: u32, time: i64, shared: bool },
    /// Released by the thread that last obtained it exclusively.
    LockRelease { id: u32, time: i64 },
    LockSharedRelease { thread: u32, id: u32, time: i64 },
    LockMark { thread: u32, id: u32, location: u64 },
    /// Takes a `SingleString`.
    LockName { id: u32 },

    /// Takes a `MemNamePayload` if `named`. The size has 48 bits on the wire.
    MemAlloc { time: i64, thread: u32, address: u64, size: u64, named: bool, callstack: bool },
    MemFree { time: i64, thread: u32, address: u64, named: bool, callstack: bool },
    MemDiscard { time: i64, thread: u32, name: u64, callstack: bool },

    /// `thread` is 0 for a context that any thread may use.
    GpuNewContext { cpu_time: i64, gpu_time: i64, thread: u32, period: f32, context: u8, calibrated: bool, api: u8 },
    /// Takes a `SourceLocationPayload` unless it has a `location`.
    GpuZoneBegin { time: i64, thread: u32, query: u16, context: u8, location: Option<u64>, callstack: bool, serial: bool },
    GpuZoneEnd { time: i64, thread: u32, query: u16, context: u8, serial: bool },
    GpuTime { gpu_time: i64, query: u16, context: u8 },
    /// `cpu_delta` is in nanoseconds.
    GpuCalibration { gpu_time: i64, cpu_time: i64, cpu_delta: i64, context: u8 },
    GpuTimeSync { gpu_time: i64, cpu_time: i64, context: u8 },
    /// Takes a `SingleString`.
    GpuContextName { context: u8 },
    /// Takes a `SingleString`.
    GpuAnnotationName { note: i64, context: u8 },
    GpuZoneAnnotation { note: i64, value: f64, thread: u32, query: u16, context: u8 },

    FiberEnter { time: i64, fiber: u64, thread: u32, group: i32 },
    FiberLeave { time: i64, thread: u32 },
    ThreadGroupHint { thread: u32, group: i32 },

    /// Takes a `SingleString`.
    SectionEnter { time: i64, id: u32, category: u16 },
    SectionLeave { time: i64, id: u32 },
    /// Takes a `SingleString`.
    SectionSetup { category: u16 },

    /// Takes a `CallstackPayload`. `at_switch` marks the stack of a thread that left its CPU.
    CallstackSample { time: i64, thread: u32, at_switch: bool },
    ContextSwitch { time: i64, old_thread: u32, new_thread: u32, cpu: u8, reason: u8, state: u8, previous_c_state: u8, new_priority: i8, old_priority: i8 },
    ThreadWakeup { time: i64, thread: u32, cpu: u8, adjust_reason: i8, adjust_increment: i8 },
    TidToPid { tid: u64, pid: u64 },
    HwSample { kind: HwSampleKind, address: u64, time: i64 },
    SysTime { time: i64, percent: f32 },
    SysPower { time: i64, microjoules: u64, name: u64 },
    CpuTopology { package: u32, die: u32, core: u32, cpu: u32 },
    ParamSetup { index: u32, name: u64, kind: u8, value: i32 },

    /// The answer to a query for a string or a name.
    String { kind: KeyedString, id: u64, text: &'a [u8] },
    /// Answers the oldest open `SourceLocation` query. `name` is 0 for none.
    SourceLocation { name: u64, function: u64, file: u64, line: u32, color: u32 },
    /// Takes the image as a `SingleString`. `count` frames follow, innermost first.
    CallstackFrameSize { address: u64, count: u8 },
    /// Takes the function as a `SingleString` and the file as a `SecondString`.
    CallstackFrame { line: u32, symbol: u64, symbol_size: u32 },
    /// Takes the file as a `SingleString`.
    SymbolInformation { line: u32, symbol: u64 },
    SymbolCode { symbol: u64, code: &'a [u8] },
    SourceCode { id: u32, text: &'a [u8] },
    AckNoop,
    AckSourceCodeNotAvailable { id: u32 },
    AckSymbolCodeNotAvailable,
}

/// Which query an [`Item::String`] answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyedString {
    String,
    ThreadName,
    PlotName,
    FrameName,
    FiberName,
    /// The process of a thread: the second half of the answer to `ExternalName`.
    ExternalName,
    ExternalThreadName,
}

/// The kind of a frame mark says whether a frame begins, ends, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameMarkKind {
    Continuous,
    Start,
    End,
}

/// The kind of a hardware sample is the counter that caused it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HwSampleKind {
    CpuCycle,
    InstructionRetired,
    CacheReference,
    CacheMiss,
    BranchRetired,
    BranchMiss,
}

/// A point of a plot, in the type in which it is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlotValue {
    Int(i64),
    Float(f32),
    Double(f64),
}

impl PlotValue {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value.into(),
            Self::Double(value) => value,
        }
    }
}

/// Who wrote a message (0 the program, 1 the profiler) and how severe it is (0 trace to 5 fatal).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageMetadata(pub u8);

impl MessageMetadata {
    /// The program's, at the level "info": what a message means in versions without metadata.
    pub const PLAIN: Self = Self::new(0, 2);

    pub const fn new(source: u8, severity: u8) -> Self {
        Self(severity << 4 | source & 0xf)
    }

    pub fn source(self) -> u8 {
        self.0 & 0xf
    }

    pub fn severity(self) -> u8 {
        self.0 >> 4
    }

    /// Whether both parts are in range. A viewer aborts if they are not.
    pub fn is_valid(self) -> bool {
        self.source() <= 1 && self.severity() <= 5
    }
}

/// A frame of an interpreted language, which has a name but no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScriptFrame<'a> {
    pub line: u32,
    pub function: &'a [u8],
    pub file: &'a [u8],
}

/// A well-formed list of [`ScriptFrame`]s in wire form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScriptFrames<'a>(pub(crate) &'a [u8]);

impl<'a> ScriptFrames<'a> {
    /// A viewer takes at most this many frames in one list.
    pub const MAX: usize = 64;

    /// Writes into `buffer` as many of `frames` as one payload holds.
    pub fn build<'f>(
        frames: impl IntoIterator<Item = ScriptFrame<'f>>,
        buffer: &'a mut Vec<u8>,
    ) -> Self {
        buffer.clear();
        buffer.push(0);
        for frame in frames.into_iter().take(Self::MAX) {
            if buffer.len() + 8 + frame.function.len() + frame.file.len() > u16::MAX.into() {
                break;
            }
            put!(buffer; frame.line);
            for text in [frame.function, frame.file] {
                put!(buffer; text.len() as u16);
                buffer.extend_from_slice(text);
            }
            buffer[0] += 1;
        }
        Self(buffer)
    }

    pub(crate) fn parse(payload: &'a [u8]) -> Option<Self> {
        let frames = Self(payload);
        (frames.iter().count() == usize::from(*payload.first()?)).then_some(frames)
    }

    /// Innermost first.
    pub fn iter(self) -> impl Iterator<Item = ScriptFrame<'a>> {
        let mut reader = Reader(self.0);
        (0..reader.u8().unwrap_or(0)).map_while(move |_| {
            Some(ScriptFrame {
                line: reader.u32()?,
                function: reader.bytes16()?,
                file: reader.bytes16()?,
            })
        })
    }
}
