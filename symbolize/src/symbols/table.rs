//! Names from `.symtab` and `.dynsym`.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Sym64};

use crate::image::{Limit, records, string_at};
use crate::{Error, Image, Result, arch};

const SYMBOLS: Limit = Limit::new("symbols", 256 << 20);
const NAMES: Limit = Limit::new("symbol names", 1 << 30);
/// Up to this size a table is read without asking for room.
const SMALL_BYTES: u64 = 4 << 20;
const MAX_MANGLED_NAME: usize = 16 << 10;
/// Aliases are told apart by this much of their names.
const RANKED_BYTES: usize = 64;
const VDSO_PREFIX: &[u8] = b"__vdso_";

#[derive(Clone)]
struct Function {
    start: u64,
    /// Zero where assembly does not state it.
    size: u64,
    name: u32,
}

#[derive(Default)]
pub(crate) struct SymbolTable {
    /// Sorted and disjoint.
    functions: Vec<Function>,
    names: Vec<u8>,
}

/// A symbol section as the file has it.
#[derive(Default)]
pub(super) struct RawSymbols {
    entries: Vec<u8>,
    names: Vec<u8>,
}

impl RawSymbols {
    /// `room` gives the most bytes that it may take.
    pub fn load(image: &Image, kind: u32, room: impl FnOnce() -> u64) -> Result<Self> {
        let sections = image.sections().ok();
        let Some((sections, table)) = sections.and_then(|all| Some((all, all.of_kind(kind)?)))
        else {
            return Ok(Self::default());
        };
        let names = sections
            .at(table.link)
            .ok_or(Error::Malformed(NAMES.what))?;
        let size = (image.unpacked_size(table, SYMBOLS)?)
            .saturating_add(image.unpacked_size(names, NAMES)?);
        if size > SMALL_BYTES {
            Limit::new(SYMBOLS.what, room()).check(size)?;
        }
        Ok(Self {
            entries: image.read_section(table, SYMBOLS)?,
            names: image.read_section(names, NAMES)?,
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

impl SymbolTable {
    /// Reads the symbols of `image` from `file`, which is the image itself or its debug file.
    pub fn load(
        image: &Image,
        file: &Image,
        kind: u32,
        room: impl FnOnce() -> u64,
    ) -> Result<Self> {
        let RawSymbols { entries, names } = RawSymbols::load(file, kind, room)?;
        let short_name = |name| string_at(&names, name, RANKED_BYTES);
        let mut symbols: Vec<&Sym64<LE>> = records(&entries).iter().collect();
        symbols.retain(|symbol| {
            matches!(
                symbol.st_type(),
                elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE
            ) && !matches!(symbol.st_shndx.get(LE), elf::SHN_UNDEF | elf::SHN_ABS)
                && image.is_code(symbol.st_value.get(LE))
                && !string_at(&names, symbol.st_name.get(LE), 1).is_empty()
        });
        symbols.sort_unstable_by(|a, b| {
            let rank = |it: &Sym64<LE>| alias_rank(it, short_name(it.st_name.get(LE)));
            (a.st_value.get(LE).cmp(&b.st_value.get(LE))).then_with(|| rank(a).cmp(&rank(b)))
        });
        let mut functions: Vec<Function> = Vec::with_capacity(symbols.len());
        for symbol in symbols {
            let start = symbol.st_value.get(LE);
            // Lesser aliases, and labels inside a function, are left out.
            if functions
                .last()
                .is_none_or(|last| start - last.start >= last.size.max(1))
            {
                functions.push(Function {
                    start,
                    size: symbol.st_size.get(LE),
                    name: symbol.st_name.get(LE),
                });
            }
        }
        let mut table = Self { functions, names };
        table.name_vdso_bodies(image);
        Ok(table)
    }

    /// The vDSO is stripped, and on many kernels an exported function is a jump to an unnamed one.
    fn name_vdso_bodies(&mut self, image: &Image) {
        let exports = (self.functions.iter())
            .filter(|it| string_at(&self.names, it.name, VDSO_PREFIX.len()) == VDSO_PREFIX);
        let mut bodies: Vec<_> = exports
            .filter_map(|export| {
                let stub = export.start..export.start.saturating_add(export.size);
                let target = arch::jump_target(image, &stub)?;
                let body = image
                    .function_range(target)
                    .filter(|it| it.start == target)?;
                let size = body.end.checked_sub(target)?;
                let function = Function {
                    start: target,
                    size,
                    name: export.name,
                };
                self.find(image, target).is_none().then_some(function)
            })
            .collect();
        // A body that several exports share has no name of its own.
        bodies.sort_by_key(|body| body.start);
        let unshared = bodies
            .chunk_by(|a, b| a.start == b.start)
            .filter(|it| it.len() == 1);
        self.functions.extend(unshared.flatten().cloned());
        self.functions.sort_by_key(|function| function.start);
    }

    pub fn find(&self, image: &Image, address: u64) -> Option<(Range<u64>, &[u8])> {
        let next = self.functions.partition_point(|it| it.start <= address);
        let &Function { start, size, name } = self.functions[..next].last()?;
        let end = match size {
            0 => {
                let described = image.function_range(start).filter(|it| it.start == start);
                let end =
                    described.map_or_else(|| arch::straight_line_end(image, start), |it| it.end);
                self.functions
                    .get(next)
                    .map_or(end, |next| end.min(next.start))
            }
            _ => start.saturating_add(size),
        };
        (address < end).then(|| (start..end, string_at(&self.names, name, MAX_MANGLED_NAME)))
    }
}

/// Lowest for the name that a programmer would call: `malloc`, not `__libc_malloc`.
fn alias_rank(symbol: &Sym64<LE>, name: &[u8]) -> impl Ord + use<> {
    (
        symbol.st_size.get(LE) == 0,
        // An IFUNC symbol stands at its resolver, and is the only name that its callers know.
        symbol.st_type() != elf::STT_GNU_IFUNC,
        // The vDSO's other names are the same as those of their callers in libc.
        !name.starts_with(VDSO_PREFIX),
        name.iter().take_while(|&&byte| byte == b'_').count(),
        symbol.st_bind() == elf::STB_LOCAL,
        name.len(),
        symbol.st_name.get(LE),
    )
}
