//! Turns a client's items into the recording's events, for the validator.

mod items;

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_program::Target;
use tracyd_protocol::{KeyedString, ZoneRun};
use tracyd_recording::{
    CompactZoneEvent, Event, Lane, LocationId, Loss, MemoryEvent, NameId, Severity, SourceFrame,
    StackId, ThreadId, Time,
};

use super::names::ClientNames;
use super::payloads::{DynamicLocation, DynamicLocations, RawStack, RawStacks, Slot};
use super::threads::ClientThreadTable;
use crate::validate::{Actor, Rule, Validator};
use tracyd_sys::ticks::Clock;

/// This bounds the threads that are between a payload and its event. A further thread's payload is
/// dropped, and its event counts as a fault.
const MAX_INTERRUPTED_THREADS: usize = 1024;

/// A process's start is known only to a clock tick. Times further before it are a fault.
const START_SLACK_NS: Time = 1_000_000_000;

/// The thread that the client's items are about, and what it has sent ahead of its next event.
#[derive(Default)]
struct TranslationContext {
    tid: u32,
    /// It is looked up at the first event that has a time.
    thread: Option<ThreadId>,
    zone: u32,
    stack: Option<RawStack>,
}

/// The state that turns one client's items into events.
pub struct Translator {
    pub validator: Validator,
    pub names: ClientNames,
    pub threads: ClientThreadTable,
    pub clock: Clock,
    /// The times that an event can have.
    pub span: RangeInclusive<Time>,
    /// The time of the last event that had one.
    pub time: Time,
    target: Arc<dyn Target>,
    context: TranslationContext,
    interrupted: HashMap<u32, TranslationContext>,
    string: Slot<String>,
    location: Slot<DynamicLocation>,
    addresses: Slot<Vec<u64>>,
    script: Slot<Vec<SourceFrame>>,
    serial_stack: Slot<RawStack>,
    pool: Slot<u64>,
    image: Slot<Vec<u8>>,
    dynamic_locations: DynamicLocations,
    stacks: RawStacks,
    system_events: u64,
}

impl Translator {
    pub fn new(
        validator: Validator,
        names: ClientNames,
        clock: Clock,
        target: Arc<dyn Target>,
    ) -> Self {
        let recording = validator.out.lane.recording();
        Self {
            threads: ClientThreadTable::new(target.clone(), recording.clone()),
            span: recording.info().origin..=validator.out.now,
            time: 0,
            validator,
            names,
            clock,
            target,
            context: TranslationContext::default(),
            interrupted: HashMap::default(),
            string: Slot::new("string"),
            location: Slot::new("source location"),
            addresses: Slot::new("call stack"),
            script: Slot::new("script call stack"),
            serial_stack: Slot::new("call stack"),
            pool: Slot::new("pool name"),
            image: Slot::new("image data"),
            dynamic_locations: DynamicLocations::default(),
            stacks: RawStacks::default(),
            system_events: 0,
        }
    }

    pub fn flush(&mut self, now: Time) {
        self.names.report_faults(&mut self.validator.out);
        self.threads.report_faults(&mut self.validator.out);
        self.dynamic_locations.clear();
        self.context.thread = None;
        self.validator.flush(now);
    }

    /// Counts the client's own samples and switches since the last call.
    pub fn report_system_events(&mut self, time: Time) {
        let (cause, count) = (Loss::ClientSystemEvents, mem::take(&mut self.system_events));
        if count > 0 {
            self.push(Event::Loss { time, cause, count });
        }
    }

    /// Translates the zone begins and ends in `run`, until one needs more than its time and a known
    /// location. Returns the rest.
    #[inline(never)]
    pub fn zones<'a>(&mut self, run: ZoneRun<'a>) -> ZoneRun<'a> {
        let (Some(thread), 0) = (self.context.thread, self.context.zone) else {
            return run;
        };
        let (first, last) = (*self.span.start(), *self.span.end());
        let read = |(run, _): (ZoneRun<'a>, Time)| {
            let (edge, rest) = run.split_first()?;
            let location = match edge.location {
                Some(address) => Some(self.names.known_location(address)?),
                None => None,
            };
            let time = self.clock.convert(edge.time);
            let is_in_span = (first..=last).contains(&time);
            is_in_span.then_some((CompactZoneEvent { time, location }, edge.id, (rest, time)))
        };
        let (rest, time) = self
            .validator
            .zones()
            .push_valid(thread, (run, self.time), read);
        self.time = time;
        rest
    }

    fn zone_begin(&mut self, ticks: i64, location: LocationId, has_stack: bool) {
        let time = self.time(ticks);
        let actor = self.actor(time);
        let stack = match has_stack {
            true => self.thread_stack("zone", time),
            false => None,
        };
        self.validator.zones().begin(time, actor, location, stack);
    }

    fn zone_end(&mut self, ticks: i64) {
        let time = self.time(ticks);
        let actor = self.actor(time);
        self.validator.zones().end(time, actor);
    }

    #[inline(always)]
    fn static_location(&mut self, address: u64) -> Option<LocationId> {
        self.names.location(address, &mut self.validator.out.lane)
    }

    fn lane(&mut self) -> &mut Lane {
        &mut self.validator.out.lane
    }

    fn push(&mut self, event: Event) {
        self.lane().push(&event);
    }

    fn name(&mut self, kind: KeyedString, address: u64) -> Option<NameId> {
        self.names.name(kind, address, &mut self.validator.out.lane)
    }

    #[inline(always)]
    fn time(&mut self, ticks: i64) -> Time {
        self.time = self.clock.convert(ticks);
        if self.time < *self.span.start() || self.time > *self.span.end() {
            self.move_into_span();
        }
        self.time
    }

    #[cold]
    fn move_into_span(&mut self) {
        let (start, out) = (*self.span.start(), &mut self.validator.out);
        if self.time.abs_diff(start) > START_SLACK_NS {
            out.fault(Rule::TimeOutOfRange, None);
        }
        self.time = if self.time < start {
            start
        } else {
            out.now.max(start)
        };
    }

    fn time_and_thread(&mut self, ticks: i64, tid: u32) -> (Time, ThreadId) {
        let time = self.time(ticks);
        (time, self.threads.at(tid, time))
    }

    fn gpu_time_and_thread(&mut self, ticks: i64, tid: u32, context: u8) -> (Time, ThreadId) {
        match self.validator.gpu().bound_thread(context) {
            Some(thread) => (self.time(ticks), thread),
            None => self.time_and_thread(ticks, tid),
        }
    }

    fn switch_context(&mut self, tid: u32) {
        let mut old = mem::take(&mut self.context);
        if (old.zone != 0 || old.stack.is_some())
            && self.interrupted.len() < MAX_INTERRUPTED_THREADS
        {
            old.thread = None;
            self.interrupted.insert(old.tid, old);
        }
        self.context = self.interrupted.remove(&tid).unwrap_or_default();
        self.context.tid = tid;
    }

    #[inline(always)]
    fn thread(&mut self, time: Time) -> ThreadId {
        let TranslationContext { tid, thread, .. } = &mut self.context;
        *thread.get_or_insert_with(|| self.threads.at(*tid, time))
    }

    #[inline(always)]
    fn actor(&mut self, time: Time) -> Actor {
        Actor {
            thread: self.thread(time),
            zone: mem::take(&mut self.context.zone),
        }
    }

    fn untimed_actor(&mut self) -> Option<Actor> {
        let zone = mem::take(&mut self.context.zone);
        let thread = self.threads.latest(self.context.tid)?;
        Some(Actor { thread, zone })
    }

    fn with_string(&mut self, event: &'static str, use_it: impl FnOnce(&mut Validator, &str)) {
        if let Some(text) = self.string.take(event, &mut self.validator.out) {
            use_it(&mut self.validator, text);
        }
    }

    fn zone_string(&mut self, event: &'static str, detail: fn(ThreadId, &str) -> Event) {
        let actor = self.untimed_actor();
        self.with_string(event, |validator, text| {
            validator
                .zones()
                .detail(event, actor, |thread| detail(thread, text));
        });
    }

    fn dynamic_location(&mut self, event: &'static str) -> LocationId {
        let out = &mut self.validator.out;
        let location = self.location.take(event, out);
        (self.dynamic_locations).intern(location.as_deref(), &mut out.lane)
    }

    fn thread_stack(&mut self, event: &'static str, time: Time) -> Option<StackId> {
        let out = &mut self.validator.out;
        let Some(raw) = self.context.stack.take() else {
            let payload = "call stack";
            out.fault(Rule::MissingPayload { event, payload }, None);
            return None;
        };
        self.stacks.intern(&raw, time, &*self.target, &mut out.lane)
    }

    fn serial_stack(&mut self, event: &'static str, time: Time) -> Option<StackId> {
        let out = &mut self.validator.out;
        let raw = self.serial_stack.take(event, out)?;
        self.stacks.intern(raw, time, &*self.target, &mut out.lane)
    }

    fn message(
        &mut self,
        ticks: i64,
        literal: Option<Arc<str>>,
        color: Option<u32>,
        severity: Severity,
        has_stack: bool,
    ) {
        let time = self.time(ticks);
        let thread = self.thread(time);
        let stack = has_stack.then(|| self.thread_stack("message", time));
        let push = |validator: &mut Validator, text: &str| {
            validator.out.lane.push(&Event::Message {
                time,
                thread,
                text,
                color,
                severity,
                stack: stack.flatten(),
            });
        };
        match literal {
            Some(text) => push(&mut self.validator, &text),
            None => self.with_string("message", push),
        }
    }

    fn pool_event(
        &mut self,
        ticks: i64,
        tid: u32,
        is_named: bool,
        event: MemoryEvent,
        has_stack: bool,
    ) -> Option<()> {
        let pool = match self.pool.peek() {
            Some(&address) if is_named => Some(self.name(KeyedString::String, address)?),
            _ => None,
        };
        if !is_named || (self.pool.take("memory event", &mut self.validator.out)).is_some() {
            self.memory(ticks, tid, pool, event, has_stack);
        }
        Some(())
    }

    fn memory(
        &mut self,
        ticks: i64,
        tid: u32,
        pool: Option<NameId>,
        event: MemoryEvent,
        has_stack: bool,
    ) {
        let (time, thread) = self.time_and_thread(ticks, tid);
        let stack = has_stack.then(|| self.serial_stack("memory event", time));
        self.validator
            .memory()
            .event(time, thread, pool, event, stack.flatten());
    }
}
