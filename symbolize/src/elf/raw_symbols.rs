//! The entries and strings of `.symtab` or `.dynsym`.

use object::LittleEndian as LE;
use object::elf::{self, Sym64};

use super::image::Image;
use super::source::{records, string_at};
use crate::arch::MachineCode;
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

/// One of the names that a function has.
#[derive(Clone, Copy)]
pub(crate) struct FunctionName<'a> {
    pub name: &'a [u8],
    pub start: u64,
    /// The size is zero where assembly does not state it.
    pub size: u64,
    /// The ELF type, such as `STT_FUNC`.
    pub kind: u8,
    /// The number of the source file that a local symbol belongs to.
    pub file: Option<u32>,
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

    /// Returns all names for the code of `image`, aliases too, in the order of the table.
    pub fn functions<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = FunctionName<'a>> {
        let mut files = 0;
        (records::<Sym64<LE>>(&self.entries).iter()).filter_map(move |symbol| {
            let (kind, start) = (symbol.st_type(), symbol.st_value.get(LE));
            let is_local = symbol.st_bind() == elf::STB_LOCAL;
            files += u32::from(kind == elf::STT_FILE);
            // Assembly may leave out a function's type, but a local name without one is a label.
            let is_function = matches!(kind, elf::STT_FUNC | elf::STT_GNU_IFUNC)
                || kind == elf::STT_NOTYPE && !is_local;
            let is_defined = !matches!(symbol.st_shndx.get(LE), elf::SHN_UNDEF | elf::SHN_ABS);
            (is_function && is_defined && image.is_code(start)).then_some(())?;
            let name = self.name_of(symbol);
            (!name.is_empty()).then_some(FunctionName {
                name,
                start,
                size: symbol.st_size.get(LE),
                kind,
                file: is_local.then_some(files),
            })
        })
    }

    /// Returns the names of the source files, which [`FunctionName::file`] counts from 1.
    pub fn source_files(&self) -> impl Iterator<Item = &[u8]> {
        (records::<Sym64<LE>>(&self.entries).iter())
            .filter(|symbol| symbol.st_type() == elf::STT_FILE)
            .map(|symbol| self.name_of(symbol))
    }

    /// Returns the address of a function or a variable that the file defines.
    pub fn address_of(&self, name: &[u8]) -> Option<u64> {
        (records::<Sym64<LE>>(&self.entries).iter())
            .find(|it| it.st_shndx.get(LE) != elf::SHN_UNDEF && self.name_of(it) == name)
            .map(|it| it.st_value.get(LE))
    }

    /// Returns the names that the file leaves to others to define.
    pub fn imports(&self) -> impl Iterator<Item = &[u8]> {
        (records::<Sym64<LE>>(&self.entries).iter())
            .filter(|symbol| symbol.st_shndx.get(LE) == elf::SHN_UNDEF)
            .map(|symbol| self.name_of(symbol))
            .filter(|name| !name.is_empty())
    }

    pub fn name(&self, index: u32) -> Option<&[u8]> {
        Some(self.name_of(records(&self.entries).get(index as usize)?))
    }

    fn name_of(&self, symbol: &Sym64<LE>) -> &[u8] {
        string_at(&self.names, symbol.st_name.get(LE), MAX_MANGLED_NAME)
    }
}
