//! The step from a frame to its caller. A call pushes its return address, so that address lies
//! just below the caller's stack pointer, and every frame takes at least one word.

use gimli::{CfaRule, Register, RegisterRule, UnwindTableRow};

use super::abi::WORD;
use super::registers::{CALLEE_SAVED, IP, REGISTER_COUNT, Registers, SP};
use crate::address::ProcessAddress;
use crate::arch::common::Guess;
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

/// Where the caller's value of a register is: at an offset from `sp'`, unchanged, or lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Saved(i16);

impl Saved {
    pub const UNCHANGED: Self = Self(0);
    pub const LOST: Self = Self(i16::MIN);
    pub const BELOW_RETURN_ADDRESS: Self = Self(-2 * WORD as i16);

    pub fn at(offset: i64) -> Option<Self> {
        let saved = Self(offset.try_into().ok()?);
        (saved != Self::UNCHANGED && saved != Self::LOST).then_some(saved)
    }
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
            saved[index] = match *rule {
                RegisterRule::SameValue => Saved::UNCHANGED,
                RegisterRule::Undefined => Saved::LOST,
                RegisterRule::Offset(offset) => Saved::at(offset)?,
                _ => return None,
            };
        }
        Some(Self {
            cfa_register: register.0.try_into().ok()?,
            cfa_offset: offset.try_into().ok()?,
            saved,
        })
    }

    /// Gives the step's base register the value that lies `slot` bytes above the stack pointer.
    pub fn reload_base(&self, slot: u16, registers: &mut Registers) {
        let slot = registers.sp().wrapping_add(slot.into());
        registers.set_spilled(self.cfa_register, slot);
    }

    /// Returns the caller's instruction pointer and stack pointer, without moving there.
    #[inline(always)]
    pub fn destination(
        &self,
        registers: &Registers,
        memory: &impl Memory,
    ) -> Result<(ProcessAddress, ProcessAddress), End> {
        let base = ProcessAddress(registers.read(self.cfa_register, memory)?);
        let cfa = base.wrapping_add_signed(self.cfa_offset.into());
        if cfa <= registers.sp() {
            return Err(End::NoProgress);
        }
        let ip = memory.read_u64(cfa.wrapping_sub(WORD));
        Ok((ProcessAddress(ip.ok_or(End::StackMissing)?), cfa))
    }

    /// Moves `registers` to the caller.
    #[inline]
    pub fn take(&self, registers: &mut Registers, memory: &impl Memory) -> Result<(), End> {
        let (ip, cfa) = self.destination(registers, memory)?;
        for (register, saved) in CALLEE_SAVED.into_iter().zip(self.saved) {
            match saved {
                Saved::UNCHANGED => {}
                Saved::LOST => registers.forget(register),
                Saved(offset) => {
                    // A slot below the stack pointer was popped by an epilogue. perf's copy lacks
                    // such slots, and then the register already has the caller's value.
                    let slot = cfa.wrapping_add_signed(offset.into());
                    if slot >= registers.sp() || memory.read_u64(slot).is_some() {
                        registers.set_spilled(register, slot);
                    }
                }
            }
        }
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
