//! A thread as seen from outside, as `probes/inspect.h` lays it out.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::arch::RegisterWords;
use crate::stack::{IS_32_BIT, NO_USER_CONTEXT};
use crate::{GO_BIT, STACK_POINTER, SchedState, ScriptThread, TaskKey};

const ON_CPU: u16 = 0x100;
/// These two are those of `probes/stacks.h`.
const MAX_STACK_BYTES: u64 = 64 << 20;
const UNKNOWN_STACK_BYTES: u64 = 64 << 10;

/// One thread's scheduler state and saved registers, as the `inspect` iterator saw them.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ThreadSnapshot {
    key: u64,
    switches: u64,
    registers: RegisterWords,
    syscall: i64,
    futex: u64,
    thread_pointer: u64,
    stack_depth: u64,
    /// The thread's id in tracyd's pid namespace.
    pub tid: u32,
    /// The thread's id in its own pid namespace.
    pub own_tid: u32,
    state: u16,
    flags: u16,
    padding: u32,
}

impl ThreadSnapshot {
    /// Reads a list from [`crate::Probes::inspect`].
    pub fn list(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes
            .chunks(size_of::<Self>())
            .filter_map(|thread| Self::read_from_bytes(thread).ok())
    }

    pub fn key(&self) -> TaskKey {
        TaskKey::new(self.key).unwrap_or(TaskKey::MAX)
    }

    pub fn state(&self) -> SchedState {
        SchedState(self.state)
    }

    pub fn is_on_cpu(&self) -> bool {
        self.flags & ON_CPU != 0
    }

    pub fn is_32_bit(&self) -> bool {
        self.flags & IS_32_BIT != 0
    }

    /// Returns the registers in DWARF order, or `None` for a thread that is on a CPU or that the
    /// kernel runs for the program.
    pub fn registers(&self) -> Option<RegisterWords> {
        (self.flags & (ON_CPU | NO_USER_CONTEXT) == 0).then_some(self.registers)
    }

    /// Describes the thread for a [`crate::ScriptReader`] that looks for these languages.
    pub fn for_scripts(&self, languages: u32) -> Option<ScriptThread> {
        let registers = self.registers().filter(|_| languages & !GO_BIT != 0)?;
        let depth = Some(self.stack_depth).filter(|&it| it <= MAX_STACK_BYTES);
        let top = registers[STACK_POINTER].checked_add(depth.unwrap_or(UNKNOWN_STACK_BYTES))?;
        Some(ScriptThread {
            registers,
            stack_start: registers[STACK_POINTER],
            stack_end: top,
            thread_pointer: self.thread_pointer,
            futex: self.futex,
            languages: languages.into(),
        })
    }

    /// The number of the 64-bit system call that it is in.
    pub fn syscall(&self) -> Option<i64> {
        (self.flags == 0 && self.syscall >= 0).then_some(self.syscall)
    }

    /// Whether the thread was off every CPU from this snapshot until a later one.
    pub fn stood_still_until(&self, later: &Self) -> bool {
        !self.is_on_cpu()
            && !later.is_on_cpu()
            && (self.tid, self.switches) == (later.tid, later.switches)
    }
}
