//! Pairs the entries and exits of one program's functions by their stack pointers, into zones.
//!
//! Each stack has its own open calls. Those on a thread's own stack are that thread's zones. Those on
//! any other go to a fiber of the recording, which serves another stack once they have all ended.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Event, Lane, LocationId, ProcessId, Thread, ThreadId, ThreadKind, Time};

use super::plan::Subject;

/// These two bound the memory for open calls. A further call is not timed, and its zone says so.
const MAX_DEPTH: usize = 10_000;
const MAX_FIBERS: usize = 10_000;
/// A sample can come between a jump and the probe at its landing, which gives the true end. Calls
/// that a sample shows to be left therefore wait this long for that probe.
const LANDING_TIME: Time = 20_000_000;

/// Names a stack on which calls are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StackKey {
    Thread(ThreadId),
    /// The address of Go's record of it.
    Goroutine(u64),
    /// The highest address that is known to belong to it.
    Fiber(u64),
}

/// Where a thread is.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub thread: ThreadId,
    pub stack: StackKey,
    /// The stack pointer. A goroutine's stack moves, so its pointer counts from the stack's top.
    pub sp: u64,
}

/// A call that has begun.
pub struct Call {
    pub subject: Arc<Subject>,
    pub return_address: u64,
    pub sp: u64,
    pub start: Time,
    /// Whether its entry can be hit again within the same call.
    pub repeats: bool,
}

struct CallStack {
    /// The thread or the fiber that has the zones.
    owner: ThreadId,
    /// The outermost comes first.
    calls: Vec<Call>,
    /// The innermost call was still open at this time.
    last_seen: Time,
    /// A sample has shown that only this many of the calls are still open.
    still_open: Option<usize>,
    /// The time of its last Go panic.
    panicked: Time,
    /// The top of a thread's own stack, if that is known.
    top: Option<u64>,
    /// The thread that is running the fiber.
    runner: Option<ThreadId>,
}

/// The open calls of one program.
pub struct Calls {
    process: ProcessId,
    stacks: HashMap<StackKey, CallStack>,
    /// The lowest known address of each [`StackKey::Fiber`], by its highest.
    fiber_ranges: BTreeMap<u64, u64>,
    /// The stack that each thread runs, where that is not its own.
    running: HashMap<ThreadId, StackKey>,
    /// The stacks that have a `still_open`, and since when.
    unsettled: HashMap<StackKey, Time>,
    fibers: Vec<ThreadId>,
    idle_fibers: BTreeSet<ThreadId>,
}

impl CallStack {
    fn end_innermost(&mut self, lane: &mut Lane, time: Time, is_known: bool) {
        let thread = self.owner;
        if self.calls.pop().is_some() {
            if !is_known {
                lane.push(&Event::ZoneCut { thread });
            }
            lane.push(&Event::ZoneEnd { time, thread });
        }
    }

    /// Ends the innermost calls for as long as they were left unseen, or are no longer probed.
    fn end_left(&mut self, lane: &mut Lane, is_left: impl Fn(&Call) -> bool) {
        let still_open = self.still_open.take().unwrap_or(usize::MAX);
        while let Some(call) = (self.calls.last())
            .filter(|it| self.calls.len() > still_open || is_left(it) || it.subject.is_let_go())
        {
            let has_panicked = self.panicked > call.start && !call.subject.is_let_go();
            self.end_innermost(lane, self.last_seen, has_panicked);
        }
    }
}

impl Calls {
    pub fn new(process: ProcessId) -> Self {
        Self {
            process,
            stacks: HashMap::default(),
            fiber_ranges: BTreeMap::new(),
            running: HashMap::default(),
            unsettled: HashMap::default(),
            fibers: Vec::new(),
            idle_fibers: BTreeSet::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    pub fn has(&self, stack: StackKey) -> bool {
        self.stacks.contains_key(&stack)
    }

    pub fn has_fiber_stacks(&self) -> bool {
        !self.fiber_ranges.is_empty()
    }

    /// Finds the fiber's stack that shares an address with this range of one stack.
    pub fn find_fiber(&self, range: RangeInclusive<u64>) -> Option<StackKey> {
        let (&top, lowest) = self.fiber_ranges.range(range.start()..).next()?;
        (lowest <= range.end()).then_some(StackKey::Fiber(top))
    }

    /// Begins a call, unless it repeats the innermost one. `top` is that of a thread's own stack.
    /// Returns false if there is no room for it.
    pub fn enter(
        &mut self,
        lane: &mut Lane,
        at: Position,
        call: Call,
        location: LocationId,
        top: Option<u64>,
    ) -> bool {
        let time = call.start;
        if let Some(stack) = self.stacks.get_mut(&at.stack) {
            stack.end_left(lane, |open| open.sp < at.sp);
            let is_same = |open: &Call| {
                (open.sp, open.subject.id, open.return_address)
                    == (at.sp, call.subject.id, call.return_address)
            };
            if call.repeats && stack.calls.last().is_some_and(is_same) {
                stack.last_seen = time;
                return true;
            }
            stack.end_left(lane, |open| open.sp <= at.sp);
        } else if !self.add_stack(lane, at.stack, top) {
            return false;
        }
        self.run(lane, time, at.thread, Some(at.stack));
        if let StackKey::Fiber(top) = at.stack {
            let lowest = self.fiber_ranges.entry(top).or_insert(at.sp);
            *lowest = at.sp.min(*lowest);
        }
        let Some(stack) = self
            .stacks
            .get_mut(&at.stack)
            .filter(|it| it.calls.len() < MAX_DEPTH)
        else {
            return false;
        };
        let begin = Event::ZoneBegin {
            time,
            thread: stack.owner,
            location,
            stack: None,
        };
        stack.last_seen = time;
        lane.push(&begin).then(|| stack.calls.push(call)).is_some()
    }

    /// Ends the call of `subject` that began at this position. One that began before its probes
    /// were there has no zone.
    pub fn exit(&mut self, lane: &mut Lane, time: Time, at: Position, subject: &Subject) {
        let is_own = |open: &Call| open.sp == at.sp && open.subject.id == subject.id;
        if let Some(stack) = self.stacks.get_mut(&at.stack) {
            stack.end_left(lane, |open| open.sp <= at.sp && !is_own(open));
        }
        self.end_calls(lane, time, at, is_own);
    }

    /// Ends the calls that an exception or a `longjmp` has left on its way to this position.
    pub fn land(&mut self, lane: &mut Lane, time: Time, at: Position) {
        self.end_calls(lane, time, at, |open| open.sp <= at.sp);
    }

    fn end_calls(
        &mut self,
        lane: &mut Lane,
        time: Time,
        at: Position,
        ends: impl Fn(&Call) -> bool,
    ) {
        self.run(lane, time, at.thread, Some(at.stack));
        if let Some(stack) = self.stacks.get_mut(&at.stack) {
            while stack.calls.last().is_some_and(&ends) {
                stack.end_innermost(lane, time, true);
                stack.last_seen = time;
            }
            stack.end_left(lane, |_| false);
            stack.last_seen = time;
        }
        self.remove_if_empty(lane, time, at.stack);
    }

    /// Notes a Go panic, which is the end of the calls that later turn out to have been left.
    pub fn panic(&mut self, lane: &mut Lane, time: Time, at: Position) {
        if let Some(stack) = self.stacks.get_mut(&at.stack) {
            stack.end_left(lane, |open| open.sp <= at.sp);
            (stack.panicked, stack.last_seen) = (time, time);
        }
        self.remove_if_empty(lane, time, at.stack);
    }

    /// Learns from a copy of the stack at `at` which calls are still open. `holds` tells that for one
    /// call, if the copy shows it.
    pub fn observe(
        &mut self,
        lane: &mut Lane,
        time: Time,
        at: Position,
        holds: impl Fn(&Call) -> Option<bool>,
    ) {
        let is_goroutine = matches!(at.stack, StackKey::Goroutine(_));
        if let Some(stack) = self.stacks.get_mut(&at.stack).filter(|_| !is_goroutine) {
            let is_on_it =
                matches!(at.stack, StackKey::Fiber(_)) || stack.top.is_some_and(|top| at.sp <= top);
            let is_left = |open: &Call| match open.sp < at.sp {
                true => is_on_it,
                false => holds(open) == Some(false),
            };
            let open = &stack.calls[..stack.still_open.unwrap_or(stack.calls.len())];
            let still_open = open.len() - open.iter().rev().take_while(|it| is_left(it)).count();
            if still_open < stack.calls.len() {
                if stack.still_open.replace(still_open).is_none() {
                    self.unsettled.insert(at.stack, time);
                }
            } else if (open.last()).is_some_and(|it| it.sp >= at.sp && holds(it) == Some(true)) {
                stack.last_seen = time;
            }
        }
        self.run(lane, time, at.thread, Some(at.stack));
    }

    /// Ends the calls that a sample has shown to be left, if no landing has followed.
    pub fn settle(&mut self, lane: &mut Lane, time: Time) {
        let due = (self.unsettled).extract_if(|_, since| *since + LANDING_TIME <= time);
        for (key, _) in Vec::from_iter(due) {
            if let Some(stack) = self.stacks.get_mut(&key) {
                stack.end_left(lane, |_| false);
            }
            self.remove_if_empty(lane, time, key);
        }
    }

    /// Ends the calls that are no longer probed or, after hits were lost, all of them.
    pub fn cut(&mut self, lane: &mut Lane, time: Time, cuts_all: bool) {
        for key in Vec::from_iter(self.stacks.keys().copied()) {
            if let Some(stack) = self.stacks.get_mut(&key) {
                stack.end_left(lane, |_| false);
                while cuts_all && !stack.calls.is_empty() {
                    stack.end_innermost(lane, stack.last_seen, false);
                }
            }
            self.remove_if_empty(lane, time, key);
        }
    }

    pub fn end_thread(&mut self, lane: &mut Lane, time: Time, thread: ThreadId) {
        self.run(lane, time, thread, None);
        self.end_stack(lane, time, StackKey::Thread(thread));
    }

    /// Ends all calls, since the program or the session has ended.
    pub fn finish(&mut self, lane: &mut Lane, time: Time) {
        for key in Vec::from_iter(self.stacks.keys().copied()) {
            self.end_stack(lane, time, key);
        }
        self.idle_fibers.clear();
        self.fibers
            .drain(..)
            .for_each(|fiber| lane.recording().release(fiber));
    }

    fn end_stack(&mut self, lane: &mut Lane, time: Time, key: StackKey) {
        if let Some(stack) = self.stacks.get_mut(&key) {
            stack.end_left(lane, |_| false);
            // A call that has seen a panic may have ended then.
            let has_panicked = stack
                .calls
                .last()
                .is_some_and(|it| it.start < stack.panicked);
            let time = if has_panicked { stack.last_seen } else { time };
            while !stack.calls.is_empty() {
                stack.end_innermost(lane, time, false);
            }
        }
        self.remove_if_empty(lane, time, key);
    }

    fn add_stack(&mut self, lane: &Lane, key: StackKey, top: Option<u64>) -> bool {
        let owner = match (key, self.idle_fibers.first().copied()) {
            (StackKey::Thread(thread), _) => thread,
            (_, Some(fiber)) => {
                self.idle_fibers.remove(&fiber);
                fiber
            }
            _ if self.fibers.len() >= MAX_FIBERS => return false,
            _ => {
                let kind = if matches!(key, StackKey::Goroutine(_)) {
                    "goroutines"
                } else {
                    "fibers"
                };
                let fiber = lane.recording().add_thread(Thread {
                    process: self.process,
                    tid: 0,
                    name: format!("{kind} {}", self.fibers.len() + 1).into(),
                    kind: ThreadKind::Fiber,
                });
                self.fibers.push(fiber);
                fiber
            }
        };
        let stack = CallStack {
            owner,
            calls: Vec::new(),
            last_seen: 0,
            still_open: None,
            panicked: 0,
            top,
            runner: None,
        };
        self.stacks.insert(key, stack);
        true
    }

    fn remove_if_empty(&mut self, lane: &mut Lane, time: Time, key: StackKey) {
        let Some(stack) = self.stacks.get(&key).filter(|it| it.calls.is_empty()) else {
            return;
        };
        let owner = stack.owner;
        if let Some(runner) = stack.runner {
            self.run(lane, time, runner, None);
        }
        self.stacks.remove(&key);
        if let StackKey::Fiber(top) = key {
            self.fiber_ranges.remove(&top);
        }
        if key != StackKey::Thread(owner) {
            self.idle_fibers.insert(owner);
        }
    }

    /// Records which stack the thread runs from now on. Only one with open calls counts as a fiber.
    fn run(&mut self, lane: &mut Lane, time: Time, thread: ThreadId, key: Option<StackKey>) {
        let key =
            key.filter(|it| !matches!(it, StackKey::Thread(_)) && self.stacks.contains_key(it));
        if self.running.get(&thread).copied() == key {
            return;
        }
        if let Some(left) = self.running.remove(&thread) {
            self.stacks.entry(left).and_modify(|it| it.runner = None);
            lane.push(&Event::FiberLeave { time, thread });
        }
        let Some((key, stack)) = key.and_then(|key| Some((key, self.stacks.get_mut(&key)?))) else {
            return;
        };
        if let Some(earlier) = stack.runner.replace(thread) {
            self.running.remove(&earlier);
            lane.push(&Event::FiberLeave {
                time,
                thread: earlier,
            });
        }
        self.running.insert(thread, key);
        lane.push(&Event::FiberEnter {
            time,
            thread,
            fiber: stack.owner,
            group: 0,
        });
    }
}
