//! The registers, and the two layouts in which they are saved: signal frames and frame records.

use gimli::RegisterRule;

use super::abi::WORD;
use crate::address::ProcessAddress;
use crate::stack::{End, Memory};

pub(crate) const REGISTER_COUNT: usize = 17;
/// The result of a system call is in rax.
pub(super) const RESULT: u8 = 0;
pub(super) const FP: u8 = 6;
pub(crate) const SP: u8 = 7;
pub(super) const IP: u8 = 16;
/// The column of an unwind table that holds the return address.
pub(crate) const RETURN_ADDRESS: u8 = IP;
/// The rule for that column in a row that has none. There is no link register to fall back on.
pub(crate) const UNSTATED_RETURN_ADDRESS: Option<RegisterRule<usize>> = None;
/// A function has to preserve rbx, rbp and r12 to r15.
pub(super) const CALLEE_SAVED: [u8; 6] = [3, FP, 12, 13, 14, 15];

/// Where `uc_mcontext` begins in a `ucontext_t`.
const MCONTEXT_OFFSET: u64 = 40;
/// The DWARF number of each word of `struct sigcontext`.
const SIGCONTEXT: [u8; REGISTER_COUNT] =
    [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, FP, 3, 1, 0, 2, SP, IP];

/// The values of all registers, in DWARF's order: rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8 to
/// r15, rip.
pub type RegisterWords = [u64; REGISTER_COUNT];

/// A thread's general registers and instruction pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    words: RegisterWords,
    /// A bit for each register that has a value.
    known: u32,
    /// A bit for each register whose word is the address of its value. Few saved registers are
    /// ever needed, so they are not read until then. Never set for sp and ip.
    spilled: u32,
}

impl Registers {
    pub fn new(words: RegisterWords) -> Self {
        Self {
            words,
            known: (1 << REGISTER_COUNT) - 1,
            spilled: 0,
        }
    }

    #[inline]
    pub fn ip(&self) -> ProcessAddress {
        ProcessAddress(self.words[IP as usize])
    }

    #[inline]
    pub fn sp(&self) -> ProcessAddress {
        ProcessAddress(self.words[SP as usize])
    }

    #[inline]
    pub(crate) fn frame_pointer(&self, memory: &impl Memory) -> Result<ProcessAddress, End> {
        self.read(FP, memory).map(ProcessAddress)
    }

    /// Returns the result of the system call that the thread has just made.
    pub(crate) fn syscall_result(&self, memory: &impl Memory) -> Result<u64, End> {
        self.read(RESULT, memory)
    }

    #[inline]
    pub(crate) fn read(&self, register: u8, memory: &impl Memory) -> Result<u64, End> {
        let word = *self.words.get(register as usize).ok_or(End::BadTable)?;
        if self.known & (1 << register) == 0 {
            return Err(End::NoRule);
        }
        if self.spilled & (1 << register) == 0 {
            return Ok(word);
        }
        memory
            .read_u64(ProcessAddress(word))
            .ok_or(End::StackMissing)
    }

    #[inline]
    pub(crate) fn set(&mut self, register: u8, value: u64) {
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
    pub(crate) fn forget(&mut self, register: u8) {
        self.known &= !(1 << register);
    }

    /// Moves to the caller, where only the callee-saved registers keep their values.
    #[inline]
    pub(crate) fn return_to(&mut self, ip: ProcessAddress, sp: ProcessAddress) {
        self.known &= CALLEE_SAVED
            .iter()
            .fold(0, |mask, register| mask | 1 << register);
        self.set(IP, ip.0);
        self.set(SP, sp.0);
    }

    /// Moves to the caller through the frame record at `record`, unless `is_plausible` refuses its
    /// return address. A record is the caller's frame pointer, with the return address above it.
    #[inline]
    pub(crate) fn return_through_record(
        &mut self,
        record: ProcessAddress,
        memory: &impl Memory,
        is_plausible: impl FnOnce(ProcessAddress) -> bool,
    ) -> Result<(), End> {
        let ip = memory.read_u64(record.wrapping_add(WORD));
        let ip = ProcessAddress(ip.ok_or(End::StackMissing)?);
        if !is_plausible(ip) {
            return Err(End::NoRule);
        }
        self.return_to(ip, record.wrapping_add(2 * WORD));
        for register in CALLEE_SAVED {
            self.forget(register);
        }
        self.set_spilled(FP, record);
        Ok(())
    }

    /// Moves from a signal trampoline to the code that the signal interrupted.
    pub(crate) fn return_from_signal(&mut self, memory: &impl Memory) -> Result<(), End> {
        let mut address = self.sp().wrapping_add(MCONTEXT_OFFSET);
        for register in SIGCONTEXT {
            self.set(register, memory.read_u64(address).ok_or(End::StackMissing)?);
            address = address.wrapping_add(WORD);
        }
        Ok(())
    }
}

/// Returns DWARF's number for a 64-bit general register.
pub(super) fn dwarf_number(register: iced_x86::Register) -> Option<u8> {
    const BY_ENCODING: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr64().then(|| BY_ENCODING[register.number()])
}
