//! Encodes values as bytes. Times go in a column of their own, because they are noise and the other
//! fields repeat.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::key::Key;
use crate::{
    Crash, CrashId, CrashMessage, Definition, Diagnosis, Ending, Event, Frame, FrameId, FrameMark,
    FrameVariables, GpuEvent, JitRuntime, Killer, LaneId, ListingId, Location, LocationId,
    LockEvent, Loss, MemoryEvent, MessageKind, Module, ModuleId, ModuleKind, MutexWait, NameId,
    NoStack, NoValue, ProcessId, SampleKind, SealedAddress, Severity, Source, SourceFileId,
    SourceFrame, Stack, StackEnd, StackId, Symbol, TaskState, Thread, ThreadId, ThreadKind,
    ThreadStack, Time, Usage, Variable,
};

/// Encoded values, in two columns that are compressed apart.
#[derive(Clone, Debug, Default)]
pub(crate) struct Columns {
    pub fields: Vec<u8>,
    pub times: Vec<u8>,
}

impl Columns {
    pub fn len(&self) -> usize {
        self.fields.len() + self.times.len()
    }

    /// Makes empty columns with room for about as much as `other` holds.
    pub fn with_room_for(other: &Self) -> Self {
        let room = |bytes: &[u8]| Vec::with_capacity(bytes.len() + bytes.len() / 8);
        Self {
            fields: room(&other.fields),
            times: room(&other.times),
        }
    }

    pub fn first_time(&self) -> Option<Time> {
        Decoder::new(self, Position::default()).time()
    }

    /// A copy of the bytes from `position` on.
    pub fn after(&self, position: Position) -> Self {
        Self {
            fields: self.fields.get(position.fields..).unwrap_or(&[]).to_vec(),
            times: self.times.get(position.times..).unwrap_or(&[]).to_vec(),
        }
    }
}

/// Where decoding of some [`Columns`] resumes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub fields: usize,
    pub times: usize,
    pub previous_time: Time,
    pub zone_thread: Option<ThreadId>,
}

const RECENT_KEYS: usize = 256;

/// An encoder appends values to columns, and notes the ids that they refer to.
pub(crate) struct Encoder {
    pub columns: Columns,
    /// The ids that were written, with most repeats left out.
    pub keys: Vec<Key>,
    /// The thread of the last begin or end of a zone, which the short forms refer to.
    pub zone_thread: Option<ThreadId>,
    previous_time: Time,
    recent_keys: [u64; RECENT_KEYS],
}

impl Default for Encoder {
    fn default() -> Self {
        Self {
            columns: Columns::default(),
            keys: Vec::new(),
            zone_thread: None,
            previous_time: 0,
            recent_keys: [u64::MAX; RECENT_KEYS],
        }
    }
}

impl Encoder {
    #[inline(always)]
    pub fn time(&mut self, time: Time) {
        let delta = time.wrapping_sub(self.previous_time) as i64;
        self.previous_time = time;
        let (times, value) = (&mut self.columns.times, zigzag(delta));
        if value >= 1 << 14 {
            return put_varint(times, value);
        }
        // Whether noise takes one byte or two is more than a processor can predict.
        let (high, is_long) = ((value >> 7) as u8, value >= 0x80);
        times.extend_from_slice(&[value as u8 | u8::from(is_long) << 7, high]);
        times.truncate(times.len() - usize::from(!is_long));
    }

    #[inline(always)]
    fn key(&mut self, key: Key) {
        put_varint(&mut self.columns.fields, key.id.into());
        self.note_key(key);
    }

    #[inline(always)]
    pub fn note_key(&mut self, key: Key) {
        let bits = (key.kind as u64) << 32 | u64::from(key.id);
        let slot = (key.id as usize + key.kind as usize * 37) % RECENT_KEYS;
        if self.recent_keys[slot] != bits {
            self.recent_keys[slot] = bits;
            self.keys.push(key);
        }
    }
}

/// A decoder reads values from columns. It is cheap to copy, so a copy is a place to return to.
#[derive(Clone, Copy)]
pub(crate) struct Decoder<'a> {
    fields: &'a [u8],
    times: &'a [u8],
    previous_time: Time,
    pub zone_thread: Option<ThreadId>,
}

impl<'a> Decoder<'a> {
    pub fn new(columns: &'a Columns, position: Position) -> Self {
        Self {
            fields: columns.fields.get(position.fields..).unwrap_or(&[]),
            times: columns.times.get(position.times..).unwrap_or(&[]),
            previous_time: position.previous_time,
            zone_thread: position.zone_thread,
        }
    }

    /// Makes a decoder for values that have no time column.
    pub fn of(fields: &'a [u8]) -> Self {
        Self {
            fields,
            times: &[],
            previous_time: 0,
            zone_thread: None,
        }
    }

    pub fn position_in(&self, columns: &Columns) -> Position {
        Position {
            fields: columns.fields.len() - self.fields.len(),
            times: columns.times.len() - self.times.len(),
            previous_time: self.previous_time,
            zone_thread: self.zone_thread,
        }
    }

    pub fn rest(&self) -> &'a [u8] {
        self.fields
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty() && self.times.is_empty()
    }

    /// Moves past the next `time_count` times, and returns a decoder of those and of `fields`.
    pub fn split_off(&mut self, fields: &'a [u8], time_count: u32) -> Option<Self> {
        let mut part = Self { fields, ..*self };
        for _ in 0..time_count {
            self.time()?;
        }
        part.times = &part.times[..part.times.len() - self.times.len()];
        Some(part)
    }

    #[inline(always)]
    pub fn take<T: Field<'a>>(&mut self) -> Option<T> {
        T::take(self)
    }

    #[inline(always)]
    pub fn tag(&mut self) -> Option<u8> {
        self.fields.split_off_first().copied()
    }

    #[inline(always)]
    pub fn time(&mut self) -> Option<Time> {
        let delta = unzigzag(match *self.times {
            [low, high, ..] if low & high < 0x80 => {
                let is_long = low >> 7;
                self.times = &self.times[1 + usize::from(is_long)..];
                u64::from(low & 0x7f) | u64::from(high * is_long) << 7
            }
            _ => take_varint(&mut self.times)?,
        });
        self.previous_time = self.previous_time.wrapping_add_signed(delta);
        Some(self.previous_time)
    }
}

#[inline(always)]
fn put_varint(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

#[inline(always)]
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    if let [byte @ ..0x80, rest @ ..] = *bytes {
        *bytes = rest;
        return Some((*byte).into());
    }
    let (mut value, mut shift) = (0, 0);
    while shift < 64 {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
        shift += 7;
    }
    None
}

fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}

/// A field is a value that can be encoded. Every value takes at least one byte, so a count in
/// hostile input cannot outrun the input.
pub(crate) trait Field<'a>: Sized {
    fn put(&self, out: &mut Encoder);
    fn take(input: &mut Decoder<'a>) -> Option<Self>;

    /// Replaces the ids and the times that it holds.
    fn rewrite(&mut self, _rewriter: &mut dyn Rewriter) {}

    fn to_bytes(&self) -> Vec<u8> {
        let mut out = Encoder::default();
        self.put(&mut out);
        out.columns.fields
    }
}

/// Moves values from one recording to another.
pub(crate) trait Rewriter {
    fn id(&mut self, key: Key) -> u32;
    fn time(&self, time: Time) -> Time;
}

macro_rules! integers {
    ($to_wire:expr, $from_wire:expr; $($type:ty),*) => {$(
        impl Field<'_> for $type {
            #[inline(always)]
            fn put(&self, out: &mut Encoder) {
                put_varint(&mut out.columns.fields, $to_wire((*self).into()));
            }
            #[inline(always)]
            fn take(input: &mut Decoder) -> Option<Self> {
                $from_wire(take_varint(&mut input.fields)?).try_into().ok()
            }
        }
    )*};
}

integers!(std::convert::identity::<u64>, std::convert::identity; u8, u16, u32, u64);
integers!(zigzag, unzigzag; i32, i64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Field<'_> for $type {
            fn put(&self, out: &mut Encoder) {
                out.columns.fields.extend(self.to_le_bytes());
            }
            fn take(input: &mut Decoder) -> Option<Self> {
                let bytes = input.fields.split_off(..size_of::<Self>())?;
                Some(Self::from_le_bytes(bytes.try_into().ok()?))
            }
        }
    )*};
}

floats!(f32, f64);

macro_rules! keys {
    ($($type:ident),*) => {$(
        impl Field<'_> for $type {
            #[inline(always)]
            fn put(&self, out: &mut Encoder) {
                out.key((*self).into());
            }
            #[inline(always)]
            fn take(input: &mut Decoder) -> Option<Self> {
                input.take().map(Self)
            }
            fn rewrite(&mut self, rewriter: &mut dyn Rewriter) {
                self.0 = rewriter.id((*self).into());
            }
        }
    )*};
}

keys!(
    ProcessId,
    ThreadId,
    ModuleId,
    FrameId,
    StackId,
    LocationId,
    NameId,
    CrashId,
    ListingId,
    SourceFileId
);

impl Field<'_> for LaneId {
    fn put(&self, out: &mut Encoder) {
        self.0.put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take().map(Self)
    }
}

impl Field<'_> for bool {
    #[inline(always)]
    fn put(&self, out: &mut Encoder) {
        out.columns.fields.push(u8::from(*self));
    }
    #[inline(always)]
    fn take(input: &mut Decoder) -> Option<Self> {
        Some(*input.fields.split_off_first()? != 0)
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    #[inline(always)]
    fn put(&self, out: &mut Encoder) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }
    #[inline(always)]
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        match input.take()? {
            true => input.take().map(Some),
            false => Some(None),
        }
    }
    fn rewrite(&mut self, rewriter: &mut dyn Rewriter) {
        self.iter_mut().for_each(|it| it.rewrite(rewriter));
    }
}

impl<'a> Field<'a> for &'a [u8] {
    fn put(&self, out: &mut Encoder) {
        (self.len() as u64).put(out);
        out.columns.fields.extend_from_slice(self);
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        let len = input.take::<u32>()?;
        input.fields.split_off(..len as usize)
    }
}

impl<'a> Field<'a> for &'a str {
    fn put(&self, out: &mut Encoder) {
        self.as_bytes().put(out);
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        str::from_utf8(input.take()?).ok()
    }
}

impl Field<'_> for Arc<str> {
    fn put(&self, out: &mut Encoder) {
        self.as_bytes().put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take::<&str>().map(Arc::from)
    }
}

impl Field<'_> for String {
    fn put(&self, out: &mut Encoder) {
        self.as_bytes().put(out);
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        input.take::<&str>().map(Self::from)
    }
}

impl<'a, A: Field<'a>, B: Field<'a>> Field<'a> for (A, B) {
    fn put(&self, out: &mut Encoder) {
        self.0.put(out);
        self.1.put(out);
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        Some((input.take()?, input.take()?))
    }
}

impl<'a, T: Field<'a>, E: Field<'a>> Field<'a> for Result<T, E> {
    fn put(&self, out: &mut Encoder) {
        self.is_ok().put(out);
        match self {
            Ok(value) => value.put(out),
            Err(error) => error.put(out),
        }
    }
    fn take(input: &mut Decoder<'a>) -> Option<Self> {
        match input.take()? {
            true => input.take().map(Ok),
            false => input.take().map(Err),
        }
    }
}

/// Bounds what a file can make a reader allocate for one list. A longer list counts as damage, so
/// writers cut stacks, and the threads and modules of a crash, to this length.
pub(crate) const MAX_LIST_LEN: usize = 1 << 16;

macro_rules! lists {
    ($($type:ty),*) => {$(
        impl<'a, T: Field<'a>> Field<'a> for $type {
            fn put(&self, out: &mut Encoder) {
                (self.len() as u64).put(out);
                self.iter().for_each(|item| item.put(out));
            }
            fn take(input: &mut Decoder<'a>) -> Option<Self> {
                let len = input.take::<u32>().filter(|&len| len as usize <= MAX_LIST_LEN)?;
                (0..len).map(|_| input.take()).collect()
            }
        }
    )*};
}

lists!(Vec<T>, Arc<[T]>);

impl Field<'_> for BTreeMap<Loss, u64> {
    fn put(&self, out: &mut Encoder) {
        (self.len() as u64).put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }
    fn take(input: &mut Decoder) -> Option<Self> {
        let mut losses = Self::new();
        for _ in 0..input.take::<u16>()? {
            // All unknown causes share one key, so their counts add up.
            let total = losses.entry(input.take()?).or_default();
            *total = total.saturating_add(input.take()?);
        }
        Some(losses)
    }
}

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

/// Encodes a struct as its fields in order. A field after `;` is left out, and read as its default.
macro_rules! structs {
    ($($type:ident { $($field:ident),* $(; $later:ident)? })*) => {$(
        impl $crate::codec::Field<'_> for $type {
            fn put(&self, out: &mut $crate::codec::Encoder) {
                $(self.$field.put(out);)*
            }
            fn take(input: &mut $crate::codec::Decoder) -> Option<Self> {
                Some(Self { $($field: input.take()?,)* $($later: Default::default())? })
            }
        }
    )*};
}
pub(crate) use structs;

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
