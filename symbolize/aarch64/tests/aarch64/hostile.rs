//! Programs with scrambled code and tables.

use std::fs::{self, File};
use std::sync::Arc;

use object::{Object, ObjectSection};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use tracyd_symbolize::{Image, Pattern, Symbols};
use tracyd_test_support::for_all;

use crate::recorded::{recorded, recorded_log};
use crate::steps::Outcomes;

#[test]
fn every_walk_ends_and_no_probe_lies_inside_an_instruction() {
    let (clean, log) = (fs::read(recorded("gcc")).unwrap(), recorded_log("gcc"));
    let elf = object::File::parse(&*clean).unwrap();
    let range = |name| elf.section_by_name(name).unwrap().file_range().unwrap();
    let [code, table] = [".text", ".eh_frame"].map(range);
    let file = tempfile::NamedTempFile::new().unwrap();
    let changes = vec((any::<Index>(), any::<u32>(), any::<u32>()), 1..40);
    for_all(40, (changes, any::<bool>()), |(changes, has_table)| {
        let mut bytes = clean.clone();
        if !has_table {
            bytes[table.0 as usize..][..table.1 as usize].fill(0);
        }
        let words = bytes[code.0 as usize..][..code.1 as usize]
            .as_chunks_mut()
            .0;
        for (place, noise, mask) in changes {
            let word = place.get_mut(words);
            *word = (u32::from_le_bytes(*word) ^ noise & mask).to_le_bytes();
        }
        fs::write(&file, bytes).unwrap();
        Outcomes::of(&log, |_| file.path().into());
        let image = Arc::new(Image::open(File::open(&file).unwrap()).unwrap());
        let mut symbols = Symbols::new(&image);
        for function in symbols.find_functions(&[Pattern::new("*")], 100) {
            let exits = symbols.call_sites(&function).map_or(vec![], |it| it.exits);
            assert!(exits.iter().all(|it| it.site.file_offset.0 % 4 == 0));
        }
    });
}
