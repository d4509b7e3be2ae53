use tracyd_symbolize::{AddressSpace, FileOffset, Mapping, ModuleOffset, ProcessAddress};

use crate::build::bare_mapping;

#[test]
fn mappings_replace_and_split_what_they_overlap() {
    const SIZE: u64 = 64;
    let mut random = fastrand::Rng::with_seed(1);
    let mut space = AddressSpace::new();
    let mut model = [None; SIZE as usize];
    for _ in 0..500 {
        let (start, module) = (random.u64(..SIZE), random.alphabetic());
        let (end, file_offset) = (SIZE.min(start + random.u64(..20)), random.u64(..1000));
        space.map(Mapping {
            file_offset: FileOffset(file_offset),
            ..bare_mapping(start, end, module)
        });
        for address in start..end {
            model[address as usize] = Some((module, ModuleOffset(file_offset + address - start)));
        }
        assert_eq!(
            std::array::from_fn(|address| space.locate(ProcessAddress(address as u64))),
            model
        );
    }
}
