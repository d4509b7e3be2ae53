//! Reads the pointers in an image's data.
//!
//! A packed relocation (RELR) leaves its value in the file, as a program that is not relocatable
//! does. So only the relative relocations with an addend (RELA) have to be applied.

use object::LittleEndian as LE;
use object::elf::Rela64;

use super::image::{Derived, Image};
use super::source::records;
use crate::arch;
use crate::limit::Limit;

/// A section of relocations is read whole. With a larger one, pointers may read as zero, stubs have
/// no names and a notice says so.
pub(crate) const MAX_RELOCATIONS: Limit = Limit::new("relocations", 256 << 20);
/// This bounds one read of data. A larger read gives no words.
const MAX_DATA: Limit = Limit::new("data", 64 << 20);
/// Go's linker uses the second name.
const SECTIONS: [&str; 2] = [".rela.dyn", ".rela"];

/// The address and the value of each relative relocation, sorted.
struct RelativeRelocations(Vec<(u64, u64)>);

impl Derived for RelativeRelocations {
    fn read(image: &Image) -> Self {
        let section = SECTIONS.iter().find_map(|name| image.section(name));
        let bytes = section.and_then(|it| image.read_section(it, MAX_RELOCATIONS).ok());
        let mut all: Vec<_> = (records::<Rela64<LE>>(&bytes.unwrap_or_default()).iter())
            .filter(|it| it.r_type(LE, false) == arch::RELATIVE_SLOT)
            .map(|it| (it.r_offset.get(LE), it.r_addend.get(LE) as u64))
            .collect();
        all.sort_unstable();
        Self(all)
    }
}

/// Returns up to `count` words from `address`, as they would be if the image were loaded at zero.
pub(crate) fn read_relocated(image: &Image, address: u64, count: u64) -> Vec<u64> {
    let bytes = image.read_loaded(address, count.saturating_mul(arch::WORD), MAX_DATA);
    let bytes = bytes.unwrap_or_default();
    let mut words: Vec<_> = (bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)).collect();
    let all = &image.derived::<RelativeRelocations>().0;
    for &(slot, value) in &all[all.partition_point(|it| it.0 < address)..] {
        match words.get_mut(((slot - address) / arch::WORD) as usize) {
            Some(word) => *word = value,
            None => break,
        }
    }
    words
}
