//! The sites of probes, compared with labels and with objdump's listing.

use std::collections::BTreeMap;
use std::ops::Range;

use object::{Object, ObjectSection};
use tracyd_symbolize::{
    CallSites, FileOffset, Image, LandingKind, ModuleOffset, Pattern, Refusal, Site, Symbols,
    usdt_pairs,
};

use crate::build::{Binary, run};

pub fn sites_library(flags: &str) -> Binary {
    Binary::build(&format!("gcc -shared -nostdlib {flags}"), "sites.s")
}

fn tables_program() -> Binary {
    Binary::build("gcc -nostdlib -static -Wl,-e,to_start", "tables.s")
}

fn call_sites(symbols: &mut Symbols, name: &str) -> Result<CallSites, Refusal> {
    let functions = symbols.find_functions(&[Pattern::new(name)], 9);
    symbols.call_sites(functions.iter().find(|it| it.name == name).expect(name))
}

/// The text of each instruction, by its offset.
fn listing(binary: &Binary) -> BTreeMap<ModuleOffset, String> {
    let instruction = |line: &str| {
        let (offset, text) = line.split_once(":\t")?;
        Some((
            ModuleOffset(u64::from_str_radix(offset.trim(), 16).ok()?),
            text.to_owned(),
        ))
    };
    let text = run("objdump -d --no-show-raw-insn", &[&binary.path]);
    text.lines().filter_map(instruction).collect()
}

/// The code that `.eh_frame` or `.debug_frame` describes.
fn described_ranges(binary: &Binary) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let (start, end) = line.split_once(" pc=")?.1.split_once("..")?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    let text = run("readelf --debug-dump=frames", &[&binary.path]);
    let ranges: Vec<_> = text.lines().filter_map(range).collect();
    assert!(!ranges.is_empty());
    ranges
}

fn exit_offsets(sites: &CallSites) -> Vec<ModuleOffset> {
    sites.exits.iter().map(|it| it.site.offset).collect()
}

fn are_safe(image: &Image, sites: &[Site]) -> bool {
    image.are_safe_probes(
        &Vec::from_iter(sites.iter().map(|it| (it.file_offset, None))),
        true,
    )
}

#[test]
fn the_entry_is_the_cheapest_instruction_that_each_call_runs_once() {
    let binary = sites_library("");
    let mut symbols = binary.symbols();
    for (name, is_stepped, repeats, callees) in [
        ("marked", false, false, &[][..]),
        ("awkward", true, false, &[]),
        ("lone", false, false, &["abort"]),
        ("looping", false, true, &[]),
        ("before_loop", true, false, &[]),
        ("again", false, false, &["again"]),
        ("skips_lock", false, false, &[]),
        ("switches", false, false, &[]),
        ("split", false, false, &[]),
        ("reads_global", true, false, &[]),
        ("guarded", true, false, &[]),
    ] {
        let sites = call_sites(&mut symbols, name).unwrap();
        let exits = exit_offsets(&sites);
        assert_eq!(
            sites.entry.offset,
            binary.symbol(&format!("{name}_entry")),
            "{name}"
        );
        assert_eq!(exits, [binary.symbol(&format!("{name}_exit"))], "{name}");
        assert_eq!(
            (sites.entry.is_stepped, sites.entry_repeats),
            (is_stepped, repeats),
            "{name}"
        );
        assert_eq!(sites.tail_callees, callees);
    }
    assert!(
        call_sites(&mut symbols, "split.part.0")
            .unwrap()
            .entry_repeats
    );
}

#[test]
fn a_function_in_doubt_is_refused_with_the_cause() {
    let mut symbols = sites_library("").symbols();
    for (name, cause) in [
        ("unknown", "it has an unknown instruction at offset 0x1"),
        (
            "overlapping",
            "it jumps into the middle of an instruction at offset 0x0",
        ),
        (
            "reads_itself",
            "it has data among its instructions at offset 0x7",
        ),
        ("hides_data", "it has bytes that may be data at offset 0x1"),
        (
            "hinted",
            "it has an exit that cannot take a probe at offset 0x1",
        ),
        ("runs_on", "it runs on into the code after it"),
        ("many_exits", "it has over 256 returns and tail calls"),
        (
            "lost_table",
            "it jumps through a table that cannot be found at offset 0x0",
        ),
        ("sizeless", "its size is unknown"),
        ("picked", "it is an IFUNC"),
    ] {
        let refusal = call_sites(&mut symbols, name).unwrap_err().to_string();
        assert!(refusal.starts_with(cause), "{name}: {refusal}");
    }
}

#[test]
fn all_sites_of_whole_programs_are_instructions_and_pass_the_check() {
    for (command, source) in [
        ("g++ -O2 -static", "calls.cpp"),
        ("rustc -O -Cstrip=debuginfo", "calls.rs"),
        ("go build", "calls.go"),
    ] {
        let binary = Binary::build(command, source);
        let (listing, mut symbols) = (listing(&binary), binary.symbols());
        let functions = symbols.find_functions(&[Pattern::new("*")], 100_000);
        let accepted: Vec<_> = (functions
            .iter()
            .filter_map(|it| symbols.call_sites(it).ok()))
        .collect();
        assert!(accepted.len() * 100 > functions.len() * 90, "{command}");
        let described = described_ranges(&binary);
        let mut all: Vec<_> = symbols.landings().iter().map(|it| it.site).collect();
        for sites in accepted {
            for exit in &sites.exits {
                let text = &listing[&exit.site.offset];
                assert!(text.contains("ret") || text.starts_with('j'), "{text}");
            }
            all.extend(sites.exits.iter().map(|it| it.site).chain([sites.entry]));
        }
        assert!(
            all.iter().all(|it| listing.contains_key(&it.offset)),
            "{command}"
        );
        assert!(are_safe(&binary.image(), &all), "{command}");
        // Only symbols describe the few functions that have no unwind tables.
        let stripped = binary.edit("strip").image();
        all.retain(|site| described.iter().any(|it| it.contains(&site.offset.0)));
        assert!(are_safe(&stripped, &all), "{command}");
    }
}

#[test]
fn a_stripped_program_has_the_same_sites() {
    let program = Binary::build("gcc -O2 -rdynamic", "calls.c");
    for (binary, pattern) in [(program, "t_*"), (sites_library(""), "switches")] {
        let all_sites = |binary: &Binary| {
            let mut symbols = binary.symbols();
            let functions = symbols.find_functions(&[Pattern::new(pattern)], 100);
            Vec::from_iter(functions.iter().map(|it| symbols.call_sites(it).unwrap()))
        };
        let expected = all_sites(&binary);
        assert!(!expected.is_empty());
        assert_eq!(all_sites(&binary.edit("strip")), expected);
    }
}

#[test]
fn a_debug_file_gives_the_functions_and_landings_of_a_static_program() {
    let binary = Binary::build("gcc -O2 -static -Wl,--build-id", "calls.c");
    let all = |mut symbols: Symbols| (call_sites(&mut symbols, "t_cold"), symbols.landings());
    let expected = all(binary.symbols());
    assert!(expected.0.is_ok() && !expected.1.is_empty());
    let debug_file = binary.path.with_added_extension("debug");
    run("objcopy --only-keep-debug", &[&binary.path, &debug_file]);
    assert_eq!(all(binary.edit("strip").symbols()), expected);
}

#[test]
fn a_go_function_is_entered_after_its_stack_check() {
    let binary = Binary::build("go build", "calls.go");
    let listing = listing(&binary);
    let before = |site: Site| listing.range(..site.offset).next_back().unwrap().1;
    let mut symbols = binary.edit("strip").symbols();
    for name in ["main.small", "main.medium", "main.large", "main.cold"] {
        let sites = call_sites(&mut symbols, name).unwrap();
        assert!(sites.is_goroutine_code && !sites.entry_repeats, "{name}");
        assert!(
            name == "main.cold" || before(sites.entry).starts_with("jbe"),
            "{name}"
        );
        assert!(!sites.exits.is_empty());
        assert!(
            sites
                .exits
                .iter()
                .all(|it| listing[&it.site.offset].starts_with("ret")),
            "{name}"
        );
    }
    let landings = Vec::from_iter(symbols.landings().iter().map(|it| (it.kind, it.site)));
    let panic = call_sites(&mut symbols, "runtime.gopanic").unwrap();
    assert_eq!(landings, [(LandingKind::Panics, panic.entry)]);
}

#[test]
fn usdt_probes_have_their_sites_semaphores_and_pairs() {
    let binary = sites_library("");
    let (image, bytes) = (binary.image(), binary.bytes());
    let probes = image.usdt_probes();
    let names: Vec<_> = probes.iter().map(|it| &*it.name).collect();
    assert_eq!(
        names,
        ["order__start", "order__done", "restart", "redone", "guard"]
    );
    for probe in &probes {
        assert_eq!(probe.site.offset, binary.symbol(&probe.name));
        assert_eq!(bytes[probe.site.file_offset.0 as usize], 0x90);
    }
    let data = image.segments().last().unwrap();
    let into_data = binary
        .symbol("semaphore")
        .bytes_after(data.module_offset)
        .unwrap();
    let semaphore = Some(data.file_offset.wrapping_add(into_data));
    assert_eq!(
        [probes[0].semaphore, probes[1].semaphore],
        [semaphore, None]
    );
    let pair = ["shop", "order__start", "order__done", "order"].map(String::from);
    let pairs = usdt_pairs(&probes).into_iter();
    let pairs = pairs.map(|it| [it.provider, it.start, it.done, it.stem]);
    assert_eq!(Vec::from_iter(pairs), [pair]);

    let [start, done] = [0, 1].map(|index| probes[index].site.file_offset);
    assert!(image.are_safe_probes(&[(start, semaphore), (done, None)], false));
    assert!(!image.are_safe_probes(&[(start, None)], false));
    assert!(!image.are_safe_probes(&[(start, semaphore), (done, semaphore)], false));
    assert!(!image.are_safe_probes(&[(start, semaphore.map(|it| it.wrapping_add(2)))], false));
}

#[test]
fn only_plain_instructions_of_clean_functions_are_safe() {
    let binary = sites_library("");
    let (listing, image) = (listing(&binary), binary.image());
    let safe: Vec<_> = ((0..binary.bytes().len() as u64 + 1).map(FileOffset))
        .filter(|&offset| image.are_safe_probes(&[(offset, None)], false))
        .map(|offset| image.module_offset(offset).unwrap())
        .collect();
    assert!(safe.iter().all(|it| listing.contains_key(it)));
    let safe_in = |from, to| {
        let range = binary.symbol(from)..binary.symbol(to);
        safe.iter().filter(|it| range.contains(it)).count()
    };
    assert_eq!(safe_in("marked", "awkward"), 5);
    assert_eq!(safe_in("awkward", "awkward_entry"), 0);
    assert_eq!(safe_in("unknown", "hides_data"), 0);
    assert_eq!(safe_in("hides_data", "hinted"), 1);
    assert_eq!(safe_in("sizeless", "traced"), 0);
}

#[test]
fn functions_are_found_behind_tables_of_pointers() {
    for flags in [
        "",
        "-fuse-ld=lld",
        "-Wl,-z,pack-relative-relocs",
        "-Wl,-z,noseparate-code",
    ] {
        let binary = sites_library(flags);
        let [function, jumps, calls, lone] =
            ["unexported", "dispatches", "dispatches_by_register", "lone"]
                .map(|it| binary.symbol(it));
        let binary = binary.edit("strip");
        let image = binary.image();
        assert_eq!(
            image.function_in_table("present"),
            Some(function),
            "{flags}"
        );
        assert_eq!(image.function_in_table("absent"), None);
        assert_eq!(image.entry_site(function).unwrap().offset, function);
        assert!(image.entry_site(function.wrapping_add(1)).is_err());
        let slots = [jumps, calls, lone].map(|it| image.dispatch_slot(it));
        assert_eq!(slots, [Some(0x620), Some(0x628), None]);
    }
}

#[test]
fn a_file_tells_its_interpreter_and_imports() {
    let program = Binary::build("gcc -Wl,--dynamic-linker=/some/loader", "calls.c").image();
    assert_eq!(program.interpreter(), Some("/some/loader".into()));
    let library = sites_library("").image();
    assert_eq!(library.interpreter(), None);
    assert!(library.imports_any(&["exit", "abort"]) && !library.imports_any(&["marked", ""]));
}

#[test]
fn a_rip_relative_instruction_is_safe_only_where_it_is_allowed() {
    let binary = sites_library("");
    let exit = call_sites(&mut binary.symbols(), "through_slot")
        .unwrap()
        .exits[0]
        .site;
    let is_safe = |allows| {
        binary
            .image()
            .are_safe_probes(&[(exit.file_offset, None)], allows)
    };
    assert_eq!([true, false].map(is_safe), [true, false]);
}

#[test]
fn each_entry_of_a_cold_part_without_a_name_or_a_frame_is_safe() {
    let binary = sites_library("");
    let mut symbols = binary.symbols();
    let exits = ["scattered", "tabled"].map(|name| call_sites(&mut symbols, name).unwrap().exits);
    let image = binary.edit("strip").image();
    for exits in exits {
        let sites = Vec::from_iter(exits.iter().map(|it| it.site));
        assert!(sites.len() == 3 && are_safe(&image, &sites));
        let data = sites[2].file_offset.wrapping_add(1);
        assert!(!image.are_safe_probes(&[(data, None)], true));
    }
}

#[test]
fn a_part_tells_the_calls_from_its_owner_from_others() {
    const BASE: u64 = 0x7000_0000;
    let binary = sites_library("");
    let mut symbols = binary.symbols();
    for (name, caller, is_owner) in [
        ("whole.part.0", "whole_return", true),
        ("whole.part.0", "whole_copy_return", true),
        ("whole.part.0", "whole_part_return", false),
        ("whole.part.0", "stranger_return", false),
        ("whole.constprop.0", "whole_second_return", false),
        ("refused.part.0", "refused_return", false),
    ] {
        let CallSites { entry, owner, .. } = call_sites(&mut symbols, name).unwrap();
        let [entry, back] = [entry.offset, binary.symbol(caller)].map(|it| BASE + it.0);
        assert_eq!(
            owner.is_entered_from_owner(entry, back),
            is_owner,
            "{caller}"
        );
    }
}

#[test]
fn a_jump_to_a_clone_that_is_refused_is_an_exit() {
    let binary = sites_library("");
    let sites = call_sites(&mut binary.symbols(), "leaves").unwrap();
    assert_eq!(exit_offsets(&sites), [binary.symbol("leaves_exit")]);
}

#[test]
fn a_table_of_pointers_is_a_switch_whatever_its_first_entry() {
    let binary = tables_program();
    let mut symbols = binary.symbols();
    for name in ["to_start", "to_end", "checked", "calls_first"] {
        let sites = call_sites(&mut symbols, name).unwrap();
        let mut exits = vec![binary.symbol(&format!("{name}_exit"))];
        exits.extend((name == "calls_first").then(|| binary.symbol("calls_first_jump")));
        assert_eq!(exit_offsets(&sites), exits, "{name}");
        assert_eq!(sites.entry_repeats, name == "to_start", "{name}");
    }
}

#[test]
fn go_whose_table_states_no_start_is_found_by_a_symbol_or_refused() {
    let binary = Binary::build("go build -ldflags=-linkmode=external", "calls.go");
    let expected = call_sites(&mut binary.symbols(), "main.small").unwrap();
    let mut bytes = binary.bytes();
    let file = object::File::parse(&*bytes).unwrap();
    let (table, _) = file
        .section_by_name(".gopclntab")
        .unwrap()
        .file_range()
        .unwrap();
    bytes[table as usize + 24..][..8].fill(0);
    std::fs::write(&binary.path, bytes).unwrap();
    assert!(expected.is_goroutine_code);
    assert_eq!(
        call_sites(&mut binary.symbols(), "main.small"),
        Ok(expected)
    );

    let mut symbols = binary.edit("strip -N runtime.text").symbols();
    let refusal = call_sites(&mut symbols, "main.small").unwrap_err();
    assert!(refusal.to_string().starts_with("it may be Go code"));
    assert!(
        !call_sites(&mut symbols, "x_cgo_init")
            .unwrap()
            .is_goroutine_code
    );
}

#[test]
fn jumps_to_a_path_without_code_count_against_the_limit() {
    let refusal = call_sites(&mut tables_program().symbols(), "many_dead_ends").unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "it has too many jumps that may leave it"
    );
}
