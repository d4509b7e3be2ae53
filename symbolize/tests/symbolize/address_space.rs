use proptest::char;
use proptest::collection::vec;
use tracyd_symbolize::{AddressSpace, FileOffset, Mapping, ModuleOffset, ProcessAddress};
use tracyd_test_support::for_all;

use crate::build::bare_mapping;

#[test]
fn mappings_replace_and_split_what_they_overlap() {
    const SIZE: u64 = 64;
    let mapping = (0..SIZE, 0..20u64, 0..1000u64, char::range('a', 'z'));
    for_all(100, vec(mapping, 0..50), |mappings| {
        let mut space = AddressSpace::new();
        let mut model = [None; SIZE as usize];
        for (start, length, file_offset, module) in mappings {
            let end = SIZE.min(start + length);
            space.map(Mapping {
                file_offset: FileOffset(file_offset),
                ..bare_mapping(start, end, module)
            });
            for address in start..end {
                model[address as usize] =
                    Some((module, ModuleOffset(file_offset + address - start)));
            }
            assert_eq!(
                std::array::from_fn(|address| space.locate(ProcessAddress(address as u64))),
                model
            );
        }
    });
}
