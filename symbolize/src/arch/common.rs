//! The types that all architectures share.

use super::{FP, IP, Instruction, Registers, SP, SYSCALL_RESULT, WORD};
use crate::address::ProcessAddress;
use crate::stack::{End, Memory};

/// Two stacks are at least a page apart.
pub(super) const MIN_STACK_DISTANCE: u64 = 4096;

/// The instructions of one image. All addresses are offsets in its module.
pub(crate) trait MachineCode {
    /// Returns as much of `size` bytes at `address` as can be read.
    fn code(&self, address: u64, size: u64) -> Vec<u8>;

    /// Returns up to `size` bytes that end at `address`.
    fn code_before(&self, address: u64, size: u64) -> Vec<u8>;

    fn is_code(&self, address: u64) -> bool;

    fn entry_point(&self) -> u64;
}

/// A place where the unwinder has to know more than the instructions' effect on the stack.
pub(crate) enum Landmark {
    /// The first function of a thread.
    Entry,
    /// The code between the system call of a `clone` and the branch that parts parent from child.
    AfterClone,
}

/// An unwind rule that was derived from machine code. `S` is the architecture's `Step`.
#[derive(Clone, Copy)]
pub(crate) enum CodeRule<S> {
    Step(S),
    #[allow(dead_code, reason = "only x86-64 realigns its stack so")]
    /// The step's base is not its register, but is saved this many words from where that points.
    Realigned(i16, S),
    /// The step holds if an indirect jump is a tail call. But the jump may be a return, to an address
    /// that the function takes off the stack, or already has in this register.
    Jump(Option<u8>, S),
}

impl<S: Copy> CodeRule<S> {
    pub fn step(self) -> S {
        let (Self::Step(step) | Self::Realigned(_, step) | Self::Jump(_, step)) = self;
        step
    }
}

/// A way in which a frame that has no rule may end. `S` is the architecture's `Step`.
pub(crate) enum Guess<S> {
    /// The frame pointer points at this frame's own record.
    FramePointer,
    #[allow(
        dead_code,
        reason = "only x86-64 has the return address at a frame's end"
    )]
    /// This step leads to the caller, if it leads to a return address.
    Step(S),
}

/// Where control goes after an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    /// A call, a system call or a trap that may return, with its target if it states one.
    Call(Option<u64>),
    Jump(u64),
    /// A conditional jump.
    Branch(u64),
    IndirectJump,
    Return,
    /// A trap, after which nothing runs.
    Stop,
}

/// What the kernel does with an instruction that a uprobe has replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probing {
    Emulated,
    /// It single-steps a copy, which takes several times as long.
    Stepped,
    /// It refuses the probe, or some version runs the instruction wrongly.
    Unsafe,
}

/// Where an indirect jump takes its target from.
#[derive(Clone, Copy)]
pub(crate) enum IndirectTarget {
    /// The jump of a `switch`, with its table if that was found.
    Switch(Option<JumpTable>),
    /// An array of pointers, which may lead to labels or to functions.
    Array(Option<JumpTable>),
    /// A single pointer in memory, with its address if that is fixed.
    Pointer(Option<u64>),
    /// The register with this DWARF number.
    Register(u8),
}

impl IndirectTarget {
    pub fn table(self) -> Option<JumpTable> {
        match self {
            Self::Switch(table) | Self::Array(table) => table,
            Self::Pointer(_) | Self::Register(_) => None,
        }
    }
}

/// The table of an indirect jump.
#[derive(Clone, Copy)]
pub(crate) struct JumpTable {
    pub address: u64,
    /// Without this, its entries are pointers.
    pub distances: Option<Distances>,
    /// The number of entries, if the code checks the index against it.
    pub length: Option<u64>,
}

impl JumpTable {
    pub fn entry_size(self) -> u64 {
        self.distances.map_or(WORD, |it| it.size)
    }
}

/// How the entries of a jump table give addresses: `from + (entry << shift)`.
#[derive(Clone, Copy)]
pub(crate) struct Distances {
    pub from: u64,
    /// The size of an entry, from 1 to 4 bytes.
    pub size: u64,
    pub is_signed: bool,
    pub shift: u32,
}

impl Distances {
    pub fn target(self, entry: &[u8]) -> u64 {
        let is_negative = self.is_signed && entry.last().is_some_and(|it| it.cast_signed() < 0);
        let mut bytes = [if is_negative { u8::MAX } else { 0 }; WORD as usize];
        bytes[..entry.len()].copy_from_slice(entry);
        (self.from).wrapping_add(u64::from_le_bytes(bytes) << self.shift)
    }
}

impl Registers {
    #[inline]
    pub fn ip(&self) -> ProcessAddress {
        self.values.address(IP)
    }

    #[inline]
    pub fn sp(&self) -> ProcessAddress {
        self.values.address(SP)
    }

    #[inline]
    pub(crate) fn frame_pointer(&self, memory: &impl Memory) -> Result<ProcessAddress, End> {
        self.values.read(FP, memory).map(ProcessAddress)
    }

    /// Returns the result of the system call that the thread has just made.
    pub(crate) fn syscall_result(&self, memory: &impl Memory) -> Result<u64, End> {
        self.values.read(SYSCALL_RESULT, memory)
    }
}

impl Instruction {
    /// Returns where a jump leads, conditional or not.
    pub fn jump_target(&self) -> Option<u64> {
        match self.flow() {
            Flow::Jump(target) | Flow::Branch(target) => Some(target),
            _ => None,
        }
    }

    /// Returns where a jump or a call leads.
    pub fn direct_target(&self) -> Option<u64> {
        match self.flow() {
            Flow::Call(target) => target,
            _ => self.jump_target(),
        }
    }
}

/// A method without branches that returns a constant or a member, and what it takes to run it.
pub(crate) struct Getter<'a, C> {
    pub code: &'a C,
    /// The address of the module's offset 0.
    pub base: u64,
    pub read: &'a dyn Fn(u64) -> Option<u64>,
    /// Whether the function at an offset returns the word that its argument points to.
    pub returns_first_word: &'a dyn Fn(u64) -> bool,
}

/// What the prologue of one part of a Windows function does.
#[allow(dead_code, reason = "only x86-64 unwinds Windows code")]
pub(crate) struct UnwindInfo {
    pub start: u64,
    /// The frame register, with a sixteenth of its offset in the high four bits.
    pub frame: u8,
    /// The slots of the unwind codes. The prologue's last instruction comes first.
    pub codes: Vec<[u8; 2]>,
}
