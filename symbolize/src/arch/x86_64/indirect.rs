//! Finds where an indirect jump or call takes its target from, by the instructions before it.
//!
//! Each function here takes code that ends with the instruction in question. It reads backwards in
//! the order of addresses, which is how compilers lay out these idioms.

use iced_x86::{Code, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::code::jump_slot;
use super::instruction::Instruction;
use super::registers::dwarf_number;
use crate::arch::common::{Distances, Flow, IndirectTarget, JumpTable};

/// The instructions of an idiom are within this many of each other.
const NEAR: usize = 16;
/// The address of a table may be loaded before a loop. Further back, the table counts as unknown.
const FAR: usize = 1024;

/// Classifies the indirect jump with which `code` ends.
pub(crate) fn indirect_target(code: &[Instruction]) -> IndirectTarget {
    let Some((jump, before)) = code.split_last() else {
        return IndirectTarget::Pointer(None);
    };
    let jump = &jump.inner;
    let target = if jump.op0_kind() == OpKind::Register {
        let register = jump.op0_register();
        match (relative_load(before, register), dwarf_number(register)) {
            (Some(load), _) => IndirectTarget::Switch(table(load, true)),
            (None, Some(number)) => IndirectTarget::Register(number),
            (None, None) => IndirectTarget::Pointer(None),
        }
    } else if jump.memory_index() == Register::None {
        IndirectTarget::Pointer(jump_slot(jump))
    } else {
        IndirectTarget::Array(table(code, false))
    };
    // Compilers exempt only the jump of a `switch` from branch tracking.
    match (jump.segment_prefix() == Register::DS, target) {
        (false, _) | (true, IndirectTarget::Switch(_)) => target,
        (true, IndirectTarget::Array(table)) => IndirectTarget::Switch(table),
        (true, _) => IndirectTarget::Switch(None),
    }
}

/// Returns the offset in a table of functions through which `code` ends by jumping or calling.
pub(crate) fn dispatch_slot(code: &[Instruction]) -> Option<u64> {
    let (last, before) = code.split_last()?;
    matches!(last.inner.code(), Code::Jmp_rm64 | Code::Call_rm64).then_some(())?;
    let load = match last.inner.op0_kind() {
        OpKind::Register => {
            let load = up_to_writer(before, last.inner.op0_register(), NEAR)?.last()?;
            Some(&load.inner).filter(|it| it.code() == Code::Mov_r64_rm64)?
        }
        _ => &last.inner,
    };
    let (base, offset) = (load.memory_base(), load.memory_displacement64());
    let is_field = base.is_gpr64() && base != Register::RSP;
    (is_field && load.memory_index() == Register::None && offset as i64 >= 0).then_some(offset)
}

/// Whether `code` ends by loading the stack pointer and then jumping indirectly, as `longjmp` does.
pub(crate) fn follows_stack_switch(code: &[Instruction]) -> bool {
    let Some((jump, before)) = code.split_last() else {
        return false;
    };
    let load = || up_to_writer(before, Register::RSP, NEAR);
    jump.flow() == Flow::IndirectJump
        && load().is_some_and(|load| {
            load.last()
                .is_some_and(|it| it.inner.mnemonic() == Mnemonic::Mov)
                && before[load.len()..]
                    .iter()
                    .all(|it| it.flow() == Flow::Next)
        })
}

/// Returns `code` up to the last instruction that writes `register`, among the last `reach`.
fn up_to_writer(code: &[Instruction], register: Register, reach: usize) -> Option<&[Instruction]> {
    let mut factory = InstructionInfoFactory::new();
    let mut backwards = code.iter().rev().take(reach);
    let distance = backwards.position(|it| it.writes(register, &mut factory))?;
    Some(&code[..code.len() - distance])
}

/// If `register` is the sum of a table's address and one of its 32-bit entries, returns `code` up
/// to the load of that entry.
fn relative_load(code: &[Instruction], register: Register) -> Option<&[Instruction]> {
    let (sum, before) = up_to_writer(code, register, NEAR)?.split_last()?;
    let sum = &sum.inner;
    let terms = match sum.mnemonic() {
        Mnemonic::Add if sum.op1_kind() == OpKind::Register => [register, sum.op1_register()],
        Mnemonic::Lea => [sum.memory_base(), sum.memory_index()],
        _ => return None,
    };
    let mut loads = terms
        .into_iter()
        .filter_map(|it| up_to_writer(before, it, NEAR));
    loads.find(|load| {
        load.last().is_some_and(|Instruction { inner, .. }| {
            inner.code() == Code::Movsxd_r64_rm32
                && inner.memory_index_scale() == 4
                && terms.contains(&inner.memory_base())
        })
    })
}

/// Returns the table that the last instruction of `code` indexes.
fn table(code: &[Instruction], is_relative: bool) -> Option<JumpTable> {
    let (access, before) = code.split_last()?;
    let access = &access.inner;
    let address_in = |register| up_to_writer(before, register, FAR)?.last()?.taken_address();
    let base = match access.memory_base() {
        Register::None => 0,
        // Without a scale, either register may be the table.
        base if access.memory_index_scale() == 1 => {
            address_in(base).or_else(|| address_in(access.memory_index()))?
        }
        base => address_in(base)?,
    };
    let address = base.wrapping_add(access.memory_displacement64());
    Some(JumpTable {
        address,
        distances: is_relative.then_some(Distances {
            from: address,
            size: 4,
            is_signed: true,
            shift: 0,
        }),
        length: checked_length(before),
    })
}

/// Returns how many values pass the `cmp $last, index; ja default` with which `code` nearly ends.
fn checked_length(code: &[Instruction]) -> Option<u64> {
    let mut backwards = code.iter().rev().take(NEAR);
    let branch = backwards.find(|it| it.flow() != Flow::Next)?;
    let compare = &backwards.find(|it| it.inner.rflags_modified() != 0)?.inner;
    (branch.inner.mnemonic() == Mnemonic::Ja && compare.mnemonic() == Mnemonic::Cmp)
        .then(|| compare.try_immediate(1).ok()?.checked_add(1))?
}
