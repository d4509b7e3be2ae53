//! Finds the build id among a file's notes.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::NoteIterator;

use super::source::Source;
use crate::address::FileOffset;
use crate::error::{Error, Result};
use crate::limit::Limit;

/// Notes are read when a file is opened, on the capture path. Past this limit or the next two, the
/// file has no build id and a notice says so.
pub(super) const MAX_NOTES: Limit = Limit::new("notes", 64 << 10);
const MAX_BUILD_ID: Limit = Limit::new("build id", 64);
const MAX_SEGMENTS: usize = 8;

/// Fails only if no build id was found and a limit may be the reason.
pub(super) fn in_segments<'a>(
    source: &Source,
    mut segments: impl Iterator<Item = &'a ProgramHeader64<LE>>,
) -> Result<Option<Vec<u8>>> {
    let mut without = Ok(None);
    for header in segments.by_ref().take(MAX_SEGMENTS) {
        let start = FileOffset(header.p_offset.get(LE));
        let notes = source.read(start, header.p_filesz.get(LE), MAX_NOTES);
        match notes.and_then(|bytes| in_notes(&bytes, header.p_align.get(LE))) {
            Ok(Some(id)) => return Ok(Some(id)),
            Err(error @ Error::TooLarge { .. }) => without = Err(error),
            _ => {}
        }
    }
    match segments.next() {
        Some(_) => Err(Error::Malformed("notes: too many segments")),
        None => without,
    }
}

pub(super) fn in_notes(bytes: &[u8], alignment: u64) -> Result<Option<Vec<u8>>> {
    // mold puts notes of both alignments in one segment, so its own alignment is only a first try.
    let id = [alignment, 4].into_iter().find_map(|alignment| {
        let notes = NoteIterator::<FileHeader64<LE>>::new(LE, alignment, bytes).ok()?;
        let note = notes.map_while(|note| note.ok()).find(|note| {
            note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
        })?;
        Some(note.desc()).filter(|id| !id.is_empty())
    });
    MAX_BUILD_ID.check(id.map_or(0, <[u8]>::len) as u64)?;
    Ok(id.map(Vec::from))
}
