//! A bad file costs its own names and tables, and never more.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use object::{Object, ObjectSection};
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::{Index, select};
use proptest::{option, prop_oneof};
use tracyd_symbolize::{
    AddressSpace, End, Image, ModuleOffset, Pattern, SavedStack, Symbols, Unwinder,
};
use tracyd_test_support::for_all;

use crate::build::{Binary, load};
use crate::names::CPP_STEP;
use crate::words::{STACK, Words, frames_library, registers_at};

fn section_range(bytes: &[u8], name: &str) -> Range<usize> {
    let file = object::File::parse(bytes).unwrap();
    let (start, size) = file.section_by_name(name).unwrap().file_range().unwrap();
    start as usize..(start + size) as usize
}

pub fn end_at(image: &Arc<Image>, offset: ModuleOffset) -> End {
    let mut space = AddressSpace::new();
    load(&mut space, image, 0, 'e');
    Unwinder::new().unwind(
        &space,
        registers_at(offset.0, &[]),
        &Words(&[]),
        &mut Vec::new(),
    )
}

#[test]
fn a_file_that_is_no_image_is_refused_with_the_cause() {
    let good = frames_library().bytes();
    let mut arm = good.clone();
    arm[18] = object::elf::EM_AARCH64 as u8;
    for (bytes, message) in [
        (&b""[..], "not an ELF file"),
        (b"#!/bin/sh\n", "not an ELF file"),
        (&good[..40], "the file ends inside its ELF header"),
        (&good[..100], "the file ends inside its program headers"),
        (&arm, "not an ELF file for x86-64"),
    ] {
        assert_eq!(
            Image::from_bytes(bytes.to_vec()).unwrap_err().to_string(),
            message
        );
    }
    let directory = tempfile::tempdir().unwrap();
    let error = Image::open(File::open(directory.path()).unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "not a regular file");
}

#[test]
fn a_file_truncated_after_opening_loses_its_tables_and_names() {
    let binary = frames_library();
    let (image, root) = (binary.image(), binary.symbol("root_return"));
    File::create(&binary.path).unwrap();
    assert_eq!(end_at(&image, root), End::BadTable);
    let mut symbols = Symbols::new(&image);
    assert_eq!(symbols.resolve(root), None);
    assert!(symbols.problems()[0].starts_with("cannot read the file"));
}

#[test]
fn a_file_without_its_section_table_still_unwinds() {
    let binary = frames_library();
    let mut bytes = binary.bytes();
    bytes.truncate(section_range(&bytes, ".symtab").start);
    let image = Arc::new(Image::from_bytes(bytes).unwrap());
    assert_eq!(end_at(&image, binary.symbol("root_return")), End::Complete);
}

#[test]
fn bad_compressed_sections_leave_the_symbol_table() {
    let binary = Binary::build("g++ -O2 -g -gz=zlib", "inline.cpp");
    let start = section_range(&binary.bytes(), ".debug_info").start;
    let (size, data) = (start + 8, start + 40);
    for (at, word, problem) in [
        (data, u64::MAX, "malformed compressed section"),
        (size, 10, "malformed compressed section"),
        (size, 1 << 20, "malformed compressed section"),
        (size, 3 << 30, "malformed size of a compressed section"),
        (
            size,
            1 << 40,
            "bytes of debug information are over the limit",
        ),
    ] {
        let mut bytes = binary.bytes();
        bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
        let mut symbols = Symbols::new(&Arc::new(Image::from_bytes(bytes).unwrap()));
        assert_eq!(
            symbols.resolve(binary.symbol("marker")).unwrap().frames[0].function,
            CPP_STEP
        );
        assert!(
            symbols.problems()[0].contains(problem),
            "{:?}",
            symbols.problems()
        );
    }
}

#[test]
fn endless_inlining_leaves_the_symbol_table() {
    for (depth, problems) in [
        (256, &[][..]),
        (200_000, &["malformed nesting of inlined functions"]),
    ] {
        let binary = Binary::build(
            &format!("gcc -shared -nostdlib -Wa,--defsym,DEPTH={depth}"),
            "nested.s",
        );
        let mut symbols = Symbols::new(&binary.image());
        let frames = symbols.resolve(binary.symbol("nested")).unwrap().frames;
        assert_eq!(
            frames[0].function,
            if problems.is_empty() {
                "dwarf"
            } else {
                "nested"
            }
        );
        assert_eq!(symbols.problems(), problems);
    }
}

#[test]
fn units_that_share_abbreviations_do_not_multiply_them() {
    for step in [0, 1] {
        let command = format!("gcc -shared -nostdlib -Wa,--defsym,STEP={step}");
        let binary = Binary::build(&command, "many_units.s");
        let resolved = Symbols::new(&binary.image()).resolve(binary.symbol("lone"));
        assert_eq!(resolved.unwrap().frames[0].function, "lone");
    }
}

#[test]
fn units_that_share_a_line_table_do_not_multiply_it() {
    let refusal = "malformed DWARF: too many units share a line table";
    for (tag, function, problems) in [
        (gimli::DW_TAG_partial_unit, "dwarf", &[][..]),
        (gimli::DW_TAG_compile_unit, "lone", &[refusal]),
    ] {
        let command = format!("gcc -shared -nostdlib -Wa,--defsym,TAG={}", tag.0);
        let binary = Binary::build(&command, "shared_lines.s");
        let mut symbols = Symbols::new(&binary.image());
        let resolved = symbols.resolve(binary.symbol("lone")).unwrap();
        assert_eq!(resolved.frames[0].function, function);
        assert_eq!(symbols.problems(), problems);
    }
}

#[test]
fn a_discarded_function_lends_its_name_to_no_other_code() {
    let command = "gcc -g -pie -fPIE -ffunction-sections -Wl,--gc-sections";
    let binary = Binary::build(command, "discarded.c");
    let mut symbols = Symbols::new(&binary.image());
    let frames = symbols.resolve(binary.symbol("_start")).unwrap().frames;
    assert_eq!((&*frames[0].function, frames[0].line), ("_start", None));
}

#[test]
fn random_damage_never_panics() {
    const ROUNDS: u32 = 1500;
    let mut unwinder = Unwinder::new();
    let (mut named, mut probed, mut opened) = (0, 0, 0);
    for command in [
        "gcc -O2 -g",
        "clang -O2 -g -fuse-ld=lld -fno-asynchronous-unwind-tables",
    ] {
        let good = Binary::build(&format!("{command} -pthread"), "tour.c").bytes();
        let file = object::File::parse(&*good).unwrap();
        let mut parts = vec![
            0..64,
            64..800,
            good.len() - 64 * file.sections().count()..good.len(),
        ];
        let sections = file
            .sections()
            .filter_map(|it| it.file_range())
            .filter(|it| it.1 >= 8);
        parts.extend(sections.map(|(start, size)| start as usize..(start + size) as usize));
        let code = file.section_by_name(".text").unwrap().address() - 0x100;
        let addresses = || code..code + 0x600;
        let cases = (
            damage(&parts, good.len()),
            vec(addresses(), 64),
            vec(addresses(), 40),
        );
        for_all(ROUNDS, cases, |(damage, stack, starts)| {
            let Ok(image) = Image::from_bytes(damage.applied_to(&good)) else {
                return;
            };
            let (image, mut space) = (Arc::new(image), AddressSpace::new());
            load(&mut space, &image, 0, 'e');
            let mut symbols = Symbols::new(&image);
            for address in starts {
                let registers = registers_at(address, &[(6, STACK + 64)]);
                let mut frames = Vec::new();
                unwinder.keep_registers();
                unwinder.unwind(&space, registers, &Words(&stack), &mut frames);
                let saved = SavedStack::new(&frames, unwinder.take_registers(), &Words(&stack));
                saved.variables(&[symbols.scopes(ModuleOffset(address)).as_ref()]);
                named += u32::from(symbols.resolve(ModuleOffset(address)).is_some());
            }
            probed += find_all_probes(&image, &mut symbols);
            opened += 1;
        });
    }
    assert!(
        opened > ROUNDS && named > 10 * opened && probed > opened,
        "too little was reached: {opened}, {named}, {probed}"
    );
}

/// Returns the number of functions whose entry passes the check for safety.
fn find_all_probes(image: &Image, symbols: &mut Symbols) -> u32 {
    let all = [Pattern::new("*")];
    symbols.landings();
    symbols.inlined_functions(&all);
    symbols.near_names("mian", 3);
    image.function_in_table("main");
    image.interpreter();
    let functions = symbols.find_functions(&all, 100);
    let is_safe = |function| {
        let sites = symbols.call_sites(function);
        sites.is_ok_and(|it| image.are_safe_probes(&[(it.entry.file_offset, None)], true))
    };
    functions.iter().map(is_safe).map(u32::from).sum()
}

/// Bytes to overwrite in a file, by their offset, and the length to cut it to.
#[derive(Debug)]
struct Damage {
    writes: Vec<(usize, Vec<u8>)>,
    length: Option<usize>,
}

impl Damage {
    fn applied_to(&self, good: &[u8]) -> Vec<u8> {
        let mut bytes = good.to_vec();
        for (at, new) in &self.writes {
            bytes[*at..][..new.len()].copy_from_slice(new);
        }
        bytes.truncate(self.length.unwrap_or(good.len()));
        bytes
    }
}

/// Overwrites single bytes and whole words. Each part is hit as often as any other, however small.
fn damage(parts: &[Range<usize>], size: usize) -> impl Strategy<Value = Damage> {
    let place = (select(parts.to_vec()), any::<Index>());
    let place = place.prop_map(|(part, at)| part.start + at.index(part.len() - 7));
    let extreme = select(vec![0, u64::MAX, u64::MAX - 7, 1 << 63, 1 << 31]);
    let write = prop_oneof![
        6 => (place.clone(), any::<u8>()).prop_map(|(at, byte)| (at, vec![byte])),
        5 => (place.clone(), extreme).prop_map(word),
        1 => (place, any::<u64>()).prop_map(word),
    ];
    (vec(write, 1..12), option::weighted(0.1, 0..size))
        .prop_map(|(writes, length)| Damage { writes, length })
}

fn word((at, value): (usize, u64)) -> (usize, Vec<u8>) {
    (at & !7, value.to_le_bytes().into())
}
