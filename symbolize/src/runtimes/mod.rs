//! The plug-ins, one for each language runtime that needs more than unwind tables.
//!
//! To add a runtime, write a module that implements [`Runtime`] and list it in [`RUNTIMES`]. What it
//! reads from an image, such as a version or a table, it keeps there as a
//! [`Derived`](crate::elf::Derived). Frame layouts belong in each architecture's `runtimes` module.
//!
//! A plug-in gets the walk through a runtime's *native* frames. An interpreter also has a
//! [`Language`] and a `reader.h` in its folder, which give its [script frames](crate::scripts).

mod go;
mod lua;
mod luajit;
mod python;
mod runtime;
mod v8;
mod wine;

pub use self::go::is_go;
pub(crate) use self::runtime::{Cursor, Runtime, RuntimeRule};
use crate::scripts::Language;

/// All plug-ins. They are asked in this order, and the first answer counts.
pub(crate) const RUNTIMES: [&dyn Runtime; 6] = [
    &wine::Wine,
    &go::Go,
    &v8::V8,
    &luajit::LuaJit,
    &lua::Lua,
    &python::Python,
];

pub(crate) fn languages() -> impl Iterator<Item = &'static dyn Language> {
    RUNTIMES.into_iter().filter_map(Runtime::language)
}
