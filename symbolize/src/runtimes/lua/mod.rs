//! Lua 5.1 to 5.5. Its native frames are ordinary, so it has only script frames.

mod build;
mod place;

use super::runtime::Runtime;
use crate::elf::Image;
use crate::scripts::{Build, Language, NativeFrame, Placement, RawFrame, State};

/// Programs name their own functions `lua_` and anything, so these are listed.
const ENTRY_POINTS: [&str; 7] = [
    "f_call",
    "lua_call",
    "lua_callk",
    "lua_cpcall",
    "lua_pcall",
    "lua_pcallk",
    "lua_resume",
];

/// The plug-in for Lua.
pub(super) struct Lua;

impl Runtime for Lua {
    fn language(&self) -> Option<&dyn Language> {
        Some(self)
    }
}

impl Language for Lua {
    fn name(&self) -> &'static str {
        "Lua"
    }

    fn id(&self) -> u32 {
        2
    }

    fn recognize(&self, image: &Image) -> Option<Build> {
        build::recognize(image)
    }

    fn is_own_file(&self, file_name: &str) -> bool {
        let version = file_name
            .strip_prefix("lib")
            .unwrap_or(file_name)
            .strip_prefix("lua");
        version.is_some_and(|it| matches!(it.as_bytes(), [] | [b'5' | b'.', ..] | [b'-', b'5', ..]))
    }

    fn is_own_function(&self, name: &[u8]) -> Option<bool> {
        match name {
            [b'l', b'u', b'a', b'A'..=b'Z', b'_', ..] => Some(true),
            _ if ENTRY_POINTS.iter().any(|it| it.as_bytes() == name) => Some(true),
            _ if name.starts_with(b"lua_") || name.starts_with(b"luaopen_") => None,
            _ => Some(false),
        }
    }

    /// A function has no name, so it goes by its chunk and its first line, as in a traceback.
    fn names(&self, frame: &RawFrame) -> (String, String) {
        let source = String::from_utf8_lossy(frame.file.bytes);
        // A chunk's name is its source, unless the program has given it one.
        let is_name = |text: &str| {
            text.chars()
                .all(|it| it.is_alphanumeric() || "_-./".contains(it))
        };
        let file = source
            .strip_prefix(['@', '='])
            .or(is_name(&source).then_some(&source));
        let chunk = match file {
            Some("") => "?".into(),
            Some(name) => name.into(),
            None => format!("[string {:08x}]", crc32fast::hash(frame.file.bytes)),
        };
        (
            format!("{chunk}:{}", frame.first_line),
            file.unwrap_or_default().into(),
        )
    }

    fn line(&self, frame: &RawFrame, version: u32) -> u32 {
        match version {
            ..504 => frame.line,
            _ => line_from_differences(frame).unwrap_or(0),
        }
    }

    fn place(&self, states: &[&State], native: &[NativeFrame]) -> Vec<Placement> {
        place::place(states, native)
    }
}

/// From 5.4 on, each instruction has the difference to the line before. Some have a marker instead,
/// and are listed with their line in a second table.
fn line_from_differences(frame: &RawFrame) -> Option<u32> {
    const ABSOLUTE: u8 = 0x80;
    let [differences, absolute] = frame.tables;
    let differences = differences.get(..=usize::try_from(frame.instruction).ok()?)?;
    let (line, rest) = match memchr::memrchr(ABSOLUTE, differences) {
        None => (frame.first_line, differences),
        Some(index) => {
            let mut rows = absolute.as_chunks().0.as_chunks::<2>().0.iter();
            let [_, line] = rows.find(|it| it[0] == (index as u32).to_ne_bytes())?;
            (u32::from_ne_bytes(*line), &differences[index + 1..])
        }
    };
    line.checked_add_signed(rest.iter().map(|it| i32::from(it.cast_signed())).sum())
}
