//! A thread at a uprobe, as `probes/hits.h` describes it.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::arch::{INSTRUCTION_POINTER, RegisterWords, STACK_POINTER};
use crate::stack::PAGE_SIZE;
use crate::{StackCopy, TaskKey};

const ON_THREAD_STACK: u16 = 1;

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    task: u64,
    registers: RegisterWords,
    status_flags: u64,
    word_at_sp: u64,
    thread_top: u64,
    goroutine_top: u64,
    lost: u64,
    pages: u64,
}

/// A thread's state just before it executes a probed instruction.
#[derive(Clone, Copy, Debug)]
pub struct Hit<'a> {
    pub task: TaskKey,
    pub registers: &'a RegisterWords,
    /// The flags that conditional jumps test.
    pub status_flags: u64,
    pub word_at_sp: u64,
    /// Whether the stack is plainly the thread's own. If not, it may be that or a fiber's.
    pub is_on_thread_stack: bool,
    /// The top of the thread's own stack, if that is not far above the stack pointer.
    pub thread_top: Option<u64>,
    /// The top of the goroutine's stack, if the registers look like those of Go code.
    pub goroutine_top: Option<u64>,
    /// How many of the session's hits were lost before this one.
    pub lost: u64,
    stack: &'a [u8],
}

impl<'a> Hit<'a> {
    pub(crate) fn parse(flags: u16, body: &'a [u8]) -> Option<Self> {
        let (layout, pages) = Layout::ref_from_prefix(body).ok()?;
        let skipped = layout.registers[STACK_POINTER] % PAGE_SIZE;
        let copied = skipped as usize..layout.pages.checked_mul(PAGE_SIZE)? as usize;
        Some(Self {
            task: TaskKey::new(layout.task)?,
            registers: &layout.registers,
            status_flags: layout.status_flags,
            word_at_sp: layout.word_at_sp,
            is_on_thread_stack: flags & ON_THREAD_STACK != 0,
            thread_top: Some(layout.thread_top).filter(|&top| top != 0),
            goroutine_top: Some(layout.goroutine_top).filter(|&top| top != 0),
            lost: layout.lost,
            stack: pages.get(copied).unwrap_or_default(),
        })
    }

    /// The address of the probed instruction.
    pub fn address(&self) -> u64 {
        self.registers[INSTRUCTION_POINTER]
    }

    pub fn stack_pointer(&self) -> u64 {
        self.registers[STACK_POINTER]
    }

    /// The innermost few pages of a stack that may be a fiber's. For any other it has no memory.
    pub fn stack(&self) -> StackCopy<'a> {
        StackCopy::new(self.registers, self.stack, true, false)
    }
}
