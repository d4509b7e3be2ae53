//! What is too large is not read, and is named.

use std::io::Write;
use std::sync::Arc;

use object::{Object, ObjectSection};
use tracyd_symbolize::{Image, PerfMap, Symbols};

use crate::words::frames_library;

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
        let mut bytes = binary.bytes();
        let index = object::File::parse(&*bytes)
            .unwrap()
            .section_by_name(name)
            .unwrap()
            .index()
            .0;
        let headers = u64::from_le_bytes(bytes[40..48].try_into().unwrap()) as usize;
        let at = headers + index * 64 + 32;
        bytes[at..at + 8].copy_from_slice(&size.to_le_bytes());
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        file.set_len(2 << 30).unwrap();
        let mut symbols = Symbols::new(&Arc::new(Image::open(file).unwrap()));
        symbols.resolve(binary.symbol("root_return"));
        let problems = symbols.problems().join("; ");
        assert!(problems.contains("over the limit"), "{name}: {problems}");
    }
}

#[test]
fn an_oversized_perf_map_keeps_its_first_names() {
    let mut file = tempfile::tempfile().unwrap();
    let name = "x".repeat(1 << 10);
    for index in 1..=62_000u64 {
        file.write_all(format!("{:x} 10 {name}\n", index << 4).as_bytes())
            .unwrap();
    }
    let mut map = PerfMap::new(file);
    let error = map.refresh().unwrap_err().to_string();
    assert!(error.contains("JIT names are over the limit"), "{error}");
    assert!(map.resolve(1 << 4).is_some() && map.resolve(62_000 << 4).is_none());
}
