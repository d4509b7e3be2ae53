//! The frame that LuaJIT pushes when C calls its interpreter.
//!
//! From its lowest address on, it has a scratch word, the number of results, the Lua state, the bytecode
//! position, a link to the
//! previous such frame, the caller's r14, r15, rbx and rbp, and the return address.

use super::super::abi::WORD;
use super::super::registers::{CALLEE_SAVED, FP};
use super::super::step::Step;
use crate::address::ProcessAddress;
use crate::arch::common::MachineCode;
use crate::arch::saved::Saved;

/// The part of the interpreter's common information entry that follows its version. It names a
/// personality routine directly and has no handler data, which no compiler does.
pub(crate) const INTERPRETER_CIE: &[u8] = b"zPR\0\x01\x78\x10\x06\x1b";

/// `sar r11, 47` takes the type from a value that holds a wide pointer.
const EXTRACT_WIDE_TYPE: &[u8] = b"\x49\xc1\xfb\x2f";

pub(crate) const FRAME_ALIGNMENT: u64 = 16;
/// A trace spills at most 1 KiB, and its exit saves all registers below that.
pub(crate) const MAX_FRAME_DISTANCE: u64 = 1536;

/// The size of the frame without its return address.
const FRAME_BYTES: u64 = 9 * WORD;
/// The registers that the interpreter pushes, in that order.
const PUSHED: [u8; 4] = [FP, 3, 15, 14];
/// The entry of a trace stores r12 in the scratch word, and r13 below it.
const SAVED_FOR_TRACES: [(u8, i64); 2] = [(12, -10), (13, -11)];

/// Code in which the frame is only partly there.
struct Edge {
    code: &'static [u8],
    /// The offset of each instruction, with the number of registers that are on the stack there.
    instructions: [(u64, usize); 5],
}

const PROLOGUE: Edge = Edge {
    code: b"\x55\x53\x41\x57\x41\x56\x48\x83\xec\x28",
    instructions: [(0, 0), (1, 1), (2, 2), (4, 3), (6, 4)],
};
const EPILOGUE: Edge = Edge {
    code: b"\x48\x83\xc4\x28\x41\x5e\x41\x5f\x5b\x5d",
    instructions: [(4, 4), (6, 3), (8, 2), (9, 1), (10, 0)],
};

/// A C function's Lua stack holds no more results than this.
const MAX_RESULTS: u32 = 8000;
/// The previous frame is taken to be at most this far up the stack.
const MAX_LINK_DISTANCE: u64 = 1 << 30;
const LINK_FLAGS: u64 = 3;
/// An address this close to the frame is on the stack.
const NEARBY_STACK: u64 = 1 << 12;
/// This is less than the upper half of any pointer to a library, the heap or the stack.
const MAX_LUA_FRAME_BYTES: u64 = 1 << 14;
const BYTECODE_BYTES: u64 = 4;
const LOWEST_POINTER: u64 = 1 << 16;
const ADDRESS_BITS: u32 = 47;

/// Returns the step out of a frame that lies `distance` bytes above the stack pointer. At any
/// distance but 0, a trace has been entered.
pub(crate) fn frame_step(distance: u64) -> Step {
    let of_traces = if distance > 0 {
        &SAVED_FOR_TRACES[..]
    } else {
        &[]
    };
    step(distance + FRAME_BYTES, PUSHED.len(), of_traces)
}

/// Whether `step` is the one that the unwind table states for the interpreter.
pub(crate) fn is_interpreter_step(step: Step) -> bool {
    step == frame_step(0)
}

/// Returns the step at an instruction at which the frame is only partly there.
pub(crate) fn edge_step(image: &dyn MachineCode, address: u64) -> Option<Step> {
    [PROLOGUE, EPILOGUE]
        .into_iter()
        .find_map(|Edge { code, instructions }| {
            let is_at =
                |offset| image.code(address.wrapping_sub(offset), code.len() as u64) == code;
            let &(_, pushed) = instructions.iter().find(|it| is_at(it.0))?;
            Some(step(pushed as u64 * WORD, pushed, &[]))
        })
}

/// `others` gives the slots of further registers, in words from the caller's stack pointer.
fn step(size: u64, pushed: usize, others: &[(u8, i64)]) -> Step {
    let pushed = PUSHED[..pushed]
        .iter()
        .zip(2..)
        .map(|(&it, depth)| (it, -depth));
    let slots = pushed.chain(others.iter().copied());
    let saved = CALLEE_SAVED.map(|register| {
        let slot = slots.clone().find(|it| it.0 == register);
        (slot.and_then(|it| Saved::at(it.1 * WORD as i64))).unwrap_or(Saved::UNCHANGED)
    });
    Step {
        saved,
        ..Step::over(size as i32)
    }
}

/// The size of a build's pointers, which decides where the frame has them.
#[derive(Clone, Copy)]
pub(crate) enum Pointers {
    /// LuaJIT calls this mode GC64.
    Wide,
    /// Both pointers have 32 bits and share the frame's fourth word.
    Narrow,
}

impl Pointers {
    /// Tells them from the interpreter's code.
    pub fn of(code: &[u8]) -> Self {
        match memchr::memmem::find(code, EXTRACT_WIDE_TYPE) {
            Some(_) => Self::Wide,
            None => Self::Narrow,
        }
    }
}

/// Whether the words at `frame` fit a frame that runs Lua code. Returns `None` if they are missing.
///
/// The JIT compiler leaves stale frames where traces spill, but those have a negative number of
/// results.
pub(crate) fn is_frame_at(
    frame: ProcessAddress,
    pointers: Pointers,
    read: impl Fn(ProcessAddress) -> Option<u64>,
) -> Option<bool> {
    let word = |index| read(frame.wrapping_add(index * WORD));
    let (results, state, position) = match (pointers, word(3)?) {
        (Pointers::Wide, position) => (word(1)?, word(2)?, position),
        (Pointers::Narrow, both) => (word(2)?, both & u64::from(u32::MAX), both >> u32::BITS),
    };
    let is_on_heap = |pointer: u64| {
        (LOWEST_POINTER..1 << ADDRESS_BITS).contains(&pointer)
            && pointer.abs_diff(frame.0) > NEARBY_STACK
    };
    // After a built-in function, the position may be the size and the kind of a Lua frame.
    let has_position = match position.is_multiple_of(BYTECODE_BYTES) {
        true => position == 0 || is_on_heap(position),
        false => position < MAX_LUA_FRAME_BYTES,
    };
    let link = word(4)?;
    let link_distance = (link & !LINK_FLAGS).wrapping_sub(frame.0);
    let has_link = link == 0
        || (FRAME_BYTES..MAX_LINK_DISTANCE).contains(&link_distance)
            && link_distance.is_multiple_of(FRAME_ALIGNMENT);
    let has_state = is_on_heap(state) && state.is_multiple_of(WORD);
    Some(results as u32 <= MAX_RESULTS && has_state && has_position && has_link)
}
