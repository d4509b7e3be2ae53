//! What is too large is not read, and is named.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use object::{Object, ObjectSection};
use tracyd_symbolize::{
    DebugFileSource, End, Image, JitFunctions, JitKey, ProcessAddress, Search, Symbols,
};

use crate::build::Binary;
use crate::damaged::end_at;
use crate::jit::code;
use crate::words::{Fixture, RBX, STACK, frames_library};

/// In a sparse file that is large enough for it.
fn with_section_size(binary: &Binary, name: &str, size: u64) -> Arc<Image> {
    let mut bytes = binary.bytes();
    let parsed = object::File::parse(&*bytes).unwrap();
    let index = parsed.section_by_name(name).unwrap().index().0;
    let headers = u64::from_le_bytes(bytes[40..48].try_into().unwrap()) as usize;
    let at = headers + index * 64 + 32;
    bytes[at..at + 8].copy_from_slice(&size.to_le_bytes());
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&bytes).unwrap();
    file.set_len(2 << 30).unwrap();
    Arc::new(Image::open(file).unwrap())
}

#[test]
fn too_many_program_headers_are_refused() {
    let mut bytes = frames_library().bytes();
    bytes[56..58].copy_from_slice(&2000u16.to_le_bytes());
    bytes.resize(bytes.len() + (1 << 20), 0);
    let error = Image::from_bytes(bytes).unwrap_err().to_string();
    assert!(
        error.contains("program headers are over the limit"),
        "{error}"
    );
}

#[test]
fn an_oversized_symbol_table_is_not_read() {
    let binary = frames_library();
    for (name, size) in [(".symtab", 3u64 << 27), (".strtab", 3 << 29)] {
        let mut symbols = Symbols::new(&with_section_size(&binary, name, size));
        symbols.resolve(binary.symbol("root_return"));
        let problems = symbols.problems().join("; ");
        assert!(problems.contains("over the limit"), "{name}: {problems}");
    }
}

#[test]
fn an_oversized_perf_map_keeps_its_first_names() {
    let (mut functions, name) = (JitFunctions::default(), "x".repeat(1 << 10));
    let mut insert = |index: u64| functions.insert(code(index << 4..(index + 1) << 4), &name, 0..0);
    let errors = Vec::from_iter((1..=62_000).filter_map(|index| insert(index).err()));
    let error = format!("{}", errors[0]);
    assert!(
        errors.len() == 1 && error.contains("JIT names are over the limit"),
        "{error}"
    );
    assert!(
        functions.name(JitKey(1 << 4)).is_some() && functions.name(JitKey(62_000 << 4)).is_none()
    );
    // A line that finds no room still ends the function whose place it takes.
    functions
        .insert(code(1 << 4..2 << 4), "other", 1..1)
        .unwrap();
    assert_eq!(
        functions.name(functions.key(ProcessAddress(1 << 4), 1)),
        None
    );
}

#[test]
fn an_oversized_unwind_table_is_not_read() {
    let binary = frames_library().edit("objcopy -R .eh_frame_hdr");
    let root = binary.symbol("root_return");
    assert_eq!(end_at(&binary.image(), root), End::Complete);
    assert_eq!(
        end_at(&with_section_size(&binary, ".eh_frame", 257 << 20), root),
        End::BadTable
    );
}

#[test]
fn a_stack_ends_marked_past_each_limit_of_the_unwinder() {
    let it = Fixture::of(Binary::build(
        "gcc -shared -nostdlib -Wl,-Bsymbolic,-e,root",
        "oversized.s",
    ));
    let (caller, root) = (it.at("calls_back_return"), it.at("root_return"));
    let end = |leaf: &str, stack: &[u64]| it.unwind(it.at(leaf), &[], stack).1;
    for (name, stack, past) in [
        ("entry", &[root][..], End::BadTable),
        ("expression", &[root], End::BadTable),
        ("code", &[0, caller, root], End::NoRule),
    ] {
        let ends = ["long", "too_long"].map(|size| end(&format!("{size}_{name}"), stack));
        assert_eq!(ends, [End::Complete, past], "{name}");
    }
    let in_rbx = [(RBX, STACK + 16)];
    let (_, in_huge) = it.unwind(it.at("huge_middle"), &in_rbx, &[caller, 0, 0, root]);
    assert_eq!(
        in_huge,
        End::Complete,
        "a prologue serves a function of any length"
    );
    let below = |words| [vec![0; words], vec![root]].concat();
    assert_eq!(
        [511, 512].map(|words| end("spins", &below(words))),
        [End::Complete, End::NoRule]
    );
}

#[test]
fn an_oversized_build_id_is_named() {
    for (bytes, is_used) in [(64, true), (65, false)] {
        let id = "ab".repeat(bytes);
        let binary = Binary::build(
            &format!("gcc -shared -nostdlib -Wl,--build-id=0x{id}"),
            "frames.s",
        );
        let (image, plain) = (binary.image(), binary.symbol("plain"));
        let mut symbols = Symbols::new(&image);
        assert!(symbols.resolve(plain).is_some());
        let is_named = symbols
            .problems()
            .join("")
            .contains("65 bytes of build id are over the limit");
        assert_eq!((image.build_id().is_some(), is_named), (is_used, !is_used));
    }
}

/// Has no files, and half as much memory each time that it is asked.
struct Dwindling(AtomicU64);

impl DebugFileSource for Dwindling {
    fn open(&self, _: &Path) -> Vec<io::Result<File>> {
        Vec::new()
    }

    fn download(&self, _: &[u8]) -> io::Result<Option<File>> {
        Ok(None)
    }

    fn memory_left(&self) -> u64 {
        1 << (40 - self.0.fetch_add(1, Ordering::Relaxed))
    }

    fn expect_delay(&self, _: Duration) {}
}

#[test]
fn dwarf_that_takes_too_much_work_or_memory_leaves_the_symbol_table() {
    let dwindling = Search {
        path: "".into(),
        directories: Vec::new(),
        source: Arc::new(Dwindling(0.into())),
    };
    for (flags, search, problem) in [
        (0, None, "too many entries share its parts"),
        (0, Some(dwindling), "outgrew the memory limit"),
        (1000, None, "too many attributes"),
    ] {
        let command = format!("gcc -shared -nostdlib -Wa,--defsym,FLAGS={flags}");
        let binary = Binary::build(&command, "shared_ranges.s");
        let mut symbols = match search {
            Some(search) => Symbols::with_search(&binary.image(), search),
            None => Symbols::new(&binary.image()),
        };
        let resolved = symbols.resolve(binary.symbol("crowded")).unwrap();
        assert_eq!(resolved.frames[0].function, "crowded");
        assert!(
            matches!(symbols.problems(), [only] if only.contains(problem)),
            "{problem}"
        );
    }
}
