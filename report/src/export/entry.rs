//! The entries that exports list for a stack.

use std::rc::Rc;

use tracyd_recording::{Frame, FrameId, Recording, Stack, StackEnd, StackId};

use crate::names::{NameTable, TRUNCATED, root_name};
use crate::stacks::stack_of;

/// What an export lists for a stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StackEntry {
    Frame(FrameId),
    /// Stands outermost, and says that callers are or may be missing, or why there are none.
    Caveat(&'static str),
}

impl StackEntry {
    /// Innermost first.
    pub fn all_of(stack: &Stack) -> impl DoubleEndedIterator<Item = Self> {
        let caveat = match stack.end {
            StackEnd::Complete => None,
            StackEnd::CompleteByFramePointers => Some("[by frame pointers]"),
            end => root_name(end).or(Some(TRUNCATED)),
        };
        let frames = stack.frames.iter().copied().map(Self::Frame);
        frames.chain(caveat.map(Self::Caveat))
    }

    pub fn place(self, recording: &Recording) -> Option<Frame> {
        match self {
            Self::Frame(id) => recording.frame(id),
            Self::Caveat(_) => None,
        }
    }

    /// Innermost first.
    pub fn functions(self, recording: &Recording, names: &mut NameTable) -> Rc<[usize]> {
        match self {
            Self::Frame(id) => names.of_frame(recording, id),
            Self::Caveat(text) => [names.number(text.into())].into(),
        }
    }
}

/// Returns the stack, or an empty and truncated one for a wait that has none.
pub(super) fn stack_or_cut(recording: &Recording, id: Option<StackId>) -> Stack {
    let cut = || Stack {
        frames: Default::default(),
        end: StackEnd::Truncated,
    };
    id.map_or_else(cut, |id| stack_of(recording, id))
}
