//! Decodes one contiguous piece of a function, and checks that all of it is code.

use std::ops::Range;

use super::site::Refusal;
use crate::arch::{Instruction, MachineCode};
use crate::elf::Image;

/// A function's instructions are held in memory together. A larger function is refused.
pub(super) const MAX_FUNCTION_BYTES: u64 = 1 << 20;
pub(super) const TOO_LARGE: Refusal = Refusal::new("it has over 1 MiB of code");
pub(super) const UNKNOWN_EXTENT: Refusal = Refusal::new("its size is unknown");
pub(super) const HOLDS_DATA: &str = "it has data among its instructions";

/// A function's main code or one of its cold parts, decoded from its first byte to its last.
pub(super) struct Part {
    pub range: Range<u64>,
    /// There is at least one.
    pub code: Vec<Instruction>,
}

impl Part {
    /// `start` is where the function begins, from which a refusal counts its offset.
    pub fn decode(image: &Image, range: Range<u64>, start: u64) -> Result<Self, Refusal> {
        let size = match range.end.saturating_sub(range.start) {
            0 => return Err(UNKNOWN_EXTENT),
            size @ ..=MAX_FUNCTION_BYTES => size,
            _ => return Err(TOO_LARGE),
        };
        let bytes = image.code(range.start, size);
        if !image.is_code(range.start) || bytes.len() as u64 != size {
            return Err(Refusal::new("its code is not in the file"));
        }
        let code: Vec<_> = Instruction::decode(&bytes, range.start).collect();
        let end = code.last().map_or(range.start, Instruction::end);
        if end != range.end {
            return Err(Refusal::at("it has an unknown instruction", start, end));
        }
        let part = Self { range, code };
        part.check_references(&part, start)?;
        Ok(part)
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Returns the index of the instruction that holds `address`.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        (self.range.contains(&address))
            .then(|| self.code.partition_point(|it| it.address() <= address) - 1)
    }

    /// Whether `address` is in this part, where no instruction begins.
    pub fn splits_instruction(&self, address: u64) -> bool {
        (self.index_of(address)).is_some_and(|index| !self.code[index].can_be_entered_at(address))
    }

    /// Checks that the instructions of `other` agree with how this part was decoded. Data can
    /// decode as instructions by chance.
    pub fn check_references(&self, other: &Self, start: u64) -> Result<(), Refusal> {
        for instruction in &other.code {
            if (instruction.direct_target()).is_some_and(|it| self.splits_instruction(it)) {
                let cause = "it jumps into the middle of an instruction";
                return Err(Refusal::at(cause, start, instruction.address()));
            }
            let accessed = (instruction.accessed_address()).filter(|it| self.range.contains(it));
            let taken = (instruction.taken_address()).filter(|it| self.splits_instruction(*it));
            if let Some(address) = accessed.or(taken) {
                return Err(Refusal::at(HOLDS_DATA, start, address));
            }
        }
        Ok(())
    }
}
