//! The frame that LuaJIT makes when C calls its interpreter. It ends with a frame record, at which the
//! frame pointer stays while the interpreter or a trace runs.

use super::super::abi::{INSTRUCTION, WORD};
use super::super::code::{read, read_before};
use super::super::operation::Word;
use super::super::registers::{CALLEE_SAVED, FP};
use super::super::step::Step;
use crate::address::ProcessAddress;
use crate::arch::common::MachineCode;
use crate::arch::saved::Saved;

/// The part of the interpreter's common information entry that follows its version. It names a
/// personality routine directly and has no handler data, which no compiler does.
pub(crate) const INTERPRETER_CIE: &[u8] = b"zPR\0\x01\x78\x1e\x06\x1b";

pub(crate) const FRAME_ALIGNMENT: u64 = 16;
/// The frame pointer leads to the frame, so the stack is not searched for it.
pub(crate) const MAX_FRAME_DISTANCE: u64 = 0;

const FRAME_BYTES: i32 = 208;
/// `sub sp, sp, #208`, which the store of the record and the new frame pointer follow.
const ALLOCATE: Word = Word(0xd103_43ff);
/// `add sp, sp, #208`, which follows the load of the record.
const RELEASE: Word = Word(0x9103_43ff);

/// Returns the step out of the frame, wherever the stack pointer is.
pub(crate) fn frame_step(_distance: u64) -> Step {
    let mut step = Step::over_record(FP, 2 * WORD as i32);
    // x19 to x28 lie below the record, from the highest address down.
    for (saved, depth) in step.saved[..CALLEE_SAVED.len() - 1].iter_mut().zip(3..) {
        *saved = Saved::at(-depth * WORD as i64).unwrap_or(Saved::LOST);
    }
    step
}

/// Whether `step` is the one that the unwind table states for the interpreter. Older releases locate
/// the same frame by the stack pointer.
pub(crate) fn is_interpreter_step(step: Step) -> bool {
    let Step { link, saved, .. } = frame_step(0);
    (step.link, step.saved) == (link, saved)
}

/// Returns the step at an instruction at which the frame pointer is the caller's.
pub(crate) fn edge_step(image: &dyn MachineCode, address: u64) -> Option<Step> {
    let (here, before) = (
        read(image, address, INSTRUCTION).pop()?,
        read_before(image, address, 2),
    );
    if here.word == ALLOCATE || before.last()?.word == RELEASE {
        return Some(Step::ON_ENTRY);
    }
    (here.word == RELEASE || before.iter().any(|it| it.word == ALLOCATE))
        .then(|| Step::over(FRAME_BYTES))
}

/// The size of a build's pointers, which is always 64 bits here.
#[derive(Clone, Copy)]
pub(crate) struct Pointers;

impl Pointers {
    pub fn of(_code: &[u8]) -> Self {
        Self
    }
}

/// No frame has to be recognized by its contents.
pub(crate) fn is_frame_at(
    _frame: ProcessAddress,
    _pointers: Pointers,
    _read: impl Fn(ProcessAddress) -> Option<u64>,
) -> Option<bool> {
    Some(false)
}
