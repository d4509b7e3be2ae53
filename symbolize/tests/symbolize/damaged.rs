//! A bad file costs its own names and tables, and never more.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use object::{Object, ObjectSection};
use tracyd_symbolize::{AddressSpace, End, Image, ModuleOffset, Symbols, Unwinder};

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
    const ROUNDS: u64 = 1500;
    let mut unwinder = Unwinder::new();
    let (mut named, mut opened) = (0, 0);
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
        for seed in 0..ROUNDS {
            let mut random = fastrand::Rng::with_seed(seed);
            let Ok(image) = Image::from_bytes(damage(&good, &parts, &mut random)) else {
                continue;
            };
            let (image, mut space) = (Arc::new(image), AddressSpace::new());
            load(&mut space, &image, 0, 'e');
            let mut symbols = Symbols::new(&image);
            let mut address = || code + random.u64(..0x600);
            let stack: Vec<_> = (0..64).map(|_| address()).collect();
            for _ in 0..40 {
                let registers = registers_at(address(), &[(6, STACK + 64)]);
                unwinder.unwind(&space, registers, &Words(&stack), &mut Vec::new());
                named += u64::from(symbols.resolve(ModuleOffset(address())).is_some());
            }
            opened += 1;
        }
    }
    assert!(
        opened > ROUNDS && named > 10 * opened,
        "too little was reached: {opened}, {named}"
    );
}

fn damage(good: &[u8], parts: &[Range<usize>], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = good.to_vec();
    for _ in 0..random.usize(1..12) {
        let part = random.choice(parts).unwrap();
        let at = random.usize(part.start..=part.end - 8);
        let extremes = [0, u64::MAX, u64::MAX - 7, 1 << 63, 1 << 31, random.u64(..)];
        match random.bool() {
            true => bytes[at] = random.u8(..),
            false => bytes[at & !7..][..8]
                .copy_from_slice(&random.choice(extremes).unwrap().to_le_bytes()),
        }
    }
    if random.u8(..10) == 0 {
        bytes.truncate(random.usize(..bytes.len()));
    }
    bytes
}
