//! Finds the part of a file's DWARF that describes an address.
//!
//! addr2line begins by parsing the headers of all units, and libc has thousands. Most units refer
//! to no other, so each of those gets a context of its own when an address first falls in it.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::sync::Arc;

use addr2line::Context;
use gimli::{DebugAbbrev, DebugAbbrevOffset, Dwarf, Reader as _, Section as _, SectionId};

use super::lines;
use super::reader::Reader;
use crate::error::{Error, Result};

const REPEATED_LINES: Error = Error::Malformed("DWARF: too many units share a line table");

/// With one of these pairs in an abbreviation, a function's name may lie in another unit.
const OUTSIDE_REFERENCES: [(gimli::DwAt, gimli::DwForm); 5] = [
    (gimli::DW_AT_abstract_origin, gimli::DW_FORM_ref_addr),
    (gimli::DW_AT_abstract_origin, gimli::DW_FORM_indirect),
    (gimli::DW_AT_specification, gimli::DW_FORM_ref_addr),
    (gimli::DW_AT_specification, gimli::DW_FORM_indirect),
    (gimli::DW_AT_type, gimli::DW_FORM_ref_addr),
];

/// The compilation units of one file.
pub(super) struct Units {
    sections: DwarfSections,
    supplement: Option<DwarfSections>,
    /// These are in the order of the file.
    units: Vec<Unit>,
    /// The sorted ranges of `.debug_aranges`, each with its unit's index.
    ranges: AddressRanges,
    /// Whether `ranges` has the code of every unit, and none of them lies inside another.
    has_whole_index: bool,
    /// The size of the line tables of the units that have a context of their own.
    line_bytes: Cell<usize>,
    /// The context for all units, or `None` if it would repeat too many line tables.
    whole: OnceCell<gimli::Result<Option<Context<Reader>>>>,
}

struct Unit {
    bytes: Range<usize>,
    /// This is `None` if the unit shares its table, which is then better parsed once for all.
    abbreviations: Option<Range<usize>>,
    context: OnceCell<Option<Box<Context<Reader>>>>,
}

impl Units {
    pub fn new(sections: DwarfSections, supplement: Option<DwarfSections>) -> Result<Self> {
        let dwarf = sections.bare_dwarf();
        let (mut units, mut tables, mut headers) = (Vec::new(), Vec::new(), dwarf.units());
        while let Some(header) = headers.next()? {
            let start = header.offset().0;
            tables.push((header.debug_abbrev_offset().0, units.len()));
            units.push(Unit {
                bytes: start..start + header.length_including_self(),
                abbreviations: None,
                context: OnceCell::new(),
            });
        }
        tables.sort_unstable();
        let mut end = dwarf.debug_abbrev.reader().len();
        for users in tables.chunk_by(|a, b| a.0 == b.0).rev() {
            let start = users[0].0.min(end);
            if let &[(_, unit)] = users {
                units[unit].abbreviations = Some(start..end);
            }
            end = start;
        }
        let (ranges, has_whole_index) = address_ranges(&dwarf, &units).unwrap_or_default();
        Ok(Self {
            ranges,
            has_whole_index,
            sections,
            supplement,
            units,
            line_bytes: Cell::new(0),
            whole: OnceCell::new(),
        })
    }

    /// Returns a context for only the unit at `address`, if the index has that unit and it refers
    /// to no other.
    pub fn alone(&self, address: u64) -> Option<&Context<Reader>> {
        let unit = self
            .indexed(address)
            .filter(|_| self.supplement.is_none())?;
        unit.context.get_or_init(|| self.parse(unit)).as_deref()
    }

    /// Whether the index shows that no unit describes `address`, as is so for padding and for libgcc's code.
    pub fn lacks(&self, address: u64) -> bool {
        self.has_whole_index && self.indexed(address).is_none()
    }

    fn indexed(&self, address: u64) -> Option<&Unit> {
        let after = self.ranges.partition_point(|it| it.0.start <= address);
        let (range, index) = self.ranges[..after].last()?;
        range.contains(&address).then(|| &self.units[*index])
    }

    /// Returns all units, with those of the supplement.
    pub fn dwarf(&self) -> gimli::Result<Dwarf<Reader>> {
        let mut dwarf = self.sections.dwarf()?;
        if let Some(supplement) = &self.supplement {
            dwarf.set_sup(supplement.dwarf()?);
        }
        Ok(dwarf)
    }

    /// Does the same at once, and leaves each unit to parse its own abbreviations.
    pub fn bare_dwarf(&self) -> Dwarf<Reader> {
        let mut dwarf = self.sections.bare_dwarf();
        if let Some(supplement) = &self.supplement {
            dwarf.set_sup(supplement.bare_dwarf());
        }
        dwarf
    }

    pub fn whole(&self) -> Result<&Context<Reader>> {
        let parse = || {
            let dwarf = self.dwarf()?;
            let is_modest = |it| lines::named_bytes(it) <= lines::max_named_bytes(it);
            let is_modest = is_modest(&dwarf) && dwarf.sup().is_none_or(is_modest);
            is_modest.then(|| Context::from_dwarf(dwarf)).transpose()
        };
        let whole = self.whole.get_or_init(parse).as_ref();
        whole
            .map_err(|&error| error)?
            .as_ref()
            .ok_or(REPEATED_LINES)
    }

    fn parse(&self, unit: &Unit) -> Option<Box<Context<Reader>>> {
        let table = unit.abbreviations.as_ref()?;
        let mut abbreviations = self.sections.get(SectionId::DebugAbbrev);
        abbreviations.truncate(table.end).ok()?;
        if refers_outside(&abbreviations.bytes()[table.start..]).unwrap_or(true) {
            return None;
        }
        let mut entries = self.sections.get(SectionId::DebugInfo);
        entries.skip(unit.bytes.start).ok()?;
        let mut dwarf = Dwarf {
            debug_info: entries.split(unit.bytes.len()).ok()?.into(),
            debug_abbrev: abbreviations.into(),
            debug_aranges: Reader::default().into(),
            ..self.sections.bare_dwarf()
        };
        dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::All);
        self.line_bytes
            .update(|sum| sum + lines::named_bytes(&dwarf));
        (self.line_bytes.get() <= lines::max_named_bytes(&dwarf)).then_some(())?;
        Context::from_dwarf(dwarf).ok().map(Box::new)
    }
}

/// Reads a table of abbreviations, and says whether it has one of the [`OUTSIDE_REFERENCES`].
fn refers_outside(table: &[u8]) -> gimli::Result<bool> {
    let mut table = gimli::EndianSlice::new(table, gimli::LittleEndian);
    while !table.is_empty() && table.read_uleb128()? != 0 {
        // These are the tag, and whether it has children.
        table.skip_leb128()?;
        table.skip(1)?;
        loop {
            let (name, form) = (
                gimli::DwAt(table.read_uleb128_u16()?),
                gimli::DwForm(table.read_uleb128_u16()?),
            );
            match form {
                gimli::DW_FORM_null => break,
                gimli::DW_FORM_implicit_const => table.skip_leb128()?,
                _ if OUTSIDE_REFERENCES.contains(&(name, form)) => return Ok(true),
                _ => {}
            }
        }
    }
    Ok(false)
}

type AddressRanges = Vec<(Range<u64>, usize)>;

/// Also returns whether the index is whole.
fn address_ranges(dwarf: &Dwarf<Reader>, units: &[Unit]) -> Result<(AddressRanges, bool)> {
    let (mut ranges, mut sets) = (Vec::new(), dwarf.debug_aranges.headers());
    let mut is_indexed = vec![false; units.len()];
    while let Some(set) = sets.next()? {
        let offset = set.debug_info_offset().0;
        let Ok(unit) = units.binary_search_by_key(&offset, |it| it.bytes.start) else {
            continue;
        };
        is_indexed[unit] = true;
        let mut entries = set.entries();
        while let Some(entry) = entries.next()? {
            let gimli::Range { begin, end } = entry.range();
            // Discarded code lies at zero.
            if 0 < begin && begin < end {
                ranges.push((begin..end, unit));
            }
        }
    }
    // Of the units that claim one inline function, the linker kept the first one's code.
    ranges.sort_unstable_by_key(|(range, unit)| (range.start, *unit));
    let are_apart = ranges.is_sorted_by_key(|(range, _)| range.end);
    ranges.dedup_by_key(|(range, _)| range.start);
    Ok((ranges, are_apart && !is_indexed.contains(&false)))
}

/// The DWARF sections of one file, in memory.
pub(super) struct DwarfSections(pub Vec<(SectionId, Arc<[u8]>)>);

impl DwarfSections {
    pub fn get(&self, id: SectionId) -> Reader {
        let found = self.0.iter().find(|(it, _)| *it == id);
        found.map_or_else(Reader::default, |(_, bytes)| Reader::new(bytes.clone()))
    }

    /// Each table of abbreviations is parsed once, and ends where the next begins. Otherwise every
    /// unit would get a copy, and they would take the product of their number and its size.
    pub fn dwarf(&self) -> gimli::Result<Dwarf<Reader>> {
        let mut dwarf = self.bare_dwarf();
        let (mut starts, mut units) = (Vec::new(), dwarf.units());
        while let Some(unit) = units.next()? {
            starts.push(unit.debug_abbrev_offset().0);
        }
        starts.sort_unstable();
        starts.dedup();
        let mut section = Arc::from(self.get(SectionId::DebugAbbrev).bytes());
        lines::unlink_units_without_code(Arc::make_mut(&mut section));
        let mut section = Reader::new(section);
        for start in starts.into_iter().rev() {
            let offset = DebugAbbrevOffset(start);
            let table = DebugAbbrev::from(section.clone()).abbreviations(offset);
            // A bad table costs only its own units.
            (dwarf.abbreviations_cache).set::<Reader>(offset, Arc::new(table.unwrap_or_default()));
            section.truncate(start.min(section.len()))?;
        }
        Ok(dwarf)
    }

    fn bare_dwarf(&self) -> Dwarf<Reader> {
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, std::convert::Infallible>(self.get(id)));
        dwarf
    }
}
