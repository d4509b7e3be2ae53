//! Reads an image's call frame information (CFI), the unwind tables in `.eh_frame` and
//! `.debug_frame`.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, LittleEndian,
    UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow,
};

use crate::arch::{MachineCode, VENDOR};
use crate::elf::{Derived, Image};
use crate::error::{Error, Result};
use crate::limit::Limit;
use crate::runtimes::RUNTIMES;

/// A table is held in memory whole. Stacks that need a larger one end as a bad table.
const MAX_TABLE: Limit = Limit::new("unwind tables", 256 << 20);
/// Finding a row runs an entry from its start, on the capture path. Stacks that need a larger entry
/// end as a bad table.
const MAX_ENTRY: Limit = Limit::new("one unwind entry", 256 << 10);
const ADDRESS_SIZE: u8 = 8;

/// A part of a table, as gimli reads it.
pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Fde<'a> = gimli::FrameDescriptionEntry<Bytes<'a>>;

/// The tables could not be read, or make no sense where they were needed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BadTable;

struct EhFrameTable(Result<Option<Table>>);

impl Derived for EhFrameTable {
    fn read(image: &Image) -> Self {
        Self(Table::eh_frame(image))
    }
}

struct DebugFrameTable(Result<Option<Table>>);

impl Derived for DebugFrameTable {
    fn read(image: &Image) -> Self {
        Self(Table::debug_frame(image))
    }
}

type Found<'a> = std::result::Result<Option<Entry<'a>>, BadTable>;

/// Returns the entry that covers `address`. `.debug_frame` is read only if `.eh_frame` has none.
pub(crate) fn entry(image: &Image, address: u64) -> Found<'_> {
    let first = find_in(&image.derived::<EhFrameTable>().0, address);
    if let Ok(Some(_)) = first {
        return first;
    }
    match find_in(&image.derived::<DebugFrameTable>().0, address) {
        Ok(None) => first,
        second => second,
    }
}

/// Returns the extent of the function at `address`, as the unwind tables have it.
pub(crate) fn function_range(image: &Image, address: u64) -> Option<Range<u64>> {
    let fde = entry(image, address).ok()??.fde;
    Some(fde.initial_address()..fde.end_address())
}

/// Returns the first entry of `.eh_frame` whose common information entry (CIE) has these bytes after
/// its version.
pub(crate) fn entry_with_cie<'a>(image: &'a Image, body: &[u8]) -> Option<Entry<'a>> {
    const BEFORE_BODY: usize = 9;
    let table = image.derived::<EhFrameTable>().0.as_ref().ok()?.as_ref()?;
    let cie = memchr::memmem::find(&table.bytes, body)?.checked_sub(BEFORE_BODY)?;
    let section = table.as_eh();
    let mut entries = section.entries(&table.bases);
    loop {
        if let CieOrFde::Fde(partial) = entries.next().ok()??
            && partial.cie_offset().0 == cie
        {
            let fde = partial.parse(EhFrame::cie_from_offset).ok()?;
            return table.find(fde.initial_address()).ok()?;
        }
    }
}

fn find_in(table: &Result<Option<Table>>, address: u64) -> Found<'_> {
    match table {
        Ok(Some(table)) => table.find(address).map_err(|_| BadTable),
        Ok(None) => Ok(None),
        Err(_) => Err(BadTable),
    }
}

/// A frame description entry (FDE), which holds the rules for one function.
pub(crate) struct Entry<'a> {
    table: &'a Table,
    pub fde: Fde<'a>,
}

impl<'a> Entry<'a> {
    pub fn row<'c>(
        &self,
        context: &'c mut UnwindContext<usize>,
        address: u64,
    ) -> Option<&'c UnwindTableRow<usize>> {
        let (table, fde) = (self.table, &self.fde);
        match table.format {
            CfiSection::EhFrame => {
                fde.unwind_info_for_address(&table.as_eh(), &table.bases, context, address)
            }
            CfiSection::DebugFrame => {
                fde.unwind_info_for_address(&table.as_debug(), &table.bases, context, address)
            }
        }
        .ok()
    }

    pub fn bytecode(&self, expression: UnwindExpression<usize>) -> Option<Bytes<'a>> {
        let bytes = self
            .table
            .bytes
            .get(expression.offset..)?
            .get(..expression.length)?;
        Some(Bytes::new(bytes, LittleEndian))
    }
}

#[derive(Clone, Copy)]
enum CfiSection {
    EhFrame,
    DebugFrame,
}

enum Index {
    /// The index that the linker wrote to `.eh_frame_hdr`.
    Header(Vec<u8>),
    /// A sorted list of each function's start and the offset of its entry.
    Built(Vec<(u64, usize)>),
}

struct Table {
    format: CfiSection,
    bytes: Vec<u8>,
    bases: BaseAddresses,
    index: Index,
}

impl Table {
    fn eh_frame(image: &Image) -> Result<Option<Self>> {
        let section = image.section(".eh_frame");
        let with_header = Self::through_header(image);
        let (Ok(None) | Err(_), Some(section)) = (&with_header, section) else {
            return with_header;
        };
        let bases = BaseAddresses::default().set_eh_frame(section.address);
        Self::indexed(
            image,
            CfiSection::EhFrame,
            image.read_section(section, MAX_TABLE)?,
            bases,
        )
        .map(Some)
    }

    fn debug_frame(image: &Image) -> Result<Option<Self>> {
        let is_unusable = || RUNTIMES.iter().any(|it| it.has_unusable_debug_frame(image));
        let Some(section) = image.section(".debug_frame").filter(|_| !is_unusable()) else {
            return Ok(None);
        };
        let bytes = image.read_section(section, MAX_TABLE)?;
        Self::indexed(
            image,
            CfiSection::DebugFrame,
            bytes,
            BaseAddresses::default(),
        )
        .map(Some)
    }

    fn through_header(image: &Image) -> Result<Option<Self>> {
        let Some(segment) = image.eh_frame_hdr().filter(|segment| segment.size > 0) else {
            return Ok(None);
        };
        let header = image.read_loaded(segment.module_offset.0, segment.size, MAX_TABLE)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(segment.module_offset.0);
        let parsed = EhFrameHdr::new(&header, LittleEndian).parse(&bases, ADDRESS_SIZE)?;
        if parsed.table().is_none() {
            return Ok(None);
        }
        let address = parsed.eh_frame_ptr().direct()?;
        // The header gives no size. Without a section table, the segment's end has to do.
        let section = image
            .section(".eh_frame")
            .filter(|it| it.address == address);
        let size = section.map_or(MAX_TABLE.bytes, |section| section.size);
        Ok(Some(Self {
            format: CfiSection::EhFrame,
            bytes: image.read_loaded(address, size, MAX_TABLE)?,
            bases: bases.set_eh_frame(address),
            index: Index::Header(header),
        }))
    }

    fn indexed(
        image: &Image,
        format: CfiSection,
        bytes: Vec<u8>,
        bases: BaseAddresses,
    ) -> Result<Self> {
        let index = Index::Built(Vec::new());
        let table = Self {
            format,
            bytes,
            bases,
            index,
        };
        let mut starts = match format {
            CfiSection::EhFrame => list_entries(&table.as_eh(), &table.bases)?,
            CfiSection::DebugFrame => list_entries(&table.as_debug(), &table.bases)?,
        };
        // The entries of functions that the linker discarded remain, at 0 or -1.
        starts.retain(|&(start, _)| start != 0 && image.is_code(start));
        starts.sort_unstable();
        Ok(Self {
            index: Index::Built(starts),
            ..table
        })
    }

    fn find(&self, address: u64) -> Result<Option<Entry<'_>>> {
        let offset = match &self.index {
            Index::Header(header) => {
                let header =
                    EhFrameHdr::new(header, LittleEndian).parse(&self.bases, ADDRESS_SIZE)?;
                let table = header.table().ok_or(Error::Malformed(MAX_TABLE.what))?;
                let entry = table.lookup(address, &self.bases)?.direct()?;
                entry.wrapping_sub(header.eh_frame_ptr().direct()?) as usize
            }
            Index::Built(starts) => {
                match starts[..starts.partition_point(|&(start, _)| start <= address)].last() {
                    Some(&(_, offset)) => offset,
                    None => return Ok(None),
                }
            }
        };
        let fde = match self.format {
            CfiSection::EhFrame => {
                (self.as_eh()).fde_from_offset(&self.bases, offset.into(), EhFrame::cie_from_offset)
            }
            CfiSection::DebugFrame => (self.as_debug()).fde_from_offset(
                &self.bases,
                offset.into(),
                DebugFrame::cie_from_offset,
            ),
        }?;
        MAX_ENTRY.check((fde.entry_len() + fde.cie().entry_len()) as u64)?;
        Ok(fde.contains(address).then_some(Entry { table: self, fde }))
    }

    fn as_eh(&self) -> EhFrame<Bytes<'_>> {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_vendor(VENDOR);
        section
    }

    fn as_debug(&self) -> DebugFrame<Bytes<'_>> {
        let mut section = DebugFrame::new(&self.bytes, LittleEndian);
        section.set_vendor(VENDOR);
        section
    }
}

fn list_entries<'a, S: UnwindSection<Bytes<'a>>>(
    section: &S,
    bases: &BaseAddresses,
) -> Result<Vec<(u64, usize)>> {
    // Each CIE is parsed once, however long it is and however many entries share it.
    let mut cies = foldhash::HashMap::default();
    let mut starts = Vec::new();
    let mut entries = section.entries(bases);
    while let Some(entry) = entries.next()? {
        let CieOrFde::Fde(partial) = entry else {
            continue;
        };
        let fde = partial.parse(|section, bases, offset| {
            (cies.entry(gimli::UnwindOffset::into(offset)))
                .or_insert_with(|| section.cie_from_offset(bases, offset))
                .clone()
        })?;
        if fde.len() > 0 {
            starts.push((fde.initial_address(), fde.offset()));
        }
    }
    Ok(starts)
}
