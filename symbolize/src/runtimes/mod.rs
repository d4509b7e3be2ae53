//! The unwinder's plug-ins, one for each language runtime that needs more than unwind tables.
//!
//! To add a runtime, write a file that implements [`Runtime`] and list it in [`RUNTIMES`]. What it
//! reads from an image, such as a version or a table, it keeps there as a
//! [`Derived`](crate::elf::Derived). Frame layouts belong in each architecture's `runtimes` module.
//!
//! A plug-in gets the walk through a runtime's *native* frames. An interpreter's script frames live
//! on the heap, which the copy of a stack lacks, so a probe has to read them. The caller can place
//! them among the native ones by [`Frame::stack_pointer`](crate::Frame::stack_pointer).

mod go;
mod luajit;
mod python;
mod runtime;
mod v8;

pub(crate) use self::runtime::{Cursor, Runtime, RuntimeRule};

/// All plug-ins. They are asked in this order, and the first answer counts.
pub(crate) const RUNTIMES: [&dyn Runtime; 4] = [&go::Go, &v8::V8, &luajit::LuaJit, &python::Python];
