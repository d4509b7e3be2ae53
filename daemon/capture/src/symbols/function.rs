//! What the symbol view shows of one function, in a session and in a replay alike.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use tracyd_recording::{
    FrameId, ListingBuilder, MAX_LISTING_CODE, ModuleId, ModuleKind, Recording, StackId,
};
use tracyd_symbolize::ModuleOffset;

use super::batch::to_symbol;
use super::shared_symbols::SharedSymbols;

/// A listing takes about this many times the size of its code.
const LISTING_FACTOR: u64 = 8;
const READABLE_BY_ALL: u32 = 0o004;

/// The range of offsets that one function takes in its module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Function {
    pub module: ModuleId,
    pub start: u64,
    pub size: u64,
}

/// The reason why a function has no listing.
#[derive(Clone, Copy, PartialEq)]
pub enum Unlisted {
    NoRoom,
    NoTime,
    Unreadable,
}

impl Function {
    /// Builds the function's listing, if that is likely to fit in `recording`, and returns it with
    /// the paths of its source files.
    pub fn read(
        self,
        symbols: &SharedSymbols,
        recording: &Recording,
        is_late: impl Fn() -> bool,
    ) -> Result<(ListingBuilder, BTreeSet<Arc<str>>), Unlisted> {
        let Self { start, size, .. } = self;
        if !(1..=MAX_LISTING_CODE).contains(&size) {
            return Err(Unlisted::Unreadable);
        } else if size * LISTING_FACTOR > recording.listing_room() {
            return Err(Unlisted::NoRoom);
        }
        let code = symbols
            .lock_with_low_priority()
            .function_code(ModuleOffset(start), size);
        let code = code.ok_or(Unlisted::Unreadable)?;
        let mut builder = ListingBuilder::new(self.module, start, code.bytes);
        let mut paths = BTreeSet::new();
        for ModuleOffset(offset) in code.offsets {
            if is_late() {
                return Err(Unlisted::NoTime);
            }
            let resolved = symbols
                .lock_with_low_priority()
                .resolve(ModuleOffset(offset));
            let symbol = resolved.map(to_symbol).unwrap_or_default();
            if !builder.add(offset, &symbol) {
                return Err(Unlisted::NoRoom);
            }
            if offset.wrapping_sub(start) < size {
                paths.extend(symbol.frames.into_iter().map(|frame| frame.file));
            }
        }
        Ok((builder, paths))
    }
}

/// Returns a stack's innermost frame outside the kernel, if that lies in an ELF file. Only such
/// code gets listings.
pub fn innermost_of_program(recording: &Recording, stack: StackId) -> Option<FrameId> {
    for &id in &*recording.stack(stack)?.frames {
        match recording.module(recording.frame(id)?.module)?.kind {
            ModuleKind::Kernel => {}
            kind => return (kind == ModuleKind::Elf).then_some(id),
        }
    }
    None
}

/// Lists the frames of a stack that lie in ELF files, innermost first.
pub fn frames_in_files(recording: &Recording, stack: StackId) -> impl Iterator<Item = FrameId> {
    let frames = recording
        .stack(stack)
        .map_or(Vec::new(), |it| it.frames.to_vec());
    let module = |id| recording.module(recording.frame(id)?.module);
    frames
        .into_iter()
        .filter(move |&id| module(id).is_some_and(|it| it.kind == ModuleKind::Elf))
}

/// Whether a source file that a binary or a process of the user `uid` names may be recorded.
/// Recordings get shared, so one user's program must not pull another's private file into one.
pub fn may_name(uid: Option<u32>, source: &Metadata) -> bool {
    [Some(0), Some(source.uid())].contains(&uid) || source.mode() & READABLE_BY_ALL != 0
}
