//! Turns a probe's copy of a stack into the frames that a recording holds.

use tracyd_ebpf::{RegisterWords, StackCopy};
use tracyd_recording::{Frame, ModuleId, StackEnd};
use tracyd_symbolize::{End, Memory, ProcessAddress, Registers, Unwinder};

use crate::process::mappings::CodeAt;
use crate::symbols::kallsyms::Kallsyms;

struct Copied<'a>(&'a StackCopy<'a>);

impl Memory for Copied<'_> {
    #[inline]
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        self.0.read_u64(address.0)
    }
}

/// What a return address of zero is taken for.
#[derive(Clone, Copy, PartialEq)]
enum AtZero {
    /// The first frame of a fiber.
    Fiber,
    /// An overwritten stack, which in a crash is more likely.
    Damage,
}

/// Unwinds stacks for one thread, and reuses its buffers from one stack to the next.
#[derive(Default)]
pub struct StackWalker {
    unwinder: Unwinder,
    unwound: Vec<tracyd_symbolize::Frame<ModuleId>>,
    frames: Vec<Frame>,
}

impl StackWalker {
    /// Unwinds a sample, and puts the kernel's frames at `addresses` above the program's if the
    /// user may see them. `code` is `None` in the middle of an exec, when the registers and the
    /// mappings belong to different programs.
    #[inline]
    pub fn walk_sample(
        &mut self,
        code: Option<CodeAt>,
        copy: &StackCopy,
        kernel: Option<&Kallsyms>,
        addresses: &[u64],
    ) -> (&[Frame], StackEnd) {
        copy.prefetch();
        let end = self.walk_copy(code, copy, AtZero::Fiber);
        if let Some(kernel) = kernel.filter(|_| !addresses.is_empty()) {
            (self.frames).splice(..0, kernel.frames(addresses.iter().copied()));
        }
        (&self.frames, end)
    }

    /// Unwinds a thread at a signal. The caller interns the frames only if they are going to be
    /// shown, since interned frames get symbolized.
    pub fn list(&mut self, code: Option<CodeAt>, copy: &StackCopy) -> (Vec<Frame>, StackEnd) {
        let end = self.walk_copy(code, copy, AtZero::Damage);
        (self.frames.clone(), end)
    }

    /// Returns the highest address that the chain of callers shows to be on the same stack as the
    /// innermost frame, and why the chain ends.
    pub fn stack_extent(&mut self, code: CodeAt, copy: &StackCopy) -> Option<(u64, End)> {
        let registers = Registers::new(copy.registers()?);
        let end = (self.unwinder).unwind(code.space(), registers, &Copied(copy), &mut self.unwound);
        // A signal frame may lead to another stack, which lies outside the copy.
        let pointers = self.unwound.iter().map(|frame| frame.stack_pointer.0);
        let copied = pointers.take_while(|&sp| copy.read_u64(sp).is_some());
        Some((copied.max()?, end))
    }

    /// Unwinds a thread that is off its CPU, from its process's live memory.
    pub fn walk_live(
        &mut self,
        code: CodeAt,
        registers: RegisterWords,
        memory: &impl Memory,
    ) -> (Vec<Frame>, StackEnd) {
        let end = self.walk(code, registers, memory, false, AtZero::Fiber);
        (self.frames.clone(), end)
    }

    #[inline]
    fn walk_copy(&mut self, code: Option<CodeAt>, copy: &StackCopy, at_zero: AtZero) -> StackEnd {
        self.frames.clear();
        match code.zip(copy.registers()) {
            None => StackEnd::NoUserContext,
            Some(_) if copy.is_32_bit() => StackEnd::NoUnwindRule,
            Some((code, registers)) => {
                self.walk(code, registers, &Copied(copy), copy.is_truncated(), at_zero)
            }
        }
    }

    #[inline]
    fn walk(
        &mut self,
        code: CodeAt,
        registers: RegisterWords,
        memory: &impl Memory,
        is_truncated: bool,
        at_zero: AtZero,
    ) -> StackEnd {
        let end = (self.unwinder).unwind(
            code.space(),
            Registers::new(registers),
            memory,
            &mut self.unwound,
        );
        let end = match end {
            End::ZeroReturn if at_zero == AtZero::Damage => StackEnd::UnmappedCode,
            End::Complete | End::ZeroReturn
                if self.unwound.iter().any(|it| it.by_frame_pointer) =>
            {
                StackEnd::CompleteByFramePointers
            }
            End::Complete | End::ZeroReturn => StackEnd::Complete,
            End::StackMissing if is_truncated => StackEnd::Truncated,
            End::StackMissing => StackEnd::UnreadableStack,
            End::DepthLimit => StackEnd::Truncated,
            End::NoMapping => StackEnd::UnmappedCode,
            End::NoRule => StackEnd::NoUnwindRule,
            End::BadTable | End::NoProgress => StackEnd::BadUnwindRule,
        };
        self.frames.clear();
        let frames = self.unwound.iter();
        (self.frames).extend(frames.map(|frame| code.frame(frame.module, frame.offset)));
        end
    }
}
