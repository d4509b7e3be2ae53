//! What is particular to x86-64.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

/// In the order that the probes copy them, which is DWARF's.
pub const REGISTER_NAMES: [&str; 17] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip",
];
/// perf's number for each of those.
pub const PERF_REGISTERS: [u32; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];
pub const STACK_POINTER: usize = 7;
pub const INSTRUCTION_POINTER: usize = 16;
/// A handler's frames begin at least this far below the code that it interrupted.
pub const MIN_SIGNAL_FRAME_BYTES: u64 = 1024;

/// Asks the CPU to bring these bytes into its cache, without waiting for them.
#[inline]
#[expect(unsafe_code, reason = "the instruction is an intrinsic")]
pub(crate) fn prefetch(bytes: &[u8]) {
    const CACHE_LINE: usize = 64;
    for line in bytes.chunks(CACHE_LINE) {
        // SAFETY: every x86-64 CPU has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}
