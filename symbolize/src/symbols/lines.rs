//! Keeps line tables from taking memory out of proportion.
//!
//! addr2line parses a line table anew for each unit that names it. Units that share one would take
//! the product of their number and its size.

use gimli::{AttributeValue, Dwarf, EndianSlice, LittleEndian, Reader as _, Section as _};

use super::reader::Reader;

/// Units may name twice the bytes of line tables that a file has, and this many more. Past that, a
/// notice says so and names come from the symbol table.
const MAX_REPEATED_LINE_BYTES: usize = 8 << 20;
/// No attribute has this number, which takes one byte as `DW_AT_stmt_list` does.
const UNUSED_ATTRIBUTE: u8 = 0x04;

pub(super) fn max_named_bytes(dwarf: &Dwarf<Reader>) -> usize {
    2 * dwarf.debug_line.reader().len() + MAX_REPEATED_LINE_BYTES
}

/// Returns the sum of the sizes of the line tables that the units name.
pub(super) fn named_bytes(dwarf: &Dwarf<Reader>) -> usize {
    let mut units = dwarf.units();
    let sizes = std::iter::from_fn(|| units.next().ok()?).filter_map(|unit| {
        let abbreviations = dwarf.abbreviations(&unit).ok()?;
        let mut entries = unit.entries(&abbreviations);
        let mut attributes = entries.next_dfs().ok()??.attrs().iter().rev();
        let offset = attributes.find_map(|it| match it.value() {
            AttributeValue::DebugLineRef(offset) => Some(offset.0),
            _ => None,
        })?;
        let mut table = dwarf.debug_line.reader().clone();
        table.skip(offset).ok()?;
        Some(table.read_initial_length().ok()?.0.min(table.len()))
    });
    sizes.sum()
}

/// Edits a `.debug_abbrev` so that units without code name no line table. dwz makes thousands of
/// those, and gives them one table.
pub(super) fn unlink_units_without_code(abbreviations: &mut [u8]) {
    let mut input = EndianSlice::new(abbreviations, LittleEndian);
    let mut places = Vec::new();
    let mut read_one = || -> gimli::Result<()> {
        if input.read_uleb128()? == 0 {
            return Ok(());
        }
        let tag = gimli::DwTag(input.read_uleb128_u16()?);
        let has_code = !matches!(tag, gimli::DW_TAG_partial_unit | gimli::DW_TAG_type_unit);
        input.skip(1)?;
        loop {
            let place = abbreviations.len() - input.len();
            let name = gimli::DwAt(input.read_uleb128_u16()?);
            match gimli::DwForm(input.read_uleb128_u16()?) {
                gimli::DW_FORM_null => return Ok(()),
                gimli::DW_FORM_implicit_const => _ = input.read_sleb128()?,
                _ if name == gimli::DW_AT_stmt_list && !has_code => places.push(place),
                _ => {}
            }
        }
    };
    while read_one().is_ok() {}
    for place in places {
        abbreviations[place] = UNUSED_ATTRIBUTE;
    }
}
