//! Recognizes CPython in an image, and interprets the frames that `reader.h` has copied.

use std::ops::RangeInclusive;

use super::{Python, lines};
use crate::arch::MachineCode;
use crate::elf::Image;
use crate::scripts::{Build, Bytes, Language, RawFrame, Version, constants, functions_named};
use crate::symbol_table::own_raw_symbols;

const SUPPORTED: RangeInclusive<Version> = [3, 10, 0]..=[3, 15, u8::MAX];
/// Every version defines this function.
const ANY_VERSION: &[u8] = b"PyEval_EvalFrameEx";
/// 3.10 is the first version that defines this function, and the last without `Py_Version`.
const SINCE_3_10: &[u8] = b"Py_IsNone";
/// A program without any symbols still has this text.
const CONSTANT: &[u8] = b"PYTHONDONTWRITEBYTECODE\0";
const UNREADABLE: &str = "[unreadable Python function]";

impl Language for Python {
    fn name(&self) -> &'static str {
        "Python"
    }

    fn id(&self) -> u32 {
        1
    }

    fn recognize(&self, image: &Image) -> Option<Build> {
        let has_constant = image.may_be_program() && constants(image, CONSTANT).next().is_some();
        if !has_constant && !image.has_dynamic_name(ANY_VERSION) {
            return None;
        }
        let dispatch_loop = functions_named(image, b"_PyEval_EvalFrameDefault");
        let symbols = own_raw_symbols(image);
        let has_symbols = !dispatch_loop.is_empty() || symbols.address_of(ANY_VERSION).is_some();
        let version = match symbols
            .address_of(b"Py_Version")
            .map(|it| image.code(it, 4))
            .as_deref()
        {
            Some(&[_, patch, minor, major]) => Some([major, minor, patch]),
            _ => symbols.address_of(SINCE_3_10).map(|_| [3, 10, 0]),
        };
        (has_symbols || has_constant).then(|| Build {
            version,
            is_supported: version.map_or(!has_symbols, |it| SUPPORTED.contains(&it)),
            dispatch_loop,
        })
    }

    fn is_own_file(&self, file_name: &str) -> bool {
        let version = file_name
            .strip_prefix("lib")
            .unwrap_or(file_name)
            .strip_prefix("python");
        version.is_some_and(|it| it.chars().next().is_none_or(|it| it.is_ascii_digit()))
    }

    fn is_own_function(&self, name: &[u8]) -> Option<bool> {
        let name = name.strip_prefix(b"_").unwrap_or(name);
        let is_api = matches!(name, [b'P', b'y', b'A'..=b'Z' | b'_', ..]);
        // The program's modules have such a function, as the interpreter's do.
        (!name.starts_with(b"PyInit_")).then_some(is_api)
    }

    /// Python's own threads and extension modules enter it far more often than a host does.
    fn shows_entry(&self) -> bool {
        false
    }

    fn names(&self, frame: &RawFrame) -> (String, String) {
        let function = Some(decode(frame.name)).filter(|it| !it.is_empty());
        (
            function.unwrap_or_else(|| UNREADABLE.into()),
            decode(frame.file),
        )
    }

    fn line(&self, frame: &RawFrame, version: u32) -> u32 {
        let find = if version == 310 {
            lines::from_pairs
        } else {
            lines::from_locations
        };
        match u32::try_from(frame.instruction) {
            Ok(instruction) => find(frame.tables[0], frame.first_line, instruction).unwrap_or(0),
            Err(_) => frame.first_line,
        }
    }
}

/// Each unit of a string is a whole code point.
fn decode(Bytes { bytes, unit }: Bytes) -> String {
    let points = bytes.chunks_exact(unit.max(1).into()).map(|unit| {
        let point = (unit.iter().rev()).fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    });
    points.collect()
}
