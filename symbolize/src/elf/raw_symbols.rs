//! The entries and strings of `.symtab` or `.dynsym`.

use object::LittleEndian as LE;
use object::elf::Sym64;

use super::image::Image;
use super::source::{records, string_at};
use crate::error::{Error, Result};
use crate::limit::Limit;

/// Symbols are held in memory whole. Past this limit or the next, they are not read and a notice
/// says so.
const MAX_SYMBOLS: Limit = Limit::new("symbols", 256 << 20);
const MAX_NAMES: Limit = Limit::new("symbol names", 1 << 30);
/// Up to this size a table is read without asking for room.
const SMALL_BYTES: u64 = 4 << 20;
/// Longer names are cut, to bound the time that demangling takes.
pub(crate) const MAX_MANGLED_NAME: usize = 16 << 10;

/// A symbol section as the file has it.
#[derive(Default)]
pub(crate) struct RawSymbols {
    pub entries: Vec<u8>,
    pub names: Vec<u8>,
}

impl RawSymbols {
    /// Reads the first section of this kind. `room` returns the most bytes that it may take.
    pub fn load(image: &Image, kind: u32, room: impl FnOnce() -> u64) -> Result<Self> {
        let sections = image.sections().ok();
        let Some((sections, table)) = sections.and_then(|all| Some((all, all.of_kind(kind)?)))
        else {
            return Ok(Self::default());
        };
        let names = sections
            .at(table.link)
            .ok_or(Error::Malformed(MAX_NAMES.what))?;
        let size = (image.unpacked_size(table, MAX_SYMBOLS)?)
            .saturating_add(image.unpacked_size(names, MAX_NAMES)?);
        if size > SMALL_BYTES {
            Limit::new(MAX_SYMBOLS.what, room()).check(size)?;
        }
        Ok(Self {
            entries: image.read_section(table, MAX_SYMBOLS)?,
            names: image.read_section(names, MAX_NAMES)?,
        })
    }

    pub fn name(&self, index: u32) -> Option<&[u8]> {
        let symbol: &Sym64<LE> = records(&self.entries).get(index as usize)?;
        Some(string_at(
            &self.names,
            symbol.st_name.get(LE),
            MAX_MANGLED_NAME,
        ))
    }
}
