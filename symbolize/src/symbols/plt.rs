//! Names PLT stubs, which have no symbols, after what the loader puts in their slots.

use std::ops::Range;

use foldhash::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use crate::arch;
use crate::elf::{Derived, Image, MAX_RELOCATIONS, RawSymbols, records};
use crate::error::Result;

const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];
const RELOCATION_SECTIONS: [&str; 2] = [".rela.plt", ".rela.dyn"];

/// What a stub leads to.
pub(super) enum Target<'a> {
    Symbol(&'a [u8]),
    /// The address of the function that picks an implementation.
    Resolver(u64),
}

/// The stubs of an image's procedure linkage table (PLT).
#[derive(Default)]
pub(super) struct Plt {
    /// The stubs are sorted, and each has the address of its slot.
    stubs: Vec<(Range<u64>, u64)>,
    slots: HashMap<u64, Rela64<LE>>,
    symbols: RawSymbols,
}

/// The addresses of an image's PLT sections.
struct StubSections(Vec<Range<u64>>);

impl Derived for StubSections {
    fn read(image: &Image) -> Self {
        let sections = STUB_SECTIONS.iter().filter_map(|name| image.section(name));
        Self(sections.map(|it| it.addresses()).collect())
    }
}

/// Whether `address` is in one of the image's PLT sections.
pub(crate) fn is_in_plt(image: &Image, address: u64) -> bool {
    (image.derived::<StubSections>().0.iter()).any(|it| it.contains(&address))
}

impl Plt {
    pub fn load(image: &Image) -> Result<Self> {
        let mut stubs: Vec<_> = (image.derived::<StubSections>().0.iter())
            .flat_map(|it| arch::plt_stubs(image, it.clone()))
            .collect();
        stubs.sort_by_key(|(stub, _)| stub.start);
        let mut slots = HashMap::default();
        for section in RELOCATION_SECTIONS
            .iter()
            .filter_map(|name| image.section(name))
        {
            for relocation in records::<Rela64<LE>>(&image.read_section(section, MAX_RELOCATIONS)?)
            {
                let kind = relocation.r_type(LE, false);
                if kind == arch::RESOLVER_SLOT || arch::SYMBOL_SLOTS.contains(&kind) {
                    slots.insert(relocation.r_offset.get(LE), *relocation);
                }
            }
        }
        let symbols = RawSymbols::load(image, elf::SHT_DYNSYM, || u64::MAX)?;
        Ok(Self {
            stubs,
            slots,
            symbols,
        })
    }

    pub fn find(&self, address: u64) -> Option<(Range<u64>, Target<'_>)> {
        let next = self
            .stubs
            .partition_point(|(stub, _)| stub.start <= address);
        let (stub, slot) = self.stubs[..next]
            .last()
            .filter(|(stub, _)| address < stub.end)?;
        Some((stub.clone(), self.target(*slot)?))
    }

    /// Returns what the loader puts in a slot of the global offset table.
    pub fn target(&self, slot: u64) -> Option<Target<'_>> {
        let relocation = self.slots.get(&slot)?;
        Some(match relocation.r_type(LE, false) {
            arch::RESOLVER_SLOT => Target::Resolver(relocation.r_addend.get(LE) as u64),
            _ => Target::Symbol(self.symbols.name(relocation.r_sym(LE, false))?),
        })
    }
}
