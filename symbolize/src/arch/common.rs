//! The types that all architectures share.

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
pub(crate) struct CodeRule<S> {
    pub step: S,
    /// If set, the step's base is not in its register but this many bytes above the stack pointer.
    pub base_slot: Option<u16>,
}

/// A way in which a frame that has no rule may end. `S` is the architecture's `Step`.
pub(crate) enum Guess<S> {
    /// The frame pointer points at this frame's own record.
    FramePointer,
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
    /// Whether its entries are 32-bit distances from the table, and not pointers.
    pub is_relative: bool,
    /// The number of entries, if the code checks the index against it.
    pub length: Option<u64>,
}

impl JumpTable {
    pub fn entry_size(self) -> u64 {
        if self.is_relative { 4 } else { 8 }
    }
}
