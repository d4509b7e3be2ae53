//! What is particular to x86-64.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

const REGISTER_COUNT: usize = 17;

/// The probes copy the registers in this order, which is DWARF's.
pub const REGISTER_NAMES: [&str; REGISTER_COUNT] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip",
];
/// perf's number for each of those.
pub const PERF_REGISTERS: [u32; REGISTER_COUNT] =
    [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];
pub const STACK_POINTER: usize = 7;
/// Go code keeps the address of the running goroutine here.
pub const GOROUTINE_REGISTER: usize = 14;
pub const INSTRUCTION_POINTER: usize = 16;
/// A handler's frames begin at least this far below the code that it interrupted.
pub const MIN_SIGNAL_FRAME_BYTES: u64 = 1024;
/// Whether the kernel offers a breakpoint's trap to a tracepoint.
pub(crate) const TRACES_TRAPS: bool = true;
/// Whether a page that has not been used lately may fault even on a machine with one NUMA node.
pub(crate) const HIDES_UNUSED_PAGES: bool = false;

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
