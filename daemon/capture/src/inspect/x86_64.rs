//! The parts of inspection that are specific to x86-64.

use nix::libc::{FUTEX_CMD_MASK, FUTEX_WAIT_BITSET, SYS_futex, SYS_restart_syscall};
use tracyd_ebpf::ThreadSnapshot;

use super::memory::LiveMemory;
use super::mutex::FutexCall;

/// The DWARF numbers of rdi, rsi and rdx.
const ARGUMENTS: [usize; 3] = [5, 4, 1];
const INSTRUCTION_POINTER: usize = 16;
/// `mov r9, [rsp + 8]; syscall`, in the C library's `syscall` function.
const GENERIC_SYSCALL: [u8; 7] = [0x4c, 0x8b, 0x4c, 0x24, 0x08, 0x0f, 0x05];

/// The futex call that a thread is in, unless it came through `syscall`. The locks of Rust, Abseil
/// and libstdc++ come that way, with any data behind their futex, and glibc's mutexes never do.
pub fn futex_call(thread: &ThreadSnapshot, memory: &LiveMemory) -> Option<FutexCall> {
    let registers = thread.registers()?;
    let [address, operation, expected] = ARGUMENTS.map(|number| registers[number]);
    let call = FutexCall {
        address,
        operation: operation as i32,
        expected: expected as u32,
    };
    let number = thread.syscall()?;
    // A wait with a deadline resumes under another number once the thread has been stopped.
    let resumed =
        number == SYS_restart_syscall && call.operation & FUTEX_CMD_MASK == FUTEX_WAIT_BITSET;
    if number != SYS_futex && !resumed {
        return None;
    }
    let code = registers[INSTRUCTION_POINTER].checked_sub(GENERIC_SYSCALL.len() as u64)?;
    (memory.read::<[u8; 7]>(code)? != GENERIC_SYSCALL).then_some(call)
}
