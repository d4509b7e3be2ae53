//! From a probe's copy of a stack to a stack in the recording.

use tracyd_ebpf::StackCopy;
use tracyd_recording::{Frame, Lane, ModuleId, StackEnd, StackId};
use tracyd_symbolize::{AddressSpace, End, Memory, Registers, Unwinder};

struct Copied<'a>(&'a StackCopy<'a>);

impl Memory for Copied<'_> {
    #[inline]
    fn read_u64(&self, address: u64) -> Option<u64> {
        self.0.read_u64(address)
    }
}

#[derive(Default)]
pub struct Stacks {
    unwinder: Unwinder,
    unwound: Vec<tracyd_symbolize::Frame<ModuleId>>,
    frames: Vec<Frame>,
}

impl Stacks {
    /// `space` is `None` in the middle of an exec, when the registers and the mappings belong to
    /// different programs.
    pub fn intern(
        &mut self,
        lane: &mut Lane,
        space: Option<&AddressSpace<ModuleId>>,
        copy: &StackCopy,
    ) -> StackId {
        let Some((space, registers)) = space.zip(copy.registers()) else {
            return lane.intern_stack(&[], StackEnd::NoUserContext);
        };
        if copy.is_32_bit() {
            return lane.intern_stack(&[], StackEnd::NoUnwindRule);
        }
        self.unwind(lane, space, registers, &Copied(copy), copy.is_truncated())
    }

    /// `is_truncated` says that `memory` may end short of the stack's top.
    #[inline]
    pub fn unwind(
        &mut self,
        lane: &mut Lane,
        space: &AddressSpace<ModuleId>,
        registers: [u64; 17],
        memory: &impl Memory,
        is_truncated: bool,
    ) -> StackId {
        let end =
            match self
                .unwinder
                .unwind(space, Registers::new(registers), memory, &mut self.unwound)
            {
                End::Complete => StackEnd::Complete,
                End::StackMissing if is_truncated => StackEnd::Truncated,
                End::StackMissing => StackEnd::UnreadableStack,
                End::DepthLimit => StackEnd::Truncated,
                End::NoMapping => StackEnd::UnmappedCode,
                End::NoRule => StackEnd::NoUnwindRule,
                End::BadTable | End::NoProgress => StackEnd::BadUnwindRule,
            };
        self.frames.clear();
        self.frames.extend(self.unwound.iter().map(|frame| Frame {
            module: frame.module,
            offset: frame.offset,
        }));
        lane.intern_stack(&self.frames, end)
    }
}
