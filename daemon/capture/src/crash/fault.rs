//! A thread at a signal, and what that shows about the cause of a death.

use std::sync::{Arc, OnceLock};

use nix::libc::{SI_KERNEL, SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
use tracyd_ebpf::{
    INSTRUCTION_POINTER, MIN_SIGNAL_FRAME_BYTES, NO_REGISTERS, RegisterWords, STACK_POINTER,
    SignalFacts, StackCopy,
};
use tracyd_recording::{CrashMessage, Diagnosis, Frame, Hold, Recording, StackEnd, StackId, Time};

use super::message;
use crate::symbols::variables::FaultStack;

/// Nothing is mapped below this, by the default of `vm.mmap_min_addr`.
const NULL_RANGE: u64 = 64 << 10;
/// How far from the stack pointer a push, a call or a stack probe may reach.
const STACK_REACH: u64 = 4096;
/// Two stacks are matched by this many innermost frames.
const RECOGNISABLE_FRAMES: usize = 4;

/// The registers and the unwound stack of one thread at a signal.
#[derive(Clone)]
pub struct ThreadAtSignal {
    pub time: Time,
    pub facts: SignalFacts,
    pub registers: RegisterWords,
    pub frames: Vec<Frame>,
    pub end: StackEnd,
    /// Keeps the script frames among `frames` in the recording.
    pub script_frames: Option<Arc<Hold>>,
    /// The probe sent only registers, and no stack memory.
    lacks_memory: bool,
    pub diagnosis: Option<Diagnosis>,
    /// A job of the process's queue sets the message of an abort.
    pub message: Arc<OnceLock<CrashMessage>>,
    /// A thread that was merely killed with its process has none.
    pub stack: Option<FaultStack>,
}

impl ThreadAtSignal {
    pub fn new(
        time: Time,
        facts: SignalFacts,
        copy: &StackCopy,
        (frames, end): (Vec<Frame>, StackEnd),
    ) -> Self {
        let registers = copy.registers().unwrap_or(NO_REGISTERS);
        let diagnosis = diagnose(&facts, &registers, copy);
        Self {
            time,
            facts,
            registers,
            frames,
            end,
            script_frames: None,
            lacks_memory: !copy.has_memory(),
            diagnosis,
            message: Arc::new(
                message::of_signal(&facts)
                    .map(OnceLock::from)
                    .unwrap_or_default(),
            ),
            stack: None,
        }
    }

    /// The address that the processor could not use.
    pub fn fault_address(&self) -> Option<u64> {
        fault_address(&self.facts)
    }

    /// Whether `later`, of the same thread, shows this signal's handler at work or just done.
    pub fn is_cause_of(&self, later: &ThreadAtSignal) -> bool {
        let place = |it: &ThreadAtSignal| {
            [STACK_POINTER, INSTRUCTION_POINTER].map(|index| it.registers[index])
        };
        // A handler that raises the signal anew returns to the same place, and dies of it there.
        let is_repeat =
            [later.facts.number, later.facts.exit_status & 0x7f].contains(&self.facts.number);
        if (is_repeat && place(self) == place(later)) || self.is_interrupted_in(&later.frames) {
            return true;
        }
        !later.end.is_complete() && self.seems_unfinished_at(later)
    }

    /// Whether `frames` show a handler that has interrupted this stack. An interrupted frame keeps
    /// its exact address, which no caller's frame has.
    pub fn is_interrupted_in(&self, frames: &[Frame]) -> bool {
        self.position_in(frames)
            .is_some_and(|position| position > 0)
    }

    /// Fills in the callers that this snapshot lacks from a later stack of the same thread.
    pub fn completed_from(&self, later: &ThreadAtSignal) -> Self {
        match self
            .position_in(&later.frames)
            .filter(|_| self.lacks_memory)
        {
            Some(position) => Self {
                frames: later.frames[position..].to_vec(),
                end: later.end,
                script_frames: later.script_frames.clone(),
                message: self.message.clone(),
                stack: None,
                ..*self
            },
            None => self.clone(),
        }
    }

    fn position_in(&self, frames: &[Frame]) -> Option<usize> {
        let innermost = self
            .frames
            .get(..self.frames.len().clamp(1, RECOGNISABLE_FRAMES))?;
        frames
            .windows(innermost.len())
            .rposition(|window| window == innermost)
    }

    /// Whether an exit from this signal's handler counts as a crash. Some programs end on purpose
    /// from a handler of SIGPIPE or SIGTRAP.
    pub fn may_explain_an_exit(&self) -> bool {
        matches!(
            self.facts.number,
            SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGABRT
        )
    }

    /// Whether the handler still seems to run at `later`. It uses only registers and the signal
    /// mask, for when the stack cannot be unwound.
    fn seems_unfinished_at(&self, later: &ThreadAtSignal) -> bool {
        let is_deeper = later.registers[STACK_POINTER].saturating_add(MIN_SIGNAL_FRAME_BYTES)
            < self.registers[STACK_POINTER];
        let failed = later.facts.exit_status != 0;
        let is_held_back =
            later.facts.blocks(self.facts.number) || (self.facts.handler_is_reentrant() && failed);
        is_held_back && (is_deeper || later.facts.is_on_signal_stack())
    }
}

pub fn frames_of(recording: &Recording, stack: StackId) -> (Vec<Frame>, StackEnd) {
    let Some(stack) = recording.stack(stack) else {
        return (Vec::new(), StackEnd::Truncated);
    };
    (
        stack
            .frames
            .iter()
            .filter_map(|&id| recording.frame(id))
            .collect(),
        stack.end,
    )
}

fn fault_address(facts: &SignalFacts) -> Option<u64> {
    let is_fault = matches!(facts.number, SIGSEGV | SIGBUS | SIGILL | SIGFPE)
        && (1..SI_KERNEL).contains(&facts.code);
    is_fault.then_some(facts.address)
}

fn diagnose(facts: &SignalFacts, registers: &RegisterWords, copy: &StackCopy) -> Option<Diagnosis> {
    let address = fault_address(facts).filter(|_| facts.number == SIGSEGV)?;
    let sp = registers[STACK_POINTER];
    if address < NULL_RANGE {
        let is_call = registers[INSTRUCTION_POINTER] == address;
        return Some(if is_call {
            Diagnosis::NullCall
        } else {
            Diagnosis::NullPointer
        });
    }
    // A large frame moves the stack pointer far past the end before anything is touched.
    let in_unbacked_frame = (sp..facts.stack_top).contains(&address) && copy.read_u64(sp).is_none();
    let at_stack = address.abs_diff(sp) <= STACK_REACH || in_unbacked_frame;
    let is_past_top = facts.stack_top != 0 && address >= facts.stack_top;
    (at_stack && !is_past_top && copy.read_u64(address).is_none())
        .then_some(Diagnosis::StackOverflow)
}
