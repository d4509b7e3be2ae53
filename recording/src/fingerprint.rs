//! Tells stacks apart without a copy of their frames, which would not stay in the CPU's cache.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::RandomState;

use crate::{Frame, StackEnd};

/// Two hashes of a stack, with different seeds. No session has enough stacks for two to share both.
pub(crate) type Fingerprint = [u64; 2];

/// Its seeds are random, so that no program can choose stacks that collide.
#[derive(Default)]
pub(crate) struct Fingerprinter([RandomState; 2]);

impl Fingerprinter {
    pub fn of(&self, frames: &[Frame], end: StackEnd) -> Fingerprint {
        let mut hashers = self.0.each_ref().map(BuildHasher::build_hasher);
        for frame in frames {
            let word = u128::from(frame.module.0) << u64::BITS | u128::from(frame.offset);
            hashers.iter_mut().for_each(|it| it.write_u128(word));
        }
        hashers.map(|mut hasher| {
            (frames.len(), end).hash(&mut hasher);
            hasher.finish()
        })
    }
}
