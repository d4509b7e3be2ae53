//! The values of a frame's registers, and where a callee has saved them.

use gimli::RegisterRule;

use super::WORD;
use crate::address::ProcessAddress;
use crate::stack::{End, Memory};

/// Where the caller's value of a register is: at an offset from its stack pointer, unchanged, or lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Saved(i16);

impl Saved {
    pub const UNCHANGED: Self = Self(i16::MAX);
    pub const LOST: Self = Self(i16::MIN);
    pub const BELOW_RETURN_ADDRESS: Self = Self(-2 * WORD as i16);

    pub fn at(offset: i64) -> Option<Self> {
        let saved = Self(offset.try_into().ok()?);
        saved.offset().and(Some(saved))
    }

    /// Returns `None` for a rule of an unwind table that does not fit.
    pub fn of_rule(rule: &RegisterRule<usize>) -> Option<Self> {
        match *rule {
            RegisterRule::SameValue => Some(Self::UNCHANGED),
            RegisterRule::Undefined => Some(Self::LOST),
            RegisterRule::Offset(offset) => Self::at(offset),
            _ => None,
        }
    }

    #[inline]
    pub fn offset(self) -> Option<i64> {
        (self != Self::UNCHANGED && self != Self::LOST).then_some(self.0.into())
    }
}

/// What is known of `N` registers, by their DWARF numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegisterValues<const N: usize> {
    words: [u64; N],
    /// A bit for each register that has a value.
    known: u64,
    /// A bit for each register whose word is the address of its value. Few saved registers are
    /// ever needed, so they are not read until then.
    spilled: u64,
}

impl<const N: usize> RegisterValues<N> {
    pub(super) fn new(words: [u64; N]) -> Self {
        Self {
            words,
            known: (1 << N) - 1,
            spilled: 0,
        }
    }

    /// Returns the stack pointer or the instruction pointer, which are always known and never spilled.
    #[inline]
    pub(super) fn address(&self, register: u8) -> ProcessAddress {
        ProcessAddress(self.words[register as usize])
    }

    #[inline]
    pub fn read(&self, register: u8, memory: &impl Memory) -> Result<u64, End> {
        let word = *self.words.get(register as usize).ok_or(End::BadTable)?;
        if self.known & (1 << register) == 0 {
            return Err(End::NoRule);
        }
        if self.spilled & (1 << register) == 0 {
            return Ok(word);
        }
        (memory.read_u64(ProcessAddress(word))).ok_or(End::StackMissing)
    }

    #[inline]
    pub fn set(&mut self, register: u8, value: u64) {
        self.words[register as usize] = value;
        self.known |= 1 << register;
        self.spilled &= !(1 << register);
    }

    #[inline]
    pub(super) fn set_spilled(&mut self, register: u8, address: ProcessAddress) {
        self.words[register as usize] = address.0;
        self.known |= 1 << register;
        self.spilled |= 1 << register;
    }

    #[inline]
    pub fn forget(&mut self, register: u8) {
        self.known &= !(1 << register);
    }

    #[inline]
    pub(super) fn keep_only(&mut self, registers: impl IntoIterator<Item = u8>) {
        self.known &= mask(registers);
    }

    /// Takes the last values of these registers for their present ones.
    pub(super) fn assume_known(&mut self, registers: impl IntoIterator<Item = u8>) {
        self.known |= mask(registers);
    }

    /// Gives the registers the values that they have in the caller of the frame from `sp` to `cfa`.
    #[inline]
    pub(super) fn restore(
        &mut self,
        saved: impl Iterator<Item = (u8, Saved)>,
        sp: ProcessAddress,
        cfa: ProcessAddress,
        memory: &impl Memory,
    ) {
        for (register, saved) in saved {
            match saved {
                Saved::UNCHANGED => {}
                Saved::LOST => self.forget(register),
                Saved(offset) => {
                    // A slot below the stack pointer was popped by an epilogue. perf's copy lacks
                    // such slots, and then the register already has the caller's value.
                    let slot = cfa.wrapping_add_signed(offset.into());
                    if slot >= sp || memory.read_u64(slot).is_some() {
                        self.set_spilled(register, slot);
                    }
                }
            }
        }
    }
}

#[inline]
fn mask(registers: impl IntoIterator<Item = u8>) -> u64 {
    (registers.into_iter()).fold(0, |mask, register| mask | 1 << register)
}
