//! Names the functions of a PE image by its COFF symbols and its exports. Neither states a size.

use std::ops::Range;

use object::LittleEndian as LE;
use object::pe::{self, ImageSymbol};

use super::exports::Exports;
use super::functions::Function;
use crate::arch::MachineCode;
use crate::arch::runtimes::windows::leaf_end;
use crate::elf::{Derived, Image, MAX_MANGLED_NAME, records, string_at};
use crate::limit::Limit;

/// The symbols and their strings are held in memory whole. If either is larger, only the exports
/// have names.
const MAX_SYMBOLS: Limit = Limit::new("symbols", 256 << 20);
/// Aliases are told apart by this much of their names.
const RANKED_BYTES: usize = 64;

/// Returns the extent and the name of the function at `address`. A name counts only for the function
/// that begins with it, since most functions of a stripped image have none.
pub(crate) fn symbol_at(image: &Image, address: u64) -> Option<(Range<u64>, &[u8])> {
    image.pe().filter(|_| image.is_code(address))?;
    (image.derived::<CoffNames>().0.find(image, address, true))
        .or_else(|| image.derived::<ExportNames>().0.find(image, address, false))
}

/// The functions of one table, each under the best of its names.
#[derive(Default)]
struct Names {
    /// These are sorted. Each has the offset of its name.
    starts: Vec<(u64, u32)>,
    strings: Vec<u8>,
}

impl Names {
    fn new(mut starts: Vec<(u64, u32)>, strings: Vec<u8>) -> Self {
        starts.sort_by_cached_key(|&(start, name)| {
            let name = string_at(&strings, name, RANKED_BYTES);
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            (start, underscores, name.len(), name)
        });
        starts.dedup_by_key(|it| it.0);
        Self { starts, strings }
    }

    /// `lists_all` says that no function lies between one start and the next.
    fn find(&self, image: &Image, address: u64, lists_all: bool) -> Option<(Range<u64>, &[u8])> {
        let string = |name| string_at(&self.strings, name, MAX_MANGLED_NAME);
        if let Some(function) = Function::at(image, address).ok()? {
            let index = self.starts.binary_search_by_key(&function.entry, |it| it.0);
            return Some((function.range, string(self.starts[index.ok()?].1)));
        }
        let next = self.starts.partition_point(|it| it.0 <= address);
        let &(start, name) = self.starts[..next].last()?;
        if Function::at(image, start).ok()?.is_some() {
            return None;
        }
        let next_named = self.starts.get(next).map(|it| it.0);
        let limit = (next_named
            .into_iter()
            .chain(Function::next_start(image, start)))
        .min();
        let end = match limit {
            Some(limit) if lists_all => limit,
            _ => leaf_end(image, start..limit.unwrap_or(u64::MAX)),
        };
        (address < end).then(|| (start..end, string(name)))
    }
}

struct ExportNames(Names);

impl Derived for ExportNames {
    fn read(image: &Image) -> Self {
        let exports = Exports::load(image).unwrap_or_default();
        Self(Names::new(exports.entries, exports.table))
    }
}

struct CoffNames(Names);

impl Derived for CoffNames {
    fn read(image: &Image) -> Self {
        Self(Self::load(image).unwrap_or_default())
    }
}

impl CoffNames {
    fn load(image: &Image) -> Option<Names> {
        let headers = image.pe().filter(|it| it.symbol_count > 0)?;
        let read = |offset, size| image.read_file(offset, size, MAX_SYMBOLS).ok();
        let table = read(
            headers.symbols,
            headers.strings().bytes_after(headers.symbols)?,
        )?;
        let size = u32::from_le_bytes(*read(headers.strings(), 4)?.first_chunk()?);
        let mut strings = read(headers.strings(), size.into())?;
        let (mut symbols, mut starts) = (records::<ImageSymbol>(&table).iter(), Vec::new());
        while let Some(symbol) = symbols.next() {
            let auxiliary = symbol.number_of_aux_symbols.into();
            symbols.by_ref().take(auxiliary).for_each(drop);
            let index = usize::from(symbol.section_number.get(LE)).wrapping_sub(1);
            let Some(section) = headers.sections.get(index) else {
                continue;
            };
            let start = section.address + u64::from(symbol.value.get(LE));
            // Assembly may leave out a function's type, but a local name without one is a label.
            let is_function = symbol.typ.get(LE) >> pe::N_BTSHFT == pe::IMAGE_SYM_DTYPE_FUNCTION
                || symbol.storage_class == pe::IMAGE_SYM_CLASS_EXTERNAL;
            if !is_function || !image.is_code(start) {
                continue;
            }
            if let [0, 0, 0, 0, offset @ ..] = symbol.name {
                starts.push((start, u32::from_le_bytes(offset)));
            } else {
                // A short name is in the symbol itself.
                starts.push((start, strings.len() as u32));
                strings.extend(symbol.name.into_iter().chain([0]));
            }
        }
        Some(Names::new(starts, strings))
    }
}
