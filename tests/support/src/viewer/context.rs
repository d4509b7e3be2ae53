//! What all rules share: the clock, the current thread, and payloads that wait for their event.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_protocol::{Item, KeyedString, ScriptFrames, Version};

use super::dictionary::{Dictionary, LocationIndex};
use super::model::{Frame, Model, Stack, Text, Thread};
use super::{Checked, Rejection};

/// Times and sizes are kept in 48 signed bits.
pub const INT48_LIMIT: i64 = 1 << 47;
/// Thread indices have 16 bits, and the first is reserved.
pub const MAX_THREADS: usize = u16::MAX as usize;

pub struct Context {
    pub model: Model,
    pub names: Dictionary,
    pub slots: Slots,
    pub protocol: u32,
    pub keep_events: bool,
    /// The fiber that each thread is running.
    pub fibers: HashMap<u64, u64>,
    thread: u32,
    parked_stacks: HashMap<u64, Stack>,
}

impl Context {
    pub fn new(model: Model, version: Version, credits: usize, keep_events: bool) -> Self {
        Self {
            names: Dictionary::new(&model.welcome, version, credits),
            model,
            slots: Slots::new(),
            protocol: version.number(),
            keep_events,
            fibers: HashMap::default(),
            thread: 0,
            parked_stacks: HashMap::default(),
        }
    }

    /// Nanoseconds, for the few times that the viewer keeps whole and that may precede the start.
    pub fn any_time(&self, ticks: i64) -> i64 {
        let welcome = &self.model.welcome;
        (ticks.wrapping_sub(welcome.init_begin) as f64 * welcome.timer_mul) as i64
    }

    /// Nanoseconds on the timeline.
    pub fn time(&self, ticks: i64) -> Checked<i64> {
        let time = self.any_time(ticks);
        require!(
            (0..INT48_LIMIT).contains(&time),
            "the time {time} ns is off the timeline"
        );
        Ok(time)
    }

    /// Gives the thread a track, if it has none.
    pub fn notice(&mut self, thread: u32) -> Checked<u64> {
        let id = thread.into();
        if !self.model.threads.contains_key(&id) {
            let name = self.names.text(KeyedString::ThreadName, id);
            self.add_track(id, name)?;
        }
        Ok(id)
    }

    pub fn add_track(&mut self, id: u64, name: Text) -> Checked {
        require!(self.model.threads.len() < MAX_THREADS, "too many threads");
        let thread = Thread {
            id,
            name,
            ..Thread::default()
        };
        self.model.threads.insert(id, thread);
        Ok(())
    }

    /// The thread, or the fiber that it is running.
    pub fn track_of(&mut self, thread: u32) -> Checked<u64> {
        let id = self.notice(thread)?;
        Ok(*self.fibers.get(&id).unwrap_or(&id))
    }

    pub fn current_track(&mut self) -> Checked<u64> {
        self.track_of(self.thread)
    }

    pub fn track(&mut self, id: u64) -> &mut Thread {
        self.model.threads.get_mut(&id).expect("it was noticed")
    }

    pub fn parked_stack(&mut self) -> Checked<Option<Stack>> {
        let track = self.current_track()?;
        Ok(self.parked_stacks.remove(&track))
    }

    /// The stack of an event that says it has one.
    pub fn event_stack(&mut self, wanted: bool, serial: bool) -> Checked<Option<Stack>> {
        Ok(match (wanted, serial) {
            (false, _) => None,
            (true, true) => Some(self.slots.serial_stack.take()?),
            (true, false) => Some(self.parked_stack()?.ok_or("no stack is parked")?),
        })
    }

    /// The location with this id, or else the one in the payload.
    pub fn location(&mut self, id: Option<u64>) -> Checked<LocationIndex> {
        match id {
            Some(id) => self.names.static_location(id, &mut self.model),
            None => self.slots.location.take(),
        }
    }

    pub fn payload(&mut self, item: Item) -> Checked {
        let slots = &mut self.slots;
        match item {
            Item::ThreadContext { thread } => self.thread = thread,
            Item::SingleString(bytes) => slots.single.fill(text(bytes))?,
            Item::SecondString(bytes) => slots.second.fill(text(bytes))?,
            Item::SourceLocationPayload {
                color,
                line,
                function,
                file,
                name,
            } => {
                let strings = [name, function, file].map(text);
                let index = (self.names).dynamic_location(strings, line, color, &mut self.model)?;
                slots.location.fill(index)?;
            }
            Item::CallstackPayload(addresses) => slots.stack.fill(self.names.stack(addresses)?)?,
            Item::CallstackAllocPayload(frames) => {
                let stack = script_stack(frames, slots.stack.value.take())?;
                slots.stack.fill(stack)?;
            }
            Item::MemNamePayload { name } => slots.pool.fill(name)?,
            Item::FrameImageData(data) => slots.image.fill(data.into())?,
            Item::CallstackSerial => slots.serial_stack.fill(slots.stack.take()?)?,
            Item::Callstack | Item::CallstackAlloc => {
                let stack = slots.stack.take()?;
                let track = self.current_track()?;
                let unused = self.parked_stacks.insert(track, stack);
                require!(unused.is_none(), "a parked stack was never used");
            }
            _ => unreachable!("not a payload"),
        }
        Ok(())
    }
}

fn script_stack(frames: ScriptFrames, native: Option<Stack>) -> Checked<Stack> {
    let resolved = frames.iter().map(|frame| {
        let frame = Frame {
            function: text(frame.function),
            file: text(frame.file),
            line: frame.line,
            ..Frame::default()
        };
        Arc::new(vec![frame].into())
    });
    let mut addresses: Vec<_> = resolved.collect();
    require!(
        addresses.len() <= ScriptFrames::MAX,
        "too many script frames"
    );
    addresses.extend(native.iter().flat_map(|stack| stack.0.iter().cloned()));
    require!(!addresses.is_empty(), "a stack is empty");
    Ok(Stack(addresses.into()))
}

/// The viewer keeps C strings, so it shows nothing past a NUL.
pub fn text(bytes: &[u8]) -> String {
    let shown = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(shown).into_owned()
}

pub struct Slots {
    pub single: Slot<String>,
    pub second: Slot<String>,
    pub location: Slot<LocationIndex>,
    pub stack: Slot<Stack>,
    pub serial_stack: Slot<Stack>,
    pub pool: Slot<u64>,
    pub image: Slot<Vec<u8>>,
}

impl Slots {
    fn new() -> Self {
        Self {
            single: Slot::new("string"),
            second: Slot::new("second string"),
            location: Slot::new("source location"),
            stack: Slot::new("stack"),
            serial_stack: Slot::new("serial stack"),
            pool: Slot::new("pool name"),
            image: Slot::new("image"),
        }
    }

    pub fn waiting_for(&self) -> Option<String> {
        let full = [
            self.single.held(),
            self.second.held(),
            self.location.held(),
            self.stack.held(),
            self.image.held(),
        ];
        let name = full.into_iter().flatten().next()?;
        Some(format!("the event that takes a {name}"))
    }
}

/// Holds one payload until its event takes it.
pub struct Slot<T> {
    name: &'static str,
    value: Option<T>,
}

impl<T> Slot<T> {
    fn new(name: &'static str) -> Self {
        Self { name, value: None }
    }

    pub fn held(&self) -> Option<&'static str> {
        self.value.as_ref().map(|_| self.name)
    }

    pub fn take(&mut self) -> Checked<T> {
        let missing = || Rejection(format!("no {} precedes the event", self.name));
        self.value.take().ok_or_else(missing)
    }

    fn fill(&mut self, value: T) -> Checked {
        let unused = self.value.replace(value);
        require!(unused.is_none(), "a {} was never used", self.name);
        Ok(())
    }
}
