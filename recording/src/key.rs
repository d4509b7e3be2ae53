//! Keys, which stand for the id of a dictionary entry of any kind.

use crate::{
    CrashId, FrameId, ListingId, LocationId, ModuleId, NameId, ProcessId, SourceFileId, StackId,
    ThreadId,
};

/// The kind of a dictionary entry. Each kind has ids of its own, and its number is its tag in a
/// file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum EntryKind {
    Process,
    Thread,
    Module,
    Frame,
    Stack,
    Location,
    Name,
    Crash,
    Listing,
    SourceFile,
}

/// An id of any kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub(crate) kind: EntryKind,
    pub(crate) id: u32,
}

impl Key {
    pub(crate) fn is_frame(self) -> bool {
        self.kind == EntryKind::Frame
    }

    /// Whether what refers to it is still of use without it.
    pub(crate) fn is_optional(self) -> bool {
        matches!(self.kind, EntryKind::Listing | EntryKind::SourceFile)
    }
}

macro_rules! keys {
    ($($type:ident $kind:ident),*) => {$(
        impl From<$type> for Key {
            #[inline]
            fn from(id: $type) -> Self {
                Self { kind: EntryKind::$kind, id: id.0 }
            }
        }
    )*};
}

keys!(
    ProcessId Process, ThreadId Thread, ModuleId Module, FrameId Frame, StackId Stack,
    LocationId Location, NameId Name, CrashId Crash, ListingId Listing, SourceFileId SourceFile
);
