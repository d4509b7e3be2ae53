//! Debug information in all the places where builds and packages put it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use tracyd_symbolize::{ModuleOffset, Search, SourceFrame, Symbols, hex};

use crate::build::{Binary, Disk, open, source_path};
use crate::names::CPP_STEP;

/// `inline.cpp`, built as `program` in a directory that has an empty `--debug-dir`, `debug`.
struct Build {
    binary: Binary,
    marker: ModuleOffset,
}

impl Build {
    fn new(command: &str) -> Self {
        let binary = Binary::build(command, "inline.cpp");
        let marker = binary.symbol("marker");
        Self { binary, marker }.then("mkdir debug")
    }

    fn directory(&self) -> &Path {
        self.binary.path.parent().unwrap()
    }

    /// Runs a script in the directory. `$SOURCE` is the source, `$BY_ID` the debug file's path.
    fn then(self, script: &str) -> Self {
        let id = hex(self.binary.image().build_id().unwrap_or(&[0]));
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.directory());
        shell.env(
            "BY_ID",
            format!("debug/.build-id/{}/{}.debug", &id[..2], &id[2..]),
        );
        let output = shell
            .env("SOURCE", source_path("inline.cpp"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        self
    }

    fn search(&self, memory_left: u64) -> Search {
        Search {
            path: self.binary.path.clone(),
            directories: vec![self.directory().join("debug")],
            source: Arc::new(Disk { memory_left }),
        }
    }

    fn symbols(&self) -> Symbols {
        Symbols::with_search(&self.binary.image(), self.search(u64::MAX))
    }

    /// The frames at the marker, and the problems on the way.
    fn look_up(&self, mut symbols: Symbols) -> (Vec<SourceFrame>, String) {
        let frames = symbols.resolve(self.marker).map(|it| it.frames);
        (frames.unwrap_or_default(), symbols.problems().join("\n"))
    }

    #[track_caller]
    fn assert_whole(self) -> Self {
        let (frames, problems) = self.look_up(self.symbols());
        let found: Vec<_> = frames.iter().map(|it| (&*it.function, it.line)).collect();
        assert_eq!(problems, "");
        assert!(
            found[0].0.contains("inner") && found[0].1 == Some(5),
            "{found:?}"
        );
        assert_eq!(
            found[1..],
            [("game::World::middle(int)", Some(10)), (CPP_STEP, Some(16))]
        );
        assert_eq!(
            frames[0].file.as_deref(),
            source_path("inline.cpp").to_str()
        );
        self
    }

    #[track_caller]
    fn assert_only(self, expected: &[(&str, Option<u32>)], problem: &str) -> Self {
        let (frames, problems) = self.look_up(self.symbols());
        let found: Vec<_> = frames.iter().map(|it| (&*it.function, it.line)).collect();
        assert_eq!(found, expected);
        assert!(problems.contains(problem), "{problems}");
        self
    }
}

const SPLIT_BY_ID: &str = "mkdir -p $(dirname $BY_ID)
    objcopy --only-keep-debug --compress-debug-sections program $BY_ID; strip program";
const SPLIT_BY_LINK: &str = "objcopy --only-keep-debug program kept.dbg
    objcopy --strip-all --add-gnu-debuglink=kept.dbg program";

#[test]
fn by_build_id_but_not_from_another_build() {
    Build::new("g++ -O2 -g")
        .then(SPLIT_BY_ID)
        .assert_whole()
        .then("g++ -O1 -g $SOURCE -o $BY_ID")
        .assert_only(&[], "from another build: its build id is");
}

#[test]
fn a_shared_build_id_does_not_pass_other_code() {
    Build::new("g++ -O2 -g -Wl,--build-id=0x12345678")
        .then(SPLIT_BY_ID)
        .then("g++ -O0 -g -Wl,--build-id=0x12345678 $SOURCE -o $BY_ID")
        .assert_only(&[], "the same build id, but other code");
}

#[test]
fn by_debug_link_but_not_from_another_build() {
    Build::new("g++ -O2 -g -Wl,--build-id=none")
        .then(SPLIT_BY_LINK)
        .assert_whole()
        .then("mkdir .debug; mv kept.dbg .debug")
        .assert_whole()
        .then("mv .debug/kept.dbg debug")
        .assert_whole()
        .then("g++ -O1 -g $SOURCE -o debug/kept.dbg")
        .assert_only(&[], "its checksum is not");
}

#[test]
fn a_debug_file_alone_names_a_module_that_is_gone() {
    let build = Build::new("g++ -O2 -g").then(SPLIT_BY_ID);
    let (image, expected) = (build.binary.image(), build.look_up(build.symbols()));
    fs::remove_file(&build.binary.path).unwrap();
    let found = (build.search(u64::MAX)).module(image.build_id().unwrap(), &mut Vec::new());
    assert_eq!(
        build.look_up(Symbols::new(&Arc::new(found.unwrap()))),
        expected
    );
}

#[test]
fn through_dwz() {
    for options in ["", "--dwarf-5"] {
        Build::new("g++ -O2 -g")
            .then(&format!(
                "g++ -O3 -g $SOURCE -o sibling; dwz {options} -m shared program sibling"
            ))
            .assert_whole()
            .then("mv shared debug")
            .assert_whole()
            .then("rm debug/shared")
            .assert_only(&[(CPP_STEP, Some(16))], "shared was not found");
    }
}

#[test]
fn split_dwarf_in_objects_in_a_package_and_lost() {
    for (compiler, packer) in [("g++ -gdwarf-4", "dwp"), ("clang++ -gdwarf-5", "llvm-dwp")] {
        let mut build = Build::new("g++").then(&format!(
            "{compiler} -O2 -g -gsplit-dwarf -c $SOURCE; g++ inline.o -o program"
        ));
        build.marker = build.binary.symbol("marker");
        build
            .assert_whole()
            .then("mv inline.dwo debug")
            .assert_whole()
            .then(&format!(
                "{packer} debug/inline.dwo -o program.dwp; rm debug/inline.dwo"
            ))
            .assert_whole()
            .then("rm program.dwp")
            .assert_only(&[(CPP_STEP, Some(5))], "inline.dwo was not found")
            .then(&format!("{compiler} -O0 -g -gsplit-dwarf -c $SOURCE"))
            .assert_only(&[(CPP_STEP, Some(5))], "its unit has another id");
    }
}

#[test]
fn an_object_that_many_units_name_is_read_within_limits() {
    let build = Build::new("g++").then(
        r#"for n in 0 1 2 3 4 5; do
            echo "void unit$n(void) {}" >$n.c; gcc -g -gsplit-dwarf -c $n.c
            [ $n = 0 ] || ln -f 0.dwo $n.dwo
        done
        gcc -shared ?.o -o program"#,
    );
    let mut symbols = build.symbols();
    for number in 0..6 {
        let name = format!("unit{number}");
        let resolved = symbols.resolve(build.binary.symbol(&name)).unwrap();
        assert_eq!(resolved.frames[0].function, name);
    }
    let problems = symbols.problems().join("\n");
    assert!(
        problems.contains("5.dwo: malformed DWARF: too many units name one file"),
        "{problems}"
    );
}

#[test]
fn mini_debug_info_beside_the_exports() {
    let build = Build::new("g++ -O2 -g -rdynamic");
    let main = build.binary.symbol("main");
    let build = build.then(
        "objcopy --only-keep-debug program mini; objcopy -S -w -K '*step*' mini; xz mini
         objcopy --strip-all --add-section .gnu_debugdata=mini.xz program",
    );
    let build = build.assert_only(&[(CPP_STEP, None)], "");
    assert_eq!(
        build.symbols().resolve(main).unwrap().frames[0].function,
        "main"
    );
    build
        .then("truncate -s 99 mini.xz; objcopy --update-section .gnu_debugdata=mini.xz program")
        .assert_only(&[], "malformed MiniDebugInfo");
}

#[test]
fn the_symbol_table_serves_when_time_or_memory_is_short() {
    let build = Build::new("g++ -O2 -g").then(SPLIT_BY_ID);
    let quick = build.look_up(build.symbols().without_lines());
    let cramped = build.look_up(Symbols::with_search(
        &open(&build.binary.path),
        build.search(99),
    ));
    assert_eq!((&*quick.0[0].function, quick.0[0].line), (CPP_STEP, None));
    assert_eq!(quick.0, cramped.0);
    assert!(cramped.1.contains("memory limit"), "{}", cramped.1);
}
