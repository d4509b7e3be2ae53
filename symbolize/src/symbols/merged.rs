//! Names the code that a compiler or a linker kept once for several identical functions.

use super::demangle::{is_mangled, shortened};
use super::resolved::SourceFrame;
use crate::elf::Image;
use crate::limit::Limit;
use crate::symbol_table::Alias;

/// Thousands of small functions may be one. Only this many of their names are looked at.
pub(super) const MAX_ALIASES: usize = 64;
/// A name lists this many functions, and then says that there are others.
const MAX_LISTED: usize = 3;
/// The section holds a line from each tool. The linker of a file with more is not known.
const MAX_COMMENT: Limit = Limit::new("comments", 1 << 20);

/// The kind of linker that made a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Linker {
    /// GNU ld merges no functions.
    Plain,
    /// lld and mold can merge functions, and keep the symbols of all.
    Merging,
    /// gold can too, and drops the symbols of the static functions that it removes.
    Gold,
}

impl Linker {
    pub fn of(image: &Image) -> Self {
        let comment = image.section(".comment");
        let comment = comment.and_then(|it| image.read_section(it, MAX_COMMENT).ok());
        let is_merging = |line: &[u8]| line.starts_with(b"Linker: ") || line.starts_with(b"mold ");
        match comment
            .unwrap_or_default()
            .split(|&it| it == 0)
            .any(is_merging)
        {
            true => Self::Merging,
            false if image.section(".note.gnu.gold-version").is_some() => Self::Gold,
            false => Self::Plain,
        }
    }

    /// Returns those of the symbols at one address that stand for a function of their own.
    pub fn functions<'a>(self, aliases: &[(&Alias, &'a [u8])]) -> impl Iterator<Item = &'a [u8]> {
        // C libraries give one function many names, as with `malloc` and `__libc_malloc`.
        let has_further_names = (aliases.iter().filter(|it| !is_mangled(it.1)))
            .any(|(alias, name)| alias.is_weak || name.starts_with(b"_") || name.contains(&b'@'));
        // GCC itself merges static functions.
        let may_be_merged =
            move |alias: &Alias| !has_further_names && (alias.is_local || self != Self::Plain);
        let functions = aliases
            .iter()
            .filter(move |it| is_mangled(it.1) || may_be_merged(it.0));
        functions.map(|it| it.1)
    }
}

/// Renames the frames of an address if `functions`, which all claim it, are several.
pub(super) fn rename(frames: &mut [SourceFrame], mut functions: Vec<String>) {
    functions.sort_unstable();
    functions.dedup();
    let Some((real, inlined)) = frames.split_last_mut().filter(|_| functions.len() > 1) else {
        return;
    };
    if functions.len() > MAX_LISTED {
        functions.splice(MAX_LISTED.., ["others".to_owned()]);
    }
    (real.function, real.definition) = (shortened(&functions.join(" or ")), None);
    // DWARF describes only the copy that was kept.
    for frame in inlined {
        frame.function += " or another";
    }
}
