//! What happens in a session, whatever Tracy version reported or will show it.

use crate::{CrashId, LocationId, NameId, ProcessId, StackId, ThreadId, Time};

/// An event is one thing that happened in a session. While a thread runs a fiber, the `thread` of
/// its zones is that fiber.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event<'a> {
    /// The thread's stack at one moment. `kind` says what it measures, and in which unit `weight`
    /// is. `cpu` is `None` where the source does not know it.
    Sample {
        time: Time,
        thread: ThreadId,
        stack: StackId,
        kind: SampleKind,
        weight: u64,
        cpu: Option<u16>,
    },
    /// So many of the bytes that a sampled block stands for were given back.
    Release {
        time: Time,
        block: u64,
        bytes: u64,
    },
    /// What a process has used up to `time`.
    Usage {
        time: Time,
        process: ProcessId,
        usage: Usage,
    },
    /// The CPU time that each later sample stands for, where it departs from the session's.
    SamplingPeriod {
        time: Time,
        period_ns: u64,
    },
    /// `None` is an idle CPU, or one whose task is unknown. `state` is that of `from`.
    Switch {
        time: Time,
        cpu: u16,
        from: Option<ThreadId>,
        to: Option<ThreadId>,
        state: TaskState,
    },
    /// `waker` is `None` for an interrupt, such as a timer's. `cpu` is the waker's.
    Wakeup {
        time: Time,
        cpu: u16,
        thread: ThreadId,
        waker: Option<ThreadId>,
    },
    /// A thread that waits for a CPU was moved to the queue of another.
    Migration {
        time: Time,
        thread: ThreadId,
        from_cpu: u16,
        to_cpu: u16,
    },
    /// Corrects what the CPU ran from `since` on: this foreign thread, or with `None`, a task that
    /// is unknown. A switch on that CPU follows, at the same time.
    FoundRunning {
        time: Time,
        cpu: u16,
        thread: Option<ThreadId>,
        since: Time,
    },
    /// The CPU's switches are missing from here on, so its queue is unknown.
    SwitchGap {
        time: Time,
        cpu: u16,
    },
    /// The stack at which a thread blocked. It follows the thread's switch, at the same time, and
    /// stands for `weight` waits. For a thread that was found blocked, it comes later.
    WaitStack {
        time: Time,
        thread: ThreadId,
        stack: StackId,
        weight: u32,
    },
    /// The thread was created, or was found off the CPU in `state` when the session took it in.
    /// It is `Dead` for a program that `run` has yet to start, whose time counts from its wake-up.
    ThreadStart {
        time: Time,
        thread: ThreadId,
        state: TaskState,
    },
    /// `status` is as `wait` reports it.
    ProcessExit {
        time: Time,
        process: ProcessId,
        status: i32,
    },
    /// [`Lane::push_crash`](crate::Lane::push_crash) makes this event. It may follow later events.
    Crash {
        time: Time,
        crash: CrashId,
    },

    ZoneBegin {
        time: Time,
        thread: ThreadId,
        location: LocationId,
        stack: Option<StackId>,
    },
    /// This and the next five concern the thread's innermost open zone.
    ZoneEnd {
        time: Time,
        thread: ThreadId,
    },
    ZoneText {
        thread: ThreadId,
        text: &'a str,
    },
    ZoneName {
        thread: ThreadId,
        name: &'a str,
    },
    ZoneValue {
        thread: ThreadId,
        value: u64,
    },
    ZoneColor {
        thread: ThreadId,
        color: u32,
    },
    /// The zone's real end is unknown. The end that follows is the last time at which it was open.
    ZoneCut {
        thread: ThreadId,
    },
    /// Some calls of the probed function at `location` have no zone, from about `time` on.
    Untimed {
        time: Time,
        location: LocationId,
    },
    /// `set` is `None` for the program's main frames.
    Frame {
        time: Time,
        set: Option<NameId>,
        mark: FrameMark,
    },
    /// Some of the lane's frame marks are missing here, so the frames in progress have no length.
    FrameCut {
        time: Time,
    },
    /// DXT1 pixels of a main frame: `offset` counts from the lane's current one, 0 or below for
    /// frames that have begun.
    FrameImage {
        offset: i32,
        width: u16,
        height: u16,
        flip: bool,
        pixels: &'a [u8],
    },
    Message {
        time: Time,
        thread: ThreadId,
        text: &'a str,
        color: Option<u32>,
        severity: Severity,
        stack: Option<StackId>,
    },
    AppInfo {
        time: Time,
        text: &'a str,
    },
    Plot {
        time: Time,
        plot: NameId,
        value: f64,
    },
    PlotConfig {
        plot: NameId,
        format: u8,
        step: bool,
        fill: bool,
        color: u32,
    },
    Lock {
        lock: u32,
        event: LockEvent<'a>,
    },
    /// `pool` is `None` for the default one.
    Memory {
        time: Time,
        thread: ThreadId,
        pool: Option<NameId>,
        event: MemoryEvent,
        stack: Option<StackId>,
    },
    FiberEnter {
        time: Time,
        thread: ThreadId,
        fiber: ThreadId,
        group: i32,
    },
    FiberLeave {
        time: Time,
        thread: ThreadId,
    },
    SectionSetup {
        category: u16,
        name: &'a str,
    },
    SectionEnter {
        time: Time,
        section: u32,
        category: u16,
        text: &'a str,
    },
    SectionLeave {
        time: Time,
        section: u32,
    },
    ThreadGroup {
        thread: ThreadId,
        group: i32,
    },
    Parameter {
        index: u32,
        name: NameId,
        kind: u8,
        value: i32,
    },
    Gpu {
        context: u8,
        event: GpuEvent<'a>,
    },

    /// `count` events are missing from this lane's source, up to `time`.
    Loss {
        time: Time,
        cause: Loss,
        count: u64,
    },
    /// A client broke `rule` `count` more times at `location`, and the events were mended or dropped.
    Fault {
        time: Time,
        rule: NameId,
        location: Option<LocationId>,
        count: u64,
    },
    /// Something that tracyd wants the reader to know.
    Note {
        time: Time,
        text: &'a str,
    },
}

/// What a sample measures. A reader takes the kinds that it is about, and ignores the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SampleKind {
    /// The thread was running. The weight is in sampling periods: see [`Event::SamplingPeriod`].
    CpuTime,
    /// The thread touched `size` bytes of new memory. The weight is the bytes that they stand for.
    /// `block` is a number that no other sample of the lane has.
    PageFault { block: u64, size: u64 },
    /// The same, for memory that the thread allocated.
    Allocation { block: u64, size: u64 },
    /// The perf event of this name occurred. The weight is the number of occurrences.
    PerfEvent { name: NameId },
}

/// What a process has used in one interval, and its memory at the interval's end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub interval_ns: u64,
    pub cpu_ns: u64,
    pub faults: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub resident_bytes: u64,
    /// The most that was resident at any moment of the session so far.
    pub peak_bytes: u64,
    /// The process has exited, or has left the session.
    pub is_last: bool,
}

/// A task's state as it leaves a CPU, or when first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskState {
    /// Preempted, or new: it waits only for a CPU.
    Ready,
    Sleeping,
    Uninterruptible,
    Idle,
    Stopped,
    Traced,
    Parked,
    Dead,
}

/// A frame mark says whether a frame begins, ends, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameMark {
    /// Ends one frame of a continuous set and begins the next.
    Boundary,
    Start,
    End,
}

/// The severity is the level of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Trace,
    Debug,
    Info,
    Warning,
    Error,
    Fatal,
}

/// A lock event is one thing that happened to a lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockEvent<'a> {
    Announce {
        time: Time,
        location: LocationId,
        shared: bool,
    },
    Terminate {
        time: Time,
    },
    Name {
        name: &'a str,
    },
    Wait {
        time: Time,
        thread: ThreadId,
        shared: bool,
    },
    Obtain {
        time: Time,
        thread: ThreadId,
        shared: bool,
    },
    Release {
        time: Time,
        thread: ThreadId,
        shared: bool,
    },
    Mark {
        thread: ThreadId,
        location: LocationId,
    },
}

/// A memory event is an allocation or a free in one of a program's pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryEvent {
    Alloc {
        address: u64,
        size: u64,
    },
    Free {
        address: u64,
    },
    /// Frees all that the pool holds.
    Discard,
}

/// A GPU event is one thing that happened on a GPU context. `gpu_time` is in the context's own
/// ticks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuEvent<'a> {
    /// `thread` is set for a context that is bound to one, as OpenGL's is. `api` is Tracy's number.
    Context {
        time: Time,
        gpu_time: i64,
        tick_ns: f32,
        thread: Option<ThreadId>,
        api: u8,
        calibrated: bool,
    },
    Name {
        name: &'a str,
    },
    ZoneBegin {
        time: Time,
        thread: ThreadId,
        query: u16,
        location: LocationId,
        stack: Option<StackId>,
    },
    ZoneEnd {
        time: Time,
        thread: ThreadId,
        query: u16,
    },
    /// When the GPU passed the begin or end that holds `query`.
    Time {
        query: u16,
        gpu_time: i64,
    },
    Calibration {
        time: Time,
        gpu_time: i64,
        cpu_delta_ns: i64,
    },
    Sync {
        time: Time,
        gpu_time: i64,
    },
    AnnotationName {
        note: i64,
        name: &'a str,
    },
    Annotation {
        thread: ThreadId,
        query: u16,
        note: i64,
        value: f64,
    },
}

/// A loss is the cause for which events are missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Loss {
    /// For this cause and the next four, the kernel's ring buffer was full.
    Samples,
    Switches,
    WaitStacks,
    /// Starts, exits and renames of threads.
    Lifecycle,
    Mappings,
    /// A client's own samples, switches and system data, which would double tracyd's.
    ClientSystemEvents,
    /// Events that a client sent and tracyd could not use.
    ClientEvents,
    /// Older history made room in the buffer or the file.
    History,
    /// A part of the file is damaged.
    Damage,
    /// Sampled functions and source files whose code or text found no room or time.
    Listings,
    /// Switches that must have happened, although the kernel reported none and no buffer was full.
    UnreportedSwitches,
    /// The kernel's ring buffer had no room for an entry or an exit of a probed function.
    ProbeHits,
    /// Samples of memory, or their releases. A lost release makes its memory look held.
    MemoryEvents,
    /// Samples of the user's perf events.
    PerfEvents,
    /// A later release wrote events that this one does not know, so the cursor skipped them.
    UnknownEvents,
    /// The cursor yielded these events, but without the fields that a later release has added.
    PartlyUnknownEvents,
    /// The cause is one that only a later release knows.
    Other,
}

impl Event<'_> {
    /// Makes a sample that stands for one sampling period of CPU time.
    #[inline]
    pub fn cpu_sample(time: Time, thread: ThreadId, stack: StackId, cpu: Option<u16>) -> Self {
        Self::Sample {
            time,
            thread,
            stack,
            kind: SampleKind::CpuTime,
            weight: 1,
            cpu,
        }
    }

    /// `None` for an event that only adds to an earlier one, or sets something up.
    pub fn time(&self) -> Option<Time> {
        match *self {
            Self::Sample { time, .. }
            | Self::Release { time, .. }
            | Self::Usage { time, .. }
            | Self::SamplingPeriod { time, .. }
            | Self::Switch { time, .. }
            | Self::Wakeup { time, .. }
            | Self::Migration { time, .. }
            | Self::FoundRunning { time, .. }
            | Self::SwitchGap { time, .. }
            | Self::WaitStack { time, .. }
            | Self::ThreadStart { time, .. }
            | Self::ProcessExit { time, .. }
            | Self::Crash { time, .. }
            | Self::ZoneBegin { time, .. }
            | Self::ZoneEnd { time, .. }
            | Self::Frame { time, .. }
            | Self::Untimed { time, .. }
            | Self::FrameCut { time }
            | Self::Message { time, .. }
            | Self::AppInfo { time, .. }
            | Self::Plot { time, .. }
            | Self::Memory { time, .. }
            | Self::FiberEnter { time, .. }
            | Self::FiberLeave { time, .. }
            | Self::SectionEnter { time, .. }
            | Self::SectionLeave { time, .. }
            | Self::Loss { time, .. }
            | Self::Fault { time, .. }
            | Self::Note { time, .. } => Some(time),
            Self::Lock { event, .. } => event.time(),
            Self::Gpu { event, .. } => event.time(),
            Self::ZoneText { .. }
            | Self::ZoneName { .. }
            | Self::ZoneValue { .. }
            | Self::ZoneColor { .. }
            | Self::ZoneCut { .. }
            | Self::FrameImage { .. }
            | Self::PlotConfig { .. }
            | Self::SectionSetup { .. }
            | Self::ThreadGroup { .. }
            | Self::Parameter { .. } => None,
        }
    }
}

impl LockEvent<'_> {
    pub fn time(&self) -> Option<Time> {
        match *self {
            Self::Announce { time, .. }
            | Self::Terminate { time }
            | Self::Wait { time, .. }
            | Self::Obtain { time, .. }
            | Self::Release { time, .. } => Some(time),
            Self::Name { .. } | Self::Mark { .. } => None,
        }
    }
}

impl GpuEvent<'_> {
    /// The time on the CPU.
    pub fn time(&self) -> Option<Time> {
        match *self {
            Self::Context { time, .. }
            | Self::ZoneBegin { time, .. }
            | Self::ZoneEnd { time, .. }
            | Self::Calibration { time, .. }
            | Self::Sync { time, .. } => Some(time),
            Self::Name { .. }
            | Self::Time { .. }
            | Self::AnnotationName { .. }
            | Self::Annotation { .. } => None,
        }
    }
}
