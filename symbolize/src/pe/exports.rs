//! The names that a PE image exports.

use object::pe::IMAGE_DIRECTORY_ENTRY_EXPORT;
use object::read::pe::ExportTable;

use crate::elf::{Image, string_at};
use crate::limit::Limit;

/// The table is read on the capture path. An image with a larger one is taken to export nothing.
const MAX_EXPORTS: Limit = Limit::new("exports", 16 << 20);

/// The export table of one image.
#[derive(Default)]
pub(crate) struct Exports {
    pub(super) table: Vec<u8>,
    /// Each has its address, and the offset of its name in the table.
    pub(super) entries: Vec<(u64, u32)>,
}

impl Exports {
    pub fn load(image: &Image) -> Option<Self> {
        let headers = image.pe()?;
        let (rva, size) = headers.directory(IMAGE_DIRECTORY_ENTRY_EXPORT)?;
        let table = (image.read_loaded(headers.address(rva), size.into(), MAX_EXPORTS)).ok()?;
        let parsed = ExportTable::parse(&table, rva).ok()?;
        let entries = parsed.name_iter().filter_map(|(name, index)| {
            let target = parsed.address_by_index(index.into()).ok()?;
            Some((headers.address(target), name.checked_sub(rva)?))
        });
        let entries = entries.collect();
        Some(Self { table, entries })
    }

    pub fn address_of(&self, name: &[u8]) -> Option<u64> {
        let is_it = |offset| string_at(&self.table, offset, name.len() + 1) == name;
        Some(self.entries.iter().find(|it| is_it(it.1))?.0)
    }
}
