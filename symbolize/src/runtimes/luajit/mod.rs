//! LuaJIT. Its interpreter is assembly with one unwind rule for all of it, and its traces have none.
//!
//! Each entry from C into the interpreter pushes one frame of a fixed layout, the *C frame*. Traces
//! and their exits run below it, at a distance that only the heap records. So the C frame is found
//! by its contents.

mod language;

use std::ops::Range;

use gimli::UnwindContext;

use super::runtime::{Cursor, Runtime, RuntimeRule};
use crate::address::ModuleOffset;
use crate::arch::runtimes::luajit::{
    FRAME_ALIGNMENT, INTERPRETER_CIE, MAX_FRAME_DISTANCE, Pointers, edge_step, frame_step,
    is_frame_at, is_interpreter_step,
};
use crate::arch::{Flow, Instruction, MachineCode, Step, direct_callee};
use crate::cfi;
use crate::elf::{Derived, Image};
use crate::scripts::Language;
use crate::stack::{Arrival, End, Place};

/// The names of LuaJIT's own API begin with this.
const API_PREFIX: &[u8] = b"\0luaJIT_";

/// The search for tail calls runs on the capture path. Past these limits, it assumes that they lead
/// to the interpreter.
const MAX_TAIL_CALLEES: usize = 16;
const MAX_CALLEE_BYTES: u64 = 16 << 10;

/// The plug-in for LuaJIT.
pub(super) struct LuaJit;

impl Runtime for LuaJit {
    fn language(&self) -> Option<&dyn Language> {
        Some(self)
    }

    fn rule(&self, image: &Image, place: Place) -> Option<RuntimeRule> {
        interpreter(image).filter(|it| it.code.contains(&place.lookup().0))?;
        Some(edge_step(image, place.offset.0).map_or(RuntimeRule::Search, RuntimeRule::Step))
    }

    fn search(
        &self,
        image: &Image,
        after_call: bool,
        cursor: &mut dyn Cursor,
    ) -> Option<Result<Arrival, End>> {
        let pointers = interpreter(image)?.pointers;
        // The interpreter keeps the stack aligned. Its helpers for arithmetic have no frame.
        let is_aligned = cursor.stack_pointer().0.is_multiple_of(FRAME_ALIGNMENT);
        let has_left = match is_aligned {
            true => cursor.try_step_to_entry(frame_step(0)) == Ok(true),
            false => !after_call && cursor.take_checked(Step::ON_ENTRY).is_ok(),
        };
        Some(match has_left {
            true => Ok(Arrival::Return),
            false => leave_c_frame(cursor, pointers),
        })
    }

    /// A trace's unused spill slots hold stale return addresses. A true one follows a call of the
    /// interpreter, or of a function that ends by jumping there, as `lua_call` does.
    fn may_be_entered_at(&self, image: &Image, offset: ModuleOffset) -> bool {
        direct_callee(image, offset.0).is_none_or(|callee| may_jump_to_interpreter(image, callee))
    }

    fn leave_generated(&self, _after_call: bool, cursor: &mut dyn Cursor) -> Option<Arrival> {
        let image = cursor.find_image(|image| image.derived::<HoldsLuaJit>().0)?;
        let pointers = interpreter(image)?.pointers;
        leave_c_frame(cursor, pointers).ok()
    }
}

/// Moves to the caller of the nearest C frame above the stack pointer.
fn leave_c_frame(cursor: &mut dyn Cursor, pointers: Pointers) -> Result<Arrival, End> {
    let sp = cursor.stack_pointer();
    let nearest = FRAME_ALIGNMENT - sp.0 % FRAME_ALIGNMENT;
    for distance in (nearest..=MAX_FRAME_DISTANCE).step_by(FRAME_ALIGNMENT as usize) {
        let is_frame = is_frame_at(sp.wrapping_add(distance), pointers, |it| cursor.read(it));
        if is_frame.ok_or(End::StackMissing)? && cursor.try_step_to_entry(frame_step(distance))? {
            return Ok(Arrival::Return);
        }
    }
    Err(End::NoRule)
}

fn may_jump_to_interpreter(image: &Image, start: u64) -> bool {
    let (mut pending, mut seen) = (vec![start], Vec::<Range<u64>>::new());
    while let Some(address) = pending.pop() {
        if seen.iter().any(|it| it.contains(&address)) {
            continue;
        }
        let is_other = |code: &Range<u64>| {
            code.end - code.start <= MAX_CALLEE_BYTES
                && seen.len() < MAX_TAIL_CALLEES
                && interpreter(image).is_none_or(|it| it.code != *code)
        };
        let Some(code) = cfi::function_range(image, address).filter(is_other) else {
            return true;
        };
        let bytes = image.code(code.start, code.end - code.start);
        for instruction in Instruction::decode(&bytes, code.start) {
            match instruction.flow() {
                Flow::IndirectJump => return true,
                Flow::Jump(target) | Flow::Branch(target) => pending.push(target),
                _ => {}
            }
        }
        seen.push(code);
    }
    false
}

/// An interpreter whose unwind table states the known frame.
struct Interpreter {
    code: Range<u64>,
    pointers: Pointers,
}

impl Derived for Option<Interpreter> {
    fn read(image: &Image) -> Self {
        let entry = cfi::entry_with_cie(image, INTERPRETER_CIE)?;
        let (start, size) = (entry.fde.initial_address(), entry.fde.len());
        let step = Step::from_row(entry.row(&mut UnwindContext::new(), start)?)?;
        is_interpreter_step(step).then(|| Interpreter {
            code: start..entry.fde.end_address(),
            pointers: Pointers::of(&image.code(start, size)),
        })
    }
}

fn interpreter(image: &Image) -> Option<&Interpreter> {
    image.derived::<Option<Interpreter>>().as_ref()
}

/// Whether an image has the interpreter. This is asked of all that a process maps.
struct HoldsLuaJit(bool);

impl Derived for HoldsLuaJit {
    /// Most libraries never need their unwind tables read. A program's are read anyway, and it may
    /// have LuaJIT linked in without any names.
    fn read(image: &Image) -> Self {
        Self(
            (image.may_be_program() || image.has_dynamic_name(API_PREFIX))
                && interpreter(image).is_some(),
        )
    }
}
