//! Searches all of an image's names for the functions that patterns match.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::ControlFlow;

use object::elf;

use super::frame::is_goroutine_code;
use super::names;
use super::pattern::Pattern;
use crate::address::ModuleOffset;
use crate::elf::{FunctionName, Image};
use crate::runtimes::RUNTIMES;
use crate::symbols::{Symbols, TableKind, cold_part_owner, demangle};

/// A function that at least one pattern matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundFunction {
    /// The demangled name that matched.
    pub name: String,
    pub start: ModuleOffset,
    /// The indexes of the patterns that match any of its names, in rising order.
    pub patterns: Vec<usize>,
    /// The mangled name that matched.
    pub(super) symbol: Vec<u8>,
    /// The size is zero where assembly does not state it.
    pub(super) size: u64,
    /// Whether the symbol is an IFUNC.
    pub(super) is_resolver: bool,
}

impl FoundFunction {
    /// Returns the name without C++ parameters, the qualifiers after them, or a clone's suffix.
    pub fn qualified_name(&self) -> &str {
        names::qualified(&self.name)
    }

    /// Merges another name for the same code, and keeps the one that a programmer would call.
    fn add_alias(&mut self, mut alias: Self) {
        let rank = |it: &Self| {
            let underscores = it.name.bytes().take_while(|&byte| byte == b'_').count();
            // The exact size is the smallest, since a runtime's table counts the padding too.
            (
                it.size == 0,
                it.size,
                !it.is_resolver,
                underscores,
                it.name.len(),
            )
        };
        if rank(&alias) < rank(self) {
            std::mem::swap(self, &mut alias);
        }
        self.patterns.extend(alias.patterns);
        self.patterns.sort_unstable();
        self.patterns.dedup();
    }
}

impl Symbols {
    /// Returns the functions that match, one for each address and in the order of addresses. The
    /// search ends once it has more than `limit`. It reads no DWARF.
    pub fn find_functions(&mut self, patterns: &[Pattern], limit: usize) -> Vec<FoundFunction> {
        let mut found = BTreeMap::<_, FoundFunction>::new();
        let _ = self.each_function(|symbol| {
            if let Some(function) = match_symbol(self.image(), symbol, patterns) {
                match found.entry(function.start) {
                    Entry::Occupied(known) => known.into_mut().add_alias(function),
                    Entry::Vacant(room) => drop(room.insert(function)),
                }
            }
            match found.len() > limit {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        found.into_values().collect()
    }

    /// Returns the functions that match and that DWARF shows inlined, even those with no code of
    /// their own. Each has the index of its pattern, its qualified name and its number of places.
    /// In a file whose DWARF takes seconds to walk, the later places are missed.
    pub fn inlined_functions(&mut self, patterns: &[Pattern]) -> Vec<(usize, String, usize)> {
        let mut places = BTreeMap::<_, usize>::new();
        for (symbol, count) in self.inlined_calls(&|it| match_name(it, patterns).is_some()) {
            let (name, indexes) = match_name(&symbol, patterns).unwrap_or_default();
            for index in indexes {
                *places
                    .entry((index, names::qualified(&name).to_owned()))
                    .or_default() += count;
            }
        }
        (places
            .into_iter()
            .map(|((index, name), count)| (index, name, count)))
        .collect()
    }

    /// Visits each name of each function, in all symbol tables and then in the runtimes' tables.
    pub(super) fn each_function(
        &self,
        mut visit: impl FnMut(FunctionName) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let image = self.image();
        // In Go, `main.cold` is a function, and a symbol without a size marks a section.
        let is_function = |it: &FunctionName| match cold_part_owner(it.name) {
            Some(_) => is_goroutine_code(image, it.start),
            None => it.size > 0 || !is_goroutine_code(image, it.start),
        };
        for kind in TableKind::ALL {
            let table = self.raw_table(kind);
            (table.functions(image).filter(is_function)).try_for_each(&mut visit)?;
        }
        let mut listed = RUNTIMES.iter().flat_map(|it| it.functions(image));
        listed.try_for_each(|(range, name)| {
            visit(FunctionName {
                name,
                start: range.start.0,
                size: range.end.bytes_after(range.start).unwrap_or(0),
                kind: elf::STT_FUNC,
                file: None,
            })
        })
    }
}

fn match_symbol(
    image: &Image,
    symbol: FunctionName,
    patterns: &[Pattern],
) -> Option<FoundFunction> {
    let (name, mut indexes) = match_name(symbol.name, patterns)?;
    let start = ModuleOffset(symbol.start);
    // A wrapper would count each call a second time, so it has to be asked for by its own name.
    if RUNTIMES.iter().any(|it| it.is_wrapper(image, start)) {
        indexes.retain(|&index| patterns[index].is(&name) && names::qualified(&name) != name);
    }
    (!indexes.is_empty()).then(|| FoundFunction {
        name,
        start,
        patterns: indexes,
        symbol: symbol.name.to_vec(),
        size: symbol.size,
        is_resolver: symbol.kind == elf::STT_GNU_IFUNC,
    })
}

/// Returns the demangled name and the indexes of the patterns that match it, if any does.
fn match_name(mangled: &[u8], patterns: &[Pattern]) -> Option<(String, Vec<usize>)> {
    let mut indexes: Vec<_> =
        ((0..patterns.len()).filter(|&index| patterns[index].may_match(mangled))).collect();
    let name = (!indexes.is_empty()).then(|| demangle(mangled))?;
    indexes.retain(|&index| patterns[index].matches(&name));
    (!indexes.is_empty()).then_some((name, indexes))
}
