//! The registers, and the two layouts in which they are saved: signal frames and frame records.

use gimli::RegisterRule;

use super::abi::WORD;
use crate::address::ProcessAddress;
use crate::arch::saved::RegisterValues;
use crate::stack::{End, Memory};

pub(crate) const REGISTER_COUNT: usize = 17;
/// The result of a system call is in rax.
pub(crate) const SYSCALL_RESULT: u8 = 0;
pub(crate) const FP: u8 = 6;
pub(crate) const SP: u8 = 7;
pub(crate) const IP: u8 = 16;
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

/// No register of an unwind table is the same in every frame.
pub(crate) fn constant_register(_number: u16) -> Option<u64> {
    None
}

/// Returns the return address of a thread that has entered a function and not yet made its frame.
pub fn entry_return_address(_registers: &RegisterWords, word_at_sp: u64) -> u64 {
    word_at_sp
}

/// Whether a thread is still in the call that began at the stack pointer `entry`, if its stack tells.
pub fn holds_call(
    _registers: &RegisterWords,
    entry: u64,
    return_address: u64,
    read: impl Fn(u64) -> Option<u64>,
) -> Option<bool> {
    Some(read(entry)? == return_address)
}

/// The values of all registers, in DWARF's order: rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8 to
/// r15, rip.
pub type RegisterWords = [u64; REGISTER_COUNT];

/// A thread's general registers and instruction pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    pub(crate) values: RegisterValues<REGISTER_COUNT>,
}

impl Registers {
    pub fn new(words: RegisterWords) -> Self {
        let values = RegisterValues::new(words);
        Self { values }
    }

    /// Moves to the caller, where only the callee-saved registers keep their values.
    #[inline]
    pub(crate) fn return_to(&mut self, ip: ProcessAddress, sp: ProcessAddress) {
        self.values.keep_only(CALLEE_SAVED);
        self.values.set(IP, ip.0);
        self.values.set(SP, sp.0);
    }

    /// Assumes that the callees have left all other registers alone too, as assembly may rely on for
    /// its own routines. A step that follows has to be checked.
    pub(crate) fn assume_scratch_kept(&mut self) {
        let scratch = (0..IP).filter(|it| !CALLEE_SAVED.contains(it));
        self.values.assume_known(scratch);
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
        self.values.keep_only([]);
        self.return_to(ip, record.wrapping_add(2 * WORD));
        self.values.set_spilled(FP, record);
        Ok(())
    }

    /// Moves from a signal trampoline to the code that the signal interrupted.
    pub(crate) fn return_from_signal(&mut self, memory: &impl Memory) -> Result<(), End> {
        let mut address = self.sp().wrapping_add(MCONTEXT_OFFSET);
        for register in SIGCONTEXT {
            self.values
                .set(register, memory.read_u64(address).ok_or(End::StackMissing)?);
            address = address.wrapping_add(WORD);
        }
        Ok(())
    }
}

/// DWARF's number for each general register, in the order in which instructions number them.
pub(super) const BY_ENCODING: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

/// Returns DWARF's number for a 64-bit general register.
pub(super) fn dwarf_number(register: iced_x86::Register) -> Option<u8> {
    register.is_gpr64().then(|| BY_ENCODING[register.number()])
}
