//! The daemon's side of the probes' search for script frames.
#![expect(
    unsafe_code,
    reason = "the readers are written in C, and the table is shared with the kernel"
)]

mod host;
mod languages;

pub use self::host::{MAX_SCRIPT_BYTES, ScriptReader, ScriptThread};
pub use self::languages::{GO_BIT, LanguageTable};
