//! Tells an interpreter's code from that of the program into which it is linked, by their symbols.

use std::ops::Range;

use super::language::Language;
use crate::elf::Image;
use crate::symbol_table::own_raw_symbols;

/// The compiler puts the unlikely part of a function elsewhere, under a name that has this.
const COLD: &[u8] = b".cold";

/// Returns the sorted ranges of the language's own code.
///
/// A linker keeps a library's objects together. So a local function whose name tells nothing is the
/// interpreter's if it lies between two of the interpreter's, with no other global function there.
pub(super) fn own_code(image: &Image, language: &dyn Language) -> Vec<Range<u64>> {
    let symbols = own_raw_symbols(image);
    let markers = symbols.functions(image).filter_map(|function| {
        let is_own = language.is_own_function(plain_name(function.name))?;
        let is_apart = memchr::memmem::find(function.name, COLD).is_some();
        let code = function.start..function.start.saturating_add(function.size);
        (is_own || function.file.is_none()).then_some((code, is_own, is_apart))
    });
    let mut markers = Vec::from_iter(markers);
    markers.sort_unstable_by_key(|(code, is_own, _)| (code.start, *is_own));
    let (mut ranges, mut is_open) = (Vec::<Range<u64>>::new(), false);
    for (code, is_own, is_apart) in markers {
        match ranges.last_mut() {
            Some(last) if is_own && is_open && !is_apart => last.end = last.end.max(code.end),
            _ => ranges.extend(is_own.then_some(code)),
        }
        is_open = is_own && !is_apart;
    }
    ranges
}

/// Returns the code of the function with this name, and that of its parts and clones.
pub(crate) fn functions_named(image: &Image, name: &[u8]) -> Vec<Range<u64>> {
    let symbols = own_raw_symbols(image);
    let named = (symbols.functions(image)).filter(|it| plain_name(it.name) == name);
    named
        .map(|it| it.start..it.start.saturating_add(it.size))
        .collect()
}

/// Returns a function's name without a compiler's suffix. An interpreter may have been compiled as
/// C++, so a name at the global scope is demangled too.
fn plain_name(symbol: &[u8]) -> &[u8] {
    let demangled = symbol.strip_prefix(b"_Z").and_then(|rest| {
        let rest = rest.strip_prefix(b"L").unwrap_or(rest);
        let (length, name) = rest.split_at(rest.iter().position(|it| !it.is_ascii_digit())?);
        name.get(..str::from_utf8(length).ok()?.parse().ok()?)
    });
    demangled.unwrap_or(&symbol[..memchr::memchr(b'.', symbol).unwrap_or(symbol.len())])
}
