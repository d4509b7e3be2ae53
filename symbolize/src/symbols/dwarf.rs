//! Files, lines and inlined functions.

use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian, Reader as _, SectionId};

use super::SourceFrame;
use super::demangle::{LONGEST_NAME, demangle, is_mangled};
use crate::image::Limit;
use crate::{Error, Image, Result};

/// For all of an image's sections together, decompressed.
const DEBUG_INFO: Limit = Limit::new("debug information", 2 << 30);
const MAX_INLINE_DEPTH: usize = 256;
const NEEDED_SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

type Reader = EndianArcSlice<LittleEndian>;

pub(super) struct DebugInfo(addr2line::Context<Reader>);

impl DebugInfo {
    pub fn load(image: &Image) -> Result<Option<Self>> {
        if image.section(SectionId::DebugInfo.name()).is_none() {
            return Ok(None);
        }
        let mut room = DEBUG_INFO;
        let dwarf = gimli::Dwarf::load(|id| {
            let section = image
                .section(id.name())
                .filter(|_| NEEDED_SECTIONS.contains(&id));
            let bytes = section.map_or(Ok(Vec::new()), |it| image.read_section(it, room))?;
            room.bytes -= bytes.len() as u64;
            Ok::<_, Error>(Reader::new(Arc::from(bytes), LittleEndian))
        })?;
        check_nesting(&dwarf)?;
        Ok(Some(Self(addr2line::Context::from_dwarf(dwarf)?)))
    }

    /// The frames at `address`, innermost first. `symbol` is the symbol table's name for it.
    pub fn frames(&self, address: u64, symbol: Option<&[u8]>) -> Result<Vec<SourceFrame>> {
        let mut found = self.0.find_frames(address).skip_all_loads()?;
        let mut frames = Vec::new();
        let mut outermost_is_mangled = false;
        while let Some(frame) = found.next()? {
            let name = frame
                .function
                .as_ref()
                .map(|it| it.name.to_slice())
                .transpose()?;
            let name = name.unwrap_or_default();
            outermost_is_mangled = is_mangled(&name);
            let file = frame.location.as_ref().and_then(|it| it.file);
            frames.push(SourceFrame {
                function: demangle(&name),
                file: file.map(|it| it[..it.floor_char_boundary(LONGEST_NAME)].to_owned()),
                line: frame.location.and_then(|it| it.line),
            });
        }
        // DWARF has no name for assembly, and only a bare one for a C++ function without linkage.
        if let (Some(outermost), Some(symbol)) = (frames.last_mut(), symbol)
            && (outermost.function.is_empty() || is_mangled(symbol) && !outermost_is_mangled)
        {
            outermost.function = demangle(symbol);
        }
        frames.retain(|frame| !frame.function.is_empty());
        Ok(frames)
    }
}

/// addr2line recurses for each level of inlining, so a file could overflow the stack.
fn check_nesting(dwarf: &gimli::Dwarf<Reader>) -> Result<()> {
    let mut units = dwarf.units();
    while let Some(unit) = units.next()? {
        // addr2line also walks a whole unit before it recurses, and gives up at the same errors.
        if nests_too_deeply(dwarf, &unit).unwrap_or(false) {
            return Err(Error::Malformed("nesting of inlined functions"));
        }
    }
    Ok(())
}

fn nests_too_deeply(
    dwarf: &gimli::Dwarf<Reader>,
    unit: &gimli::UnitHeader<Reader>,
) -> gimli::Result<bool> {
    let abbreviations = dwarf.abbreviations(unit)?;
    let mut entries = unit.entries_raw(&abbreviations, None)?;
    let mut open_depths = Vec::new();
    while !entries.is_empty() && open_depths.len() <= MAX_INLINE_DEPTH {
        let depth = entries.next_depth();
        open_depths.pop_if(|open| *open >= depth);
        let Some(entry) = entries.read_abbreviation()? else {
            continue;
        };
        if entry.tag() == gimli::DW_TAG_inlined_subroutine {
            open_depths.push(depth);
        }
        entries.skip_attributes(entry.attributes())?;
    }
    Ok(open_depths.len() > MAX_INLINE_DEPTH)
}
