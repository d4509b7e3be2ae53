//! A recording in the formats of other tools.

mod flame;
mod folded;
mod perfetto;
mod pprof;
mod protobuf;
mod zone_labels;

use std::io::{self, Write};
use std::rc::Rc;

use tracyd_recording::{Frame, FrameId, Recording, Stack, StackEnd, StackId};

use self::folded::Folded;
use self::pprof::Pprof;
use crate::names::{FrameNames, TRUNCATED, root_name};
use crate::stacks::stack_of;
use crate::{NoMatch, Scope};

/// What an export lists for a stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entry {
    Frame(FrameId),
    /// Stands outermost, and says that callers are or may be missing, or why there are none.
    Caveat(&'static str),
}

impl Entry {
    /// Innermost first.
    fn all_of(stack: &Stack) -> impl DoubleEndedIterator<Item = Self> {
        let caveat = match stack.end {
            StackEnd::Complete => None,
            StackEnd::CompleteByFramePointers => Some("[by frame pointers]"),
            end => root_name(end).or(Some(TRUNCATED)),
        };
        let frames = stack.frames.iter().copied().map(Self::Frame);
        frames.chain(caveat.map(Self::Caveat))
    }

    fn place(self, recording: &Recording) -> Option<Frame> {
        match self {
            Self::Frame(id) => recording.frame(id),
            Self::Caveat(_) => None,
        }
    }

    /// Innermost first.
    fn functions(self, recording: &Recording, names: &mut FrameNames) -> Rc<[usize]> {
        match self {
            Self::Frame(id) => names.of_frame(recording, id),
            Self::Caveat(text) => [names.number(text.into())].into(),
        }
    }
}

/// A format that a recording can be exported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Folded,
    Svg,
    Pprof,
    Perfetto,
}

/// An export that can no longer be refused, so its file may now be replaced.
pub struct Export<'a> {
    scope: &'a Scope<'a>,
    content: Content,
}

/// What an export holds until it is written. A profile takes memory for each distinct stack, but a
/// timeline is read while it is written.
enum Content {
    Folded(Folded),
    Svg(Folded),
    Pprof(Pprof),
    Perfetto,
}

impl<'a> Export<'a> {
    pub fn new(scope: &'a Scope<'a>, format: Format) -> Result<Self, NoMatch> {
        let content = match format {
            Format::Folded => Content::Folded(Folded::of(scope)),
            Format::Svg => Content::Svg(Folded::of(scope)),
            Format::Pprof => Content::Pprof(Pprof::of(scope)),
            Format::Perfetto => Content::Perfetto,
        };
        if matches!(&content, Content::Svg(folded) if folded.lines.is_empty()) {
            return Err(NoMatch(match scope.filter.off_cpu {
                true => "there are no waits to draw; widen the filters, or drop --off-cpu".into(),
                false => "there are no samples to draw; widen the filters, or try --off-cpu".into(),
            }));
        }
        Ok(Self { scope, content })
    }

    /// Makes many small writes, so `out` should be buffered.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match &self.content {
            Content::Folded(folded) => folded.write(out),
            Content::Svg(folded) => flame::write(self.scope, folded, out),
            Content::Pprof(profile) => profile.write(self.scope, out),
            Content::Perfetto => perfetto::write(self.scope, out),
        }
    }
}

/// Returns the stack, or an empty and truncated one for a wait that has none.
fn stack_or_cut(recording: &Recording, id: Option<StackId>) -> Stack {
    let cut = || Stack {
        frames: Default::default(),
        end: StackEnd::Truncated,
    };
    id.map_or_else(cut, |id| stack_of(recording, id))
}
