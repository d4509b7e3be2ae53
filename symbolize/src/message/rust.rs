//! The text of a Rust panic that ends in an abort.
//!
//! The standard library passes `panic_with_hook` the address of a payload in the caller's frame. The
//! payload begins with a `&'static str`, or with the `String` that was formatted for the hook.

use super::process::{AbortedProcess, text};
use crate::address::ProcessAddress;
use crate::arch::{self, WORD};
use crate::stack::Memory;

/// The payload begins within this many words of its frame's start.
const PAYLOAD_WORDS: u64 = 3;
/// No length or capacity is larger. The probe has the same limit.
const MAX_LENGTH: u64 = 1 << 20;

pub(super) fn panic<M: Copy + PartialEq>(process: &AbortedProcess<M>) -> Option<String> {
    process.inner_frames().find_map(|frame| {
        let start = process.stack.frames.get(frame + 1)?.stack_pointer.0;
        let mut places = (0..PAYLOAD_WORDS).map(|it| start.wrapping_add(it * WORD));
        // The callees still hold the payload's address, which tells it from stale words.
        let is_passed = |place| (process.stack.words()).any(|it| it.0 < start && it.1 == place);
        let text = places.find_map(|it| is_passed(it).then(|| payload(process, it))?)?;
        // This comes last, since it takes the program's symbol table.
        is_panic_with_hook(process, frame).then_some(text)
    })
}

/// In a stripped program, the function is known by a text that only it prints.
fn is_panic_with_hook<M: Copy + PartialEq>(process: &AbortedProcess<M>, frame: usize) -> bool {
    const OWN_TEXT: &[u8] = b"thread caused non-unwinding panic";
    /// Further addresses in the function are not looked at, since each takes a read.
    const MAX_ADDRESSES: usize = 64;
    if let Some(name) = process.name_of(frame) {
        return name.contains("panic_with_hook");
    }
    let (start, code) = process.code_of(frame).unwrap_or_default();
    arch::taken_addresses(&code, start)
        .take(MAX_ADDRESSES)
        .any(|offset| {
            let address = process.stack.base(frame).wrapping_add(offset);
            process
                .constant(address, OWN_TEXT.len() as u64)
                .is_some_and(|it| it == OWN_TEXT)
        })
}

fn payload<M: Copy + PartialEq>(process: &AbortedProcess<M>, address: u64) -> Option<String> {
    let word = |index| (process.stack).read_u64(ProcessAddress(address).wrapping_add(index * WORD));
    let (bytes, length) = match (word(0)?, word(1)?) {
        (capacity @ ..=MAX_LENGTH, start) => {
            let length = word(2).filter(|&it| it <= capacity)?;
            (process.copied(start, length), length)
        }
        (start, length @ ..=MAX_LENGTH) => (process.constant(start, length)?, length),
        _ => return None,
    };
    text(&bytes, bytes.len() as u64 == length)
}
