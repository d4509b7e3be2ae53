use std::fmt::{self, Write};

/// A mangled name can expand exponentially. Longer names are cut, and end in an ellipsis.
pub(super) const LONGEST_NAME: usize = 4096;

pub(super) fn is_mangled(name: &[u8]) -> bool {
    name.starts_with(b"_Z") || name.starts_with(b"_R")
}

/// The name as its source spells it, with no hash, symbol version or mark of a compiler's clone.
pub(super) fn demangle(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    let name = name.split_once('@').map_or(&*name, |(name, _version)| name);
    let mut output = Bounded::default();
    let written = if let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(output, "{rust:#}")
    } else if name.starts_with("_Z") {
        let name = name.split_once('.').map_or(name, |(name, _clone)| name);
        let options = cpp_demangle::DemangleOptions::new().no_return_type();
        (cpp_demangle::Symbol::new(name).map_err(|_| fmt::Error))
            .and_then(|symbol| symbol.structured_demangle(&mut output, &options))
    } else {
        Err(fmt::Error)
    };
    if written.is_err() && !output.cut {
        output.text.clear();
        output.push(name);
    }
    output.text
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
        let room = piece.floor_char_boundary(LONGEST_NAME - self.text.len());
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
        assert!(plain.ends_with('…') && plain.len() <= LONGEST_NAME + '…'.len_utf8());
    }
}
