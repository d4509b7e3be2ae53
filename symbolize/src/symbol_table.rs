//! Finds the function at an offset by `.symtab` or `.dynsym`.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Sym64};

use crate::arch::{self, MachineCode};
use crate::cfi;
use crate::elf::{Derived, Image, MAX_MANGLED_NAME, RawSymbols, records, string_at};

/// The unwinder reads symbols on the capture path. It does without a larger table, and a stack may
/// then end in code that has no unwind tables and never returns.
const MAX_UNWINDING_SYMBOLS: u64 = 16 << 20;
/// Aliases are told apart by this much of their names.
const RANKED_BYTES: usize = 64;
const VDSO_PREFIX: &[u8] = b"__vdso_";

#[derive(Clone)]
struct FunctionSymbol {
    start: u64,
    /// The size is zero where assembly does not state it.
    size: u64,
    name: u32,
}

/// One of several names for the same code.
pub(crate) struct Alias {
    start: u64,
    name: u32,
    pub is_local: bool,
    pub is_weak: bool,
}

/// The functions of one symbol table, each under the best of its names.
#[derive(Default)]
pub(crate) struct SymbolTable {
    /// The functions are sorted and disjoint.
    functions: Vec<FunctionSymbol>,
    /// These are sorted by their start.
    aliases: Vec<Alias>,
    names: Vec<u8>,
}

/// The symbols in an image's own file, which the unwinder uses for code without tables.
struct OwnSymbols(SymbolTable);

impl Derived for OwnSymbols {
    fn read(image: &Image) -> Self {
        Self(SymbolTable::new(image, own_raw_symbols(image)))
    }
}

/// Reads the fullest table of symbols in the image's own file that is small enough.
pub(crate) fn own_raw_symbols(image: &Image) -> RawSymbols {
    let load = |kind| RawSymbols::load(image, kind, || MAX_UNWINDING_SYMBOLS).ok();
    let own = image.section(".symtab").and_then(|_| load(elf::SHT_SYMTAB));
    own.or_else(|| load(elf::SHT_DYNSYM)).unwrap_or_default()
}

/// Returns the extent and the name of the function at `address`, by the image's own symbols.
pub(crate) fn own_symbol(image: &Image, address: u64) -> Option<(Range<u64>, &[u8])> {
    image.derived::<OwnSymbols>().0.find(image, address)
}

impl SymbolTable {
    /// Sorts the symbols of `image`, which come from the image itself or from its debug file.
    pub fn new(image: &Image, RawSymbols { entries, names }: RawSymbols) -> Self {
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
        let aliases = (symbols.chunk_by(|a, b| a.st_value == b.st_value))
            .filter(|it| it.len() > 1)
            .flatten()
            .filter(|it| it.st_type() == elf::STT_FUNC && it.st_size.get(LE) > 0)
            .map(|it| Alias {
                start: it.st_value.get(LE),
                name: it.st_name.get(LE),
                is_local: it.st_bind() == elf::STB_LOCAL,
                is_weak: it.st_bind() == elf::STB_WEAK,
            })
            .collect();
        let mut functions: Vec<FunctionSymbol> = Vec::with_capacity(symbols.len());
        for symbol in symbols {
            let start = symbol.st_value.get(LE);
            // Lesser aliases, and labels inside a function, are left out.
            if functions
                .last()
                .is_none_or(|last| start - last.start >= last.size.max(1))
            {
                functions.push(FunctionSymbol {
                    start,
                    size: symbol.st_size.get(LE),
                    name: symbol.st_name.get(LE),
                });
            }
        }
        let mut table = Self {
            functions,
            aliases,
            names,
        };
        table.name_vdso_bodies(image);
        table
    }

    /// The vDSO is stripped, and on many kernels an exported function is a jump to an unnamed one.
    fn name_vdso_bodies(&mut self, image: &Image) {
        let exports = (self.functions.iter())
            .filter(|it| string_at(&self.names, it.name, VDSO_PREFIX.len()) == VDSO_PREFIX);
        let mut bodies: Vec<_> = exports
            .filter_map(|export| {
                let stub = export.start..export.start.saturating_add(export.size);
                let target = arch::jump_target(image, &stub)?;
                let body = cfi::function_range(image, target).filter(|it| it.start == target)?;
                let size = body.end.checked_sub(target)?;
                let function = FunctionSymbol {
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

    /// Returns all names of the function at `start` if it has several, with the best first.
    pub fn aliases(&self, start: u64) -> impl Iterator<Item = (&Alias, &[u8])> {
        (self.aliases[self.aliases.partition_point(|it| it.start < start)..].iter())
            .take_while(move |it| it.start == start)
            .map(|it| (it, string_at(&self.names, it.name, MAX_MANGLED_NAME)))
    }

    pub fn find(&self, image: &Image, address: u64) -> Option<(Range<u64>, &[u8])> {
        let next = self.functions.partition_point(|it| it.start <= address);
        let &FunctionSymbol { start, size, name } = self.functions[..next].last()?;
        let end = match size {
            0 => {
                let described = cfi::function_range(image, start).filter(|it| it.start == start);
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

/// The rank is lowest for the name that a programmer would call: `malloc`, not `__libc_malloc`.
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
