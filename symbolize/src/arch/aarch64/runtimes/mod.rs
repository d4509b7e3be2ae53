//! The frames that language runtimes build on arm64.

pub(crate) mod luajit;
pub(crate) mod windows;

use super::abi::{INSTRUCTION, STACK_ALIGNMENT, WORD};
use super::code::read;
use super::operation::Word;
use super::registers::{CALLEE_SAVED, FP, LR, Registers, SP};
use super::step::{Link, Step};
use crate::arch::common::{Flow, MachineCode};
use crate::arch::saved::Saved;
use crate::stack::{Arrival, End, Memory};

/// How a thread came to a frame that no call has made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transfer {
    /// Wine has called Windows code, which is not unwound here.
    Callback,
    /// Go's signal handler has pushed the link register, and then faked a call.
    InjectedCall,
}

impl Transfer {
    pub fn undo(self, registers: &mut Registers, memory: &impl Memory) -> Result<Arrival, End> {
        (self == Self::InjectedCall)
            .then_some(())
            .ok_or(End::NoRule)?;
        let pushed = registers.sp();
        let link = memory.read_u64(pushed).ok_or(End::StackMissing)?;
        registers.return_to(registers.ip(), pushed.wrapping_add(STACK_ALIGNMENT));
        registers.values.set(LR, link);
        Ok(Arrival::Interrupted)
    }
}

/// What is left to undo after the step out of a function that Go's signal handler has sent a thread to.
pub(crate) const GO_INJECTION: Option<Transfer> = Some(Transfer::InjectedCall);

/// Go's tables count code in units of this many bytes.
pub(crate) const GO_CODE_UNIT: u64 = INSTRUCTION;
/// `mov x0, x0` is what Go's assembly has for a nop.
const GO_NOP: Word = Word(0xaa00_03e0);

/// The step out of a Python trampoline that is making its call. Its frame is just a record.
pub(crate) const PYTHON_TRAMPOLINE: Step = Step::over_record(SP, 2 * WORD as i32);

/// Returns the step out of a Go frame of `size` bytes.
///
/// Go saves the link register at the stack pointer, and the frame pointer in the word below, which
/// the callee leaves free. A leaf may not have saved that yet, and its caller does not need it.
pub(crate) fn go_step(size: i32, after_call: bool) -> Step {
    if size == 0 {
        return Step::ON_ENTRY;
    }
    let saved = CALLEE_SAVED.map(|register| {
        let slot = Saved::at(-i64::from(size) - WORD as i64);
        slot.filter(|_| register == FP && after_call)
            .unwrap_or(Saved::LOST)
    });
    Step {
        link: Link::Slot(-size),
        saved,
        ..Step::over(size)
    }
}

/// Whether a return address is in `runtime.goexit`, the root of a goroutine's stack.
pub(crate) fn is_go_top_frame(image: &dyn MachineCode, return_address: u64) -> bool {
    match read(
        image,
        return_address.wrapping_sub(INSTRUCTION),
        2 * INSTRUCTION,
    )[..]
    {
        [nop, call] => nop.word == GO_NOP && matches!(call.flow(), Flow::Call(Some(_))),
        _ => false,
    }
}
