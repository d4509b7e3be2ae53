//! The step from a frame to its caller. A call leaves its return address in the link register, and
//! the callee saves that anywhere in its frame. A leaf function needs no frame at all.

use gimli::{CfaRule, Register, RegisterRule, UnwindTableRow};

use super::abi::WORD;
use super::registers::{CALLEE_SAVED, FP, LR, REGISTER_COUNT, Registers, SP, unsigned};
use crate::address::ProcessAddress;
use crate::arch::common::{Guess, MIN_STACK_DISTANCE};
use crate::arch::saved::Saved;
use crate::stack::{End, Memory};

/// The common unwind rule: `sp' = cfa_register + cfa_offset`, and `ip'` is where `link` says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Step {
    pub(super) cfa_register: u8,
    pub(super) cfa_offset: i32,
    pub(super) link: Link,
    /// These are in the order of `CALLEE_SAVED`.
    pub(super) saved: [Saved; CALLEE_SAVED.len()],
}

/// Where the return address is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    Register(u8),
    /// It is at this offset from `sp'`.
    Slot(i32),
}

const FP_INDEX: usize = CALLEE_SAVED.len() - 1;

impl Step {
    /// The step at the first instruction of a function.
    pub const ON_ENTRY: Self = Self::over(0);

    /// Returns the step out of a frame of `size` bytes that saves no register.
    pub(super) const fn over(size: i32) -> Self {
        Self {
            cfa_register: SP,
            cfa_offset: size,
            link: Link::Register(LR),
            saved: [Saved::UNCHANGED; CALLEE_SAVED.len()],
        }
    }

    /// Returns the step out of a frame that ends with its record, `size` bytes above `base`.
    pub(super) const fn over_record(base: u8, size: i32) -> Self {
        let mut saved = [Saved::LOST; CALLEE_SAVED.len()];
        saved[FP_INDEX] = Saved::BELOW_RETURN_ADDRESS;
        Self {
            cfa_register: base,
            cfa_offset: size,
            link: Link::Slot(-(WORD as i32)),
            saved,
        }
    }

    /// Whether the stack pointer is what it was at the function's first instruction.
    pub fn has_no_frame(&self) -> bool {
        Self::is_frameless(self.cfa_register.into(), self.cfa_offset.into())
    }

    /// Like [`has_no_frame`](Self::has_no_frame), for a row whose CFA is `register + offset`.
    pub fn is_frameless(register: u16, offset: i64) -> bool {
        register == u16::from(SP) && offset == 0
    }

    /// Returns `None` for a row that does not fit a step.
    pub fn from_row(row: &UnwindTableRow<usize>) -> Option<Self> {
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else {
            return None;
        };
        let mut step = Self::over(offset.try_into().ok()?);
        step.cfa_register = register.0.try_into().ok()?;
        for (Register(number), rule) in row
            .registers()
            .filter(|it| usize::from(it.0.0) < REGISTER_COUNT)
        {
            match (*number as u8, rule) {
                (LR, RegisterRule::SameValue) => {}
                (LR, &RegisterRule::Offset(offset)) => {
                    step.link = Link::Slot(offset.try_into().ok()?)
                }
                (LR, RegisterRule::Register(other)) => {
                    step.link = Link::Register(other.0.try_into().ok()?)
                }
                // The caller has no use for a scratch register that was merely saved.
                (..19, RegisterRule::Offset(_)) => {}
                (number, rule) => {
                    step.saved[CALLEE_SAVED.iter().position(|&it| it == number)?] =
                        Saved::of_rule(rule)?
                }
            }
        }
        Some(step.with_link_inside().with_popped_link())
    }

    /// glibc's resolver of lazy bindings leaves out the two words that the PLT has pushed for it, and so
    /// has its return address above its frame.
    fn with_link_inside(mut self) -> Self {
        const PUSHED: i32 = 2 * WORD as i32;
        if self.link == Link::Slot(WORD as i32) && self.saved == Self::ON_ENTRY.saved {
            self.cfa_offset = self.cfa_offset.saturating_add(PUSHED);
            self.link = Link::Slot(WORD as i32 - PUSHED);
        }
        self
    }

    /// There is no red zone, so a slot below the stack pointer has been loaded into the link register.
    fn with_popped_link(mut self) -> Self {
        if let (SP, Link::Slot(offset)) = (self.cfa_register, self.link)
            && self.cfa_offset.saturating_add(offset) < 0
        {
            self.link = Link::Register(LR);
        }
        self
    }

    /// No rule from arm64's code has a saved base.
    pub fn with_saved_base(
        self,
        _slot: i16,
        _registers: &Registers,
        _memory: &impl Memory,
    ) -> Result<Self, End> {
        Err(End::NoRule)
    }

    /// Takes the step out of a tail call as if the jump were a return, to the address in `target`.
    pub fn return_by_jump(
        mut self,
        target: Option<u8>,
        callee: &Registers,
        memory: &impl Memory,
    ) -> Option<Registers> {
        let mut caller = *callee;
        self.link = Link::Register(target?);
        self.take(&mut caller, memory).ok()?;
        Some(caller)
    }

    /// Returns the caller's instruction pointer and stack pointer, without moving there.
    #[inline(always)]
    pub fn destination(
        &self,
        registers: &Registers,
        memory: &impl Memory,
    ) -> Result<(ProcessAddress, ProcessAddress), End> {
        let read = |register| registers.values.read(register, memory).map(ProcessAddress);
        let cfa = match self.saved[FP_INDEX].offset() {
            // The frame pointer points at the slot of its own saved value.
            Some(offset) if !registers.has_exact_sp => read(FP)?.wrapping_add_signed(-offset),
            _ => read(self.cfa_register)?.wrapping_add_signed(self.cfa_offset.into()),
        };
        let (ip, least_frame) = match self.link {
            Link::Register(register) => (read(register)?.0, 0),
            Link::Slot(offset) => {
                let slot = cfa.wrapping_add_signed(offset.into());
                (memory.read_u64(slot).ok_or(End::StackMissing)?, WORD)
            }
        };
        // A frame that another register locates may be that of a switch to a new stack.
        let sp = registers.sp();
        let is_on_other_stack =
            || self.cfa_register != SP && sp.0.abs_diff(cfa.0) > MIN_STACK_DISTANCE;
        if cfa < sp.wrapping_add(least_frame) && !is_on_other_stack()
            || (unsigned(ip), cfa) == (registers.ip().0, sp)
        {
            return Err(End::NoProgress);
        }
        Ok((ProcessAddress(unsigned(ip)), cfa))
    }

    /// Moves `registers` to the caller.
    #[inline]
    pub fn take(&self, registers: &mut Registers, memory: &impl Memory) -> Result<(), End> {
        let (ip, cfa) = self.destination(registers, memory)?;
        let sp = registers.sp();
        (registers.values).restore(CALLEE_SAVED.into_iter().zip(self.saved), sp, cfa, memory);
        registers.return_to(ip, cfa);
        Ok(())
    }
}

/// Lists the ways in which a frame without a rule may end. A return address on the stack does not
/// tell where its frame ends, so only the frame pointer is of use.
pub(crate) fn guesses(
    sp: ProcessAddress,
    frame_pointer: Option<ProcessAddress>,
) -> impl Iterator<Item = Guess<Step>> {
    (frame_pointer
        .filter(|&it| it >= sp)
        .map(|_| Guess::FramePointer))
    .into_iter()
}
