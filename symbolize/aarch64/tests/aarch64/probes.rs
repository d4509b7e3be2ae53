//! Where uprobes go in the recorded programs.

use std::fs::File;
use std::process::Command;
use std::sync::Arc;

use tracyd_symbolize::{Image, Pattern, Symbols};
use tracyd_test_support::Process;

use crate::recorded::{RECORDINGS, recorded};

#[test]
fn each_return_and_tail_call_is_an_exit_and_no_case_of_a_switch_is() {
    for (name, _) in RECORDINGS {
        let bytes = std::fs::read(recorded(name)).unwrap();
        let image = Arc::new(Image::open(File::open(recorded(name)).unwrap()).unwrap());
        let mut symbols = Symbols::new(&image);
        let mut exits = |function| {
            let found = symbols.find_functions(&[Pattern::new(function)], 1);
            let sites = symbols.call_sites(&found[0]).unwrap();
            let offsets = sites.exits.iter().map(|it| (it.site.file_offset, None));
            assert!(image.are_safe_probes(&Vec::from_iter(offsets), false));
            let top_byte = |offset: u64| bytes[offset as usize + 3];
            let kinds = sites.exits.iter().map(|it| top_byte(it.site.file_offset.0));
            (Vec::from_iter(kinds), sites.tail_callees)
        };
        assert_eq!(exits("leaf"), (vec![0xd6], vec![]), "{name}");
        assert_eq!(exits("tail_call").1, ["leaf"], "{name}");
        assert_eq!(exits("leave").0.len(), 0, "{name}");
        let (of_switch, callees) = exits("choose");
        assert!(of_switch.len() > 1 && callees.is_empty(), "{name}");
        assert!(of_switch.iter().all(|&it| it == 0xd6), "{name}");
    }
}

#[test]
fn a_tail_call_through_a_pointer_is_an_exit_also_after_a_frame() {
    let dir = tempfile::tempdir().unwrap();
    let source = "int _start(int (*first)(void), int (*then)(int)) { return then(first()); }";
    std::fs::write(dir.path().join("a.c"), source).unwrap();
    let flags = "--target=aarch64-linux-gnu -O2 -nostdlib -static -fuse-ld=lld a.c";
    Process::spawn(
        Command::new("clang")
            .current_dir(&dir)
            .args(flags.split(' ')),
    )
    .success();
    let image = Arc::new(Image::open(File::open(dir.path().join("a.out")).unwrap()).unwrap());
    let mut symbols = Symbols::new(&image);
    let found = symbols.find_functions(&[Pattern::new("_start")], 1);
    assert_eq!(symbols.call_sites(&found[0]).unwrap().exits.len(), 1);
}
