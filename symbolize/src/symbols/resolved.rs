//! The answers that [`Symbols`](crate::Symbols) gives.

use std::ops::Range;

use crate::address::ModuleOffset;

/// The function at an offset, with the functions that were inlined there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    /// The offset of the function that holds the address, or of the part of it that does.
    pub function_start: ModuleOffset,
    pub function_size: u64,
    /// The innermost inlined function is first, and the real function is last. There is always one.
    pub frames: Vec<SourceFrame>,
}

/// A function, which may be inlined, and a place in its source.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// This is `None` if no other function of the module can have the name.
    pub definition: Option<Definition>,
}

/// Where a function is defined, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Definition {
    pub file: String,
    pub line: u32,
    /// This tells functions apart where no line is known.
    pub number: u32,
}

/// A function's machine code, and the offsets that a disassembly of it needs names for.
pub struct FunctionCode {
    pub bytes: Vec<u8>,
    /// The offsets of all instructions and branch targets, in rising order. Without DWARF, the
    /// first instruction stands for all of the function.
    pub offsets: Vec<ModuleOffset>,
}

impl Resolved {
    pub(super) fn new(function: Range<u64>, frames: Vec<SourceFrame>) -> Self {
        let function_size = function.end.saturating_sub(function.start);
        Self {
            function_start: ModuleOffset(function.start),
            function_size,
            frames,
        }
    }
}

impl SourceFrame {
    pub(super) fn named(function: impl Into<String>) -> Self {
        Self {
            function: function.into(),
            file: None,
            line: None,
            definition: None,
        }
    }
}
