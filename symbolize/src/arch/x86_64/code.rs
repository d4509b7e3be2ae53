//! Decodes the instructions of an image.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};

use crate::arch::common::MachineCode;

pub(super) const MAX_INSTRUCTION: u64 = 15;
const MAX_STRAIGHT_LINE: u64 = 256;
const PLT_ENTRY: u64 = 16;
const SHORT_PLT_ENTRY: u64 = 8;

/// Returns the instructions of `code`, up to the first that is invalid or cut off.
pub(super) fn decode(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let decoder = Decoder::with_ip(64, code, address, DecoderOptions::NONE);
    decoder.into_iter().take_while(|it| !it.is_invalid())
}

/// Returns the address of each instruction, and of each place that one calls or jumps to directly.
pub(crate) fn instructions_and_targets(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    let target = |it: &Instruction| Some(it.near_branch_target()).filter(|&target| target != 0);
    decode(code, address).flat_map(move |it| std::iter::once(it.ip()).chain(target(&it)))
}

/// Whether execution never goes on to the next instruction.
pub(super) fn ends_path(instruction: &Instruction) -> bool {
    use FlowControl::*;
    matches!(
        instruction.flow_control(),
        Return | UnconditionalBranch | IndirectBranch | Exception | Interrupt
    ) || instruction.mnemonic() == Mnemonic::Hlt
}

/// Returns the slot that a `jmp *slot(%rip)` goes through.
pub(super) fn jump_slot(instruction: &Instruction) -> Option<u64> {
    (instruction.code() == Code::Jmp_rm64 && instruction.is_ip_rel_memory_operand())
        .then(|| instruction.ip_rel_memory_address())
}

/// Returns the end of the code that runs from `address` when no branch is taken.
pub(crate) fn straight_line_end(image: &dyn MachineCode, address: u64) -> u64 {
    let code = image.code(address, MAX_STRAIGHT_LINE);
    let mut end = address;
    for instruction in decode(&code, address) {
        end = instruction.next_ip();
        if ends_path(&instruction) {
            break;
        }
    }
    end
}

/// Whether one of a function's first instructions moves the stack pointer down.
pub(crate) fn makes_frame(image: &dyn MachineCode, function: &Range<u64>) -> bool {
    let size = function.end.saturating_sub(function.start);
    let code = image.code(function.start, size.min(MAX_STRAIGHT_LINE));
    decode(&code, function.start).any(|it| match it.mnemonic() {
        Mnemonic::Sub | Mnemonic::Add | Mnemonic::And | Mnemonic::Lea => {
            it.op0_register() == Register::RSP
        }
        other => other == Mnemonic::Push,
    })
}

/// Returns where a function leads, if it only passes its arguments on with a jump.
pub(crate) fn jump_target(image: &dyn MachineCode, function: &Range<u64>) -> Option<u64> {
    let size = function.end.saturating_sub(function.start);
    let code = image.code(function.start, size.min(MAX_STRAIGHT_LINE));
    let jump = decode(&code, function.start).find(|it| it.flow_control() != FlowControl::Next)?;
    let target = jump.near_branch_target();
    (jump.is_jmp_short_or_near() && !function.contains(&target)).then_some(target)
}

/// Returns the stubs of a PLT section, each with the slot that it jumps through.
pub(crate) fn plt_stubs(image: &dyn MachineCode, section: Range<u64>) -> Vec<(Range<u64>, u64)> {
    let code = image.code(section.start, section.end - section.start);
    let mut stubs: Vec<(Range<u64>, u64)> = Vec::new();
    for instruction in decode(&code, section.start) {
        let Some(slot) = jump_slot(&instruction) else {
            continue;
        };
        // Few linkers state the size of an entry. Two jumps in the room of one show short entries.
        let address = instruction.ip();
        let mut start = address - address % PLT_ENTRY;
        let end = start.saturating_add(PLT_ENTRY).min(section.end);
        if let Some((previous, _)) = stubs.last_mut().filter(|(it, _)| it.end > start) {
            start = address - address % SHORT_PLT_ENTRY;
            previous.end = start;
        }
        stubs.push((start.max(section.start)..end, slot));
    }
    stubs
}
