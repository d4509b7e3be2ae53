//! Failed assertions, and the C library's own reasons to abort.

use super::process::AbortedProcess;
use crate::arch;

/// The text follows the size, in `struct abort_msg_s`.
const TEXT_OFFSET: u64 = 4;
/// These parts of names mark the functions of glibc that set `__abort_msg`.
const WRITERS: [&str; 3] = ["__libc_message", "__libc_fatal", "__assert_fail"];
/// The functions that only print a failed assertion, which are musl's and libstdc++'s. Each comes
/// with the positions of its arguments: the condition, the file, the line and the function.
const PRINTERS: [(&str, [usize; 4]); 2] = [
    ("__assert_fail", [0, 1, 2, 3]),
    ("_ZSt21__glibcxx_assert_failPKciS0_S0_", [3, 0, 1, 2]),
];

/// Returns the text of `__abort_msg`. A program may survive one abort and then call `abort` itself,
/// so the text counts only if glibc made the call. A stripped glibc has no name for that caller.
pub(super) fn abort_message<M: Copy + PartialEq>(process: &AbortedProcess<M>) -> Option<String> {
    (process.abort_message != 0).then_some(())?;
    let is_abort = |&frame: &usize| matches!(process.name_of(frame), Some("abort" | "__GI_abort"));
    let abort = process.inner_frames().find(is_abort)?;
    let frames = &process.stack.frames;
    let is_writer = |name: &str| WRITERS.iter().any(|it| name.contains(it));
    (frames.get(abort + 1)?.module == frames[abort].module).then_some(())?;
    process
        .name_of(abort + 1)
        .is_none_or(is_writer)
        .then_some(())?;
    process.c_string(process.abort_message.checked_add(TEXT_OFFSET)?)
}

/// Words an assertion as glibc does, from the constants that the failing code passed.
pub(super) fn assertion<M: Copy + PartialEq>(process: &AbortedProcess<M>) -> Option<String> {
    // Only `raise`, `abort` and their helpers lie below the function that prints.
    const MAX_DEPTH: usize = 6;
    let (caller, positions) = process.inner_frames().take(MAX_DEPTH).find_map(|frame| {
        let name = process.name_of(frame)?;
        Some((frame + 1, PRINTERS.iter().find(|it| it.0 == name)?.1))
    })?;
    let (start, code) = process.code_of(caller)?;
    let arguments = arch::constant_arguments(&code, start, process.stack.frames[caller].offset.0)?;
    let [condition, file, line, function] = positions.map(|it| arguments[it]);
    let base = process.stack.base(caller);
    let text = |offset: Option<u64>| process.c_string(base.wrapping_add(offset?));
    let (condition, file, line, function) = (text(condition)?, text(file)?, line?, text(function)?);
    Some(format!(
        "{file}:{line}: {function}: Assertion `{condition}' failed."
    ))
}
