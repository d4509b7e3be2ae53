//! What is particular to arm64.

const REGISTER_COUNT: usize = 33;

/// The probes copy the registers in this order, which is DWARF's.
pub const REGISTER_NAMES: [&str; REGISTER_COUNT] = [
    "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14",
    "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27",
    "x28", "x29", "x30", "sp", "pc",
];
/// perf's number for each of those.
pub const PERF_REGISTERS: [u32; REGISTER_COUNT] = [
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
    26, 27, 28, 29, 30, 31, 32,
];
pub const STACK_POINTER: usize = 31;
/// Go code keeps the address of the running goroutine here.
pub const GOROUTINE_REGISTER: usize = 28;
pub const INSTRUCTION_POINTER: usize = 32;
/// A handler's frames begin at least this far below the code that it interrupted.
pub const MIN_SIGNAL_FRAME_BYTES: u64 = 4096;
/// Whether the kernel offers a breakpoint's trap to a tracepoint.
pub(crate) const TRACES_TRAPS: bool = false;
/// Whether a page that has not been used lately may fault even on a machine with one NUMA node.
pub(crate) const HIDES_UNUSED_PAGES: bool = true;

/// Asks the CPU to bring these bytes into its cache, without waiting for them.
#[inline]
#[expect(unsafe_code, reason = "the instruction has no stable intrinsic")]
pub(crate) fn prefetch(bytes: &[u8]) {
    const CACHE_LINE: usize = 64;
    for line in bytes.chunks(CACHE_LINE) {
        // SAFETY: every arm64 CPU has the instruction, and it never faults.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line.as_ptr(), options(nostack, preserves_flags, readonly));
        }
    }
}
