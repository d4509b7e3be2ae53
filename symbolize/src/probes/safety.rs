//! Checks probes that an untrusted party asks for, by nothing but the file that they are to go in.

use std::cell::OnceCell;
use std::ops::Range;

use foldhash::HashSet;
use object::elf;

use super::frame::described_extent;
use super::part::Part;
use super::site::Site;
use crate::address::FileOffset;
use crate::arch;
use crate::elf::{Image, RawSymbols};

/// One check decodes this much code at most, which takes about a second. More probes are not safe.
const MAX_DECODED_BYTES: u64 = 64 << 20;

impl Image {
    /// Returns whether these probes leave the file's behaviour as it is. Each is the offset of
    /// an instruction, with that of the semaphore that the kernel is to raise for it.
    ///
    /// The instruction has to be one that the kernel runs correctly, in a function that decodes
    /// cleanly. The semaphore has to be the one that a USDT note states for that site.
    pub fn are_safe_probes(&self, probes: &[(FileOffset, Option<FileOffset>)]) -> bool {
        self.are_stated_semaphores(probes)
            && (self.are_instructions(probes.iter().map(|it| it.0))).is_some()
    }

    fn are_stated_semaphores(&self, probes: &[(FileOffset, Option<FileOffset>)]) -> bool {
        let stated = OnceCell::<HashSet<_>>::new();
        let read = || {
            (self
                .usdt_probes()
                .iter()
                .map(|it| (it.site.file_offset, it.semaphore)))
            .collect()
        };
        (probes.iter()).all(|probe| probe.1.is_none() || stated.get_or_init(read).contains(probe))
    }

    fn are_instructions(&self, offsets: impl Iterator<Item = FileOffset>) -> Option<()> {
        let symbols = OnceCell::new();
        let locate = |offset| {
            let address = self.module_offset(offset)?.0;
            let by_symbol = || {
                symbols
                    .get_or_init(|| OwnFunctions::read(self))
                    .find(self, address)
            };
            let extent = described_extent(self, address).or_else(by_symbol)?;
            Some(((extent.start, extent.end), address, offset))
        };
        let mut places: Vec<_> = offsets.map(locate).collect::<Option<_>>()?;
        places.sort_unstable();
        let mut bytes_left = MAX_DECODED_BYTES;
        for function in places.chunk_by(|a, b| a.0 == b.0) {
            let (start, end) = function[0].0;
            let part = Part::decode(self, start..end, start).ok()?;
            bytes_left = bytes_left.checked_sub(part.size())?;
            for &(_, address, offset) in function {
                let site = Site::at(self, &part.code[part.index_of(address)?])?;
                (site.file_offset == offset).then_some(())?;
            }
        }
        Some(())
    }
}

/// The start and size of each symbol that the file itself declares to be a function, sorted. A
/// symbol without a type may be a label of data.
struct OwnFunctions(Vec<(u64, u64)>);

impl OwnFunctions {
    fn read(image: &Image) -> Self {
        let mut functions = Vec::new();
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            let table = RawSymbols::load(image, kind, || u64::MAX).unwrap_or_default();
            let typed = table
                .functions(image)
                .filter(|it| it.kind != elf::STT_NOTYPE);
            functions.extend(typed.map(|it| (it.start, it.size)));
        }
        functions.sort_unstable();
        Self(functions)
    }

    fn find(&self, image: &Image, address: u64) -> Option<Range<u64>> {
        let &(start, size) = self.0[..self.0.partition_point(|it| it.0 <= address)].last()?;
        let end = match size {
            0 => arch::straight_line_end(image, start),
            _ => start.saturating_add(size),
        };
        (address < end).then_some(start..end)
    }
}
