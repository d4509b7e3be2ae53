//! What an image's own tables say about an address: the function around it, and its stack frame.

use std::ops::Range;

use gimli::{CfaRule, UnwindContext};

use crate::address::ModuleOffset;
use crate::arch::{self, Step};
use crate::cfi;
use crate::elf::Image;
use crate::runtimes::{RUNTIMES, RuntimeRule};
use crate::stack::Place;
use crate::symbol_table::own_symbol;

/// Whether a function has a frame on the stack at some instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FrameState {
    /// The stack pointer is what it was at the function's first instruction.
    Absent,
    Present,
    Unknown,
}

pub(super) fn frame_state(image: &Image, address: u64) -> FrameState {
    let place = Place {
        offset: ModuleOffset(address),
        after_call: false,
    };
    let is_absent = || match RUNTIMES.iter().find_map(|it| it.rule(image, place)) {
        Some(RuntimeRule::Step(step)) => Some(step.has_no_frame()),
        Some(_) => None,
        None => {
            let (entry, mut context) = (cfi::entry(image, address).ok()??, UnwindContext::new());
            let row = entry.row(&mut context, address)?;
            // Some compilers describe no epilogue.
            if let Some(step) = Step::from_row(row)
                && arch::is_row_outdated(
                    image,
                    step,
                    row.start_address()..row.end_address(),
                    address,
                )
                && let Some(rule) = arch::rule_from_code(image, address, false, || None)
            {
                return Some(rule.step().has_no_frame());
            }
            Some(match *row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Step::is_frameless(register.0, offset)
                }
                CfaRule::Expression(_) => false,
            })
        }
    };
    match is_absent() {
        Some(true) => FrameState::Absent,
        Some(false) => FrameState::Present,
        None => FrameState::Unknown,
    }
}

/// Returns the extent of the function at `address`, by the unwind tables or a runtime's table.
pub(super) fn described_extent(image: &Image, address: u64) -> Option<Range<u64>> {
    // The entry of a signal trampoline begins a byte early, which may be inside an instruction.
    let entry = cfi::entry(image, address).ok().flatten();
    match entry.filter(|it| !it.fde.is_signal_trampoline()) {
        Some(entry) => Some(entry.fde.initial_address()..entry.fde.end_address()),
        None => RUNTIMES.iter().find_map(|runtime| {
            let (range, _) = runtime.function(image, ModuleOffset(address))?;
            Some(range.start.0..range.end.0)
        }),
    }
}

/// Returns the extent of the function that begins at `start`, without the help of a debug file.
pub(super) fn own_extent(image: &Image, start: u64) -> Option<Range<u64>> {
    let begins_there = |range: &Range<u64>| range.start == start;
    (described_extent(image, start).filter(begins_there))
        .or_else(|| Some(own_symbol(image, start)?.0).filter(begins_there))
}

/// Whether an exception may resume in the function at `address`, at code that no jump leads to.
pub(super) fn has_landing_pads(image: &Image, address: u64) -> bool {
    matches!(cfi::entry(image, address), Ok(Some(entry)) if entry.fde.lsda().is_some())
}

pub(super) fn is_goroutine_code(image: &Image, address: u64) -> bool {
    (RUNTIMES.iter()).any(|it| it.is_goroutine_code(image, ModuleOffset(address)))
}

/// Whether the code at `address` may be Go's, though no table says so. Go has no unwind tables, and
/// the C that is linked with it does.
pub(super) fn may_be_unlisted_goroutine_code(image: &Image, address: u64) -> bool {
    (RUNTIMES.iter()).any(|it| it.has_unlisted_goroutine_code(image))
        && described_extent(image, address).is_none()
}
