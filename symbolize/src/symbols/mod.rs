//! Turns an offset in a module into functions, files and lines.

mod budget;
mod cold_parts;
mod cpp_names;
mod declarations;
mod demangle;
mod dwarf;
mod entries;
mod inlined;
mod lines;
mod merged;
mod namesakes;
mod plt;
mod problems;
mod reader;
mod resolved;
mod resolver;
mod scopes;
mod search;
mod simplify;
mod split;
mod split_functions;
mod suffix;
mod units;
mod variables;

pub use self::demangle::demangle;
pub(crate) use self::demangle::is_mangled;
pub(crate) use self::plt::is_in_plt;
pub use self::resolved::{Definition, FunctionCode, Resolved, SourceFrame};
pub use self::resolver::Symbols;
pub(crate) use self::resolver::TableKind;
pub use self::search::{DebugFileSource, Search, hex};
pub(crate) use self::suffix::{cold_part_owner, is_clone, without_suffixes};
pub use self::variables::{NoValue, Scopes, Variable};
