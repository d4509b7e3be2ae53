//! The registers, and the two layouts in which they are saved: signal frames and frame records.

use std::sync::LazyLock;

use gimli::RegisterRule;

use super::abi::WORD;
use crate::address::ProcessAddress;
use crate::arch::saved::RegisterValues;
use crate::stack::{End, Memory};

pub(crate) const REGISTER_COUNT: usize = 33;
/// The result of a system call is in x0.
pub(crate) const SYSCALL_RESULT: u8 = 0;
pub(crate) const FP: u8 = 29;
/// The link register, in which a call leaves its return address.
pub(super) const LR: u8 = 30;
pub(crate) const SP: u8 = 31;
pub(crate) const IP: u8 = 32;
/// The column of an unwind table that holds the return address.
pub(crate) const RETURN_ADDRESS: u8 = LR;
/// The rule for that column in a row that has none. The link register has a value only in the
/// innermost frame and in one that a signal interrupted, so no other frame can use it.
pub(crate) const UNSTATED_RETURN_ADDRESS: Option<RegisterRule<usize>> =
    Some(RegisterRule::SameValue);
/// A function has to preserve x19 to x29.
pub(super) const CALLEE_SAVED: [u8; 11] = [19, 20, 21, 22, 23, 24, 25, 26, 27, 28, FP];

/// Where a signal frame has x0. The other registers follow in DWARF's order.
const REGISTERS_IN_SIGNAL_FRAME: u64 = 312;
/// A larger frame is not searched for its return address.
const MAX_SEARCHED_FRAME: u64 = 64 << 10;

/// The bits in which pointer authentication keeps a signature. They lie between the highest bit of
/// an address and bit 55, and kernels differ in that width.
static SIGNATURE: LazyLock<u64> = LazyLock::new(|| {
    // The kernel loads a position-independent program into the upper half of the address space.
    let width = match cfg!(target_arch = "aarch64") {
        true => (&raw const SIGNATURE).addr().ilog2() + 1,
        false => 48,
    };
    (1 << 55) - (1 << width)
});

/// Returns the value of a register that is the same in every frame. The size of a frame with SVE's vectors
/// depends on their length, which few programs change from the kernel's default.
pub(crate) fn constant_register(number: u16) -> Option<u64> {
    const VECTOR_WORDS: u16 = 46;
    static VECTOR_BYTES: LazyLock<Option<u64>> = LazyLock::new(|| {
        let text = std::fs::read_to_string("/proc/sys/abi/sve_default_vector_length").ok()?;
        text.trim().parse().ok()
    });
    (number == VECTOR_WORDS).then_some(())?;
    VECTOR_BYTES.map(|it| it / WORD)
}

/// Returns a return address without its signature.
#[inline]
pub(super) fn unsigned(address: u64) -> u64 {
    address & !*SIGNATURE
}

/// Returns the return address of a thread that has entered a function and not yet made its frame.
pub fn entry_return_address(registers: &RegisterWords, _word_at_sp: u64) -> u64 {
    unsigned(registers[usize::from(LR)])
}

/// Whether a thread is still in the call that began at the stack pointer `entry`, if its stack tells.
/// The call's return address is then in the link register, or anywhere in the callee's frame.
pub fn holds_call(
    registers: &RegisterWords,
    entry: u64,
    return_address: u64,
    read: impl Fn(u64) -> Option<u64>,
) -> Option<bool> {
    let is_it = |word| unsigned(word) == return_address;
    let size = entry
        .checked_sub(registers[usize::from(SP)])
        .filter(|&it| it > 0)?;
    if is_it(registers[usize::from(LR)]) {
        return None;
    }
    for depth in (WORD..=size.min(MAX_SEARCHED_FRAME)).step_by(WORD as usize) {
        if is_it(read(entry - depth)?) {
            return Some(true);
        }
    }
    (size <= MAX_SEARCHED_FRAME).then_some(false)
}

/// The values of all registers, in DWARF's order: x0 to x30, sp, pc.
pub type RegisterWords = [u64; REGISTER_COUNT];

/// A thread's general registers and program counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    pub(crate) values: RegisterValues<REGISTER_COUNT>,
    /// A frame record may lie anywhere in its frame, so it gives only a lower bound for the
    /// caller's stack pointer.
    pub(super) has_exact_sp: bool,
}

impl Registers {
    pub fn new(words: RegisterWords) -> Self {
        Self {
            values: RegisterValues::new(words),
            has_exact_sp: true,
        }
    }

    /// Moves to the caller, where only the callee-saved registers keep their values.
    #[inline]
    pub(crate) fn return_to(&mut self, ip: ProcessAddress, sp: ProcessAddress) {
        self.values.keep_only(CALLEE_SAVED);
        self.values.set(IP, unsigned(ip.0));
        self.values.set(SP, sp.0);
        self.has_exact_sp = true;
    }

    /// Assumes that the callees have left all other registers alone too, as assembly may rely on for
    /// its own routines. A step that follows has to be checked.
    pub(crate) fn assume_scratch_kept(&mut self) {
        self.values.assume_known(0..CALLEE_SAVED[0]);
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
        let signed = memory.read_u64(record.wrapping_add(WORD));
        let ip = ProcessAddress(unsigned(signed.ok_or(End::StackMissing)?));
        is_plausible(ip).then_some(()).ok_or(End::NoRule)?;
        self.values.keep_only([]);
        self.return_to(ip, record.wrapping_add(2 * WORD));
        self.values.set_spilled(FP, record);
        self.has_exact_sp = false;
        Ok(())
    }

    /// Moves from a signal trampoline to the code that the signal interrupted.
    pub(crate) fn return_from_signal(&mut self, memory: &impl Memory) -> Result<(), End> {
        // The kernel puts a frame record right above the signal frame, whose size varies.
        let start = match self.has_exact_sp {
            true => self.sp(),
            false => self.signal_frame_below(self.frame_pointer(memory)?, memory)?,
        };
        let mut words = [0; REGISTER_COUNT];
        for (word, index) in words.iter_mut().zip(0..) {
            let address = start.wrapping_add(REGISTERS_IN_SIGNAL_FRAME + index * WORD);
            *word = memory.read_u64(address).ok_or(End::StackMissing)?;
        }
        *self = Self::new(words);
        Ok(())
    }

    /// Finds the signal frame that has the same x29 and x30 as `record`.
    fn signal_frame_below(
        &self,
        record: ProcessAddress,
        memory: &impl Memory,
    ) -> Result<ProcessAddress, End> {
        let pair = |at: ProcessAddress| {
            memory
                .read_u64(at)
                .zip(memory.read_u64(at.wrapping_add(WORD)))
        };
        let wanted = pair(record).ok_or(End::StackMissing)?;
        let lowest = self.sp().0.max(record.0.saturating_sub(MAX_SEARCHED_FRAME));
        let mut starts = (lowest..record.0)
            .step_by(2 * WORD as usize)
            .map(ProcessAddress);
        (starts.find(|it| {
            pair(it.wrapping_add(REGISTERS_IN_SIGNAL_FRAME + u64::from(FP) * WORD)) == Some(wanted)
        }))
        .ok_or(End::NoRule)
    }
}
