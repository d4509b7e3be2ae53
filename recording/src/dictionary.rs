//! What events refer to by id. An id means one thing for a whole recording.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A time is in nanoseconds on `CLOCK_MONOTONIC`.
pub type Time = u64;

macro_rules! ids {
    ($($name:ident),*) => {$(
        /// An id that stands for one thing of this kind in a whole recording.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u32);
    )*};
}

ids!(
    ProcessId,
    ThreadId,
    ModuleId,
    FrameId,
    StackId,
    LocationId,
    NameId,
    CrashId,
    ListingId,
    SourceFileId,
    LaneId
);

/// What is known of a session when it starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SessionInfo {
    pub name: String,
    /// The process that the user named first. It is 0 for a whole host, and for merged recordings.
    pub pid: u32,
    /// No event is earlier, except those that a Tracy client buffered before: see [`Source`].
    pub start: Time,
    /// The earliest time that any event may have: when the oldest process started.
    pub origin: Time,
    /// This is `start` in nanoseconds since 1970.
    pub start_unix_ns: u64,
    /// How far `start_unix_ns` may be off, as the kernel bounds it while the clock is synchronized.
    #[serde(default)]
    pub clock_error_ns: Option<u64>,
    pub sampling_period_ns: u64,
    /// A description of the machine, in lines such as `OS: Linux 6.1` and `Host: build-3`.
    pub host: String,
    #[serde(default)]
    pub arch: Arch,
    pub cpus: Vec<Cpu>,
    #[serde(default)]
    pub sampled: Sampled,
}

/// What a session samples besides CPU time and waits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    pub growth: bool,
    pub heap: bool,
    /// The names of its perf events.
    pub events: Vec<String>,
    /// It has no context switches, and so no waits.
    #[serde(default)]
    pub without_switches: bool,
}

impl SessionInfo {
    /// The name of the machine, if its description has one.
    pub fn host_name(&self) -> Option<&str> {
        (self.host.lines()).find_map(|line| line.strip_prefix("Host: "))
    }
}

/// The instruction set of the machine that a session ran on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    /// This is the default because format version 1, which names none, was written on no other.
    #[default]
    X86_64,
    Aarch64,
    /// Only a later release knows this architecture.
    #[serde(other)]
    Other,
}

impl Arch {
    /// The architecture that this program was built for.
    pub const NATIVE: Self = match (cfg!(target_arch = "x86_64"), cfg!(target_arch = "aarch64")) {
        (true, _) => Self::X86_64,
        (_, true) => Self::Aarch64,
        _ => Self::Other,
    };
}

/// A logical CPU, with its place in the machine's topology.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub id: u32,
    pub package: u32,
    pub die: u32,
    pub core: u32,
}

/// Who writes a lane. Lanes are independent: events are ordered only within one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// Samples and scheduling, in time order, from the session's start.
    Kernel,
    /// One connection to a Tracy client. Its events are in order per thread, lock, pool and frame
    /// set, and may precede the session's start. Lock, section and GPU context numbers, and the
    /// names of frame sets, plots and pools, are scoped to the lane.
    Client { process: ProcessId, protocol: u32 },
    /// tracyd's own notes and losses.
    Daemon,
    /// The zones and frames that tracyd's probes time in one process. They are ordered and scoped
    /// as a client's are. A process may have several such lanes at once, whose zones may cross.
    Probes { process: ProcessId },
    /// The samples of memory, and each process's use of resources. They have a lane of their own so that
    /// they outlast the kernel's far larger history. Events are ordered for each process.
    Resources,
    /// Only a later release knows this source. Its events are read like any others.
    Other { process: Option<ProcessId> },
}

impl Source {
    /// The process that all of the lane's events are about, if there is one.
    pub fn process(self) -> Option<ProcessId> {
        match self {
            Self::Client { process, .. } | Self::Probes { process } => Some(process),
            Self::Other { process } => process,
            Self::Kernel | Self::Daemon | Self::Resources => None,
        }
    }

    pub fn is_probes(self) -> bool {
        matches!(self, Self::Probes { .. })
    }

    /// Whether a reader of zones or frames must read the lane.
    pub fn may_have_zones(self) -> bool {
        !matches!(self, Self::Kernel | Self::Resources)
    }
}

/// One lifetime of a process, across its execs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: Arc<str>,
    /// The name of its machine. `None` stands for the session's machine.
    pub host: Option<Arc<str>>,
    /// The path of its cgroup, such as `/system.slice/redis.service`, if that is known.
    pub cgroup: Option<Arc<str>>,
}

impl Process {
    /// Describes a process on the session's machine, whose cgroup is not known yet.
    pub fn new(pid: u32, name: Arc<str>) -> Self {
        Self {
            pid,
            name,
            ..Self::default()
        }
    }
}

/// One lifetime of a thread, or a fiber. Its name may change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    pub process: ProcessId,
    /// The id in tracyd's pid namespace. It is 0 for a fiber, and for a task outside that
    /// namespace.
    pub tid: u32,
    pub name: Arc<str>,
    pub kind: ThreadKind,
}

/// The kind says whether a thread belongs to the session, or is a fiber.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ThreadKind {
    Profiled,
    /// The thread is outside the session, and is seen only where it wakes a profiled thread or
    /// competes with one.
    Foreign,
    Fiber,
}

/// A module is a binary, a library or another range of code that frames lie in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    pub path: Arc<str>,
    pub build_id: Vec<u8>,
    pub kind: ModuleKind,
}

/// The kind of a module says what the offsets of its frames mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModuleKind {
    /// Offsets are the virtual addresses of an ELF file, or of a PE image at its preferred base.
    Elf,
    /// Code without a readable file. Format version 1 has this kind for a JIT's code too.
    Anonymous,
    /// Offsets reveal no kernel address.
    Kernel,
    /// Frames that have only names: an interpreter's, or those that a client sent as text. Offsets
    /// only tell them apart.
    Script,
    /// The code that one program made at run time. Offsets reveal no address.
    Generated {
        pid: u32,
        /// The process's id in its own pid namespace, for which its perf map is named.
        own_pid: u32,
        runtime: JitRuntime,
        /// The address of offset 0.
        base: Option<SealedAddress>,
    },
}

/// The runtime that generates a program's code. Of several in one program, the last here counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum JitRuntime {
    #[default]
    Unknown,
    /// CPython or LuaJIT.
    Interpreter,
    Node,
    DotNet,
    Jvm,
    Wasmtime,
}

/// An address, encrypted with a key that stays on the machine of the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedAddress {
    pub tag: u64,
    pub masked: u64,
}

/// A place in code. For a caller, the offset lies inside the call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub module: ModuleId,
    pub offset: u64,
}

/// The names of a [`Frame`], which may be recorded after the events that use it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Symbol {
    /// The offset and size of the real function; the size is 0 when unknown. A script function
    /// starts at the line of its definition. Generated code without a name has its mapping here.
    pub function_start: u64,
    pub function_size: u64,
    /// Innermost inlined function first, the real one last. Empty when the frame has no name.
    pub frames: Vec<SourceFrame>,
    /// These belong to the frames of the same index. The list may end early.
    pub definitions: Vec<Option<Definition>>,
}

/// Where a function is defined, if others may have its name. An unknown file is empty, and an
/// unknown line is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Definition {
    pub file: Arc<str>,
    pub line: u32,
    /// This tells functions apart where no line is known.
    #[serde(skip)]
    pub number: u32,
}

/// A function with a place in its source. An unknown file is empty, and an unknown line is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceFrame {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
}

/// A call stack, with the reason why it ends where it does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stack {
    /// Innermost first. Empty when not even the leaf is known.
    pub frames: Arc<[FrameId]>,
    pub end: StackEnd,
}

/// Why a stack has no further caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum StackEnd {
    /// It reaches the thread's entry point.
    Complete,
    /// The thread had no user context, as during exec or exit, or if the kernel runs it.
    NoUserContext,
    /// A Tracy client captured it, to the depth that the program asked for.
    Client,
    /// The stack is larger or deeper than what is copied.
    Truncated,
    UnreadableStack,
    UnmappedCode,
    NoUnwindRule,
    BadUnwindRule,
    /// Complete, but a part was found by frame pointers, which pass over code that keeps none.
    /// In a sample or a wait, a frame named `[by frame pointers]` stands where that part begins.
    CompleteByFramePointers,
    /// There are no frames, because the sample was lost or could not be taken. It stands for the
    /// time that the thread ran all the same.
    Unknown,
}

impl StackEnd {
    pub fn is_complete(self) -> bool {
        matches!(self, Self::Complete | Self::CompleteByFramePointers)
    }
}

/// A place in a program's source at which a zone or a lock is declared.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    /// This is empty when the zone goes by its function.
    pub name: Arc<str>,
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
    /// The colour is 0xRRGGBB, or 0 for none.
    pub color: u32,
}

impl Location {
    /// The name that a zone at this place goes by: its own, or else its function's.
    pub fn zone_name(&self) -> &Arc<str> {
        match self.name.is_empty() {
            true => &self.function,
            false => &self.name,
        }
    }
}
