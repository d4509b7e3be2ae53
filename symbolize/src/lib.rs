//! ELF identity, stack unwinding and names.
//!
//! On the capture path, each executable mapping of a process goes into its [`AddressSpace`] with
//! the [`Image`] of its file, and an [`Unwinder`] turns [`Registers`] and copied stack [`Memory`]
//! into frames of a module and an offset. Later, on another thread, [`Symbols`] names the offsets,
//! with the debug files that a [`Search`] finds. The lines of a [`PerfMap`] go into
//! [`JitFunctions`], which names JIT code.
//!
//! - The caller supplies files and memory. This crate opens no path and maps no file.
//! - Files are untrusted. A damaged or enormous one costs its module its names or its tables.
//! - A stack that stops short says why, with an [`End`].
//!
//! Three kinds of number locate code, and each has a type: [`ProcessAddress`], [`ModuleOffset`] and
//! [`FileOffset`].

mod address;
mod address_space;
mod cfi;
mod error;
mod go;
mod image;
mod jit_functions;
mod perf_map;
mod symbols;
mod unwind;
mod x86_64;

use x86_64 as arch;

pub use address::{FileOffset, ModuleOffset, ProcessAddress};
pub use address_space::{AddressSpace, Mapping};
pub use arch::{RegisterWords, Registers};
pub use error::{Error, Result};
pub use image::{Image, Segment};
pub use jit_functions::{JitFunctions, JitKey};
pub use perf_map::{MapLine, MapTail, PerfMap};
pub use symbols::listing::FunctionCode;
pub use symbols::{DebugFileSource, Resolved, Search, SourceFrame, Symbols, demangle, hex};
pub use unwind::{End, Frame, MAX_FRAMES, Memory, Unwinder};

// Images are shared between the capture and naming threads, and the rest moves to them.
const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<(std::sync::Arc<Image>, Unwinder, Symbols)>();
};
