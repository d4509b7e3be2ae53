//! Different functions differ in their names or their definitions, and one function does not.

use std::collections::BTreeSet;

use object::{Object, ObjectSymbol, SymbolKind};
use proptest::prelude::{any, prop};
use tracyd_symbolize::{ModuleOffset, demangle};
use tracyd_test_support::for_all;

use crate::build::{Binary, run, source_path};

/// Returns the distinct functions, real and inlined, that have `part` in their name. Each is its
/// name and the name of its definition's file.
fn functions(binary: &Binary, part: &str) -> Vec<(String, String)> {
    let (bytes, mut symbols) = (binary.bytes(), binary.symbols());
    let file = object::File::parse(&*bytes).unwrap();
    let code = file.symbols().filter(|it| it.kind() == SymbolKind::Text);
    let offsets = code.flat_map(|it| it.address()..it.address() + it.size());
    let frames = offsets
        .filter_map(|it| symbols.resolve(ModuleOffset(it)))
        .flat_map(|it| it.frames);
    let found = BTreeSet::from_iter(frames.filter(|it| it.function.contains(part)).map(|frame| {
        let definition = frame.definition.unwrap_or_default();
        (
            frame.function,
            definition.file,
            definition.line,
            definition.number,
        )
    }));
    assert_eq!(symbols.problems(), [""; 0]);
    let file_name = |path: &str| path.rsplit('/').next().unwrap().to_owned();
    Vec::from_iter(found.into_iter().map(|it| (it.0, file_name(&it.1))))
}

fn names(binary: &Binary, part: &str) -> Vec<String> {
    Vec::from_iter(functions(binary, part).into_iter().map(|it| it.0))
}

#[test]
fn gccs_functions_without_linkage_have_their_scopes_and_parameters() {
    for options in [
        "-O0",
        "-O2",
        "-O2 -gdwarf-4",
        "-O2 -gsplit-dwarf",
        "-O2 -flto",
    ] {
        let binary = Binary::build(&format!("g++ -g {options}"), "unlinked.cpp");
        assert_eq!(
            names(&binary, "::"),
            [
                "(anonymous namespace)::Audio::update()",
                "(anonymous namespace)::Audio::update(char const*, (anonymous namespace)::Audio&, \
                 unsigned long) const",
                "(anonymous namespace)::Physics::update()",
                "game::step(int)",
                "game::step(int)::Local::run()",
                "game::step(int)::Local::run()",
                "game::step(int)::{lambda()#1}::operator()() const",
                "game::step(int)::{lambda(long)#2}::operator()(long) const",
                "game::step(int)::{lambda(long)#2}::operator()(long) const::{lambda()#1}::\
                 operator()() const",
            ],
            "{options}"
        );
        assert_eq!(
            names(&binary, "both"),
            ["both(Box<char const*>)"],
            "{options}"
        );
    }
}

#[test]
fn clangs_lambdas_and_local_classes_are_distinct() {
    let binary = Binary::build("clang++ -g -O2", "unlinked.cpp");
    for (part, count) in [("update", 3), ("operator()", 3), ("Local", 2), ("both", 1)] {
        assert_eq!(names(&binary, part).len(), count, "{part}");
    }
}

#[test]
fn bare_line_tables_keep_inlined_functions_of_one_name_apart() {
    for command in ["g++ -O2 -g1", "clang++ -O2 -gline-tables-only"] {
        let binary = Binary::build(command, "unlinked.cpp");
        assert_eq!(names(&binary, "update"), ["update"; 3], "{command}");
        assert_eq!(names(&binary, "operator()"), ["operator()"; 3], "{command}");
    }
}

#[test]
fn scopes_are_found_in_the_file_that_dwz_shares() {
    let [binary, twin] = [(); 2].map(|()| Binary::build("g++ -O2 -g", "unlinked.cpp"));
    let (before, shared) = (names(&binary, "::"), binary.path.with_extension("dwz"));
    run("dwz -m", &[&shared, &binary.path, &twin.path]);
    assert_eq!(names(&binary, "::"), before);
}

#[test]
fn the_aliases_of_the_c_library_are_not_merged_functions() {
    let command = format!(
        "gcc -static -fuse-ld=mold {}",
        source_path("second.c").display()
    );
    let binary = Binary::build(&command, "first.c");
    let mut symbols = binary.symbols();
    for name in ["open", "fopen", "strtoul"] {
        let frames = symbols.resolve(binary.symbol(name)).unwrap().frames;
        assert!(!frames[0].function.contains(" or "), "{frames:?}");
    }
}

#[test]
fn each_openmp_region_is_a_function() {
    for options in ["-g", ""] {
        let binary = Binary::build(&format!("g++ -O2 -fopenmp {options}"), "unlinked.cpp");
        assert_eq!(
            names(&binary, "parallel"),
            ["parallel()", "parallel()._omp_fn.0", "parallel()._omp_fn.1"]
        );
    }
}

#[test]
fn static_functions_of_one_name_are_two_with_all_their_parts() {
    let second = source_path("second.c");
    for (command, name) in [
        ("gcc -O2 -g", "helper"),
        ("gcc -O2 -g -flto", "helper"),
        ("gcc -O2", "helper"),
        ("g++ -O2", "helper(int)"),
        ("clang -O2 -gline-tables-only", "helper"),
        ("clang -O2 -fuse-ld=lld", "helper"),
    ] {
        let binary = Binary::build(&format!("{command} {}", second.display()), "first.c");
        let expected = ["first.c", "second.c"].map(|file| (name.to_owned(), file.to_owned()));
        assert_eq!(functions(&binary, "helper"), expected, "{command}");
    }
}

#[test]
fn rusts_closures_and_generic_instances_are_distinct() {
    for mangling in ["", "-Csymbol-mangling-version=v0"] {
        let build = |it| {
            Binary::build(
                &format!("rustc -Cprefer-dynamic {mangling} {it}"),
                "instances.rs",
            )
        };
        let (described, bare) = (build("-g"), build(""));
        let mut found = names(&described, "instances::");
        found.retain(|it| it.starts_with("instances::"));
        let expected = [
            "main",
            "main::{closure#0}",
            "main::{closure#1}",
            "work::<u64>",
            "work::<u8>",
        ];
        assert_eq!(found, expected.map(|it| format!("instances::{it}")));
        let found = names(&bare, "instances::");
        assert_eq!(
            found
                .iter()
                .filter(|it| it.starts_with("instances::"))
                .count(),
            5
        );
    }
}

#[test]
fn merged_code_has_the_names_of_all_its_functions() {
    for linker in ["lld", "gold", "mold"] {
        let command = format!("clang -O2 -g -ffunction-sections -fuse-ld={linker} -Wl,--icf=all");
        let binary = Binary::build(&command, "identical.c");
        let mut found = names(&binary, " or ");
        // A linker may keep the copy that inlines nothing.
        found.retain(|it| it != "add or another");
        assert_eq!(found, ["alpha or beta", "one or two"], "{linker}");
        assert!(!names(&binary, "add").contains(&"add".into()), "{linker}");
    }
    assert_eq!(
        names(&Binary::build("gcc -O2", "identical.c"), " or "),
        ["one or two"]
    );
}

/// Returns the mangled names of the functions of the C++ library.
fn cpp_library_names() -> Vec<String> {
    let path = run("g++ -print-file-name=libstdc++.a", &[]);
    let listing = run("nm --defined-only", &[path.trim().as_ref()]);
    let names = listing
        .lines()
        .filter_map(|it| it.split_once(" T ").or(it.split_once(" W ")));
    Vec::from_iter(
        names
            .map(|it| it.1.to_owned())
            .filter(|it| it.starts_with("_Z")),
    )
}

#[test]
fn no_name_of_the_cpp_library_stays_mangled() {
    let mut names = cpp_library_names();
    assert!(names.len() > 3000);
    names.retain(|it| demangle(it.as_bytes()).starts_with("_Z"));
    assert_eq!(names, [""; 0]);
}

#[test]
fn a_damaged_mangled_name_still_gives_a_name() {
    let names = cpp_library_names();
    let edits = prop::collection::vec((any::<usize>(), "[A-Za-z0-9_.]{0,2}"), 1..4);
    for_all(2000, (0..names.len(), edits), |(index, edits)| {
        let mut name = names[index].clone();
        for (at, text) in edits {
            let at = 2 + at % (name.len() - 2);
            name.replace_range(at..=at, &text);
            name.push('v');
        }
        assert!(!demangle(name.as_bytes()).is_empty());
    });
}
