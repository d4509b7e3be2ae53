//! Script frames: the functions that an interpreter runs, in their place among the native frames.
//!
//! They live on the heap and change at once, so a probe reads them at the moment of a sample. The
//! readers are in C: `search.h` finds the interpreters' states, and each runtime's `reader.h` walks
//! them. They copy names and line tables for every stack, so a name never depends on an earlier
//! stack or on a process that may be gone. [`MixedStack`] interprets their output.

mod entries;
mod interpreter;
mod language;
mod mixed;
mod own_code;

pub(crate) use self::entries::{Bytes, RawFrame, State};
pub use self::interpreter::{Interpreter, interpreters};
pub(crate) use self::interpreter::{constants, search_image};
pub(crate) use self::language::{Build, Language, NativeFrame, Placement, Version};
pub use self::mixed::{Folding, LockWait, Mixed, MixedStack, ModuleFile, ScriptFrame};
pub(crate) use self::own_code::functions_named;
