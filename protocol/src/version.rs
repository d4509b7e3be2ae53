//! What differs from one protocol version to the next.

use std::fmt;

macro_rules! kinds {
    ($($kind:ident $(@ $since:literal)?,)*) => {
        /// The type of an item on the wire, under the name that Tracy gives it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Kind { $($kind,)* }

        const KINDS: &[(Kind, u32)] = &[$((Kind::$kind, 0 $(+ $since)?),)*];
    };
}

// In wire order; `@N` is the protocol that added a kind. A kind's tag in a version is its position
// among the kinds which that version has.
kinds! {
    ZoneText, ZoneName, Message, MessageColor, MessageCallstack, MessageColorCallstack,
    MessageAppInfo, ZoneBeginAllocSrcLoc, ZoneBeginAllocSrcLocCallstack, CallstackSerial,
    Callstack, CallstackAlloc, CallstackSample, CallstackSample32@82, CallstackSample16@82,
    CallstackSampleContextSwitch, CallstackSampleContextSwitch32@82,
    CallstackSampleContextSwitch16@82, FrameImage, ZoneBegin, ZoneBegin32@82, ZoneBegin16@82,
    ZoneBeginCallstack, ZoneBeginCallstack32@82, ZoneBeginCallstack16@82, ZoneEnd, ZoneEnd32@82,
    ZoneEnd16@82, LockWait, LockObtain, LockRelease, LockSharedWait, LockSharedObtain,
    LockSharedRelease, LockName, MemAlloc, MemAllocNamed, MemFree, MemFreeNamed,
    MemAllocCallstack, MemAllocCallstackNamed, MemFreeCallstack, MemFreeCallstackNamed,
    MemDiscard@74, MemDiscardCallstack@74, GpuZoneBegin, GpuZoneBeginCallstack,
    GpuZoneBeginAllocSrcLoc, GpuZoneBeginAllocSrcLocCallstack, GpuZoneEnd, GpuZoneBeginSerial,
    GpuZoneBeginCallstackSerial, GpuZoneBeginAllocSrcLocSerial,
    GpuZoneBeginAllocSrcLocCallstackSerial, GpuZoneEndSerial, PlotDataInt, PlotDataFloat,
    PlotDataDouble, ContextSwitch, ThreadWakeup, GpuTime, GpuContextName, GpuAnnotationName@76,
    CallstackFrameSize, SymbolInformation, ExternalNameMetadata, SymbolCodeMetadata,
    SourceCodeMetadata, FiberEnter, FiberLeave, SectionEnter@82, SectionLeave@82, SectionSetup@82,
    Terminate, KeepAlive, ThreadContext, GpuCalibration, GpuTimeSync@66, Crash, CrashReport,
    ZoneValidation, ZoneColor, ZoneValue, FrameMarkMsg, FrameMarkMsgStart, FrameMarkMsgEnd,
    FrameVsync, SourceLocation, LockAnnounce, LockTerminate, LockMark, MessageLiteral,
    MessageLiteralColor, MessageLiteralCallstack, MessageLiteralColorCallstack, GpuNewContext,
    CallstackFrame, SysTimeReport, SysPowerReport, TidToPid, HwSampleCpuCycle,
    HwSampleInstructionRetired, HwSampleCacheReference, HwSampleCacheMiss, HwSampleBranchRetired,
    HwSampleBranchMiss, PlotConfig, ParamSetup, AckServerQueryNoop, AckSourceCodeNotAvailable,
    AckSymbolCodeNotAvailable, CpuTopology, SingleStringData, SecondStringData,
    SingleStringData8@82, SecondStringData8@82, MemNamePayload, ThreadGroupHint@69,
    GpuZoneAnnotation@76, StringData, ThreadName, PlotName, SourceLocationPayload,
    CallstackPayload, CallstackAllocPayload, FrameName, FrameImageData, ExternalName,
    ExternalThreadName, SymbolCode, SourceCode, FiberName,
}

/// One version's table.
struct Layout {
    number: u32,
    release: &'static str,
    kinds: [Option<Kind>; 256],
    tags: [Option<u8>; KINDS.len()],
}

impl Layout {
    const fn new(number: u32, release: &'static str) -> Self {
        let mut layout = Self {
            number,
            release,
            kinds: [None; 256],
            tags: [None; KINDS.len()],
        };
        let (mut index, mut tag) = (0, 0);
        while index < KINDS.len() {
            let (kind, since) = KINDS[index];
            if since <= number {
                layout.kinds[tag as usize] = Some(kind);
                layout.tags[index] = Some(tag);
                tag += 1;
            }
            index += 1;
        }
        layout
    }
}

/// A protocol version that this crate speaks.
#[derive(Clone, Copy)]
pub struct Version(&'static Layout);

impl Version {
    pub const V64: Self = Self(&Layout::new(64, "0.10"));
    pub const V66: Self = Self(&Layout::new(66, "0.11.0"));
    pub const V69: Self = Self(&Layout::new(69, "0.11.1"));
    pub const V74: Self = Self(&Layout::new(74, "0.12"));
    pub const V76: Self = Self(&Layout::new(76, "0.13"));
    pub const V82: Self = Self(&Layout::new(82, "0.14"));
    pub const V83: Self = Self(&Layout::new(83, "0.15"));

    /// Oldest first.
    pub const ALL: [Self; 7] = [
        Self::V64,
        Self::V66,
        Self::V69,
        Self::V74,
        Self::V76,
        Self::V82,
        Self::V83,
    ];
    pub const LATEST: Self = Self::ALL[Self::ALL.len() - 1];

    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|version| version.number() == number)
    }

    pub fn number(self) -> u32 {
        self.0.number
    }

    /// The Tracy release that speaks this version.
    pub fn release(self) -> &'static str {
        self.0.release
    }

    pub fn carries(self, kind: Kind) -> bool {
        self.tag(kind).is_some()
    }

    /// The highest graphics API that viewers of this version have a name for.
    pub fn max_gpu_api(self) -> u8 {
        match self.number() {
            ..74 => 5,
            74..76 => 8,
            76..82 => 9,
            82.. => 10,
        }
    }

    #[inline]
    pub(crate) fn kind(self, tag: u8) -> Option<Kind> {
        self.0.kinds[usize::from(tag)]
    }

    #[inline]
    pub(crate) fn tag(self, kind: Kind) -> Option<u8> {
        self.0.tags[kind as usize]
    }

    /// The `ExternalName` query moved ahead of `Disconnect`.
    pub(crate) fn has_urgent_external_names(self) -> bool {
        self.number() >= 66
    }

    /// Fibers have a group, and CPUs a die.
    pub(crate) fn has_groups(self) -> bool {
        self.number() >= 69
    }

    /// Switches have priorities, and wake-ups a CPU.
    pub(crate) fn has_scheduler_details(self) -> bool {
        self.number() >= 74
    }

    pub(crate) fn has_welcome_delay(self) -> bool {
        self.number() < 76
    }

    /// Times and string lengths have several widths, each starting where the narrower one ends.
    /// Samples name their thread first.
    #[inline]
    pub(crate) fn is_packed(self) -> bool {
        self.number() >= 82
    }

    pub(crate) fn has_message_metadata(self) -> bool {
        self.number() >= 82
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.number() == other.number()
    }
}

impl Eq for Version {}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.number().cmp(&other.number())
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "V{}", self.number())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tracy {} (protocol {})", self.release(), self.number())
    }
}
