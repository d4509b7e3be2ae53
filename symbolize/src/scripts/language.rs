//! The interface between script frames and an interpreter's plug-in.

use std::ops::Range;

use super::entries::{RawFrame, State};
use crate::address::ProcessAddress;
use crate::elf::Image;

/// A release, as its major, minor and patch numbers.
pub(crate) type Version = [u8; 3];

/// What an image tells of the interpreter in it.
pub(crate) struct Build {
    /// A stripped program that has the interpreter linked in may not tell.
    pub version: Option<Version>,
    /// Whether the reader knows this version's layout.
    pub is_supported: bool,
    /// The code that executes bytecode, as far as it is known.
    pub dispatch_loop: Vec<Range<u64>>,
}

/// A native frame, as one language sees it.
#[derive(Clone, Copy)]
pub(crate) struct NativeFrame<'a> {
    pub stack_pointer: ProcessAddress,
    /// The language's interpreter, if the frame is in its image.
    pub build: Option<&'a Build>,
    pub is_dispatch_loop: bool,
}

/// Says which native frame runs some frames of a state.
pub(crate) struct Placement {
    /// This is the number of native frames if the frame lies beyond their end.
    pub native: usize,
    pub state: usize,
    pub frames: Range<usize>,
}

/// What a runtime knows about its interpreter, beyond what its `reader.h` does.
pub(crate) trait Language: Sync {
    fn name(&self) -> &'static str;

    /// Its bit of `enum language` in `reader.h`.
    fn id(&self) -> u32;

    /// Looks for the interpreter in an image. This is asked of all that a process maps.
    fn recognize(&self, image: &Image) -> Option<Build>;

    /// Whether a file of this name holds nothing but the interpreter and its standard library.
    fn is_own_file(&self, file_name: &str) -> bool;

    /// In any other file, whether a function of this name is the interpreter's. `None` leaves that to
    /// its neighbours.
    fn is_own_function(&self, name: &[u8]) -> Option<bool>;

    /// Whether a stack keeps the function through which a host has entered the language's library.
    fn shows_entry(&self) -> bool {
        true
    }

    /// Returns a frame's function and file.
    fn names(&self, frame: &RawFrame) -> (String, String);

    /// Returns a frame's current line, or 0. It may read all of the frame's tables.
    fn line(&self, frame: &RawFrame, _version: u32) -> u32 {
        frame.line
    }

    /// Matches the states' frames with native ones. Each state's placements come innermost first. By
    /// default, each group of frames belongs to the native frame that holds its anchor.
    fn place(&self, states: &[&State], native: &[NativeFrame]) -> Vec<Placement> {
        let placements =
            (states.iter().enumerate()).map(|(index, it)| by_anchors(index, it, native));
        placements.flatten().collect()
    }
}

fn by_anchors(index: usize, state: &State, native: &[NativeFrame]) -> Vec<Placement> {
    let (groups, anchors) = (state.groups(), &state.anchors);
    // A call that is just beginning or ending may have only its group or only its anchor, so the lists
    // are matched from their outer ends if they have them.
    let missing_anchors = match state.is_cut {
        true => 0,
        false => groups.len().cast_signed() - anchors.len().cast_signed(),
    };
    let (mut placements, mut from) = (Vec::new(), 0);
    for (number, frames) in groups.into_iter().enumerate() {
        let outer = &native[from..];
        let found = match anchors.get(number.saturating_add_signed(-missing_anchors)) {
            Some(anchor) => (outer.windows(2))
                .position(|pair| (pair[0].stack_pointer..pair[1].stack_pointer).contains(anchor))
                .or_else(|| (*anchor >= outer.last()?.stack_pointer).then_some(outer.len()))
                .or(outer.is_empty().then_some(0)),
            None => {
                let passed = usize::from(!placements.is_empty());
                (passed..outer.len()).find(|&it| outer[it].is_dispatch_loop)
            }
        };
        if let Some(found) = found.filter(|_| !frames.is_empty()) {
            from += found;
            placements.push(Placement {
                native: from,
                state: index,
                frames,
            });
        }
    }
    placements
}
