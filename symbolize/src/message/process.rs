//! What is left of a process that has aborted: a stack, a few pages, and its files.

use std::sync::Arc;

use crate::arch::{MachineCode, WORD};
use crate::cfi;
use crate::elf::Image;
use crate::limit::Limit;
use crate::saved_stack::SavedStack;
use crate::symbol_table::own_symbol;

/// A longer text is cut, and ends in an ellipsis.
pub(super) const MAX_TEXT: Limit = Limit::new("a crash's message", 4096);
/// The code that has caused an abort is looked for in this many innermost frames.
const MAX_FRAMES: usize = 24;
/// A function is decoded whole. No message is taken from a larger one.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// The memory in which the message of an abort is looked for. An address is 0 if there is none.
pub struct AbortedProcess<M> {
    pub stack: Arc<SavedStack<M>>,
    /// Each module comes with the address of its offset 0.
    pub modules: Vec<(M, Arc<Image>, u64)>,
    /// Copied pages, each with its address.
    pub pages: Vec<(u64, Vec<u8>)>,
    /// The address of glibc's `struct abort_msg_s`.
    pub abort_message: u64,
    /// The address of the C++ exception that the thread is handling.
    pub exception: u64,
    /// The address of the base class by which that was last caught.
    pub caught_as: u64,
}

impl<M: Copy + PartialEq> AbortedProcess<M> {
    pub(super) fn inner_frames(&self) -> std::ops::Range<usize> {
        0..self.stack.frames.len().min(MAX_FRAMES)
    }

    fn image_of(&self, frame: usize) -> Option<&Arc<Image>> {
        let module = self.stack.frames.get(frame)?.module;
        Some(&self.modules.iter().find(|it| it.0 == module)?.1)
    }

    /// Returns the mangled name of a frame's function.
    pub(super) fn name_of(&self, frame: usize) -> Option<&str> {
        let (_, name) = own_symbol(self.image_of(frame)?, self.stack.frames[frame].offset.0)?;
        str::from_utf8(name).ok()
    }

    /// Returns the offset and the code of a frame's function.
    pub(super) fn code_of(&self, frame: usize) -> Option<(u64, Vec<u8>)> {
        let (image, offset) = (self.image_of(frame)?, self.stack.frames[frame].offset.0);
        let range =
            cfi::function_range(image, offset).or_else(|| Some(own_symbol(image, offset)?.0))?;
        let size = range.end.saturating_sub(range.start);
        (size <= MAX_FUNCTION_BYTES).then(|| (range.start, image.code(range.start, size)))
    }

    /// Returns the module that may lie at `address`, and the offset in it.
    pub(super) fn locate(&self, address: u64) -> Option<(&Arc<Image>, u64)> {
        let below = self.modules.iter().filter(|it| it.2 <= address);
        let (_, image, base) = below.max_by_key(|it| it.2)?;
        Some((image, address - base))
    }

    fn byte(&self, address: u64) -> Option<u8> {
        let mut pages = self.pages.iter();
        pages.find_map(|(start, bytes)| bytes.get(address.checked_sub(*start)? as usize).copied())
    }

    pub(super) fn word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(
            self.copied(address, WORD).try_into().ok()?,
        ))
    }

    /// Returns as much of `size` bytes as the pages have.
    pub(super) fn copied(&self, address: u64, size: u64) -> Vec<u8> {
        let offsets = 0..size.min(MAX_TEXT.bytes);
        (offsets.map_while(|it| self.byte(address.checked_add(it)?))).collect()
    }

    /// Returns as much of `size` bytes as a module's read-only data has.
    pub(super) fn constant(&self, address: u64, size: u64) -> Option<Vec<u8>> {
        let (image, offset) = self.locate(address)?;
        let constants = image.sections().ok()?.addresses_of(".rodata")?;
        constants.contains(&offset).then_some(())?;
        (image.read_loaded(offset, size.min(MAX_TEXT.bytes), MAX_TEXT)).ok()
    }

    /// Reads a C string from the pages, or else from a file.
    pub(super) fn c_string(&self, address: u64) -> Option<String> {
        let mut bytes = self.copied(address, MAX_TEXT.bytes);
        if !bytes.contains(&0) {
            bytes = self.constant(address, MAX_TEXT.bytes).unwrap_or(bytes);
        }
        let end = memchr::memchr(0, &bytes);
        text(&bytes[..end.unwrap_or(bytes.len())], end.is_some())
    }
}

/// Returns `None` for an empty text.
pub(super) fn text(bytes: &[u8], is_whole: bool) -> Option<String> {
    let text = String::from_utf8_lossy(bytes);
    let ellipsis = if is_whole { "" } else { "…" };
    (!text.trim_end().is_empty()).then(|| format!("{}{ellipsis}", text.trim_end()))
}
