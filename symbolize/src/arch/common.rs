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
