//! Finds where a thread goes on after an exception, a panic or a `longjmp` has skipped the exits of
//! some calls.

use std::collections::{BTreeSet, VecDeque};

use memchr::memmem;

use super::frame::own_extent;
use super::names;
use super::part::Part;
use super::site::Site;
use crate::address::ModuleOffset;
use crate::arch;
use crate::elf::{Image, RawSymbols};
use crate::runtimes::RUNTIMES;
use crate::symbols::{Symbols, TableKind, cold_part_owner, demangle, is_in_plt};

/// A frame that catches calls one of these first.
const CPP_CATCH: &[u8] = b"__cxa_begin_catch";
/// Each of these is in `catch_unwind`, which older versions call `try`. Without optimization, the
/// frame of `do_catch` lies between the one that catches and `cleanup`.
const RUST_CATCHES: [&str; 2] = ["cleanup", "do_catch"];
const RUST_SCOPES: [&str; 2] = ["std::panicking::catch_unwind", "std::panicking::try"];
const LONG_JUMPS: [&[u8]; 4] = [b"longjmp", b"_longjmp", b"siglongjmp", b"__longjmp_chk"];
/// The jump of a `longjmp` is this many calls deep at most, and among this many functions.
const MAX_DEPTH: usize = 3;
const MAX_SEARCHED: usize = 48;
/// Unoptimized Rust has a `do_catch` for each use of `catch_unwind`. Those past this many get no
/// probe, and a later event ends the calls that their panics leave.
const MAX_CATCHES: usize = 64;

/// A probe that tells of calls that were left without passing an exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Landing {
    pub site: Site,
    pub kind: LandingKind,
}

/// What a hit of a [`Landing`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LandingKind {
    /// Every call whose entry had this stack pointer or a lower one has been left.
    Resumes,
    /// A Go panic begins. This gives only the time, and not which calls it will leave.
    Panics,
}

impl Symbols {
    /// Returns the image's landings. A debug file is searched for only if the image seems to have
    /// some that it does not name itself.
    pub fn landings(&mut self) -> Vec<Landing> {
        let image = self.image();
        let panic = RUNTIMES.iter().find_map(|it| it.panic_function(image));
        let (mut starts, exports) = (Starts::default(), self.raw_table(TableKind::Dynamic));
        starts.add(image, &exports);
        if image.section(".symtab").is_some() {
            starts.add(image, &self.raw_table(TableKind::Own));
        } else if starts.is_empty() && panic.is_none() && may_hide_landings(image, &exports) {
            starts.add(image, &self.raw_table(TableKind::MiniDebugInfo));
            if starts.is_empty() {
                starts.add(image, &self.raw_table(TableKind::DebugFile));
            }
        }
        let entry = |start| image.entry_site(start).ok();
        let catches = (starts.catches.iter().chain(&starts.generic_catches)).take(MAX_CATCHES);
        let resumes = (catches.filter_map(|&start| entry(ModuleOffset(start))))
            .chain(final_jumps(image, &starts.long_jumps))
            .map(|site| (site, LandingKind::Resumes));
        (resumes.chain(
            panic
                .and_then(entry)
                .map(|site| (site, LandingKind::Panics)),
        ))
        .map(|(site, kind)| Landing { site, kind })
        .collect()
    }
}

/// The functions that landings are found from.
#[derive(Default)]
struct Starts {
    catches: BTreeSet<u64>,
    /// These are apart, so that they cannot crowd out the others.
    generic_catches: BTreeSet<u64>,
    long_jumps: BTreeSet<u64>,
}

impl Starts {
    fn add(&mut self, image: &Image, table: &RawSymbols) {
        let in_panicking = memmem::Finder::new("3std9panicking");
        for function in table.functions(image) {
            let name = function
                .name
                .split(|&byte| byte == b'@')
                .next()
                .unwrap_or_default();
            let is_in_std = in_panicking.find(name).is_some() && cold_part_owner(name).is_none();
            match is_in_std.then(|| rust_catch(name)).flatten() {
                Some("do_catch") => self.generic_catches.insert(function.start),
                Some(_) => self.catches.insert(function.start),
                None if name == CPP_CATCH => self.catches.insert(function.start),
                None => LONG_JUMPS.contains(&name) && self.long_jumps.insert(function.start),
            };
        }
    }

    fn is_empty(&self) -> bool {
        self.catches.is_empty() && self.long_jumps.is_empty()
    }
}

/// Returns which of [`RUST_CATCHES`] a mangled name is.
fn rust_catch(mangled: &[u8]) -> Option<&'static str> {
    let name = names::shortest(&demangle(mangled));
    let (scope, function) = name.rsplit_once("::")?;
    (RUST_CATCHES.into_iter()).find(|it| *it == function && RUST_SCOPES.contains(&scope))
}

/// Whether a stripped file has a C library or a runtime for exceptions linked into it.
fn may_hide_landings(image: &Image, dynamic: &RawSymbols) -> bool {
    let imports = |wanted: &[u8]| dynamic.imports().any(|it| it == wanted);
    let is_static = dynamic.imports().next().is_none() && dynamic.functions(image).next().is_none();
    let has_own_personality = image.section(".gcc_except_table").is_some()
        && !imports(b"__gxx_personality_v0")
        && !imports(b"__gcc_personality_v0");
    is_static || has_own_personality || imports(b"_Unwind_RaiseException")
}

/// Follows direct calls from `starts` to the jumps that come after a load of the stack pointer.
fn final_jumps(image: &Image, starts: &BTreeSet<u64>) -> Vec<Site> {
    let mut pending: VecDeque<_> = starts.iter().map(|&start| (start, 0)).collect();
    let (mut seen, mut sites) = (BTreeSet::new(), Vec::new());
    while let Some((start, depth)) = pending.pop_front().filter(|_| seen.len() < MAX_SEARCHED) {
        if is_in_plt(image, start) || !seen.insert(start) {
            continue;
        }
        let part = own_extent(image, start).and_then(|it| Part::decode(image, it, start).ok());
        let Some(Part { range, code }) = part else {
            continue;
        };
        let jump = (0..code.len()).rfind(|&index| arch::follows_stack_switch(&code[..=index]));
        if let Some(index) = jump {
            sites.extend(Site::at(image, &code[index]));
        } else if depth < MAX_DEPTH {
            let callees = code.iter().filter_map(|it| it.direct_target());
            let callees = callees.filter(|it| !range.contains(it)).take(MAX_SEARCHED);
            pending.extend(callees.map(|callee| (callee, depth + 1)));
        }
    }
    sites
}
