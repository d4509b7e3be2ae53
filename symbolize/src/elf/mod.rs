//! Reading ELF files: their identity, their segments and their sections.

mod build_id;
mod image;
mod raw_symbols;
mod sections;
mod source;
mod type_map;

pub(crate) use self::image::Derived;
pub use self::image::{Image, Segment};
pub(crate) use self::raw_symbols::{MAX_MANGLED_NAME, RawSymbols};
pub(crate) use self::source::{records, string_at};
