//! Reads the section table and the contents of sections, which may be compressed.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64, FileHeader64, SectionHeader64};
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};

use super::pe_headers::PeHeaders;
use super::source::{Source, records, string_at};
use crate::address::FileOffset;
use crate::error::{Error, Result};
use crate::limit::Limit;

/// The section table is held in memory whole. Past this limit or the next, the file counts as
/// having no sections, and a notice says so.
const MAX_HEADERS: Limit = Limit::new("section headers", 16 << 20);
const MAX_NAMES: Limit = Limit::new("section names", 16 << 20);
const MAX_NAME: usize = 32;
const COMPRESSION_HEADER: usize = size_of::<CompressionHeader64<LE>>();
const BADLY_COMPRESSED: Error = Error::Malformed("compressed section");
/// A section may expand to this many times the size of its file, since zlib cannot pack tighter.
/// One that claims more is refused before any memory is taken for it.
const MAX_EXPANSION: u64 = 1032;

/// One entry of the section table.
pub(crate) struct Section {
    name: u32,
    pub kind: u32,
    pub link: u32,
    pub address: u64,
    pub size: u64,
    offset: FileOffset,
    pub compressed: bool,
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    pub(super) fn read(&self, source: &Source, limit: Limit) -> Result<Vec<u8>> {
        let mut bytes = limit.zeroed(self.compression(source, limit)?.1)?;
        self.read_into(source, &mut bytes, limit)?;
        Ok(bytes)
    }

    /// Returns the kind of compression, if any, and the size of the contents.
    pub(super) fn compression(&self, source: &Source, limit: Limit) -> Result<(Option<u32>, u64)> {
        let mut part = source.part(self.offset, self.size, limit)?;
        if !self.compressed {
            return Ok((None, self.size));
        }
        let mut bytes = [0; COMPRESSION_HEADER];
        part.read_exact(&mut bytes).map_err(|_| BADLY_COMPRESSED)?;
        let header: &CompressionHeader64<LE> = records(&bytes).first().ok_or(BADLY_COMPRESSED)?;
        let size = header.ch_size.get(LE);
        limit.check(size)?;
        if size / MAX_EXPANSION > source.size() {
            return Err(Error::Malformed("size of a compressed section"));
        }
        Ok((Some(header.ch_type.get(LE)), size))
    }

    /// Fills `contents`, which must have the size that `compression` gave.
    pub(super) fn read_into(
        &self,
        source: &Source,
        contents: &mut [u8],
        limit: Limit,
    ) -> Result<()> {
        let mut part = source.part(self.offset, self.size, limit)?;
        let Some(kind) = self.compression(source, limit)?.0 else {
            return Ok(part.read_exact(contents)?);
        };
        part.read_exact(&mut [0; COMPRESSION_HEADER])?;
        let unpacked = match kind {
            elf::ELFCOMPRESS_ZLIB => unpack_zlib(part, contents),
            elf::ELFCOMPRESS_ZSTD => unpack_zstd(part, contents),
            _ => None,
        };
        unpacked.ok_or(BADLY_COMPRESSED)
    }
}

fn unpack_zlib(packed: impl Read, contents: &mut [u8]) -> Option<()> {
    let mut decoder = flate2::read::ZlibDecoder::new(packed);
    decoder.read_exact(contents).ok()?;
    // One byte more makes the decoder reach its checksum, or shows that the size is false.
    (decoder.read(&mut [0]).ok()? == 0).then_some(())
}

/// Linkers that compress on several threads write a frame for each piece.
fn unpack_zstd(packed: impl Read, mut contents: &mut [u8]) -> Option<()> {
    let (mut packed, mut state) = (BufReader::new(packed), FrameDecoder::new());
    while !contents.is_empty() {
        let mut frame = StreamingDecoder::new_with_decoder(&mut packed, &mut state).ok()?;
        // The copy fails if the frame holds more than the stated size.
        io::copy(&mut frame, &mut contents).ok()?;
        let stated = state.get_checksum_from_data();
        (stated.is_none() || stated == state.get_calculated_checksum()).then_some(())?;
    }
    Some(())
}

/// The section table of one file, with the names of its sections.
#[derive(Default)]
pub(crate) struct Sections {
    all: Vec<Section>,
    names: Vec<u8>,
}

impl Sections {
    pub(super) fn load(source: &Source, file: &FileHeader64<LE>) -> Result<Self> {
        let offset = FileOffset(file.e_shoff.get(LE));
        if offset == FileOffset(0) {
            return Ok(Self::default());
        }
        // Numbers that do not fit the file header are kept in the first section header.
        let first = source.read_array::<SectionHeader64<LE>>(offset, 1, MAX_HEADERS)?;
        let first = first.first().ok_or(Error::Malformed(MAX_HEADERS.what))?;
        let count = match file.e_shnum.get(LE) {
            0 => first.sh_size.get(LE),
            count => count.into(),
        };
        let names = match file.e_shstrndx.get(LE) {
            elf::SHN_XINDEX => first.sh_link.get(LE),
            index => index.into(),
        };
        let headers = source.read_array::<SectionHeader64<LE>>(offset, count, MAX_HEADERS)?;
        let section = |header: &SectionHeader64<LE>| Section {
            name: header.sh_name.get(LE),
            kind: header.sh_type.get(LE),
            link: header.sh_link.get(LE),
            address: header.sh_addr.get(LE),
            size: header.sh_size.get(LE),
            offset: FileOffset(header.sh_offset.get(LE)),
            compressed: header.sh_flags.get(LE) & u64::from(elf::SHF_COMPRESSED) != 0,
        };
        let all: Vec<_> = headers.iter().map(section).collect();
        let names = all
            .get(names as usize)
            .ok_or(Error::Malformed(MAX_NAMES.what))?;
        let names = names.read(source, MAX_NAMES)?;
        Ok(Self { all, names })
    }

    pub(super) fn of_pe(source: &Source, headers: &PeHeaders) -> Self {
        let mut sections = Self::default();
        for section in &headers.sections {
            // The names of DWARF's sections are too long for a header.
            let long_name = (section.header.name_offset().ok().flatten()).and_then(|offset| {
                let start = headers.strings().saturating_add(offset.into());
                let size = source.size().saturating_sub(start.0).min(MAX_NAME as u64);
                source.read(start, size, MAX_NAMES).ok()
            });
            sections.all.push(Section {
                name: sections.names.len() as u32,
                kind: elf::SHT_PROGBITS,
                link: 0,
                address: section.address,
                size: section.size,
                offset: section.offset,
                compressed: false,
            });
            (sections.names).extend(long_name.as_deref().unwrap_or(&section.header.name));
            sections.names.push(0);
        }
        sections
    }

    pub fn at(&self, index: u32) -> Option<&Section> {
        self.all.get(index as usize)
    }

    pub fn of_kind(&self, kind: u32) -> Option<&Section> {
        self.all.iter().find(|section| section.kind == kind)
    }

    /// Returns the section of this name, if the file holds its contents.
    pub fn named(&self, name: &str) -> Option<&Section> {
        self.all_named(name).find(|it| it.kind != elf::SHT_NOBITS)
    }

    /// Returns where a section is loaded. A debug file knows that even if it lacks the contents.
    pub fn addresses_of(&self, name: &str) -> Option<Range<u64>> {
        self.all_named(name).next().map(Section::addresses)
    }

    fn all_named<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Section> {
        let name_of = |section: &Section| string_at(&self.names, section.name, MAX_NAME);
        (self.all.iter()).filter(move |section| name_of(section) == name.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    #[test]
    fn a_section_of_several_frames_must_have_its_stated_size_and_checksums() {
        let pack = |text: &str| compress_to_vec(text.as_bytes(), CompressionLevel::Fastest);
        let mut packed = ["first ", "second"].map(pack).concat();
        let unpack = |packed: &[u8], size| {
            let mut contents = vec![0; size];
            unpack_zstd(packed, &mut contents).map(|()| contents)
        };
        assert_eq!(unpack(&packed, 12).unwrap(), b"first second");
        assert_eq!([11, 13].map(|size| unpack(&packed, size)), [None, None]);
        *packed.last_mut().unwrap() ^= 1;
        assert_eq!(unpack(&packed, 12), None);
    }
}
