//! The order of the registers that the probes copy, which is DWARF's.

pub const REGISTER_NAMES: [&str; 17] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip",
];
pub const STACK_POINTER: usize = 7;
pub const INSTRUCTION_POINTER: usize = 16;
/// A handler's frames begin at least this far below the code that it interrupted.
pub const SMALLEST_SIGNAL_FRAME: u64 = 1024;
