//! Holds the payloads that a client sends ahead of the events that they belong to.

use std::mem;

use foldhash::HashMap;
use tracyd_program::Target;
use tracyd_protocol::ScriptFrames;
use tracyd_recording::{
    Hold, Lane, Location, LocationId, Module, ModuleId, ModuleKind, SourceFrame, StackEnd, StackId,
    Time,
};

use crate::validate::{Output, Rule};

/// A viewer takes no more frames in one stack. A deeper one keeps its innermost frames, and counts
/// as a fault.
const MAX_STACK_DEPTH: usize = 8191;

/// A place for one payload, until its event takes it.
pub struct Slot<T> {
    what: &'static str,
    value: T,
    is_full: bool,
}

impl<T: Default> Slot<T> {
    pub fn new(what: &'static str) -> Self {
        Self {
            what,
            value: T::default(),
            is_full: false,
        }
    }

    /// Marks the slot as full, and returns the old value to be overwritten in place.
    pub fn fill(&mut self, out: &mut Output) -> &mut T {
        if mem::replace(&mut self.is_full, true) {
            out.fault(Rule::UnusedPayload { payload: self.what }, None);
        }
        &mut self.value
    }

    pub fn peek(&self) -> Option<&T> {
        self.is_full.then_some(&self.value)
    }

    pub fn take(&mut self, event: &'static str, out: &mut Output) -> Option<&mut T> {
        if !self.is_full {
            let payload = self.what;
            out.fault(Rule::MissingPayload { event, payload }, None);
        }
        self.take_if_full()
    }

    pub fn take_if_full(&mut self) -> Option<&mut T> {
        mem::take(&mut self.is_full).then_some(&mut self.value)
    }
}

/// A location that the program made as it ran, in one buffer so that a repeat allocates nothing.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct DynamicLocation {
    color: u32,
    line: u32,
    /// The function, the file and the name, with a NUL between them.
    texts: Vec<u8>,
}

impl DynamicLocation {
    pub fn set(&mut self, color: u32, line: u32, [function, file, name]: [&[u8]; 3]) {
        (self.color, self.line) = (color & 0xff_ffff, line);
        self.texts.clear();
        for part in [function, b"\0", file, b"\0", name] {
            self.texts.extend_from_slice(part);
        }
    }
}

/// A cache of the ids of dynamic locations. Clear it at each flush of the lane, which keeps these
/// ids for no longer.
#[derive(Default)]
pub struct DynamicLocations(HashMap<DynamicLocation, LocationId>);

impl DynamicLocations {
    /// A zone whose location is missing is kept, so that its end still pairs.
    pub fn intern(&mut self, location: Option<&DynamicLocation>, lane: &mut Lane) -> LocationId {
        let Some(location) = location else {
            let mut stand_in = DynamicLocation::default();
            stand_in.set(0, 0, [b"[unknown location]", b"", b""]);
            return self.intern(Some(&stand_in), lane);
        };
        if let Some(&id) = self.0.get(location) {
            return id;
        }
        let mut texts = location.texts.splitn(3, |&byte| byte == 0);
        let mut next = || String::from_utf8_lossy(texts.next().unwrap_or_default()).into();
        let id = lane.intern_transient_location(&Location {
            function: next(),
            file: next(),
            name: next(),
            line: location.line,
            color: location.color,
        });
        self.0.insert(location.clone(), id);
        id
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// A stack as it was sent. It is resolved only with its event, whose time says what was mapped.
#[derive(Default)]
pub struct RawStack {
    pub script: Vec<SourceFrame>,
    pub addresses: Vec<u64>,
}

const TOO_DEEP: Rule = Rule::TooLong { what: "call stack" };

pub fn read_addresses(payload: &[[u8; 8]], slot: &mut Slot<Vec<u64>>, out: &mut Output) {
    const MAX: usize = MAX_STACK_DEPTH - ScriptFrames::MAX;
    if payload.len() > MAX {
        out.fault(TOO_DEEP, None);
    }
    let addresses = slot.fill(out);
    // These are return addresses, which may already belong to the next line or function.
    let calls = (payload.iter()).filter_map(|&bytes| u64::from_le_bytes(bytes).checked_sub(1));
    addresses.clear();
    addresses.extend(calls.take(MAX));
}

pub fn read_script(payload: ScriptFrames, slot: &mut Slot<Vec<SourceFrame>>, out: &mut Output) {
    if payload.iter().nth(ScriptFrames::MAX).is_some() {
        out.fault(TOO_DEEP, None);
    }
    let frames = payload.iter().take(ScriptFrames::MAX);
    let frames = frames.map(|frame| SourceFrame {
        function: String::from_utf8_lossy(frame.function).into(),
        file: String::from_utf8_lossy(frame.file).into(),
        line: frame.line,
    });
    *slot.fill(out) = frames.collect();
}

/// The interner of a client's stacks, which keeps the module of its script frames.
#[derive(Default)]
pub struct RawStacks {
    script_module: Option<(ModuleId, Hold)>,
}

impl RawStacks {
    pub fn intern(
        &mut self,
        raw: &RawStack,
        time: Time,
        target: &dyn Target,
        lane: &mut Lane,
    ) -> Option<StackId> {
        let mut frames = target.frames(&raw.addresses, time);
        if !raw.script.is_empty() {
            let module = self.script_module(lane);
            let script = raw.script.iter().map(|it| lane.script_frame(module, it));
            frames.splice(..0, script);
        }
        (!frames.is_empty()).then(|| lane.intern_stack(&frames, StackEnd::Client))
    }

    fn script_module(&mut self, lane: &Lane) -> ModuleId {
        let add = || {
            let recording = lane.recording();
            let module = recording.add_module(Module {
                path: "[script]".into(),
                build_id: Vec::new(),
                kind: ModuleKind::Script,
            });
            let hold = recording.hold(module);
            recording.release(module);
            (module, hold)
        };
        self.script_module.get_or_insert_with(add).0
    }
}
