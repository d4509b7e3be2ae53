//! Recognizes Lua in an image that may have no symbols, by the texts that it must have.

use std::ops::{Range, RangeInclusive};

use super::super::luajit::LuaJit;
use crate::arch::{self, Flow, Instruction, MachineCode};
use crate::cfi;
use crate::elf::Image;
use crate::scripts::{Build, Language, Version, constants, functions_named, search_image};

/// These are the releases that fit a layout of `reader.h`.
const SUPPORTED: [RangeInclusive<Version>; 3] = [
    [5, 1, 0]..=[5, 1, u8::MAX],
    [5, 2, 1]..=[5, 2, u8::MAX],
    [5, 3, 2]..=[5, 5, u8::MAX],
];
/// An error message begins with this, and only the dispatch loop or a helper of it uses that.
const LOOP_MESSAGE: &[u8] = b"'for' step ";
/// Lua compares strings with this function, so a library that does not mention it has no Lua.
const IMPORT: &[u8] = b"strcoll\0";
/// The dispatch loop has at least the first of these sizes. A function beyond the second is not read.
const LOOP_BYTES: RangeInclusive<u64> = 2 << 10..=1 << 20;
/// Bounds the texts and functions that are followed up, in a file that has many lookalikes.
const MAX_MATCHES: usize = 16;

pub(super) fn recognize(image: &Image) -> Option<Build> {
    if !(image.may_be_program()
        || image.has_dynamic_name(IMPORT)
        || image.has_dynamic_name(b"lua_newstate"))
    {
        return None;
    }
    let messages = constants(image, LOOP_MESSAGE).take(MAX_MATCHES);
    let messages = Vec::from_iter(messages.map(|it| it..it.saturating_add(1)));
    if messages.is_empty() || LuaJit.recognize(image).is_some() {
        return None;
    }
    let mut dispatch_loop = functions_named(image, b"luaV_execute");
    if dispatch_loop.is_empty() {
        dispatch_loop = find_dispatch_loop(image, &messages);
    }
    let version = version(image);
    Some(Build {
        version,
        is_supported: version.is_none_or(|it| SUPPORTED.iter().any(|range| range.contains(&it))),
        dispatch_loop,
    })
}

/// Returns the version in `lua_ident`. If the linker has dropped that, the value of `_VERSION` tells
/// the first two numbers, and the release is taken for a late one.
fn version(image: &Image) -> Option<Version> {
    let versions = constants(image, b"Lua 5.")
        .take(MAX_MATCHES)
        .filter_map(|address| match image.code(address.wrapping_add(6), 4)[..] {
            [minor @ b'0'..=b'9', b'.', patch @ b'0'..=b'9', b' '] => {
                Some([5, minor - b'0', patch - b'0'])
            }
            [minor @ b'0'..=b'9', 0, ..] => Some([5, minor - b'0', u8::MAX]),
            _ => None,
        });
    versions.min_by_key(|it| it[2])
}

/// Returns the large function with a jump table that uses one of the messages, itself or through a
/// helper.
fn find_dispatch_loop(image: &Image, messages: &[Range<u64>]) -> Vec<Range<u64>> {
    let only_loops = |mut functions: Vec<Range<u64>>| {
        functions.retain(|code| {
            let size = code.end.wrapping_sub(code.start);
            LOOP_BYTES.contains(&size)
                && Instruction::decode(&image.code(code.start, size), code.start)
                    .any(|it| matches!(it.flow(), Flow::IndirectJump))
        });
        functions
    };
    let users = users_of(image, messages);
    let direct = only_loops(users.clone());
    if direct.is_empty() {
        only_loops(users_of(image, &users))
    } else {
        direct
    }
}

/// Returns the functions that seem to refer to any of `targets`.
fn users_of(image: &Image, targets: &[Range<u64>]) -> Vec<Range<u64>> {
    let references = search_image(image, ".text").flat_map(|(start, code)| {
        let references = arch::possible_references(&code, start);
        let wanted = references.filter(|(_, target)| targets.iter().any(|it| it.contains(target)));
        Vec::from_iter(wanted.map(|it| it.0))
    });
    let functions = references.filter_map(|it| cfi::function_range(image, it));
    let mut functions = Vec::from_iter(
        functions
            .filter(|it| !targets.contains(it))
            .take(MAX_MATCHES),
    );
    functions.dedup();
    functions
}
