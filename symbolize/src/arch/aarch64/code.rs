//! Searches the instructions of an image.

use std::ops::Range;

use super::abi::INSTRUCTION;
use super::instruction::Instruction;
use super::operation::{Access, Operation};
use crate::arch::common::{Flow, MachineCode};

/// No jump that is searched for needs more bytes than this to be recognized.
pub(crate) const MAX_JUMP_BYTES: u64 = INSTRUCTION;
const MAX_STRAIGHT_LINE: u64 = 256;

/// Returns the instructions in `size` bytes at `address`.
pub(super) fn read(image: &dyn MachineCode, address: u64, size: u64) -> Vec<Instruction> {
    Instruction::decode(&image.code(address, size), address).collect()
}

/// Returns the words before `address`, at most `count` of them. The nearest comes last.
pub(super) fn read_before(image: &dyn MachineCode, address: u64, count: u64) -> Vec<Instruction> {
    let code = image.code_before(address, count * INSTRUCTION);
    Instruction::words(&code, address.wrapping_sub(code.len() as u64)).collect()
}

fn first_instructions(image: &dyn MachineCode, function: &Range<u64>) -> Vec<Instruction> {
    let size = function.end.saturating_sub(function.start);
    read(image, function.start, size.min(MAX_STRAIGHT_LINE))
}

/// Returns the address of each instruction, and of each place that one calls or jumps to directly.
pub(crate) fn instructions_and_targets(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    Instruction::words(code, address)
        .flat_map(|it| std::iter::once(it.address()).chain(it.direct_target()))
}

/// Returns the instructions that run from `address` when no branch is taken.
pub(super) fn straight_line(image: &dyn MachineCode, address: u64) -> Vec<Instruction> {
    let mut code = read(image, address, MAX_STRAIGHT_LINE);
    let last = code.iter().position(Instruction::ends_path);
    code.truncate(last.map_or(code.len(), |it| it + 1));
    code
}

/// Returns the end of the code that runs from `address` when no branch is taken.
pub(crate) fn straight_line_end(image: &dyn MachineCode, address: u64) -> u64 {
    straight_line(image, address)
        .last()
        .map_or(address, Instruction::end)
}

/// Whether one of a function's first instructions moves the stack pointer, or calls.
pub(crate) fn makes_frame(image: &dyn MachineCode, function: &Range<u64>) -> bool {
    let calls = |it: &Instruction| matches!(it.flow(), Flow::Call(_)) && !it.is_system_call();
    (first_instructions(image, function).iter()).any(|it| it.moves_stack() || calls(it))
}

/// Returns where a function leads, if it only passes its arguments on with a jump.
pub(crate) fn jump_target(image: &dyn MachineCode, function: &Range<u64>) -> Option<u64> {
    let code = first_instructions(image, function);
    match code
        .iter()
        .map(Instruction::flow)
        .find(|it| *it != Flow::Next)?
    {
        Flow::Jump(target) if !function.contains(&target) => Some(target),
        _ => None,
    }
}

/// Returns the stubs of a PLT section, each with the slot that it jumps through.
pub(crate) fn plt_stubs(image: &dyn MachineCode, section: Range<u64>) -> Vec<(Range<u64>, u64)> {
    let code = image.code(section.start, section.end - section.start);
    let code = Vec::from_iter(Instruction::words(&code, section.start));
    let stubs = code.split_inclusive(|it| it.flow() == Flow::IndirectJump);
    let stub = |code: &[Instruction]| {
        let first = code.iter().find(|it| !it.is_padding() && !it.ends_path())?;
        let (_, slot) = page_references(code.iter().copied())
            .find(|it| matches!(it.0.operation(), Operation::Access(_)))?;
        Some((first.address()..code.last()?.end(), slot))
    };
    stubs.filter_map(stub).collect()
}

/// Returns each instruction that takes or accesses a fixed address, with that address. Most addresses
/// take an `adrp` too, which is assumed to be the last one for that register in the order of the code.
pub(super) fn page_references(
    code: impl Iterator<Item = Instruction>,
) -> impl Iterator<Item = (Instruction, u64)> {
    let mut pages: [Option<u64>; 33] = [None; _];
    code.filter_map(move |instruction| {
        let operation = instruction.operation();
        let in_page =
            |base: u8, offset| Some(pages[usize::from(base)]?.wrapping_add_signed(offset));
        let address = match operation {
            Operation::Address {
                to,
                address,
                is_page: true,
            } => {
                pages[usize::from(to)] = Some(address);
                return None;
            }
            Operation::Add { from, amount, .. } => in_page(from, amount),
            Operation::Access(Access { base, offset, .. }) => in_page(base, offset),
            _ => instruction.taken_address(),
        };
        let written = instruction.word.register(0);
        if operation.writes(written) {
            pages[usize::from(written)] = None;
        }
        Some((instruction, address?))
    })
}

/// Returns the address of each possible jump in `code`, with its target. A jump that may be that of
/// a `switch` has none.
pub(crate) fn possible_jumps(code: &[u8], start: u64) -> impl Iterator<Item = (u64, Option<u64>)> {
    let jumps = Instruction::words(code, start)
        .filter(|it| it.jump_target().is_some() || it.flow() == Flow::IndirectJump);
    jumps.map(|it| (it.address(), it.jump_target()))
}

/// Returns the address of each possible instruction in `code` that calls, jumps or takes an address,
/// with its target.
pub(crate) fn possible_references(code: &[u8], start: u64) -> impl Iterator<Item = (u64, u64)> {
    let transfers =
        Instruction::words(code, start).filter_map(|it| Some((it, it.direct_target()?)));
    (page_references(Instruction::words(code, start)).chain(transfers))
        .map(|(it, target)| (it.address(), target))
}
