//! The headers of a PE image: a program or a library for Windows, as Wine loads it.

use object::LittleEndian as LE;
use object::pe::{
    self, ImageDataDirectory, ImageDebugDirectory, ImageDosHeader, ImageNtHeaders64,
    ImageSectionHeader,
};
use object::read::pe::ImageNtHeaders;

use super::source::Source;
use crate::address::FileOffset;
use crate::error::{Error, Result};
use crate::limit::Limit;

/// This has room for four times the 96 sections that Windows allows. A file with longer headers is
/// not taken for an image.
const MAX_HEADERS: Limit = Limit::new("PE headers", 16 << 10);
/// Linkers write a handful of entries. An image with more has no build id.
const MAX_DEBUG_DIRECTORY: Limit = Limit::new("debug directory", 1 << 10);
const CODEVIEW_MAGIC: &[u8] = b"RSDS";
/// The record begins with the magic, a GUID and an age.
const CODEVIEW_RECORD: Limit = Limit::new("CodeView record", 24);

/// The layout of a PE image. Its module offsets are `base` plus a relative virtual address (RVA).
pub(crate) struct PeHeaders {
    /// The address that the image was linked for.
    pub base: u64,
    pub sections: Vec<PeSection>,
    /// Where the COFF symbols are, which their strings follow.
    pub symbols: FileOffset,
    pub symbol_count: u64,
    pub(super) size: u64,
    directories: Vec<ImageDataDirectory>,
}

/// One entry of the section table.
pub(crate) struct PeSection {
    pub address: u64,
    pub(super) offset: FileOffset,
    /// The number of its bytes that the file holds, without their padding.
    pub(super) size: u64,
    pub(super) executable: bool,
    pub(super) header: ImageSectionHeader,
}

impl PeHeaders {
    /// An image for another machine counts as none. .NET marks its precompiled code for Linux in
    /// that way, and lists that code in a perf map.
    pub(super) fn read(source: &Source) -> Result<Self> {
        let size = source.size().min(MAX_HEADERS.bytes);
        Self::parse(&source.read(FileOffset(0), size, MAX_HEADERS)?).ok_or(Error::NotElf)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut offset = u64::from(ImageDosHeader::parse(bytes).ok()?.nt_headers_offset());
        let (headers, directories) = ImageNtHeaders64::parse(bytes, &mut offset).ok()?;
        let (file, optional) = (&headers.file_header, &headers.optional_header);
        let base = optional.image_base.get(LE);
        // No sum of the base, an RVA and a size can overflow then.
        if Some(file.machine.get(LE)) != crate::arch::PE_MACHINE || base > i64::MAX as u64 {
            return None;
        }
        let section = |header: &ImageSectionHeader| PeSection {
            address: base + u64::from(header.virtual_address.get(LE)),
            offset: FileOffset(header.pointer_to_raw_data.get(LE).into()),
            size: header.pe_file_range().1.into(),
            executable: header.characteristics.get(LE) & pe::IMAGE_SCN_MEM_EXECUTE != 0,
            header: *header,
        };
        Some(Self {
            base,
            sections: Vec::from_iter(headers.sections(bytes, offset).ok()?.iter().map(section)),
            symbols: FileOffset(file.pointer_to_symbol_table.get(LE).into()),
            symbol_count: file.number_of_symbols.get(LE).into(),
            size: optional.size_of_headers.get(LE).into(),
            directories: directories.iter().copied().collect(),
        })
    }

    /// Returns the RVA and the size of a table, such as that of the exports.
    pub fn directory(&self, index: usize) -> Option<(u32, u32)> {
        let range = self.directories.get(index)?.address_range();
        (range.0 != 0).then_some(range)
    }

    pub fn address(&self, rva: u32) -> u64 {
        self.base + u64::from(rva)
    }

    /// Returns where the strings of COFF symbols and of long section names begin.
    pub fn strings(&self) -> FileOffset {
        (self.symbols).saturating_add(self.symbol_count * pe::IMAGE_SIZEOF_SYMBOL as u64)
    }

    /// Returns the GUID and the age by which the image names its debug information.
    pub(super) fn build_id(&self, source: &Source) -> Option<Vec<u8>> {
        let (rva, size) = self.directory(pe::IMAGE_DIRECTORY_ENTRY_DEBUG)?;
        let offset = self.sections.iter().find_map(|section| {
            let skipped = self.address(rva).checked_sub(section.address)?;
            (skipped < section.size).then(|| section.offset.saturating_add(skipped))
        })?;
        let count = size as usize / size_of::<ImageDebugDirectory>();
        let entries: Vec<ImageDebugDirectory> =
            (source.read_array(offset, count as u64, MAX_DEBUG_DIRECTORY)).ok()?;
        let entry = (entries.iter()).find(|it| it.typ.get(LE) == pe::IMAGE_DEBUG_TYPE_CODEVIEW)?;
        let start = FileOffset(entry.pointer_to_raw_data.get(LE).into());
        let record = source.read(start, CODEVIEW_RECORD.bytes, CODEVIEW_RECORD);
        record.ok()?.strip_prefix(CODEVIEW_MAGIC).map(Vec::from)
    }
}
