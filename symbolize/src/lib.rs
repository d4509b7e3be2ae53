//! This crate reads ELF and PE files, unwinds stacks and turns addresses into symbols.
//!
//! On the capture path, each executable mapping of a process goes into its [`AddressSpace`] with
//! the [`Image`] of its file, and an [`Unwinder`] turns [`Registers`] and copied stack [`Memory`]
//! into frames of a module and an offset. Later, on another thread, [`Symbols`] names the offsets,
//! with the debug files that a [`Search`] finds. The entries of a [`PerfMap`] or a [`JitDump`] go
//! into [`JitFunctions`], which names JIT code. A [`MixedStack`] adds the frames of Python and Lua.
//!
//! At a crash, a [`SavedStack`] gives the frames' variables, and an [`AbortedProcess`] the message.
//!
//! To time a function with uprobes, [`Symbols::find_functions`] finds it by a [`Pattern`], and
//! [`Symbols::call_sites`] says at which instructions its calls begin and end.
//!
//! - The caller supplies files and memory. This crate opens no path and maps no file.
//! - Files are untrusted. A damaged or enormous one only lacks symbols or unwind tables.
//! - A stack that stops short says why, with an [`End`].
//!
//! Three kinds of number locate code, and each has a type: [`ProcessAddress`], [`ModuleOffset`] and
//! [`FileOffset`].

mod address;
mod address_space;
mod arch;
mod cfi;
mod elf;
mod error;
mod jit_functions;
mod jitdump;
mod limit;
mod message;
mod pe;
mod perf_map;
mod probes;
mod runtimes;
mod saved_stack;
mod scripts;
mod stack;
mod symbol_table;
mod symbols;
mod unwind;

pub use address::{FileOffset, ModuleOffset, ProcessAddress};
pub use address_space::{AddressSpace, Mapping};
pub use arch::{RegisterWords, Registers, entry_return_address, holds_call};
pub use elf::{Image, Segment};
pub use error::{Error, Result};
pub use jit_functions::{JitFunctions, JitKey};
pub use jitdump::{DumpRecord, DumpedCode, JitDump, JitLine};
pub use message::{AbortMessage, AbortedProcess};
pub use perf_map::{MapLine, MapTail, PerfMap};
pub use probes::{
    CallSites, Exit, FoundFunction, Landing, LandingKind, Owner, Pattern, Refusal, Site, UsdtPair,
    UsdtProbe, usdt_pairs,
};
pub use runtimes::is_go;
pub use saved_stack::SavedStack;
pub use scripts::{
    Folding, Interpreter, LockWait, Mixed, MixedStack, ModuleFile, ScriptFrame, interpreters,
};
pub use stack::{End, Frame, Memory};
pub use symbols::{
    DebugFileSource, Definition, FunctionCode, NoValue, Resolved, Scopes, Search, SourceFrame,
    Symbols, Variable, demangle, hex,
};
pub use unwind::{MAX_FRAMES, Unwinder};

// The capture and symbolizer threads share images, and the other types move to them.
const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<(std::sync::Arc<Image>, Unwinder, Symbols)>();
    const fn is_shared<T: Send + Sync>() {}
    is_shared::<(Pattern, FoundFunction, CallSites, Refusal, UsdtProbe)>();
};
