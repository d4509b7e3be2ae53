//! Perf maps, and the history of the code that they and jitdumps list.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use tracyd_symbolize::{
    DumpRecord, DumpedCode, JitFunctions, JitLine, MapTail, PerfMap, ProcessAddress,
};

/// The start and name of each line that is new.
fn read(map: &mut PerfMap) -> Vec<(u64, String)> {
    let (size, mut lines) = (map.file().metadata().unwrap().len(), Vec::new());
    let mut add =
        |line: tracyd_symbolize::MapLine| lines.push((line.addresses.start.0, line.name.into()));
    while map.read(size, &mut add).unwrap() {}
    lines
}

fn empty_map() -> (File, PerfMap) {
    let file = tempfile::tempfile().unwrap();
    let map = PerfMap::new(file.try_clone().unwrap(), MapTail::default());
    (file, map)
}

pub fn code(range: Range<u64>) -> Range<ProcessAddress> {
    ProcessAddress(range.start)..ProcessAddress(range.end)
}

fn name_at(functions: &JitFunctions, address: u64, time: u64) -> &str {
    functions
        .name(functions.key(ProcessAddress(address), time))
        .unwrap_or("")
}

#[test]
fn a_perf_map_is_followed_as_it_grows() {
    let (mut file, mut map) = empty_map();
    let mut append = |text: &str| {
        file.write_all(text.as_bytes()).unwrap();
        read(&mut map)
    };
    let first =
        "\u{feff}0x1000 0x20 JS:*hot a.js:1\r\n\nnonsense\nffffffffffffffff 9 x\n1020 8 lat";
    assert_eq!(append(first), [(0x1000, "JS:*hot a.js:1".into())]);
    assert_eq!(append("e\n"), [(0x1020, "late".into())]);
    let long = format!("1000 8 {}", "x".repeat(1 << 20));
    assert_eq!(append(&long), [(0x1000, "x".repeat(1 << 10))]);
    assert_eq!(
        append(" 1010 10 no line\n1020 8 last\n"),
        [(0x1020, "last".into())]
    );
}

#[test]
fn a_rewrite_shows_wherever_it_changes_the_map() {
    let (mut file, mut map) = empty_map();
    file.write_all("1000 8 name\n".repeat(10_000).as_bytes())
        .unwrap();
    read(&mut map);
    let checks = |map: &PerfMap| (map.has_same_tail(), map.has_same_content().unwrap());
    file.write_all(b"2000 8 appended\n").unwrap();
    assert_eq!(checks(&map), (true, true));
    file.write_all_at(b"3", 60_000).unwrap();
    assert_eq!(checks(&map), (true, false));
    file.set_len(12).unwrap();
    assert_eq!(checks(&map), (false, false));
    map.restart();
    assert_eq!(read(&mut map), [(0x1000, "name".into())]);
}

#[test]
fn only_the_last_line_is_read_after_the_others_are_skipped() {
    let (mut file, _) = empty_map();
    file.write_all(b"10 8 a\n20 8 b\n30 8 c\n").unwrap();
    let skipped = MapTail::before_last_line(&file, 21).unwrap();
    assert_eq!(read(&mut PerfMap::new(file, skipped)), [(0x30, "c".into())]);
}

#[test]
fn a_key_means_the_function_of_its_time_for_good() {
    let mut functions = JitFunctions::default();
    let before_its_line = functions.key(ProcessAddress(0x110), 5);
    functions.insert(code(0x100..0x200), "old", 10..10).unwrap();
    assert_eq!(functions.key(ProcessAddress(0x110), 15), before_its_line);
    functions.insert(code(0x180..0x280), "new", 20..20).unwrap();
    assert_eq!(
        [19, 20].map(|time| name_at(&functions, 0x180, time)),
        ["old", "new"]
    );

    // The rest of the old function is free, and belongs to whichever is listed there next.
    let freed = functions.key(ProcessAddress(0x110), 25);
    assert_eq!(functions.name(freed), None);
    functions
        .insert(code(0x100..0x120), "next", 30..30)
        .unwrap();
    assert_eq!(
        [before_its_line, freed].map(|key| functions.name(key).unwrap()),
        ["old", "next"]
    );
}

#[test]
pub fn code_that_was_replaced_at_an_unknown_time_has_no_name_meanwhile() {
    let mut functions = JitFunctions::default();
    functions.insert(code(0x100..0x200), "old", 10..10).unwrap();
    functions.insert(code(0x100..0x200), "new", 20..40).unwrap();
    assert_eq!(
        [19, 30, 40].map(|time| name_at(&functions, 0x100, time)),
        ["old", "", "new"]
    );
}

#[test]
fn a_new_listing_keeps_what_it_repeats_and_ends_the_rest() {
    let mut functions = JitFunctions::default();
    functions
        .insert(code(0x100..0x200), "stays", 10..10)
        .unwrap();
    functions
        .insert(code(0x200..0x300), "goes", 10..10)
        .unwrap();
    let key = functions.key(ProcessAddress(0x100), 15);
    functions.begin_listing();
    functions
        .insert(code(0x100..0x200), "stays", 20..20)
        .unwrap();
    functions.end_listing(30);
    assert_eq!(
        (
            functions.key(ProcessAddress(0x100), 35),
            functions.name(key)
        ),
        (key, Some("stays"))
    );
    assert_eq!(
        [25, 35].map(|time| name_at(&functions, 0x200, time)),
        ["goes", ""]
    );
}

#[test]
fn endless_reuse_forgets_only_the_distant_past() {
    let mut functions = JitFunctions::default();
    functions.insert(code(0..0x10), "stays", 0..0).unwrap();
    let place = |time: u64| 0x100 + time * 7919 % 0x1000;
    for time in 1..=200_000 {
        let (start, name) = (place(time), format!("{time:0500}"));
        functions
            .insert(code(start..start + 0x40), &name, time..time)
            .unwrap();
    }
    let number = |time| name_at(&functions, place(time), time).parse::<u64>().ok();
    assert_eq!(
        [1, 199_000, 200_000].map(number),
        [None, Some(199_000), Some(200_000)]
    );
    assert_eq!(functions.name(ProcessAddress(0).into()), Some("stays"));
}

#[test]
fn a_dumped_function_keeps_its_lines_through_a_move_and_outlasts_a_map() {
    let mut functions = JitFunctions::default();
    let record = |start, what| DumpRecord {
        time: 0,
        counts_cycles: false,
        addresses: code(start..start + 0x100),
        code: what,
    };
    let lines = [(8, 1), (0x20, 2)].map(|(offset, line)| JitLine {
        offset,
        line,
        file: Some("a.js".into()),
    });
    let (name, lines) = ("hot".into(), lines.into());
    let (loaded, from) = (DumpedCode::Loaded { name, lines }, ProcessAddress(0x100));
    functions.insert_dumped(record(0x100, loaded), 10).unwrap();
    (functions.insert_dumped(record(0x180, DumpedCode::Moved { from }), 20)).unwrap();
    functions.insert(code(0x180..0x280), "map", 25..25).unwrap();
    functions.begin_listing();
    functions.end_listing(26);
    let line_at = |(address, time)| {
        let source = functions.source(functions.key(ProcessAddress(address), time))?;
        Some(source.line)
    };
    assert_eq!(
        [
            (0x100, 15),
            (0x188, 15),
            (0x188, 30),
            (0x1a0, 30),
            (0x100, 30)
        ]
        .map(line_at),
        [
            Some(None),
            Some(Some(2)),
            Some(Some(1)),
            Some(Some(2)),
            None
        ]
    );
}
