//! Finds the futex on which a thread waits.

use nix::libc::{FUTEX_CMD_MASK, FUTEX_WAIT_BITSET, SYS_futex, SYS_restart_syscall};
use tracyd_ebpf::{INSTRUCTION_POINTER, ThreadSnapshot};
use tracyd_sys::arch::{GENERIC_SYSTEM_CALL, SYSTEM_CALL_ARGUMENTS, pending_system_call};

use super::mutex::FutexCall;
use crate::process::live_memory::LiveMemory;

/// The futex call that a thread is in, unless it came through `syscall`. The locks of Rust, Abseil
/// and libstdc++ come that way, with any data behind their futex, and glibc's mutexes never do.
pub fn futex_call(thread: &ThreadSnapshot, memory: &LiveMemory) -> Option<FutexCall> {
    let registers = thread.registers()?;
    let [address, operation, expected] = SYSTEM_CALL_ARGUMENTS.map(|number| registers[number]);
    let call = FutexCall {
        address,
        operation: operation as i32,
        expected: expected as u32,
    };
    let ip = registers[INSTRUCTION_POINTER];
    let (number, end) = match thread.syscall() {
        Some(number) => (number, ip),
        None => (
            pending_system_call(&registers, memory.read(ip)?)?,
            ip.checked_add(4)?,
        ),
    };
    // A wait with a deadline resumes under another number once the thread has been stopped.
    let resumed =
        number == SYS_restart_syscall && call.operation & FUTEX_CMD_MASK == FUTEX_WAIT_BITSET;
    if number != SYS_futex && !resumed {
        return None;
    }
    let code = end.checked_sub(GENERIC_SYSTEM_CALL.len() as u64)?;
    (memory.read::<[u8; GENERIC_SYSTEM_CALL.len()]>(code)? != GENERIC_SYSTEM_CALL).then_some(call)
}
