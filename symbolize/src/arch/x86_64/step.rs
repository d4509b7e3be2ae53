//! The step from a frame to its caller. A call pushes its return address, so that address lies
//! just below the caller's stack pointer, and every frame takes at least one word.

use gimli::{CfaRule, Register, RegisterRule, UnwindTableRow};

use super::abi::WORD;
use super::registers::{CALLEE_SAVED, IP, REGISTER_COUNT, Registers, SP};
use crate::address::ProcessAddress;
use crate::arch::common::{Guess, MIN_STACK_DISTANCE};
use crate::arch::saved::Saved;
use crate::stack::{End, Memory};

/// The end of a frame without a rule is looked for this far up the stack, to bound the time of one
/// sample. Past it the stack ends with [`End::NoRule`].
const MAX_SCANNED_WORDS: u64 = 512;

/// The common unwind rule: `sp' = cfa_register + cfa_offset`, `ip' = *(sp' - 8)`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Step {
    pub(super) cfa_register: u8,
    pub(super) cfa_offset: i32,
    /// These are in the order of `CALLEE_SAVED`.
    pub(super) saved: [Saved; CALLEE_SAVED.len()],
}

impl Step {
    /// The step at the first instruction of a function.
    pub const ON_ENTRY: Self = Self::over(0);

    /// Returns the step out of a frame that has `size` bytes below its return address, and that
    /// saves no register.
    #[inline]
    pub(super) const fn over(size: i32) -> Self {
        Self {
            cfa_register: SP,
            cfa_offset: size.saturating_add(WORD as i32),
            saved: [Saved::UNCHANGED; CALLEE_SAVED.len()],
        }
    }

    /// Whether the stack pointer is what it was at the function's first instruction.
    pub fn has_no_frame(&self) -> bool {
        Self::is_frameless(self.cfa_register.into(), self.cfa_offset.into())
    }

    /// Like [`has_no_frame`](Self::has_no_frame), for a row whose CFA is `register + offset`.
    pub fn is_frameless(register: u16, offset: i64) -> bool {
        register == u16::from(SP) && offset == WORD as i64
    }

    pub(super) fn loses(&self, register: u8) -> bool {
        (CALLEE_SAVED.into_iter().zip(self.saved)).any(|it| it == (register, Saved::LOST))
    }

    /// Returns `None` for a row that does not fit a step.
    pub fn from_row(row: &UnwindTableRow<usize>) -> Option<Self> {
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else {
            return None;
        };
        if row.register(Register(IP.into()))? != RegisterRule::Offset(-(WORD as i64)) {
            return None;
        }
        let mut saved = Self::ON_ENTRY.saved;
        for (Register(number), rule) in row.registers() {
            if usize::from(*number) >= REGISTER_COUNT || *number == u16::from(IP) {
                continue;
            }
            let index = CALLEE_SAVED
                .iter()
                .position(|&it| u16::from(it) == *number)?;
            saved[index] = Saved::of_rule(rule)?;
        }
        Some(Self {
            cfa_register: register.0.try_into().ok()?,
            cfa_offset: offset.try_into().ok()?,
            saved,
        })
    }

    /// Returns the plain form of a step whose base is saved `slot` words from where its register points.
    pub fn with_saved_base(
        self,
        slot: i16,
        registers: &Registers,
        memory: &impl Memory,
    ) -> Result<Self, End> {
        let pointer = ProcessAddress(registers.values.read(self.cfa_register, memory)?);
        let base = memory.read_u64(pointer.wrapping_add_signed(i64::from(slot) * WORD as i64));
        let cfa = (base.ok_or(End::StackMissing)?).wrapping_add_signed(self.cfa_offset.into());
        let size = cfa.wrapping_sub(registers.sp().0).try_into();
        Ok(Self {
            cfa_register: SP,
            cfa_offset: size.or(Err(End::NoRule))?,
            ..self
        })
    }

    /// Takes the step out of a tail call as if the jump were a return, whose address lay one word
    /// lower. That word has to be the jump's target, if `target` names the register that holds it.
    pub fn return_by_jump(
        mut self,
        target: Option<u8>,
        callee: &Registers,
        memory: &impl Memory,
    ) -> Option<Registers> {
        let mut caller = *callee;
        let base = callee.values.read(self.cfa_register, memory).ok()?;
        caller.values.set(SP, callee.sp().0.wrapping_sub(WORD));
        let size = base
            .wrapping_sub(callee.sp().0)
            .wrapping_add_signed(self.cfa_offset.into());
        (self.cfa_register, self.cfa_offset) = (SP, size.try_into().ok()?);
        for saved in &mut self.saved {
            if let Some(offset) = saved.offset() {
                *saved = Saved::at(offset + WORD as i64).unwrap_or(Saved::LOST);
            }
        }
        self.take(&mut caller, memory).ok()?;
        (target.is_none_or(|it| callee.values.read(it, memory) == Ok(caller.ip().0)))
            .then_some(caller)
    }

    /// Returns the caller's instruction pointer and stack pointer, without moving there.
    #[inline(always)]
    pub fn destination(
        &self,
        registers: &Registers,
        memory: &impl Memory,
    ) -> Result<(ProcessAddress, ProcessAddress), End> {
        let base = ProcessAddress(registers.values.read(self.cfa_register, memory)?);
        let cfa = base.wrapping_add_signed(self.cfa_offset.into());
        // A frame that another register locates may be that of a switch to a new stack.
        let is_on_other_stack =
            || self.cfa_register != SP && registers.sp().0 - cfa.0 > MIN_STACK_DISTANCE;
        if cfa <= registers.sp() && !is_on_other_stack() {
            return Err(End::NoProgress);
        }
        let ip = memory.read_u64(cfa.wrapping_sub(WORD));
        Ok((ProcessAddress(ip.ok_or(End::StackMissing)?), cfa))
    }

    /// Moves `registers` to the caller.
    #[inline(always)]
    pub fn take(&self, registers: &mut Registers, memory: &impl Memory) -> Result<(), End> {
        let (ip, cfa) = self.destination(registers, memory)?;
        let sp = registers.sp();
        (registers.values).restore(CALLEE_SAVED.into_iter().zip(self.saved), sp, cfa, memory);
        registers.return_to(ip, cfa);
        Ok(())
    }
}

/// Lists the ways in which a frame without a rule may end, from the smallest frame to the largest.
pub(crate) fn guesses(
    sp: ProcessAddress,
    frame_pointer: Option<ProcessAddress>,
) -> impl Iterator<Item = Guess<Step>> {
    (0..MAX_SCANNED_WORDS).map(move |words| {
        let size = words * WORD;
        match words > 0 && frame_pointer == Some(sp.wrapping_add(size - WORD)) {
            true => Guess::FramePointer,
            false => Guess::Step(Step::over(size as i32)),
        }
    })
}
