//! A place for a probe, and the reason why a function has none.

use std::fmt;

use crate::address::{FileOffset, ModuleOffset};
use crate::arch::{Instruction, Probing};
use crate::elf::Image;

/// An instruction that can take a uprobe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub offset: ModuleOffset,
    pub file_offset: FileOffset,
    /// Whether the kernel single-steps the instruction, which takes several times as long as one
    /// that it emulates.
    pub is_stepped: bool,
}

impl Site {
    /// Returns `None` if a probe on the instruction would not be safe.
    pub(super) fn at(image: &Image, instruction: &Instruction) -> Option<Self> {
        let (offset, probing) = (ModuleOffset(instruction.address()), instruction.probing());
        let file_offset = image.file_offset(offset)?;
        // Segments may overlap, and a probe names its place by the offset in the file alone.
        let is_safe =
            probing != Probing::Unsafe && image.module_offset(file_offset) == Some(offset);
        is_safe.then_some(Self {
            offset,
            file_offset,
            is_stepped: probing == Probing::Stepped,
        })
    }
}

/// Why a function cannot be probed. It reads as a clause about the function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    cause: &'static str,
    /// The distance from the function's start. A cold part may lie before it.
    offset: Option<i64>,
}

impl Refusal {
    pub(super) const fn new(cause: &'static str) -> Self {
        Self {
            cause,
            offset: None,
        }
    }

    /// Returns a refusal for something at `address`, in the function that begins at `start`.
    pub(super) fn at(cause: &'static str, start: u64, address: u64) -> Self {
        Self {
            cause,
            offset: Some(address.wrapping_sub(start) as i64),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause)?;
        self.offset.map_or(Ok(()), |offset| {
            let sign = if offset < 0 { "-" } else { "" };
            write!(f, " at offset {sign}{:#x}", offset.unsigned_abs())
        })
    }
}

impl std::error::Error for Refusal {}
