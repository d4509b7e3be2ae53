//! Reading ELF files: their identity, their segments and their sections. A PE image's headers are
//! read into the same form.

mod build_id;
mod image;
mod pe_headers;
mod raw_symbols;
mod relocations;
mod sections;
mod source;
mod type_map;

pub(crate) use self::image::Derived;
pub use self::image::{Image, Segment};
pub(crate) use self::raw_symbols::{FunctionName, MAX_MANGLED_NAME, RawSymbols};
pub(crate) use self::relocations::{MAX_RELOCATIONS, read_relocated};
pub(crate) use self::source::{records, string_at};
