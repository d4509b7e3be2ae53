//! Turns mangled C++ and Rust names into readable ones.

use std::cell::RefCell;
use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};
use foldhash::HashMap;

use super::simplify::{Detail, simplify, unescape};
use super::suffix::outlined_region;

/// A mangled name can expand exponentially. Longer names are cut, and end in an ellipsis.
pub(super) const MAX_NAME: usize = 4096;
const MAX_CACHED_BYTES: usize = 256 << 10;
/// A level of templates takes the library about six levels of recursion. Deeper arguments become an
/// ellipsis.
const MAX_RECURSION: u32 = 192;
/// A name that the library cannot read is tried with ever less detail.
const LESS_DETAIL: [Detail; 3] = [Detail::whole(128), Detail::name(MAX_NAME), Detail::name(1)];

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
/// clone. The suffix of an OpenMP region stays.
pub fn demangle(name: &[u8]) -> String {
    let name = String::from_utf8_lossy(name);
    let name = name.split_once('@').map_or(&*name, |(name, _version)| name);
    let plain = match rustc_demangle::try_demangle(name) {
        Ok(rust) => Bounded::of(|output| write!(output, "{rust:#}")),
        Err(_) if name.starts_with("_Z") => demangle_cpp(coroutine_of(name).unwrap_or(name))
            .map(|it| it + outlined_region(name).unwrap_or_default()),
        Err(_) => None,
    };
    shortened(plain.as_deref().unwrap_or(name))
}

/// Cuts a name that is longer than [`MAX_NAME`].
pub(super) fn shortened(name: &str) -> String {
    let mut output = Bounded::default();
    output.push(name);
    output.text
}

fn demangle_cpp(name: &str) -> Option<String> {
    let simplified = |detail: Detail| {
        print_cpp(&simplify(name, detail)?, detail.has_parameters).map(|it| unescape(&it))
    };
    let as_it_is = || print_cpp(name.split('.').next()?.as_bytes(), true);
    (simplified(Detail::whole(MAX_NAME)).or_else(as_it_is))
        .or_else(|| LESS_DETAIL.into_iter().find_map(simplified))
}

fn print_cpp(name: &[u8], has_parameters: bool) -> Option<String> {
    let parsing = ParseOptions::default().recursion_limit(MAX_RECURSION);
    let symbol = Symbol::new_with_options(name, &parsing).ok()?;
    let options = (DemangleOptions::new().no_return_type()).recursion_limit(MAX_RECURSION);
    let options = match has_parameters {
        true => options,
        false => options.no_params(),
    };
    Bounded::of(|output| symbol.structured_demangle(output, &options))
}

/// GCC names a coroutine's body after the type of its frame, which holds the coroutine's own name.
fn coroutine_of(name: &str) -> Option<&str> {
    const FRAME: &str = ".Frame";
    let (before, _) = name.split_once(FRAME)?;
    before.rmatch_indices("_Z").find_map(|(start, _)| {
        let length = before.len() - start + FRAME.len();
        (before[..start].ends_with(&length.to_string())).then(|| &before[start..])
    })
}

#[derive(Default)]
struct Bounded {
    text: String,
    cut: bool,
}

impl Bounded {
    /// Returns `None` if `write` fails for another reason than the length.
    fn of(write: impl FnOnce(&mut Self) -> fmt::Result) -> Option<String> {
        let mut output = Self::default();
        (write(&mut output).is_ok() || output.cut).then_some(output.text)
    }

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
                 >, long, std::ratio<(long)1, (long)1000> >(std::chrono::duration<long, std::ratio<\
                 (long)1, (long)1000> > const&)",
            ),
            ("_Z3ompv._omp_fn.1.cold", "omp()._omp_fn.1"),
            ("_Z3ompv.omp_outlined.2", "omp().omp_outlined.2"),
            ("_Z4coroPZ4coroiE14_Z4coroi.Frame.actor", "coro(int)"),
            ("_ZN1W1fEPNS_1AERKNS0_1BE", "W::f(W::A*, W::A::B const&)"),
            ("_Z7größei", "größe(int)"),
            ("_Z1f8._anon_0", "f(._anon_0)"),
            ("_Zli3_kmy", "operator\"\"_km(unsigned long long)"),
            ("_Znonsense", "_Znonsense"),
        ] {
            assert_eq!(demangle(mangled.as_bytes()), plain);
        }
    }

    /// These are from Clang 19.
    #[test]
    fn the_names_of_cpp20_and_cpp23_read_as_in_the_source() {
        for (mangled, plain) in [
            (
                "_Z11constrainedITkSt8integraliEvT_",
                "constrained<int>(int)",
            ),
            (
                "_Z4convITkSt14convertible_toIlEiTpTkSt7same_asIT_EJiiEEvS2_DpT0_",
                "conv<int, int, int>(int, int, int)",
            ),
            ("_Z4req2IiEvT_QrqXplfp_Li1EE", "req2<int>(int)"),
            ("_Z5cnttpITnDkSt8integralLi3EEvv", "cnttp<3>()"),
            (
                "_Z2ttITtTpTyESt6vectoriEvT_IJT0_EE",
                "tt<std::vector, int>(std::vector<int>)",
            ),
            ("_Z2unIXtl1Udi1iLi7EEEEvv", "un<U{7}>()"),
            (
                "_ZF3fr2IiQsr3stdE7same_asIT_TL0__EEv4GridIiES0_",
                "fr2<int>(Grid<int>, int)",
            ),
            ("_ZN1DCI21BITkSt8integraliEET_S0_", "D::D"),
            (
                "_ZN4gameW4gameW4core3runENS_S1_1WEPS2_",
                "game::run(game::W, game::W*)",
            ),
            ("_ZGIW4gameW4core", "game::core::module_initializer"),
            (
                "_ZZ5outerIiEvT_ENKUlTyS0_iE_clIiEEDaS0_i",
                "outer<int>(int)::{lambda(auto:1, int)#1}::operator()<int>(int, int) const",
            ),
            ("_ZNH1S2eoERS_i", "S::eo(this S&, int)"),
            (
                "_Z1fDF16_DF16bDB37_",
                "f(_Float16, std::bfloat16_t, _BitInt(37))",
            ),
        ] {
            assert_eq!(demangle(mangled.as_bytes()), plain);
        }
    }

    #[test]
    fn arguments_that_nest_too_deeply_become_an_ellipsis() {
        let name = format!("_Z1fI{}i{}Evv", "1AI".repeat(100), "E".repeat(100));
        let plain = demangle(name.as_bytes());
        assert!(plain.starts_with("f<") && plain.contains("..."), "{plain}");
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
