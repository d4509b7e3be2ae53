//! A function's machine code, and the offsets that a disassembly of it needs names for.

use std::fs::Metadata;

use super::Symbols;
use crate::address::ModuleOffset;
use crate::arch;

pub struct FunctionCode {
    pub bytes: Vec<u8>,
    /// Of each instruction and each branch target, rising. Without DWARF, the first instruction
    /// stands for all of the function.
    pub offsets: Vec<ModuleOffset>,
}

impl Symbols {
    /// `None` unless the file has all of it, as code.
    pub fn function_code(
        &self,
        ModuleOffset(start): ModuleOffset,
        size: u64,
    ) -> Option<FunctionCode> {
        let bytes = (self.image.is_code(start)).then(|| self.image.code(start, size))?;
        let mut offsets: Vec<_> = arch::instructions_and_targets(&bytes, start).collect();
        if self.debug_info().is_none() {
            offsets.retain(|&it| it == start || it.wrapping_sub(start) >= size);
        }
        offsets.sort_unstable();
        offsets.dedup();
        let offsets = offsets.into_iter().map(ModuleOffset).collect();
        (bytes.len() as u64 == size).then_some(FunctionCode { bytes, offsets })
    }

    /// Of the image's file, if it came from one.
    pub fn file_metadata(&self) -> Option<Metadata> {
        self.image.file_metadata()
    }
}
