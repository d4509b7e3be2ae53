//! The type and the text of a C++ exception that ends in `std::terminate`.

use super::process::AbortedProcess;
use crate::arch::{self, WORD};
use crate::symbol_table::own_symbol;
use crate::symbols::{Symbols, demangle};

/// An abort below one of these functions comes from the terminate handler.
const TERMINATORS: [&str; 6] = [
    "_ZSt9terminatev",
    "_ZSt17rethrow_exception",
    "__cxa_call_terminate",
    "__cxa_rethrow",
    "__cxa_throw",
    "__gxx_personality_v0",
];
/// In the Itanium ABI, the address of the `type_info` lies this far below a thrown object.
const TYPE_BELOW_OBJECT: u64 = 112;
/// `what` follows the two destructors, in the virtual table of `std::exception`.
const WHAT_SLOT: u64 = 2;

pub(super) fn uncaught<M: Copy + PartialEq>(process: &AbortedProcess<M>) -> Option<String> {
    let type_info = process.word(process.exception.checked_sub(TYPE_BELOW_OBJECT)?)?;
    let mut names = process.inner_frames().filter_map(|it| process.name_of(it));
    names.find(|name| TERMINATORS.iter().any(|it| name.starts_with(it)))?;
    let mangled = process.c_string(process.word(type_info.checked_add(WORD)?)?)?;
    // g++ marks a type that is local to its file with a star.
    let mangled = mangled.trim_start_matches('*');
    let name = demangle(format!("_ZTS{mangled}").as_bytes());
    let name = name.strip_prefix("typeinfo name for ").unwrap_or(mangled);
    let text = match mangled {
        "PKc" | "Pc" => process.word(process.exception),
        _ => what(process, process.caught_as).or_else(|| what(process, process.exception)),
    };
    Some(match text.and_then(|it| process.c_string(it)) {
        Some(text) => format!("{name}: {text}"),
        None => name.into(),
    })
}

/// Returns what the object's `what()` would, if it has that method and the method is simple.
fn what<M: Copy + PartialEq>(process: &AbortedProcess<M>, object: u64) -> Option<u64> {
    let method = process.word(process.word(object)?.checked_add(WHAT_SLOT * WORD)?)?;
    let (image, offset) = process.locate(method)?;
    let (_, name) = own_symbol(image, offset)?;
    name.ends_with(b"4whatEv").then_some(())?;
    let symbols = Symbols::new(image).without_lines();
    // libstdc++'s string begins with the address of its text.
    let is_first_word = |callee| {
        let name = symbols.callee(callee).unwrap_or_default();
        name.starts_with(b"_ZNKSt7__cxx1112basic_stringIc") && name.ends_with(b"5c_strEv")
    };
    let getter = arch::Getter {
        code: &**image,
        base: method - offset,
        read: &|address| process.word(address),
        returns_first_word: &is_first_word,
    };
    getter.run(offset, object)
}
