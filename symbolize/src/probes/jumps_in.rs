//! Searches a whole file for the code that may jump into some pieces of code.
//!
//! A cold part can have several entries, and nothing in a stripped file says whose part it is.

use std::ops::Range;

use crate::arch::{self, MachineCode};
use crate::elf::Image;

/// This much code is searched at most, which takes a few seconds. Jumps in the rest are missed.
const MAX_SEARCHED_BYTES: u64 = 512 << 20;
/// The code is read in steps of this size.
const STEP_BYTES: u64 = 1 << 20;
/// Bounds the memory of each kind of result. Further jumps are missed.
const MAX_JUMPS: usize = 1 << 20;

/// Returns the addresses that may hold a jump from elsewhere into one of the sorted `pieces`. Direct
/// jumps come first, and then all that may be those of a `switch`.
pub(super) fn possible_jumps_into(image: &Image, pieces: &[Range<u64>]) -> Vec<u64> {
    let enters = |jump, target| {
        let piece = pieces[..pieces.partition_point(|it| it.start <= target)].last();
        piece.is_some_and(|it| it.contains(&target) && !it.contains(&jump))
    };
    let segments = image.segments().iter().filter(|it| it.executable);
    let steps = segments.flat_map(|it| {
        (it.module_offset.0..it.module_offset.0.saturating_add(it.size))
            .step_by(STEP_BYTES as usize)
    });
    let (mut direct, mut indirect) = (Vec::new(), Vec::new());
    for start in steps.take((MAX_SEARCHED_BYTES / STEP_BYTES) as usize) {
        let code = image.code(start, STEP_BYTES + arch::MAX_JUMP_BYTES);
        for (jump, target) in arch::possible_jumps(&code, start) {
            let found = match target {
                Some(target) if enters(jump, target) => &mut direct,
                Some(_) => continue,
                None => &mut indirect,
            };
            if found.len() < MAX_JUMPS {
                found.push(jump);
            }
        }
    }
    [direct, indirect].concat()
}
