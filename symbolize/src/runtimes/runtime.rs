//! The interface between the unwinder and a runtime's plug-in.

use std::ops::Range;

use crate::address::{ModuleOffset, ProcessAddress};
use crate::arch::runtimes::Transfer;
use crate::arch::{Instruction, Step};
use crate::elf::Image;
use crate::scripts::Language;
use crate::stack::{Arrival, End, Place};

/// What a language runtime knows about its own stacks.
///
/// Every plug-in is asked about every image, so each method has to recognize its runtime first.
/// The defaults have no opinion. Only `search` and the two `leave` methods can be called for each sample, and
/// never for a frame that has a cached step.
pub(crate) trait Runtime {
    /// Returns what the runtime knows about its script frames, if it is an interpreter.
    fn language(&self) -> Option<&dyn Language> {
        None
    }

    /// Returns the rule for `place`, which goes before the unwind tables.
    fn rule(&self, _image: &Image, _place: Place) -> Option<RuntimeRule> {
        None
    }

    /// Returns whether the image's `.debug_frame` has to be ignored.
    fn has_unusable_debug_frame(&self, _image: &Image) -> bool {
        false
    }

    /// Returns whether a rule that was derived from the machine code at `place` could be wrong. If
    /// no table covers it either, [`leave_without_rule`](Self::leave_without_rule) is asked.
    fn defeats_code_analysis(&self, _image: &Image, _place: Place) -> bool {
        false
    }

    /// Returns whether the runtime uses `offset` as a return address, even if no call precedes it.
    fn is_return_site(&self, _image: &Image, _offset: ModuleOffset) -> bool {
        false
    }

    /// Returns whether the call that returns to `offset` may have entered the runtime's own code.
    fn may_be_entered_at(&self, _image: &Image, _offset: ModuleOffset) -> bool {
        false
    }

    /// Moves to the caller of a frame in `image` that has no rule. After `None` the unwinder scans
    /// the stack.
    fn leave_without_rule(
        &self,
        _image: &Image,
        _cursor: &mut dyn Cursor,
    ) -> Option<Result<Arrival, End>> {
        None
    }

    /// Moves to the caller of a frame in `image` whose rule is [`RuntimeRule::Search`].
    fn search(
        &self,
        _image: &Image,
        _after_call: bool,
        _cursor: &mut dyn Cursor,
    ) -> Option<Result<Arrival, End>> {
        None
    }

    /// Moves to the caller of generated code, after the frame pointer has led nowhere.
    fn leave_generated(&self, _after_call: bool, _cursor: &mut dyn Cursor) -> Option<Arrival> {
        None
    }

    /// Returns the extent and the name of a function that no symbol table lists.
    fn function<'a>(
        &self,
        _image: &'a Image,
        _offset: ModuleOffset,
    ) -> Option<(Range<ModuleOffset>, &'a [u8])> {
        None
    }

    /// Returns all that [`function`](Self::function) knows.
    fn functions<'a>(&self, _image: &'a Image) -> Vec<(Range<ModuleOffset>, &'a [u8])> {
        Vec::new()
    }

    /// Returns whether the code at `offset` runs on a goroutine's stack, which may move.
    fn is_goroutine_code(&self, _image: &Image, _offset: ModuleOffset) -> bool {
        false
    }

    /// Returns whether the image has such code, and no table that tells where.
    fn has_unlisted_goroutine_code(&self, _image: &Image) -> bool {
        false
    }

    /// Returns whether the function at `start` only passes its calls on to one of the same name.
    fn is_wrapper(&self, _image: &Image, _start: ModuleOffset) -> bool {
        false
    }

    /// Returns the prologue with which the function made of `code` grows its stack.
    fn stack_check(&self, _image: &Image, _code: &[Instruction]) -> Option<StackCheck> {
        None
    }

    /// Returns the function that starts a panic, if no probe can see where the panic ends.
    fn panic_function(&self, _image: &Image) -> Option<ModuleOffset> {
        None
    }
}

/// A prologue that runs a second time if it has had to grow the stack.
#[derive(Clone, Copy)]
pub(crate) struct StackCheck {
    /// The number of its instructions.
    pub length: usize,
    /// The address of the jump that starts the function again.
    pub restart: u64,
}

/// A runtime's answer to how a frame is left.
pub(crate) enum RuntimeRule {
    /// This step leads to the caller, and is trusted like one from an unwind table.
    Step(Step),
    /// This step leads to a record of where the thread was before it was sent here.
    Transfer(Step, Transfer),
    /// The runtime's own table is damaged or over a limit.
    BadTable,
    /// The frame has no caller.
    Outermost,
    /// The caller is on another stack. If the copy lacks that, the stack counts as complete.
    CallerOnOtherStack,
    /// The unwind tables must not be used here.
    IgnoreTables,
    /// Only the stack's contents tell where the frame ends, so [`Runtime::search`] is asked.
    Search,
}

/// A walk that stands at one frame. A move that fails leaves it there.
pub(crate) trait Cursor {
    fn stack_pointer(&self) -> ProcessAddress;

    fn frame_pointer(&self) -> Result<ProcessAddress, End>;

    /// Reads a word of the stack.
    fn read(&self, address: ProcessAddress) -> Option<u64>;

    /// Returns the first of the process's images that passes the test.
    fn find_image(&self, is_wanted: fn(&Image) -> bool) -> Option<&Image>;

    /// Moves to the caller by the frame pointer, which has to point up the same stack.
    fn follow_frame_pointer(&mut self) -> Result<Arrival, End>;

    /// Moves to the caller by the frame record at `record`, which may be on any stack.
    fn follow_record(&mut self, record: ProcessAddress) -> Result<Arrival, End>;

    /// Takes a step that no table vouches for, if it leads to a return address or to generated code.
    fn take_checked(&mut self, step: Step) -> Result<Arrival, End>;

    /// Takes `step` if it leads to a return address in an image, and returns whether it did.
    fn try_step(&mut self, step: Step) -> Result<bool, End>;

    /// Like [`try_step`](Self::try_step), if the address passes [`Runtime::may_be_entered_at`] and
    /// the stack goes on from there.
    fn try_step_to_entry(&mut self, step: Step) -> Result<bool, End>;
}
