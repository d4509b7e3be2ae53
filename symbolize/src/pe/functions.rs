//! The function table of a PE image, `.pdata`, and the unwind data that it points to, `.xdata`.

use std::ops::Range;

use object::LittleEndian as LE;
use object::pe::{IMAGE_DIRECTORY_ENTRY_EXCEPTION, ImageRuntimeFunctionEntry as Entry};

use crate::arch::UnwindInfo;
use crate::cfi::BadTable;
use crate::elf::{Derived, Image, records};
use crate::error::Result;
use crate::limit::Limit;

/// The table is held in memory whole. Stacks that need a larger one end as a bad table.
const MAX_TABLE: Limit = Limit::new("unwind tables", 64 << 20);
/// This has room for a header, 256 slots of unwind codes and a chained entry.
const MAX_INFO: Limit = Limit::new("one unwind entry", 528);
/// A chain may be a circle. Windows allows this many links, and a longer one is a bad table.
const MAX_CHAIN: usize = 32;
const HAS_CHAINED_ENTRY: u8 = 4 << 3;
/// With this bit, an entry points at another entry and not at unwind data.
const IS_INDIRECT: u32 = 1;

/// A function that has a frame, or one of the parts into which a compiler has split it.
pub(crate) struct Function {
    pub range: Range<u64>,
    /// The start of the part that is called.
    pub entry: u64,
    /// The unwind data of this part, and then that of each part that it is chained to.
    pub unwind: Vec<UnwindInfo>,
}

struct Table(Result<Vec<u8>>);

impl Derived for Table {
    fn read(image: &Image) -> Self {
        let table = image.pe().and_then(|headers| {
            let (rva, size) = headers.directory(IMAGE_DIRECTORY_ENTRY_EXCEPTION)?;
            Some(image.read_loaded(headers.address(rva), size.into(), MAX_TABLE))
        });
        Self(table.unwrap_or(Ok(Vec::new())))
    }
}

impl Function {
    /// Returns `None` for a leaf function, which needs no entry.
    pub fn at(image: &Image, address: u64) -> std::result::Result<Option<Self>, BadTable> {
        let (base, before, _) = entries_around(image, address).ok_or(BadTable)?;
        let entry = before.filter(|it| range_of(base, it).contains(&address));
        (entry.map(|it| Self::read(image, base, *it).ok_or(BadTable))).transpose()
    }

    /// Returns the start of the first entry that lies above `address`.
    pub(super) fn next_start(image: &Image, address: u64) -> Option<u64> {
        let (base, _, after) = entries_around(image, address)?;
        Some(range_of(base, after?).start)
    }

    fn read(image: &Image, base: u64, mut entry: Entry) -> Option<Self> {
        let (range, mut unwind) = (range_of(base, &entry), Vec::new());
        for _ in 0..MAX_CHAIN {
            let rva = entry.unwind_info_address_or_data.get(LE);
            let address = base + u64::from(rva & !IS_INDIRECT);
            let bytes = image.read_loaded(address, MAX_INFO.bytes, MAX_INFO).ok()?;
            if rva & IS_INDIRECT != 0 {
                entry = *records(&bytes).first()?;
                continue;
            }
            let (&[version_and_flags, _, slots, frame], rest) = bytes.split_first_chunk()?;
            let start = range_of(base, &entry).start;
            matches!(version_and_flags & 7, 1 | 2).then_some(())?;
            unwind.push(UnwindInfo {
                start,
                frame,
                codes: rest.as_chunks().0.get(..slots.into())?.to_vec(),
            });
            if version_and_flags & HAS_CHAINED_ENTRY == 0 {
                return Some(Self {
                    range,
                    entry: start,
                    unwind,
                });
            }
            entry = *records(rest.get(2 * usize::from(slots).next_multiple_of(2)..)?).first()?;
        }
        None
    }
}

/// Returns the image's base, the last entry that begins by `address`, and the entry after that.
fn entries_around(image: &Image, address: u64) -> Option<(u64, Option<&Entry>, Option<&Entry>)> {
    let base = image.pe()?.base;
    let entries: &[Entry] = records(image.derived::<Table>().0.as_ref().ok()?);
    let next = entries.partition_point(|it| range_of(base, it).start <= address);
    Some((base, entries[..next].last(), entries.get(next)))
}

fn range_of(base: u64, entry: &Entry) -> Range<u64> {
    base + u64::from(entry.begin_address.get(LE))..base + u64::from(entry.end_address.get(LE))
}
