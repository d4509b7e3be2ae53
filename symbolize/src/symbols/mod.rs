//! Turns an offset in a module into functions, files and lines.

mod budget;
mod demangle;
mod dwarf;
mod lines;
mod plt;
mod problems;
mod reader;
mod resolved;
mod resolver;
mod search;
mod split;
mod units;

pub use self::demangle::demangle;
pub use self::resolved::{FunctionCode, Resolved, SourceFrame};
pub use self::resolver::Symbols;
pub use self::search::{DebugFileSource, Search, hex};
