//! Reads what a function's declaration in DWARF tells beyond the name that addr2line finds.

use foldhash::HashMap;
use gimli::{AttributeValue, UnitOffset, UnitRef};

use super::cpp_names::{self, name_of};
use super::demangle::{demangle, is_mangled, shortened};
use super::entries::{Entries, Entry, Place};
use super::merged::MAX_ALIASES;
use super::reader::Reader;
use super::resolved::Definition;
use super::scopes::UnitScopes;

/// Past this size, the declarations that were read are dropped.
const MAX_CACHED_BYTES: usize = 4 << 20;
/// A mangled name that holds one of these may stand for several functions, although it is external.
const LOCAL_MARKS: [&str; 3] = ["_ZZ", "_GLOBAL__N", "$_"];

/// Returns the mangled name of the one function that starts at an address.
pub(super) type SymbolAt<'a> = &'a dyn Fn(u64) -> Option<&'a [u8]>;

/// What tells a function from others of its name.
#[derive(Clone, Default)]
pub(super) struct Declaration {
    /// A more exact name than its plain name or its linkage name.
    pub name: Option<String>,
    /// Its file is empty if the declaration does not say. Its number holds only within the unit.
    pub definition: Option<Definition>,
}

/// The declarations of one file's functions.
#[derive(Default)]
pub(super) struct Declarations {
    entries: Entries,
    scopes: UnitScopes,
    known: HashMap<Place, Declaration>,
    known_bytes: usize,
}

impl Declarations {
    /// Returns the declaration of the real or inlined function at `offset`.
    pub fn of(
        &mut self,
        unit: UnitRef<Reader>,
        offset: UnitOffset,
        symbol_at: SymbolAt,
    ) -> Option<Declaration> {
        let instance = self.entries.open(unit, offset)?;
        let place = instance.origin().unwrap_or_else(|| instance.place());
        if let Some(known) = self.known.get(&place) {
            return Some(known.clone());
        }
        let chain = self.entries.chain(instance);
        let declaration = Declaration {
            name: self.name(&chain, symbol_at),
            definition: self.definition(&chain),
        };
        if self.known_bytes > MAX_CACHED_BYTES {
            (self.known, self.known_bytes) = Default::default();
        }
        self.known_bytes += size_of::<(Place, Declaration)>()
            + declaration.name.as_ref().map_or(0, String::len)
            + (declaration.definition.as_ref()).map_or(0, |it| it.file.len());
        self.known.insert(place, declaration.clone());
        Some(declaration)
    }

    /// Returns the names of all the functions of a unit that claim the code at `start`.
    pub fn names_at(&mut self, unit: UnitRef<Reader>, start: u64) -> Option<Vec<String>> {
        let root = self.entries.open(unit, unit.header.root_offset())?;
        let functions = self.scopes.around(&root).functions.iter();
        let functions = Vec::from_iter(functions.filter(|it| it.0 == start).map(|it| it.1));
        let names = functions.into_iter().filter_map(|offset| {
            let chain = self.entries.chain(root.at(offset)?);
            self.name(&chain, &|_| None).or_else(|| {
                let linkage_name = chain.iter().find_map(Entry::linkage_name);
                Some(demangle(
                    linkage_name
                        .or_else(|| chain.iter().find_map(Entry::name))?
                        .bytes(),
                ))
            })
        });
        Some(names.take(MAX_ALIASES).collect())
    }

    fn name(&mut self, chain: &[Entry], symbol_at: SymbolAt) -> Option<String> {
        let (instance, declaration) = (chain.first()?, chain.last()?);
        let name = chain.iter().find_map(name_of)?;
        let language = chain.iter().rev().find_map(language)?;
        if let Some(linkage_name) = chain.iter().find_map(Entry::linkage_name) {
            let is_legacy =
                language == gimli::DW_LANG_Rust && linkage_name.bytes().starts_with(b"_Z");
            return is_legacy.then(|| rust_instance(&demangle(linkage_name.bytes()), &name));
        }
        // A compiler gives the last two kinds of name to the functions that it outlines.
        if !is_cpp(language)
            || is_external(chain)
            || is_mangled(name.as_bytes())
            || name.starts_with('.')
        {
            return None;
        }
        // The inlined and the real instances of a function must have the very same name.
        let instances = &self.scopes.around(instance).instances;
        let start = instance.origin().and_then(|it| instances.get(&it));
        if let Some(symbol) = start.and_then(|&it| symbol_at(it)) {
            return is_mangled(symbol).then(|| demangle(symbol));
        }
        self.scopes.around(declaration).has_types.then_some(())?;
        Some(cpp_names::spell(
            instance.clone(),
            &mut self.entries,
            &mut self.scopes,
        ))
    }

    fn definition(&mut self, chain: &[Entry]) -> Option<Definition> {
        let linkage_name = chain
            .iter()
            .find_map(Entry::linkage_name)
            .unwrap_or_default();
        let holds =
            |mark: &&str| memchr::memmem::find(linkage_name.bytes(), mark.as_bytes()).is_some();
        let (declaration, language) = (chain.last()?, chain.iter().rev().find_map(language));
        // Rust's names leave out the version of a crate, and the blocks of a function.
        let is_rust = language == Some(gimli::DW_LANG_Rust);
        if is_external(chain) && !is_rust && !LOCAL_MARKS.iter().any(holds) {
            return None;
        }
        let has_line = chain.iter().any(|it| it.has(gimli::DW_AT_decl_line));
        // GCC gives a lambda's line only to its class.
        let class = (!has_line)
            .then(|| self.scopes.parent(declaration))
            .flatten();
        let entries = || chain.iter().chain(&class);
        let file = entries()
            .find(|it| it.has(gimli::DW_AT_decl_file))
            .and_then(Entry::file);
        let line = entries().find_map(|it| it.number(gimli::DW_AT_decl_line));
        Some(Definition {
            file: shortened(&file.unwrap_or_default()),
            line: line.unwrap_or(0) as u32,
            number: match line.is_none() && language.is_some_and(is_cpp) {
                true => declaration.die.offset().0 as u32,
                false => 0,
            },
        })
    }
}

fn is_external(chain: &[Entry]) -> bool {
    chain.iter().any(|it| it.has(gimli::DW_AT_external))
}

fn language(entry: &Entry) -> Option<gimli::DwLang> {
    let root = entry.at(entry.unit.header.root_offset())?;
    match root.die.attr_value(gimli::DW_AT_language)? {
        AttributeValue::Language(language) => Some(language),
        _ => None,
    }
}

fn is_cpp(language: gimli::DwLang) -> bool {
    (language.static_string()).is_some_and(|it| it.starts_with("DW_LANG_C_plus_plus"))
}

/// Rust's legacy mangling leaves out a closure's number and an instance's generic arguments. The
/// plain `name` has both, as in `{closure#1}<u8>`.
fn rust_instance(path: &str, name: &str) -> String {
    let (name, arguments) = name.split_at(name.find('<').unwrap_or(name.len()));
    let mut instance = match path.strip_suffix("{{closure}}") {
        Some(scope) if name.starts_with('{') => format!("{scope}{name}"),
        _ => path.to_owned(),
    };
    if !arguments.is_empty() && !path.ends_with('>') {
        instance += "::";
        instance += arguments;
    }
    shortened(&instance)
}
