//! DWARF's entries, with the references between them.

use std::cell::OnceCell;

use gimli::{
    AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Dwarf, DwarfFileType, LocationLists,
    SectionId, Unit, UnitHeader, UnitOffset, UnitRef,
};

use crate::elf::{Image, MAX_MANGLED_NAME};
use crate::error::Result;
use crate::limit::Limit;
use crate::symbols::reader::Reader;

/// An attribute is inherited through this many references at most, which may form a cycle.
const MAX_REFERENCES: usize = 8;
/// Further children of one entry are not read.
const MAX_CHILDREN: usize = 1 << 14;
/// Location lists are held in memory whole. Past this, a notice says so and there are no variables.
const MAX_LOCATION_BYTES: u64 = 1 << 30;

type LazyUnit = (UnitHeader<Reader>, OnceCell<Option<Box<Unit<Reader>>>>);

/// A file's DWARF with its location lists, which only a crash needs.
pub(in crate::symbols) struct EntryReader {
    dwarf: Dwarf<Reader>,
    /// The units of the file, and then those of its supplement.
    units: [OnceCell<Vec<LazyUnit>>; 2],
}

impl EntryReader {
    /// `room` is the memory that is free.
    pub fn new(mut dwarf: Dwarf<Reader>, file: &Image, room: u64) -> Result<Self> {
        let limit = Limit::new("location lists", MAX_LOCATION_BYTES.min(room / 4));
        let read = |id: SectionId| -> Result<Reader> {
            let bytes = file
                .section(id.name())
                .map(|it| file.read_section(it, limit));
            Ok(Reader::new(bytes.transpose()?.unwrap_or_default().into()))
        };
        let (old, new) = (read(SectionId::DebugLoc)?, read(SectionId::DebugLocLists)?);
        dwarf.locations = LocationLists::new(old.into(), new.into());
        let units = Default::default();
        Ok(Self { dwarf, units })
    }

    pub(super) fn entry<'a>(
        &'a self,
        unit: UnitRef<'a, Reader>,
        offset: UnitOffset,
    ) -> Option<Entry<'a>> {
        let unit = match unit.dwarf.file_type {
            DwarfFileType::Dwo => unit,
            DwarfFileType::Main => UnitRef::new(&self.dwarf, unit.unit),
        };
        Entry::read(self, unit, offset)
    }

    fn entry_at(&self, in_supplement: bool, offset: usize) -> Option<Entry<'_>> {
        let dwarf = match in_supplement {
            true => self.dwarf.sup()?,
            false => &self.dwarf,
        };
        let units = self.units[usize::from(in_supplement)].get_or_init(|| {
            let mut headers = dwarf.units();
            std::iter::from_fn(|| Some((headers.next().ok()??, OnceCell::new()))).collect()
        });
        let (header, unit) =
            units[..units.partition_point(|it| it.0.offset().0 <= offset)].last()?;
        let unit = unit.get_or_init(|| dwarf.unit(header.clone()).ok().map(Box::new));
        let unit = UnitRef::new(dwarf, unit.as_deref()?);
        Entry::read(self, unit, UnitOffset(offset - header.offset().0))
    }
}

/// One entry, with the unit that gives its attributes their meaning.
#[derive(Clone)]
pub(super) struct Entry<'a> {
    reader: &'a EntryReader,
    pub unit: UnitRef<'a, Reader>,
    pub raw: DebuggingInformationEntry<Reader>,
}

impl<'a> Entry<'a> {
    fn read(
        reader: &'a EntryReader,
        unit: UnitRef<'a, Reader>,
        offset: UnitOffset,
    ) -> Option<Self> {
        let raw = unit.entry(offset).ok()?;
        Some(Self { reader, unit, raw })
    }

    /// Returns another entry of the same unit.
    pub fn at(&self, offset: UnitOffset) -> Option<Self> {
        Self::read(self.reader, self.unit, offset)
    }

    pub fn tag(&self) -> DwTag {
        self.raw.tag()
    }

    /// Returns a number that tells the entry from others, and that rises with their order.
    pub fn id(&self) -> usize {
        self.unit
            .header
            .offset()
            .0
            .wrapping_add(self.raw.offset().0)
    }

    /// Returns an attribute of this entry itself.
    pub fn own(&self, name: DwAt) -> Option<AttributeValue<Reader>> {
        self.raw.attr_value(name)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.own(name)?.udata_value()
    }

    /// Returns the entry that has the attribute: this one, or one that it completes.
    pub fn holder_of(&self, name: DwAt) -> Option<Self> {
        let completed = |it: &Self| {
            (it.follow(gimli::DW_AT_abstract_origin))
                .or_else(|| it.follow(gimli::DW_AT_specification))
        };
        let mut chain = std::iter::successors(Some(self.clone()), completed).take(MAX_REFERENCES);
        chain.find(|it| it.raw.has_attr(name))
    }

    pub fn text(&self, name: DwAt) -> Option<String> {
        let holder = self.holder_of(name)?;
        let text = holder.unit.attr_string(holder.own(name)?).ok()?;
        let bytes = text.bytes();
        Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_MANGLED_NAME)]).into())
    }

    /// Returns the entry that an attribute of this entry itself refers to.
    pub fn follow(&self, name: DwAt) -> Option<Self> {
        let is_in_supplement = !std::ptr::eq(self.unit.dwarf, &self.reader.dwarf);
        match (self.own(name)?, self.unit.dwarf.file_type) {
            (AttributeValue::UnitRef(offset), _) => self.at(offset),
            (AttributeValue::DebugInfoRef(offset), DwarfFileType::Main) => {
                self.reader.entry_at(is_in_supplement, offset.0)
            }
            (AttributeValue::DebugInfoRefSup(offset), _) => self.reader.entry_at(true, offset.0),
            _ => None,
        }
    }

    pub fn type_entry(&self) -> Option<Self> {
        self.holder_of(gimli::DW_AT_type)?.follow(gimli::DW_AT_type)
    }

    pub fn children(&self) -> Vec<Self> {
        let mut found = Vec::new();
        if let Ok(mut tree) = self.unit.entries_tree(Some(self.raw.offset()))
            && let Ok(root) = tree.root()
        {
            let mut children = root.children();
            while found.len() < MAX_CHILDREN
                && let Ok(Some(child)) = children.next()
            {
                let raw = child.entry().clone();
                found.push(Self { raw, ..*self });
            }
        }
        found
    }

    /// Visits all entries below this one. Returns `None` if some could not be read.
    pub fn for_descendants(&self, mut visit: impl FnMut(Self)) -> Option<()> {
        let mut cursor = self.unit.entries_at_offset(self.raw.offset()).ok()?;
        let depth = cursor.next_dfs().ok()??.depth();
        while let Some(entry) = cursor.next_dfs().ok()?.filter(|it| it.depth() > depth) {
            let raw = entry.clone();
            visit(Self { raw, ..*self });
        }
        Some(())
    }

    /// Returns the ranges of the entry's code.
    pub fn ranges(&self) -> impl Iterator<Item = gimli::Range> + use<> {
        let mut ranges = self.unit.die_ranges(&self.raw).ok();
        std::iter::from_fn(move || ranges.as_mut()?.next().ok()?)
    }
}
