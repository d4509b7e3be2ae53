//! Turns mangled C++ and Rust names into readable ones.

use std::cell::RefCell;
use std::fmt::{self, Write};

use foldhash::HashMap;

/// A mangled name can expand exponentially. Longer names are cut, and end in an ellipsis.
pub(super) const MAX_NAME: usize = 4096;
const MAX_CACHED_BYTES: usize = 256 << 10;

/// Demangles names and caches the latest, since neighbouring addresses mostly have the same ones.
#[derive(Default)]
pub(super) struct Demangler(RefCell<NameCache>);

#[derive(Default)]
struct NameCache {
    names: HashMap<Box<[u8]>, String>,
    bytes: usize,
}

impl Demangler {
    pub fn demangle(&self, name: &[u8]) -> String {
        let mut known = self.0.borrow_mut();
        if let Some(plain) = known.names.get(name) {
            return plain.clone();
        }
        if known.bytes > MAX_CACHED_BYTES {
            *known = NameCache::default();
        }
        let plain = demangle(name);
        known.bytes += name.len() + plain.len();
        known.names.insert(name.into(), plain.clone());
        plain
    }
}

pub(crate) fn is_mangled(name: &[u8]) -> bool {
    name.starts_with(b"_Z") || name.starts_with(b"_R")
}

/// Returns the name as its source spells it, with no hash, symbol version or suffix of a compiler's
/// clone.
pub fn demangle(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    let name = name.split_once('@').map_or(&*name, |(name, _version)| name);
    let mut output = Bounded::default();
    let written = if let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(output, "{rust:#}")
    } else if name.starts_with("_Z") {
        let name = name.split_once('.').map_or(name, |(name, _clone)| name);
        write_cpp(name, &mut output)
    } else {
        Err(fmt::Error)
    };
    if written.is_err() && !output.cut {
        output.text.clear();
        output.push(name);
    }
    output.text
}

fn write_cpp(name: &str, output: &mut Bounded) -> fmt::Result {
    let (symbol, unparsed) = cpp_demangle::Symbol::with_tail(name).map_err(|_| fmt::Error)?;
    let mut options = cpp_demangle::DemangleOptions::new().no_return_type();
    // The library cannot read some of GCC's `enable_if` signatures. The name before them is whole.
    if !unparsed.is_empty() {
        options = options.no_params();
    }
    symbol.structured_demangle(output, &options)
}

#[derive(Default)]
struct Bounded {
    text: String,
    cut: bool,
}

impl Bounded {
    fn push(&mut self, piece: &str) {
        if self.cut {
            return;
        }
        let room = piece.floor_char_boundary(MAX_NAME - self.text.len());
        self.text.push_str(&piece[..room]);
        self.cut = room < piece.len();
        if self.cut {
            self.text.push('…');
        }
    }
}

impl Write for Bounded {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        self.push(piece);
        if self.cut { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_the_source() {
        for (mangled, plain) in [
            ("main", "main"),
            ("f", "f"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("_ZN4game5World4stepEd", "game::World::step(double)"),
            (
                "_ZN4game5World4stepEd.constprop.0",
                "game::World::step(double)",
            ),
            ("_ZN4game4step17h0123456789abcdefE", "game::step"),
            ("_ZN4game4step17h0123456789abcdefE.llvm.123", "game::step"),
            ("_RNvCs1234_4game4step", "game::step"),
            (
                "_ZNSt6chrono13duration_castINS_8durationIlSt5ratioILl1ELl1EEEElS2_ILl1ELl1000EEEEN\
                 St9enable_ifIXsrNS_13__is_durationIT_EE5valueES8_E4typeERKNS1_IT0_T1_EE",
                "std::chrono::duration_cast<std::chrono::duration<long, std::ratio<(long)1, (long)1> \
                 >, long, std::ratio<(long)1, (long)1000> >",
            ),
            ("_Znonsense", "_Znonsense"),
        ] {
            assert_eq!(demangle(mangled.as_bytes()), plain);
        }
    }

    #[test]
    fn a_name_that_doubles_with_each_parameter_is_cut() {
        let mut name = String::from("_Z1f1AIiiE");
        for index in "0123456789ABCDEFGHIJKLMNOPQRS".chars() {
            write!(name, "S_IS{index}_S{index}_E").unwrap();
        }
        let plain = demangle(name.as_bytes());
        assert!(plain.starts_with("f(A<int, int>, A<A<int, int>"), "{plain}");
        assert!(plain.ends_with('…') && plain.len() <= MAX_NAME + '…'.len_utf8());
    }
}
