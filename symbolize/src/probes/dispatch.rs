//! Finds the functions that a library reaches through its imports and its tables of pointers.

use std::collections::BTreeSet;

use memchr::memmem;
use object::elf;

use super::frame::own_extent;
use super::part::Part;
use crate::address::ModuleOffset;
use crate::arch::{self, MachineCode};
use crate::elf::{Image, RawSymbols, read_relocated};
use crate::limit::Limit;

/// A segment is searched in memory. A larger one is skipped.
const MAX_SEGMENT: Limit = Limit::new("a segment", 64 << 20);
/// Linkers write about four segments. Further ones are skipped.
const MAX_SEGMENTS: usize = 8;
/// A linker merges equal strings, so further copies of a name are not looked for.
const MAX_COPIES: usize = 16;

impl Image {
    /// Returns whether the file leaves any of these symbols to a library to define.
    pub fn imports_any(&self, names: &[&str]) -> bool {
        let table = RawSymbols::load(self, elf::SHT_DYNSYM, || u64::MAX).unwrap_or_default();
        (table.imports()).any(|import| names.iter().any(|name| name.as_bytes() == import))
    }

    /// Returns the offset in a dispatch table through which `function` passes its calls on, if
    /// there is just one.
    pub fn dispatch_slot(&self, ModuleOffset(start): ModuleOffset) -> Option<u64> {
        let code = Part::decode(self, own_extent(self, start)?, start)
            .ok()?
            .code;
        only((0..code.len()).filter_map(|index| arch::dispatch_slot(&code[..=index])))
    }

    /// Returns the function that follows a pointer to `name` in a table of names and functions, if
    /// there is just one.
    pub fn function_in_table(&self, name: &str) -> Option<ModuleOffset> {
        let (text, mut copies) = (format!("{name}\0"), Vec::new());
        let segments = || self.segments().iter().take(MAX_SEGMENTS);
        for segment in segments() {
            let start = segment.module_offset.0;
            let bytes = self.read_loaded(start, segment.size, MAX_SEGMENT);
            let bytes = bytes.unwrap_or_default();
            let found = memmem::find_iter(&bytes, &text).take(MAX_COPIES);
            copies.extend(found.map(|index| start.wrapping_add(index as u64)));
        }
        let mut functions = Vec::new();
        for segment in segments().filter(|it| !it.executable) {
            let start = segment
                .module_offset
                .0
                .checked_next_multiple_of(arch::WORD)?;
            let words = read_relocated(self, start, segment.size / arch::WORD);
            let entries = words.windows(2).filter(|it| copies.contains(&it[0]));
            functions.extend(entries.map(|it| it[1]).take(MAX_COPIES));
        }
        // In a table of names alone, the next word points at a name, which may be among the code.
        functions.retain(|&it| self.is_code(it) && own_extent(self, it).is_some());
        only(functions).map(ModuleOffset)
    }
}

/// Returns the value that all of `values` have.
fn only(values: impl IntoIterator<Item = u64>) -> Option<u64> {
    let values = BTreeSet::from_iter(values);
    values.first().copied().filter(|_| values.len() == 1)
}
