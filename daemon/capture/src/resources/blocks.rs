//! The sampled blocks that are live in one address space.
//!
//! The recording knows a block only by its number, so it reveals no address.

use std::collections::BTreeMap;
use std::ops::Range;

/// A part of a block that is still held.
#[derive(Clone, Copy)]
struct Piece {
    size: u64,
    block: u64,
    /// The bytes that this part stands for.
    bytes: u64,
}

/// Disjoint pieces, by their addresses.
#[derive(Default)]
pub(super) struct Blocks(BTreeMap<u64, Piece>);

impl Blocks {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Adds a block to a range that is free.
    pub fn add(&mut self, range: Range<u64>, block: u64, bytes: u64) {
        let size = range.end - range.start;
        self.0.insert(range.start, Piece { size, block, bytes });
    }

    /// Frees a range, and passes on each block in it with the bytes that it has lost.
    pub fn release(&mut self, range: Range<u64>, mut on_release: impl FnMut(u64, u64)) {
        self.take(range)
            .into_iter()
            .for_each(|(_, it)| on_release(it.block, it.bytes));
    }

    /// Moves all that is in a range to `to`. What was there before is released.
    pub fn shift(&mut self, range: Range<u64>, to: u64, on_release: impl FnMut(u64, u64)) {
        let Some(end) = to.checked_add(range.end - range.start) else {
            return;
        };
        let pieces = self.take(range.clone());
        self.release(to..end, on_release);
        (self.0).extend(
            pieces
                .into_iter()
                .map(|(start, it)| (start - range.start + to, it)),
        );
    }

    fn take(&mut self, range: Range<u64>) -> Vec<(u64, Piece)> {
        self.split_at(range.start);
        self.split_at(range.end);
        self.0.extract_if(range, |_, _| true).collect()
    }

    fn split_at(&mut self, address: u64) {
        let Some((&start, low)) = self.0.range_mut(..address).next_back() else {
            return;
        };
        let size = address - start;
        if size < low.size {
            let bytes = (u128::from(low.bytes) * u128::from(size) / u128::from(low.size)) as u64;
            let high = Piece {
                size: low.size - size,
                bytes: low.bytes - bytes,
                ..*low
            };
            (low.size, low.bytes) = (size, bytes);
            self.0.insert(address, high);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_released_in_proportion_and_follows_a_move() {
        let (mut blocks, mut released) = (Blocks::default(), Vec::new());
        blocks.add(100..200, 1, 1000);
        blocks.add(200..201, 2, 7);
        blocks.add(950..960, 3, 10);
        blocks.release(120..130, |block, bytes| released.push((block, bytes)));
        blocks.shift(150..250, 900, |block, bytes| released.push((block, bytes)));
        assert_eq!(released, [(1, 100), (3, 10)]);
        released.clear();
        blocks.release(0..900, |block, bytes| released.push((block, bytes)));
        blocks.release(900..u64::MAX, |block, bytes| released.push((block, bytes)));
        assert_eq!(released, [(1, 200), (1, 200), (1, 500), (2, 7)]);
        assert_eq!(blocks.len(), 0);
    }
}
