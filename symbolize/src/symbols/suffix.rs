//! The suffixes that compilers add to the name of a function when they copy, split or rename it.

/// These mark a copy or a piece that the original may jump to. A number follows each.
const CLONES: [&[u8]; 5] = [
    b".part",
    b".isra",
    b".constprop",
    b".specialized",
    b".clone",
];
/// These only keep a local name apart from others. A number follows each.
const RENAMES: [&[u8]; 3] = [b".llvm", b".lto_priv", b".__uniq"];
/// These mark code that was moved out of a function. BOLT writes the second. A number may follow.
const COLD_PARTS: [&[u8]; 2] = [b".cold", b".warm"];
/// These stand alone: GCC's second name for an exported function, and Go's older convention.
const ALIASES: [&[u8]; 2] = [b".localalias", b".abi0"];
/// These begin the suffix of a parallel region, which other threads run as a function of its own.
const REGIONS: [&str; 3] = ["._omp_", ".omp_outlined", "._loopfn"];

/// Returns `f` for `f.constprop.0.isra.0` and the like.
pub(crate) fn without_suffixes(mut name: &[u8]) -> &[u8] {
    while let Some(shorter) =
        (strip_numbered(name, &CLONES).or_else(|| strip_rename(name))).filter(|it| !it.is_empty())
    {
        name = shorter;
    }
    name
}

/// Whether `name` is that of a copy or a piece of another function.
pub(crate) fn is_clone(mut name: &[u8]) -> bool {
    while let Some(shorter) = strip_rename(name) {
        name = shorter;
    }
    strip_numbered(name, &CLONES).is_some()
}

/// Returns how often the compiler has split a function to make this one, as in `f.part.0`.
pub(super) fn split_count(name: &[u8]) -> usize {
    let suffixes = &name[without_suffixes(name).len()..];
    (suffixes.split(|&byte| byte == b'.'))
        .filter(|it| it == b"part")
        .count()
}

/// Returns `f` for `f.cold` or `f.cold.1`, which hold the unlikely paths of `f`.
pub(crate) fn cold_part_owner(name: &[u8]) -> Option<&[u8]> {
    strip_any(name, &COLD_PARTS).or_else(|| strip_numbered(name, &COLD_PARTS))
}

/// Returns `f` for each copy and each part of `f`.
pub(super) fn source_function(name: &[u8]) -> &[u8] {
    let owner = cold_part_owner(without_suffixes(name)).filter(|it| !it.is_empty());
    without_suffixes(owner.unwrap_or(name))
}

/// Returns `._omp_fn.0` for `f._omp_fn.0.cold` and the like.
pub(super) fn outlined_region(name: &str) -> Option<&str> {
    let start = REGIONS.iter().filter_map(|it| name.find(it)).min()?;
    name.get(start..source_function(name.as_bytes()).len())
}

/// Returns `.lto_priv.1` for `f.lto_priv.1.cold` and the like, and nothing for most names.
pub(super) fn renaming(name: &[u8]) -> &[u8] {
    let found = RENAMES
        .iter()
        .find_map(|it| Some((memchr::memmem::find(name, it)?, it.len())));
    found.map_or(&[], |(start, length)| {
        let number = name
            .iter()
            .skip(start + length + 1)
            .take_while(|it| it.is_ascii_digit());
        name.get(start..=start + length + number.count())
            .unwrap_or_default()
    })
}

fn strip_rename(name: &[u8]) -> Option<&[u8]> {
    strip_numbered(name, &RENAMES).or_else(|| strip_any(name, &ALIASES))
}

fn strip_numbered<'a>(name: &'a [u8], suffixes: &[&[u8]]) -> Option<&'a [u8]> {
    let digits = name
        .iter()
        .rev()
        .take_while(|it| it.is_ascii_digit())
        .count();
    let rest = name[..name.len() - digits].strip_suffix(b".")?;
    strip_any(rest, suffixes).filter(|_| digits > 0)
}

fn strip_any<'a>(name: &'a [u8], suffixes: &[&[u8]]) -> Option<&'a [u8]> {
    suffixes.iter().find_map(|it| name.strip_suffix(*it))
}
