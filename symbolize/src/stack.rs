//! The memory that unwinding reads, and the frames that it gives.

use std::fmt;

use crate::address::{ModuleOffset, ProcessAddress};

/// The copied memory of a thread. It should begin 128 bytes below the stack pointer, since tables
/// may place saved registers in the red zone.
pub trait Memory {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64>;
}

/// One frame of a native stack. `M` is the caller's name for a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame<M> {
    pub module: M,
    /// The offset to look up. For a caller it lies inside the call instruction. It is exact for the
    /// leaf, for a frame that a signal interrupted and for a signal trampoline.
    pub offset: ModuleOffset,
    /// The stack pointer while this frame's function ran. The frame's own data lies between it and
    /// the caller's, so an interpreter's frame that lives on the native stack matches one frame.
    pub stack_pointer: ProcessAddress,
    /// Whether a frame pointer or a similar guess led here. If the code before keeps no frame
    /// pointer, frames are missing in between.
    pub by_frame_pointer: bool,
}

/// Why a stack ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The last frame is the thread's entry point.
    Complete,
    /// The last frame returns to zero, or to another value that is no address. Fibers and coroutines
    /// end their stacks so, but the stack may also have been overwritten.
    ZeroReturn,
    /// The next frame lies in memory that was not copied.
    StackMissing,
    /// The next address is in no executable mapping.
    NoMapping,
    /// Neither a table, the code nor a frame pointer leads to the caller.
    NoRule,
    /// The unwind table is damaged or over a limit.
    BadTable,
    /// The rule does not lead up the stack.
    NoProgress,
    /// The stack has more than [`MAX_FRAMES`](crate::MAX_FRAMES) frames.
    DepthLimit,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Complete => "complete",
            Self::ZeroReturn => "a return address of zero",
            Self::StackMissing => "stack memory missing",
            Self::NoMapping => "address in no mapping",
            Self::NoRule => "no unwind rule",
            Self::BadTable => "bad unwind table",
            Self::NoProgress => "no progress up the stack",
            Self::DepthLimit => "too many frames",
        })
    }
}

/// How the walk came to a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// A sample or a signal stopped the thread here, so the instruction pointer is exact.
    Interrupted,
    /// An unwind rule gave a return address.
    Return,
    /// A frame pointer or a similar guess gave a return address.
    FramePointer,
}

/// An offset in an image, and how the thread came to be there.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub offset: ModuleOffset,
    /// Whether the offset is a return address, and not the place of a sample or a signal.
    pub after_call: bool,
}

impl Place {
    /// Returns an offset inside the instruction in progress. A call that never returns may be the
    /// last of its function, and then the return address belongs to the next function.
    #[inline]
    pub fn lookup(self) -> ModuleOffset {
        self.offset.wrapping_sub(self.after_call.into())
    }
}
