//! The section table, read at first use.

use std::io::Read;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64, FileHeader64, SectionHeader64};

use super::source::{Limit, Source, string_at};
use crate::{Error, Result};

const HEADERS: Limit = Limit::new("section headers", 16 << 20);
const NAMES: Limit = Limit::new("section names", 16 << 20);
const LONGEST_NAME: usize = 32;

pub(crate) struct Section {
    name: u32,
    pub kind: u32,
    pub link: u32,
    pub address: u64,
    pub size: u64,
    offset: u64,
    compressed: bool,
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    pub(super) fn read(&self, source: &Source, limit: Limit) -> Result<Vec<u8>> {
        let bytes = source.read(self.offset, self.size, limit)?;
        if !self.compressed {
            return Ok(bytes);
        }
        let malformed = || Error::Malformed("compressed section");
        let (header, packed) =
            object::pod::from_bytes::<CompressionHeader64<LE>>(&bytes).map_err(|()| malformed())?;
        let size = header.ch_size.get(LE);
        limit.check(size)?;
        let decoder: Box<dyn Read> = match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
            elf::ELFCOMPRESS_ZSTD => Box::new(zstd::Decoder::with_buffer(packed)?),
            _ => return Err(malformed()),
        };
        // One byte more makes the decoder reach its checksum, or shows that the size is false.
        let mut unpacked = Vec::new();
        match decoder.take(size + 1).read_to_end(&mut unpacked) {
            Ok(length) if length as u64 == size => Ok(unpacked),
            _ => Err(malformed()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Sections {
    all: Vec<Section>,
    names: Vec<u8>,
}

impl Sections {
    pub(super) fn load(source: &Source, file: &FileHeader64<LE>) -> Result<Self> {
        let offset = file.e_shoff.get(LE);
        if offset == 0 {
            return Ok(Self::default());
        }
        // Numbers that do not fit the file header are kept in the first section header.
        let first = source.read_array::<SectionHeader64<LE>>(offset, 1, HEADERS)?;
        let first = first.first().ok_or(Error::Malformed(HEADERS.what))?;
        let count = match file.e_shnum.get(LE) {
            0 => first.sh_size.get(LE),
            count => count.into(),
        };
        let names = match file.e_shstrndx.get(LE) {
            elf::SHN_XINDEX => first.sh_link.get(LE),
            index => index.into(),
        };
        let headers = source.read_array::<SectionHeader64<LE>>(offset, count, HEADERS)?;
        let section = |header: &SectionHeader64<LE>| Section {
            name: header.sh_name.get(LE),
            kind: header.sh_type.get(LE),
            link: header.sh_link.get(LE),
            address: header.sh_addr.get(LE),
            size: header.sh_size.get(LE),
            offset: header.sh_offset.get(LE),
            compressed: header.sh_flags.get(LE) & u64::from(elf::SHF_COMPRESSED) != 0,
        };
        let all: Vec<_> = headers.iter().map(section).collect();
        let names = all
            .get(names as usize)
            .ok_or(Error::Malformed(NAMES.what))?;
        let names = names.read(source, NAMES)?;
        Ok(Self { all, names })
    }

    pub fn at(&self, index: u32) -> Option<&Section> {
        self.all.get(index as usize)
    }

    pub fn of_kind(&self, kind: u32) -> Option<&Section> {
        self.all.iter().find(|section| section.kind == kind)
    }

    /// The section of this name, if the file holds its contents.
    pub fn named(&self, name: &str) -> Option<&Section> {
        self.all.iter().find(|section| {
            section.kind != elf::SHT_NOBITS
                && string_at(&self.names, section.name, LONGEST_NAME) == name.as_bytes()
        })
    }
}
