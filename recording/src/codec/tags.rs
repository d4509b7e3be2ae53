//! The tag of each variant and the order of each type's fields, which are part of the file format.

use super::{Decoder, Encoder, Field, Rewriter, structs};
use crate::{
    Crash, CrashMessage, Definition, Diagnosis, Ending, Event, Frame, FrameMark, FrameVariables,
    GpuEvent, JitRuntime, Killer, Location, LockEvent, Loss, MemoryEvent, MessageKind, Module,
    ModuleKind, MutexWait, NoStack, NoValue, ProcessId, SampleKind, SealedAddress, Severity,
    Source, SourceFrame, Stack, StackEnd, Symbol, TaskState, Thread, ThreadKind, ThreadStack,
    Usage, Variable,
};

/// A field named `time` goes in the time column.
macro_rules! field {
    (put $out:ident, time, $value:ident) => {
        $out.time(*$value)
    };
    (put $out:ident, $name:ident, $value:ident) => {
        $value.put($out)
    };
    (take $input:ident, time) => {
        $input.time()?
    };
    (take $input:ident, $name:ident) => {
        $input.take()?
    };
    (rewrite $rewriter:ident, time, $value:ident) => {
        *$value = $rewriter.time(*$value)
    };
    (rewrite $rewriter:ident, $name:ident, $value:ident) => {
        $value.rewrite($rewriter)
    };
}

/// Encodes an enum as a tag byte and then the variant's fields. Tags and order are part of the file
/// format. A variant after `|` stands for every unknown tag, so later variants must have no fields.
macro_rules! enums {
    ($trait:ident<$life:lifetime>; $($type:ty $(| $fallback:ident)? { $($tag:literal $variant:ident $({ $($field:ident),* })?),* $(,)? })*) => {$(
        impl<$life> $trait<$life> for $type {
            #[inline(always)]
            fn put(&self, out: &mut Encoder) {
                match self {$(
                    Self::$variant $({ $($field),* })? => {
                        out.columns.fields.push($tag);
                        $($(field!(put out, $field, $field);)*)?
                    }
                )*}
            }
            #[inline(always)]
            fn take(input: &mut Decoder<$life>) -> Option<Self> {
                Some(match input.tag()? {
                    $($tag => Self::$variant $({ $($field: field!(take input, $field)),* })?,)*
                    _ => return None $(.or(Some(Self::$fallback)))?,
                })
            }
            fn rewrite(&mut self, _rewriter: &mut dyn Rewriter) {
                match self {$(
                    Self::$variant $({ $($field),* })? => {
                        $($(field!(rewrite _rewriter, $field, $field);)*)?
                    }
                )*}
            }
        }
    )*};
}

/// The encoding of an event with all its fields. [`crate::event_codec`] decides when it is used.
pub(crate) trait LongForm<'a>: Sized {
    fn put(&self, out: &mut Encoder);
    fn take(input: &mut Decoder<'a>) -> Option<Self>;
    fn rewrite(&mut self, rewriter: &mut dyn Rewriter);
}

enums! { LongForm<'a>;
    Event<'a> {
        1 SamplingPeriod { time, period_ns },
        2 Switch { time, cpu, from, to, state },
        3 Wakeup { time, cpu, thread, waker },
        4 WaitStack { time, thread, stack, weight },
        5 ThreadStart { time, thread, state },
        6 ProcessExit { time, process, status },
        7 ZoneBegin { time, thread, location, stack },
        8 ZoneEnd { time, thread },
        9 ZoneText { thread, text },
        10 ZoneName { thread, name },
        11 ZoneValue { thread, value },
        12 ZoneColor { thread, color },
        13 Frame { time, set, mark },
        14 FrameImage { offset, width, height, flip, pixels },
        15 Message { time, thread, text, color, severity, stack },
        16 AppInfo { time, text },
        17 Plot { time, plot, value },
        18 PlotConfig { plot, format, step, fill, color },
        19 Lock { lock, event },
        20 Memory { time, thread, pool, event, stack },
        21 FiberEnter { time, thread, fiber, group },
        22 FiberLeave { time, thread },
        23 SectionSetup { category, name },
        24 SectionEnter { time, section, category, text },
        25 SectionLeave { time, section },
        26 ThreadGroup { thread, group },
        27 Parameter { index, name, kind, value },
        28 Gpu { context, event },
        29 Loss { time, cause, count },
        30 Fault { time, rule, location, count },
        31 Note { time, text },
        32 Crash { time, crash },
        33 Migration { time, thread, from_cpu, to_cpu },
        34 FoundRunning { time, cpu, thread, since },
        35 SwitchGap { time, cpu },
        36 Sample { time, thread, stack, kind, weight, cpu },
        // Outside an envelope, 0 and the tags from 37 on are taken. A new event goes inside one.
        37 ZoneCut { thread },
        38 Untimed { time, location },
        39 FrameCut { time },
        40 Release { time, block, bytes },
        41 Usage { time, process, usage },
    }
}

enums! { Field<'a>;
    LockEvent<'a> {
        0 Announce { time, location, shared },
        1 Terminate { time },
        2 Name { name },
        3 Wait { time, thread, shared },
        4 Obtain { time, thread, shared },
        5 Release { time, thread, shared },
        6 Mark { thread, location },
    }
    GpuEvent<'a> {
        0 Context { time, gpu_time, tick_ns, thread, api, calibrated },
        1 Name { name },
        2 ZoneBegin { time, thread, query, location, stack },
        3 ZoneEnd { time, thread, query },
        4 Time { query, gpu_time },
        5 Calibration { time, gpu_time, cpu_delta_ns },
        6 Sync { time, gpu_time },
        7 AnnotationName { note, name },
        8 Annotation { thread, query, note, value },
    }
    SampleKind { 0 CpuTime, 1 PageFault { block, size }, 2 Allocation { block, size }, 3 PerfEvent { name } }
    MemoryEvent { 0 Alloc { address, size }, 1 Free { address }, 2 Discard }
    TaskState {
        0 Ready, 1 Sleeping, 2 Uninterruptible, 3 Idle, 4 Stopped, 5 Traced, 6 Parked, 7 Dead,
    }
    FrameMark { 0 Boundary, 1 Start, 2 End }
    Severity { 0 Trace, 1 Debug, 2 Info, 3 Warning, 4 Error, 5 Fatal }
    Loss | Other {
        0 Samples, 1 Switches, 2 WaitStacks, 3 Lifecycle, 4 Mappings,
        5 ClientSystemEvents, 6 ClientEvents, 7 History, 8 Damage, 9 Listings,
        10 UnreportedSwitches, 11 UnknownEvents, 12 PartlyUnknownEvents, 13 ProbeHits,
        14 MemoryEvents, 15 PerfEvents,
        255 Other,
    }
    ThreadKind { 0 Profiled, 1 Foreign, 2 Fiber }
    ModuleKind { 0 Elf, 1 Anonymous, 2 Kernel, 3 Script, 4 Generated { pid, own_pid, runtime, base } }
    JitRuntime | Unknown { 0 Unknown, 1 Interpreter, 2 Node, 3 DotNet, 4 Jvm, 5 Wasmtime }
    StackEnd {
        0 Complete, 1 NoUserContext, 2 Client, 3 Truncated, 4 UnreadableStack,
        5 UnmappedCode, 6 NoUnwindRule, 7 BadUnwindRule, 8 CompleteByFramePointers, 9 Unknown,
    }
    Diagnosis { 0 NullPointer, 1 NullCall, 2 StackOverflow }
    Killer { 0 Process { pid, uid, name }, 1 OutOfMemory, 2 Kernel }
    NoStack { 0 Exited, 1 BufferFull, 2 Stuck, 3 Moving }
    MessageKind { 0 Abort, 1 Exception, 2 Panic, 3 Seccomp }
    NoValue { 0 OptimizedOut, 1 Unavailable, 2 NotScalar }
}

structs! {
    Thread { process, tid, name, kind }
    Module { path, build_id, kind }
    SealedAddress { tag, masked }
    Frame { module, offset }
    Definition { file, line, number }
    SourceFrame { function, file, line }
    Stack { end, frames }
    Location { name, function, file, line, color }
    Crash {
        time, process, signal, code, address, diagnosis, killer, ending, registers, threads, modules;
        details
    }
    CrashMessage { kind, text }
    FrameVariables { frame, functions }
    Variable { name, is_argument, value }
    ThreadStack { thread, crashed, state, stack, waits_for }
    MutexWait { mutex, owner }
    Usage { interval_ns, cpu_ns, faults, read_bytes, written_bytes, resident_bytes, peak_bytes, is_last }
}

/// A symbol's definitions come last in its entry, inside an envelope.
impl Field<'_> for Symbol {
    fn put(&self, out: &mut Encoder) {
        (self.function_start, self.function_size).put(out);
        self.frames.put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        Some(Self {
            function_start: input.take()?,
            function_size: input.take()?,
            frames: input.take()?,
            definitions: Vec::new(),
        })
    }
}

/// Every source from tag 3 on has one field, an optional process, so any reader can read its lane.
impl Field<'_> for Source {
    fn put(&self, out: &mut Encoder) {
        match *self {
            Self::Kernel => 0u8.put(out),
            Self::Client { process, protocol } => (1u8, (process, protocol)).put(out),
            Self::Daemon => 2u8.put(out),
            Self::Probes { process } => (3u8, Some(process)).put(out),
            Self::Resources => (4u8, None::<ProcessId>).put(out),
            Self::Other { process } => (127u8, process).put(out),
        }
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        Some(match input.take::<u8>()? {
            0 => Self::Kernel,
            1 => Self::Client {
                process: input.take()?,
                protocol: input.take()?,
            },
            2 => Self::Daemon,
            tag => match (tag, input.take()?) {
                (3, Some(process)) => Self::Probes { process },
                (4, None) => Self::Resources,
                (_, process) => Self::Other { process },
            },
        })
    }
}

impl Field<'_> for Ending {
    fn put(&self, out: &mut Encoder) {
        match *self {
            Self::Signal(signal) => (0u8, signal).put(out),
            Self::Exit(code) => (1u8, code).put(out),
            Self::Hung => 2u8.put(out),
        }
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        match input.take::<u8>()? {
            0 => input.take().map(Self::Signal),
            1 => input.take().map(Self::Exit),
            2 => Some(Self::Hung),
            _ => None,
        }
    }
}
