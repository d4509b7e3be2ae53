//! Finds where an indirect jump or call takes its target from, by the instructions before it.
//!
//! Each function here takes code that ends with the instruction in question. It reads backwards in
//! the order of addresses, which is how compilers lay out these idioms.

use super::instruction::Instruction;
use super::operation::{Access, Operation};
use super::registers::SP;
use crate::arch::common::{Distances, Flow, IndirectTarget, JumpTable};

/// The instructions of an idiom are within this many of each other.
const NEAR: usize = 16;
/// The address of a table may be loaded before a loop. Further back, the table counts as unknown.
const FAR: usize = 1024;

/// Classifies the indirect jump with which `code` ends.
pub(crate) fn indirect_target(code: &[Instruction]) -> IndirectTarget {
    let Some((register, before)) = jumps_through(code) else {
        return IndirectTarget::Pointer(None);
    };
    let known = origin(before, register, NEAR).and_then(|(operation, before)| match operation {
        Operation::Sum {
            left,
            right,
            subtracts: false,
            shift,
            is_signed,
            ..
        } => {
            let table = |base, entry| table_of_distances(before, (base, entry), shift, is_signed);
            let found = table(left, right).or_else(|| table(right, left).filter(|_| shift == 0));
            found.map(|it| IndirectTarget::Switch(Some(it)))
        }
        Operation::Indexed { base, size: 8, .. } => Some(IndirectTarget::Array(Some(JumpTable {
            address: address_in(before, base)?,
            distances: None,
            length: checked_length(before),
        }))),
        Operation::Access(Access { base, offset, .. }) => Some(IndirectTarget::Pointer(Some(
            address_in(before, base)?.wrapping_add_signed(offset),
        ))),
        _ => None,
    });
    // The register's value at each hit tells where any other jump leads.
    known.unwrap_or(IndirectTarget::Register(register))
}

/// Returns the offset in a table of functions through which `code` ends by jumping or calling.
pub(crate) fn dispatch_slot(code: &[Instruction]) -> Option<u64> {
    let (register, before) = jumps_through(code)?;
    match origin(before, register, NEAR)? {
        (Operation::Access(it), before)
            if it.base != SP && address_in(before, it.base).is_none() =>
        {
            let index = it.registers.iter().position(|&loaded| loaded.is_some())?;
            (index == 0 && it.registers[1].is_none()).then(|| it.offset.try_into().ok())?
        }
        _ => None,
    }
}

/// Whether `code` ends by loading the stack pointer and then jumping indirectly, as `longjmp` does.
pub(crate) fn follows_stack_switch(code: &[Instruction]) -> bool {
    let Some((jump, before)) = code.split_last() else {
        return false;
    };
    let mut straight = (before.iter().rev().take(NEAR)).take_while(|it| it.flow() == Flow::Next);
    jump.flow() == Flow::IndirectJump
        && (straight.find(|it| it.moves_stack()))
            .is_some_and(|it| matches!(it.operation(), Operation::Add { from, .. } if from != SP))
}

/// Returns the register through which `code` ends by jumping or calling, and the code before that.
fn jumps_through(code: &[Instruction]) -> Option<(u8, &[Instruction])> {
    let (last, before) = code.split_last()?;
    Some((
        last.target_register()
            .filter(|_| last.flow() != Flow::Return)?,
        before,
    ))
}

/// Returns the operation that gave `register` its value, past any moves, and the code before it.
fn origin(
    mut code: &[Instruction],
    mut register: u8,
    reach: usize,
) -> Option<(Operation, &[Instruction])> {
    for _ in 0..reach {
        let last;
        (last, code) = code.split_last()?;
        match last.operation() {
            Operation::Add {
                to,
                from,
                amount: 0,
            } if to == register => register = from,
            operation if operation.writes(register) => return Some((operation, code)),
            _ => {}
        }
    }
    None
}

/// Returns the fixed address that `register` has after `code`.
fn address_in(code: &[Instruction], register: u8) -> Option<u64> {
    let (operation, amount) = match origin(code, register, FAR)? {
        (Operation::Add { from, amount, .. }, before) => (origin(before, from, FAR)?.0, amount),
        (operation, _) => (operation, 0),
    };
    match operation {
        Operation::Address { address, .. } => Some(address.wrapping_add_signed(amount)),
        _ => None,
    }
}

/// Returns the table from which `code` has loaded `entry`, to add it to `base`.
fn table_of_distances(
    code: &[Instruction],
    (base, entry): (u8, u8),
    shift: u32,
    extends: bool,
) -> Option<JumpTable> {
    let (
        Operation::Indexed {
            base: table,
            size: size @ ..=4,
            is_signed,
            ..
        },
        before,
    ) = origin(code, entry, NEAR)?
    else {
        return None;
    };
    Some(JumpTable {
        address: address_in(before, table)?,
        distances: Some(Distances {
            from: address_in(code, base)?,
            size,
            is_signed: is_signed || extends,
            shift,
        }),
        length: checked_length(before),
    })
}

/// Returns how many values pass the `cmp index, #last; b.hi default` with which `code` nearly ends.
fn checked_length(code: &[Instruction]) -> Option<u64> {
    const BRANCH_IF_HIGHER: u32 = 0x5400_0008;
    let mut backwards = code.iter().rev().take(NEAR);
    let branch = backwards.find(|it| it.flow() != Flow::Next)?;
    match backwards.next()?.operation() {
        Operation::Compare { value } if branch.word.matches(0xff00_001f, BRANCH_IF_HIGHER) => {
            Some(value + 1)
        }
        _ => None,
    }
}
