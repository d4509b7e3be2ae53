//! What is kept of a crashed thread's stack, until its message and its variables have been read.

use crate::address::ProcessAddress;
use crate::arch::{Registers, WORD};
use crate::stack::{Frame, Memory};

/// These two bound the memory of a fault that may never prove a crash. Frames further out have no
/// variables, and words past the second limit are unavailable.
const MAX_SAVED_FRAMES: usize = 128;
const MAX_WORDS: usize = 16 << 10;
/// Of a larger frame, this much is kept at either end. Its middle is nearly always an array.
const FRAME_END_BYTES: u64 = 8 << 10;
/// A frame's variables may lie this far outside it: in the red zone, or as arguments in its caller.
const MARGIN_BYTES: u64 = 256;

/// The innermost frames of a stack, with their registers and their memory.
pub struct SavedStack<M> {
    pub frames: Vec<Frame<M>>,
    /// Those of each frame, and perhaps those of the last frame's caller.
    pub(crate) registers: Vec<Registers>,
    /// Aligned words, sorted by their addresses.
    words: Vec<(u64, u64)>,
}

impl<M: Copy> SavedStack<M> {
    /// `registers` come from [`Unwinder::take_registers`](crate::Unwinder::take_registers).
    pub fn new(frames: &[Frame<M>], mut registers: Vec<Registers>, memory: &impl Memory) -> Self {
        let frames = frames[..frames.len().min(registers.len()).min(MAX_SAVED_FRAMES)].to_vec();
        registers.truncate(frames.len() + 1);
        registers.shrink_to_fit();
        let mut ranges = Vec::new();
        for (index, own) in registers.iter().enumerate().take(frames.len()) {
            let start = own.sp().0;
            let end = registers.get(index + 1).map_or(start, |it| it.sp().0);
            let low_end = end.min(start.saturating_add(FRAME_END_BYTES)).max(start);
            let high_start = end.saturating_sub(FRAME_END_BYTES).max(low_end);
            ranges.push(start.saturating_sub(MARGIN_BYTES)..low_end);
            ranges.push(high_start..end.saturating_add(MARGIN_BYTES));
        }
        let addresses = ranges
            .into_iter()
            .flat_map(|it| (it.start - it.start % WORD..it.end).step_by(WORD as usize));
        let words = addresses.filter_map(|it| Some((it, memory.read_u64(ProcessAddress(it))?)));
        let mut words = Vec::from_iter(words.take(MAX_WORDS));
        words.sort_unstable();
        words.dedup();
        Self {
            frames,
            registers,
            words,
        }
    }

    /// Returns the address at which the frame's module has its offset 0.
    pub(crate) fn base(&self, frame: usize) -> u64 {
        // A caller's offset is one less than its return address, and modules are aligned.
        (self.registers[frame].ip().0).wrapping_sub(self.frames[frame].offset.0) & !1
    }
}

impl<M> SavedStack<M> {
    pub(crate) fn byte(&self, address: u64) -> Option<u8> {
        let aligned = address - address % WORD;
        let index = self.words.binary_search_by_key(&aligned, |it| it.0).ok()?;
        Some(self.words[index].1.to_le_bytes()[(address % WORD) as usize])
    }

    pub(crate) fn bytes(&self, address: u64, size: usize) -> Option<Vec<u8>> {
        (0..size as u64)
            .map(|it| self.byte(address.checked_add(it)?))
            .collect()
    }

    pub(crate) fn words(&self) -> impl Iterator<Item = (u64, u64)> {
        self.words.iter().copied()
    }
}

impl<M> Memory for SavedStack<M> {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        let bytes = self.bytes(address.0, WORD as usize)?;
        Some(u64::from_le_bytes(bytes.try_into().ok()?))
    }
}
