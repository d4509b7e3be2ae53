//! What all rules share: the clock, the current thread, and payloads that wait for their event.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_protocol::{Item, KeyedString, ScriptFrames, Version};

use super::dictionary::Dictionary;
use super::model::{Frame, LocationIndex, Model, Stack, Text, Thread};
use super::payloads::{Slots, text};
use super::rejection::Checked;

/// Times and sizes are kept in 48 signed bits.
pub const INT48_LIMIT: i64 = 1 << 47;
/// Thread indices have 16 bits, and the first is reserved.
pub const MAX_THREADS: usize = u16::MAX as usize;

/// The state that the rules for all kinds of event share.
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
