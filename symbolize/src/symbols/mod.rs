//! Turns an offset in a module into functions, files and lines.

mod budget;
mod cold_parts;
mod demangle;
mod dwarf;
mod inlined;
mod lines;
mod plt;
mod problems;
mod reader;
mod resolved;
mod resolver;
mod search;
mod split;
mod split_functions;
mod suffix;
mod units;

pub use self::demangle::demangle;
pub(crate) use self::demangle::is_mangled;
pub(crate) use self::plt::is_in_plt;
pub use self::resolved::{FunctionCode, Resolved, SourceFrame};
pub use self::resolver::Symbols;
pub(crate) use self::resolver::TableKind;
pub use self::search::{DebugFileSource, Search, hex};
pub(crate) use self::suffix::{cold_part_owner, is_clone, without_suffixes};
