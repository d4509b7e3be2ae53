use std::path::Path;

use tracyd_symbolize::{ModuleOffset, Symbols};

use crate::build::{Binary, open, run, source_path};
use crate::words::frames_library;

pub const CPP_STEP: &str = "game::(anonymous namespace)::step(int)";

fn name_at(symbols: &mut Symbols, offset: ModuleOffset) -> Option<String> {
    Some(symbols.resolve(offset)?.frames.pop()?.function)
}

/// The frames at `marker` have these names, and the lines that the source's comments mark.
fn assert_inlined(binary: &Binary, source: &str, functions: [&str; 3]) {
    let path = source_path(source);
    let text = std::fs::read_to_string(&path).unwrap();
    let (marker, mut symbols) = (binary.symbol("marker"), Symbols::new(&binary.image()));
    let resolved = symbols.resolve(marker).unwrap();
    assert_eq!(resolved.frames.len(), 3, "{resolved:?}");
    let comments = ["// innermost", "// middle", "// outermost"];
    for ((frame, function), comment) in resolved.frames.iter().zip(functions).zip(comments) {
        let line = text
            .lines()
            .position(|line| line.ends_with(comment))
            .unwrap() as u32
            + 1;
        assert_eq!((&*frame.function, frame.line), (function, Some(line)));
        assert_eq!(frame.file.as_deref(), path.to_str());
    }
    assert!(marker.0 - resolved.function_start.0 < resolved.function_size);
    assert_eq!(symbols.problems(), [""; 0]);
}

#[test]
fn cpp_from_gcc_plain_and_compressed() {
    let mut binary = Binary::build("g++ -O2 -g", "inline.cpp");
    for format in ["none", "zlib", "zstd"] {
        binary = binary.edit(&format!("objcopy --compress-debug-sections={format}"));
        assert_inlined(
            &binary,
            "inline.cpp",
            ["game::inner(int)", "game::World::middle(int)", CPP_STEP],
        );
    }
}

#[test]
fn cpp_from_clang() {
    let binary = Binary::build("clang++ -O2 -g -fuse-ld=lld", "inline.cpp");
    let functions = ["game::inner(int)", "game::World::middle(int)", CPP_STEP];
    assert_inlined(&binary, "inline.cpp", functions);
}

#[test]
fn rust_in_both_manglings() {
    for mangling in ["", "-Csymbol-mangling-version=v0"] {
        let binary = Binary::build(&format!("rustc -O -g {mangling}"), "inline.rs");
        assert_inlined(
            &binary,
            "inline.rs",
            ["inline::inner", "inline::middle", "inline::step"],
        );
    }
}

#[test]
fn stripping_takes_lines_and_then_names() {
    let binary = Binary::build("g++ -O2 -g -rdynamic", "inline.cpp").edit("strip --strip-debug");
    let (marker, main) = (binary.symbol("marker"), binary.symbol("main"));
    let frames = Symbols::new(&binary.image())
        .resolve(marker)
        .unwrap()
        .frames;
    let found: Vec<_> = frames.iter().map(|it| (&*it.function, it.line)).collect();
    assert_eq!(found, [(CPP_STEP, None)]);

    let mut symbols = Symbols::new(&binary.edit("strip").image());
    assert_eq!(name_at(&mut symbols, marker), None);
    assert_eq!(name_at(&mut symbols, main).unwrap(), "main");
}

#[test]
fn the_public_alias_names_its_own_bytes_only() {
    let binary = frames_library();
    let (start, mut symbols) = (
        binary.symbol("__private_name"),
        Symbols::new(&binary.image()),
    );
    assert_eq!(name_at(&mut symbols, start).unwrap(), "public_name");
    assert_eq!(name_at(&mut symbols, start.wrapping_add(1)), None);
}

#[test]
fn libc_functions_have_their_usual_names() {
    let path = run("gcc -print-file-name=libc.so.6", &[]);
    let path = Path::new(path.trim());
    let (listing, mut symbols) = (
        run("nm -D --without-symbol-versions", &[path]),
        Symbols::new(&open(path)),
    );
    for name in ["malloc", "free", "read", "nanosleep", "pthread_mutex_lock"] {
        let line = listing
            .lines()
            .find(|line| line.ends_with(&format!(" {name}")))
            .unwrap();
        let address = ModuleOffset(u64::from_str_radix(&line[..16], 16).unwrap());
        assert_eq!(name_at(&mut symbols, address).unwrap(), name);
    }
}

#[test]
fn a_vdso_export_lends_its_name_to_the_function_that_it_jumps_to() {
    let binary = frames_library();
    let export = binary.symbol("__vdso_time");
    let mut symbols = Symbols::new(&binary.edit("strip").image());
    let body = symbols.resolve(export.wrapping_add(18)).unwrap();
    assert_eq!(
        (body.function_start, body.function_size),
        (export.wrapping_add(16), 3)
    );
    assert_eq!(body.frames[0].function, "__vdso_time");
    assert_eq!(name_at(&mut symbols, export.wrapping_add(32)), None);
}

#[test]
fn plt_stubs_have_the_names_that_objdump_gives() {
    for options in [
        "-fuse-ld=bfd",
        "-fuse-ld=bfd -fcf-protection -Wl,-z,ibtplt",
        "-fuse-ld=lld",
    ] {
        let binary = Binary::build(&format!("gcc {options} -pthread"), "tour.c");
        let mut symbols = Symbols::new(&binary.image());
        let listing = run("objdump -d", &[&binary.path]);
        let stubs = listing
            .lines()
            .filter_map(|line| line.strip_suffix("@plt>:")?.split_once(" <"));
        let checked = stubs.inspect(|(address, name)| {
            let address = u64::from_str_radix(address, 16).unwrap();
            let stub = symbols.resolve(ModuleOffset(address + 5)).unwrap();
            assert_eq!(stub.frames[0].function, format!("{name}@plt"));
            assert_eq!(stub.function_start.0, address);
        });
        assert!(checked.count() > 5, "{options}");
    }
}
