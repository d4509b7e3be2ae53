//! Turns the hits of uprobes into the recording's zones and frames, on the capture thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_common::options::ClientMode;
use tracyd_ebpf::{GOROUTINE_REGISTER, Hit, STACK_POINTER, StackCopy};
use tracyd_program::Target;
use tracyd_recording::{Event, LocationId, Recording, ThreadId, Time};
use tracyd_symbolize::{End, LandingKind, ModuleOffset, entry_return_address, holds_call};

use super::budget::Budget;
use super::calls::{Call, Calls, Position, StackKey};
use super::findings::name_list;
use super::frames::{Client, Frames};
use super::lazy_lane::LazyLane;
use super::linker::RETRY_AFTER;
use super::messages::{ToLinker, ToPlanner};
use super::plan::{Probe, Role, Subject};
use super::prober::Prober;
use super::usdt_zones::UsdtZones;
use crate::process::mapped_file::FileVersion;
use crate::process::mappings::CodeAt;
use crate::process::program::Program;
use crate::process::tasks::Process;
use crate::unwind::walker::StackWalker;

/// A thread's entry point lies at most this far below the top of its stack, past its thread-local
/// variables. A chain of callers that ends further down is a fiber's.
const MAX_ROOT_DEPTH: u64 = 1 << 20;
/// A chain whose end is out of sight is taken for the thread's own up to this depth, which is the
/// usual size of its stack.
const MAX_THREAD_DEPTH: u64 = 8 << 20;
/// A function that is called this soon after its probes came late was probably called before.
const MIN_LATE_MARGIN: Time = 20_000_000;

/// The zones and frames of all of a session's programs.
pub struct HitRecorder {
    pub prober: Arc<Prober>,
    recording: Recording,
    client: ClientMode,
    budget: Budget,
    /// How many hits the kernel is known to have lost.
    lost: u64,
    /// The key is the pid.
    programs: HashMap<u32, TimedProgram>,
    /// Programs that have ended, and whose frames still wait for their Tracy client's.
    ended: Vec<TimedProgram>,
}

/// One program that has hit a probe.
struct TimedProgram {
    program: Arc<Program>,
    has_client: bool,
    lane: LazyLane,
    calls: Calls,
    /// The key is the subject's id.
    pairs: BTreeMap<u64, UsdtZones>,
    frames: Frames,
    /// The key is the subject's id, and the offset of one of its entries.
    locations: HashMap<(u64, ModuleOffset), LocationId>,
    /// The subjects that have had zones, by their ids.
    timed: HashMap<u64, Arc<Subject>>,
    /// Those that have marked frames since the last cut.
    frame_subjects: HashMap<u64, Arc<Subject>>,
    /// The ids of the subjects whose zones have been marked as partial.
    untimed: HashSet<u64>,
}

/// A thread, and its program's code at the time of a record.
pub struct ThreadInCode<'a> {
    pub time: Time,
    pub thread: ThreadId,
    pub process: &'a Process,
    pub code: CodeAt<'a>,
    pub walker: &'a mut StackWalker,
}

impl HitRecorder {
    pub fn new(prober: Arc<Prober>, recording: Recording, client: ClientMode) -> Self {
        Self {
            prober,
            budget: Budget::new(recording.info().cpus.len()),
            lost: 0,
            recording,
            client,
            programs: HashMap::default(),
            ended: Vec::new(),
        }
    }

    /// Takes a hit at this place in a file. Another tool's breakpoint is ignored.
    pub fn hit(
        &mut self,
        mut at: ThreadInCode,
        (file, offset): (FileVersion, ModuleOffset),
        hit: &Hit,
    ) {
        let plan = self.prober.shared.plan(file);
        let Some((plan, facts)) = plan.zip(self.prober.shared.facts.get().copied()) else {
            return;
        };
        let probes = || {
            plan.probes_at(offset)
                .iter()
                .filter(|it| !it.subject.is_let_go())
        };
        let Some(first) = probes().next().filter(|_| at.process.program.is_alive()) else {
            return;
        };
        let timed = self.program(at.time, &at.process.program);
        timed.has_client = at.process.has_client;
        let mut has_new_device = false;
        for probe in probes() {
            timed.take(&mut at, probe, hit);
            has_new_device |= matches!(probe.role, Role::VulkanDevice);
        }
        if has_new_device {
            let search = ToPlanner::FindVulkanDevices(at.process.program.clone());
            self.prober.send(ToLinker::ForPlanner(search));
        }
        let cost_ns = if first.site.is_stepped {
            facts.stepped_ns
        } else {
            facts.emulated_ns
        };
        let overruns = self
            .budget
            .charge(at.time, at.thread, &first.subject, cost_ns);
        if !overruns.is_empty() {
            self.let_go(at.time, overruns);
        }
    }

    fn program(&mut self, time: Time, program: &Arc<Program>) -> &mut TimedProgram {
        let pid = program.pid();
        if self
            .programs
            .get(&pid)
            .is_some_and(|it| !Arc::ptr_eq(&it.program, program))
        {
            self.end_program(time, pid);
        }
        self.programs.entry(pid).or_insert_with(|| TimedProgram {
            program: program.clone(),
            has_client: false,
            lane: LazyLane::new(self.recording.clone(), program.process()),
            calls: Calls::new(program.process()),
            pairs: BTreeMap::new(),
            frames: Frames::default(),
            locations: HashMap::default(),
            timed: HashMap::default(),
            frame_subjects: HashMap::default(),
            untimed: HashSet::default(),
        })
    }

    fn let_go(&mut self, time: Time, subjects: Vec<Arc<Subject>>) {
        subjects.iter().for_each(|subject| subject.set_let_go(true));
        self.prober.send(ToLinker::LetGo(subjects.clone()));
        for timed in self.programs.values_mut() {
            timed.cut(time, false);
        }
        let names = name_list(subjects.iter().map(|subject| subject.name()));
        let text = format!(
            "let go of {names}: called so often that the probes would cost a thread over 5% of its time. \
             The numbers are partial, and tracyd tries again every {} s; samples show such code better",
            RETRY_AFTER / 1_000_000_000,
        );
        self.prober.shared.findings().remark(text);
    }

    /// Whether a copy of a stack of this process could tell anything.
    #[inline]
    pub fn has_open_calls(&self, pid: u32) -> bool {
        !self.programs.is_empty()
            && self
                .programs
                .get(&pid)
                .is_some_and(|it| !it.calls.is_empty())
    }

    /// Learns from a sample or a wait which stack the thread runs, and what it has left.
    pub fn observe(&mut self, at: ThreadInCode, copy: &StackCopy) {
        let timed = self.programs.get_mut(&at.process.program.pid());
        let Some((timed, registers)) = timed.zip(copy.registers()) else {
            return;
        };
        let (sp, calls) = (registers[STACK_POINTER], &mut timed.calls);
        let goroutine =
            Some(StackKey::Goroutine(registers[GOROUTINE_REGISTER])).filter(|&it| calls.has(it));
        let stack = goroutine.or_else(|| {
            calls.has_fiber_stacks().then_some(())?;
            calls.find_fiber(sp..=at.walker.stack_extent(at.code, copy)?.0)
        });
        let position = Position {
            thread: at.thread,
            stack: stack.unwrap_or(StackKey::Thread(at.thread)),
            sp,
        };
        calls.observe(timed.lane.get(), at.time, position, |call| {
            holds_call(&registers, call.sp, call.return_address, |it| {
                copy.read_u64(it)
            })
        });
    }

    /// Takes the kernel's running count of lost hits.
    pub fn note_lost(&mut self, time: Time, total: u64) {
        if total > self.lost {
            self.lost = total;
            self.lose_track(time);
        }
    }

    /// Some hits are missing before this time, so no open call can be trusted.
    pub fn lose_track(&mut self, time: Time) {
        self.programs
            .values_mut()
            .for_each(|timed| timed.cut(time, true));
    }

    pub fn end_thread(&mut self, time: Time, pid: u32, thread: ThreadId) {
        self.budget.end_thread(thread);
        if let Some(timed) = self.programs.get_mut(&pid) {
            if let Some(lane) = timed.lane.if_open() {
                timed.calls.end_thread(lane, time, thread);
            }
            timed
                .pairs
                .values_mut()
                .for_each(|pair| pair.end_thread(Some(time), thread));
        }
    }

    /// Ends the zones of the process's program, if that has ended.
    pub fn review_program(&mut self, time: Time, pid: u32) {
        if self
            .programs
            .get(&pid)
            .is_some_and(|it| !it.program.is_alive())
        {
            self.end_program(time, pid);
        }
    }

    fn end_program(&mut self, time: Time, pid: u32) {
        if let Some(mut timed) = self.programs.remove(&pid) {
            if let Some(lane) = timed.lane.if_open() {
                timed.calls.finish(lane, time);
            }
            timed
                .pairs
                .values_mut()
                .for_each(|pair| pair.end_all(Some(time)));
            timed.pairs.clear();
            self.ended.push(timed);
        }
    }

    /// Opens the lanes of programs with a Tracy client before their first hits, so that live readers
    /// know to wait for them.
    pub fn expect_clients<'a>(&mut self, time: Time, processes: impl Iterator<Item = &'a Process>) {
        if self.prober.has_selectors && self.client != ClientMode::Off {
            for process in processes.filter(|it| it.has_client && it.program.is_alive()) {
                let timed = self.program(time, &process.program);
                timed.has_client = true;
                timed.lane.get();
            }
        }
    }

    pub fn has_lanes(&self) -> bool {
        !self.programs.is_empty()
    }

    /// Lets readers see what has been recorded. Call it in every round.
    pub fn flush(&mut self, time: Time) {
        for timed in self.programs.values_mut().chain(&mut self.ended) {
            let client = match self.client {
                _ if timed.program.has_own_frames() => Client::MarksFrames,
                ClientMode::On => Client::MayMarkFrames,
                ClientMode::Auto if timed.has_client => Client::MayMarkFrames,
                ClientMode::Auto | ClientMode::Off => Client::None,
            };
            if timed.frames.release(&mut timed.lane, time, client) {
                self.prober.send(ToLinker::OwnFrames(timed.program.clone()));
            }
            if let Some(lane) = timed.lane.if_open() {
                timed.calls.settle(lane, time);
                lane.flush();
            }
            timed.pairs.values_mut().for_each(|pair| pair.lane.flush());
        }
        self.ended.retain(|timed| timed.frames.is_holding());
    }

    /// Does the work that no record prompts. Call it a few times a second.
    pub fn upkeep(&mut self, time: Time) {
        self.budget.prune(time);
        for pid in Vec::from_iter(self.programs.keys().copied()) {
            self.review_program(time, pid);
        }
    }

    /// Ends all zones and lanes.
    pub fn finish(&mut self, time: Time) {
        for pid in Vec::from_iter(self.programs.keys().copied()) {
            self.end_program(time, pid);
        }
        self.flush(Time::MAX);
    }
}

impl TimedProgram {
    fn take(&mut self, at: &mut ThreadInCode, probe: &Probe, hit: &Hit) {
        let (time, thread, subject) = (at.time, at.thread, &probe.subject);
        if probe.role.is_of_zone() && !self.timed.contains_key(&subject.id) {
            self.timed.insert(subject.id, subject.clone());
            let late = self.program.probed_late.lock().unwrap().clone();
            if late.is_some_and(|it| time < it.end + (it.end - it.start).max(MIN_LATE_MARGIN)) {
                self.mark_untimed(time, subject);
            }
        }
        let return_address = entry_return_address(hit.registers, hit.word_at_sp);
        match &probe.role {
            Role::Frame { source, is_default } => {
                self.frames.mark(time, source, *is_default);
                self.frame_subjects
                    .entry(subject.id)
                    .or_insert_with(|| subject.clone());
            }
            Role::Entry { owner, .. }
                if owner.is_entered_from_owner(hit.address(), return_address) => {}
            Role::Entry {
                location, repeats, ..
            } => {
                let location = *(self.locations.entry((subject.id, probe.site.offset)))
                    .or_insert_with(|| self.lane.get().intern_location(location));
                let position = self.position(at, probe, hit);
                let call = Call {
                    subject: subject.clone(),
                    return_address,
                    sp: position.sp,
                    start: time,
                    repeats: *repeats,
                };
                if !self
                    .calls
                    .enter(self.lane.get(), position, call, location, hit.thread_top)
                {
                    self.mark_untimed(time, subject);
                }
            }
            Role::Exit(exit) if exit.is_taken(hit.registers, hit.status_flags) => {
                let position = self.position(at, probe, hit);
                self.calls.exit(self.lane.get(), time, position, subject);
            }
            Role::Start => {
                let new = || UsdtZones::new(self.lane.open_another(), subject.clone());
                let pair = self.pairs.entry(subject.id).or_insert_with(new);
                pair.start(time, thread, hit.address(), hit.stack_pointer());
            }
            Role::Done => {
                _ = self
                    .pairs
                    .entry(subject.id)
                    .and_modify(|pair| pair.done(time, thread))
            }
            Role::Landing(LandingKind::Resumes) => {
                let position = self.position(at, probe, hit);
                self.calls.land(self.lane.get(), time, position);
                self.pairs
                    .values_mut()
                    .for_each(|pair| pair.land(time, thread, position.sp));
            }
            Role::Landing(LandingKind::Panics) => {
                let position = self.position(at, probe, hit);
                self.calls.panic(self.lane.get(), time, position);
            }
            Role::Exit(_) | Role::VulkanDevice => {}
        }
    }

    /// Finds out which stack the thread is on.
    fn position(&self, at: &mut ThreadInCode, probe: &Probe, hit: &Hit) -> Position {
        let (thread, sp) = (at.thread, hit.stack_pointer());
        if let Some(top) = hit.goroutine_top.filter(|_| probe.subject.is_go) {
            let (stack, sp) = (
                StackKey::Goroutine(hit.registers[GOROUTINE_REGISTER]),
                sp.wrapping_sub(top),
            );
            return Position { thread, stack, sp };
        }
        let own = StackKey::Thread(thread);
        let stack = match self.calls.find_fiber(sp..=sp) {
            _ if hit.is_on_thread_stack => own,
            Some(fiber) => fiber,
            None if !probe.role.begins_zone() => own,
            None => {
                let extent = at.walker.stack_extent(at.code, &hit.stack());
                let (highest, end) = extent.unwrap_or((sp, End::StackMissing));
                let is_own = hit.thread_top.is_some_and(|top| match end {
                    End::Complete => top.saturating_sub(highest) <= MAX_ROOT_DEPTH,
                    End::StackMissing => top.saturating_sub(highest) <= MAX_THREAD_DEPTH,
                    _ => false,
                });
                let new = if is_own {
                    own
                } else {
                    StackKey::Fiber(highest)
                };
                self.calls.find_fiber(sp..=highest).unwrap_or(new)
            }
        };
        Position { thread, stack, sp }
    }

    /// Ends the zones of the subjects that were let go or, after hits were lost, of all.
    fn cut(&mut self, time: Time, cuts_all: bool) {
        if let Some(lane) = self.lane.if_open() {
            self.calls.cut(lane, time, cuts_all);
        }
        let is_cut = |subject: &Subject| cuts_all || subject.is_let_go();
        if self.frame_subjects.extract_if(|_, it| is_cut(it)).count() > 0 {
            self.frames.cut(time);
        }
        (self.pairs.values_mut().filter(|pair| is_cut(&pair.subject)))
            .for_each(|pair| pair.end_all(None));
        for subject in Vec::from_iter(self.timed.values().filter(|it| is_cut(it)).cloned()) {
            self.untimed.remove(&subject.id);
            self.mark_untimed(time, &subject);
        }
    }

    fn mark_untimed(&mut self, time: Time, subject: &Subject) {
        if self.untimed.insert(subject.id) {
            let location = self.lane.get().intern_location(&subject.location);
            self.lane.get().push(&Event::Untimed { time, location });
        }
    }
}
