//! Tells functions of one name apart by their symbols, for code without DWARF.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::demangle::is_mangled;
use super::resolved::Definition;
use super::suffix::{renaming, source_function};
use crate::elf::{FunctionName, Image, RawSymbols};

/// A legacy name of Rust ends in `17h`, 16 digits and `E`.
const RUST_HASH_BYTES: usize = 20;

/// The definitions of the static functions that share their name with another, by their starts.
pub(super) struct Namesakes(HashMap<u64, Definition>);

/// The symbols that have one name, if their suffixes are left out.
#[derive(Default)]
struct SameName<'a> {
    locals: Vec<FunctionName<'a>>,
    has_global: bool,
}

impl Namesakes {
    pub fn find(image: &Image, table: &RawSymbols) -> Self {
        let mut definitions = HashMap::default();
        let mut names = HashMap::<_, SameName>::default();
        for local in table
            .functions(image)
            .filter(|it| it.file.is_some() && may_be_static(it.name))
        {
            names
                .entry(source_function(local.name))
                .or_default()
                .locals
                .push(local);
        }
        for global in table.functions(image).filter(|it| it.file.is_none()) {
            names
                .entry(global.name)
                .and_modify(|it| it.has_global = true);
        }
        let files = Vec::from_iter(table.source_files());
        for (name, symbols) in names {
            symbols.define(name, &files, &mut definitions);
        }
        Self(definitions)
    }

    /// Returns the definition of the function that has the mangled `name` and begins at `start`.
    pub fn definition(&self, start: u64, name: &[u8]) -> Option<Definition> {
        // Demangling drops the hash of Rust's legacy names, and the number of a local class.
        let name = source_function(name);
        let is_rust = name
            .last_chunk::<RUST_HASH_BYTES>()
            .is_some_and(|it| it.starts_with(b"17h") && it.ends_with(b"E"));
        self.0.get(&start).cloned().or_else(|| {
            (is_rust || name.starts_with(b"_ZZ")).then(|| Definition {
                number: crc32fast::hash(name),
                ..Definition::default()
            })
        })
    }
}

impl SameName<'_> {
    fn define(self, name: &[u8], files: &[&[u8]], definitions: &mut HashMap<u64, Definition>) {
        // A function has its parts and its copies in its own file.
        let mut functions = BTreeMap::<_, Vec<_>>::new();
        for local in self.locals {
            functions
                .entry((local.file, renaming(local.name)))
                .or_default()
                .push(local);
        }
        if self.has_global {
            functions.retain(|_, symbols| symbols.iter().any(|it| it.name == name));
        }
        if functions.len() + usize::from(self.has_global) < 2 {
            return;
        }
        // Symbols name a file without its directory.
        let mut counts = HashMap::<_, u32>::default();
        for ((file, _), symbols) in functions {
            let file = file.and_then(|it| files.get((it as usize).checked_sub(1)?));
            let count = counts.entry(file).or_default();
            let definition = Definition {
                file: String::from_utf8_lossy(file.copied().unwrap_or_default()).into_owned(),
                line: 0,
                number: std::mem::replace(count, *count + 1),
            };
            definitions.extend(symbols.iter().map(|it| (it.start, definition.clone())));
        }
    }
}

/// The copies of any other C++ function are the same function in every file.
fn may_be_static(name: &[u8]) -> bool {
    // `L` marks internal linkage, and stands before the length of the function's own name.
    let has_mark = name.windows(2).any(|it| matches!(it, [b'L', b'1'..=b'9']));
    !is_mangled(name) || has_mark || memchr::memmem::find(name, b"_GLOBAL__N").is_some()
}
