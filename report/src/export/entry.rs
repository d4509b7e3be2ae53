//! The entries that exports list for a stack.

use std::rc::Rc;

use tracyd_recording::{Frame, FrameId, Recording, StackId};

use crate::ClientPool;
use crate::names::{FrameLine, NameTable, TRUNCATED, frame_lines, root_name};
use crate::stacks::stack_of;

/// What an export lists for a stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StackEntry {
    Frame(FrameId),
    /// Stands outermost, and says that callers are missing, or why there are none.
    Caveat(&'static str),
    /// Stands outside all else in a stack of a Tracy client's allocations.
    Pool(ClientPool),
}

impl StackEntry {
    /// Innermost first. A wait that has no stack counts as truncated.
    pub fn all_of(
        recording: &Recording,
        stack: Option<StackId>,
        pool: Option<ClientPool>,
    ) -> Vec<Self> {
        let stack = stack.map(|id| stack_of(recording, id));
        let caveat = match stack.as_ref().map(|it| it.end) {
            Some(end) if end.is_complete() => None,
            _ if pool.is_some() => None,
            end => end.and_then(root_name).or(Some(TRUNCATED)),
        };
        let frames = stack
            .iter()
            .flat_map(|it| it.frames.iter().copied().map(Self::Frame));
        frames
            .chain(caveat.map(Self::Caveat))
            .chain(pool.map(Self::Pool))
            .collect()
    }

    pub fn frame(self) -> Option<FrameId> {
        match self {
            Self::Frame(id) => Some(id),
            Self::Caveat(_) | Self::Pool(_) => None,
        }
    }

    pub fn place(self, recording: &Recording) -> Option<Frame> {
        recording.frame(self.frame()?)
    }

    /// Innermost first.
    pub fn lines(self, recording: &Recording) -> Vec<FrameLine> {
        match self {
            Self::Frame(id) => frame_lines(recording, id),
            Self::Caveat(text) => vec![FrameLine::bare(text.into())],
            Self::Pool(pool) => vec![FrameLine::bare(pool.label(recording))],
        }
    }

    /// Innermost first.
    pub fn functions(self, recording: &Recording, names: &mut NameTable) -> Rc<[usize]> {
        match self {
            Self::Frame(id) => names.of_frame(recording, id),
            _ => self
                .lines(recording)
                .into_iter()
                .map(|it| names.number(it.function))
                .collect(),
        }
    }
}
