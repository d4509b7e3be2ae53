//! The rules that a client can break. `docs/reference/clients.md` says what to change for each.

use std::fmt;
use std::sync::Arc;

/// A rule that a client's event has broken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    ZoneOutlivesParent {
        parent: Arc<str>,
    },
    NoOpenZone {
        event: &'static str,
    },
    NotInnermostZone {
        event: &'static str,
    },
    TimeReversed {
        of: &'static str,
    },
    TimeOutOfRange,
    FrameEndWithoutStart,
    FrameStartedTwice,
    FrameKindsMixed,
    BadFrameImage,
    PlotNotFinite,
    UnknownFree,
    AllocatedTwice,
    UnknownLock,
    LockAnnouncedTwice,
    LockNotHeld {
        event: &'static str,
    },
    LockNotShared,
    FiberNotEntered,
    SectionUnpaired,
    UnknownGpuContext,
    BadGpuContext,
    GpuNotCalibrated,
    GpuTimeMissing,
    GpuTimeUnasked,
    MissingPayload {
        event: &'static str,
        payload: &'static str,
    },
    UnusedPayload {
        payload: &'static str,
    },
    UnreadableName,
    UnansweredQuery,
    UnaskedAnswer,
    TooManyNames,
    TooManyUnnamedThreads,
    TooLong {
        what: &'static str,
    },
    TooMany {
        what: &'static str,
    },
    Undecodable {
        reason: String,
    },
}

/// The text says what happened, and then what tracyd did about it.
impl fmt::Display for Rule {
    #[rustfmt::skip]
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::ZoneOutlivesParent { parent } => return write!(f, "zones ended out of order: this one was still open when \"{parent}\" ended, and ends with it"),
            Self::NoOpenZone { event } => return write!(f, "{event} without an open zone on its thread; dropped"),
            Self::NotInnermostZone { event } => return write!(f, "{event} for a zone that is not the innermost; dropped"),
            Self::TimeReversed { of } => return write!(f, "time ran backwards within a {of}; moved forward"),
            Self::TimeOutOfRange => "time outside the life of the process; moved into it",
            Self::FrameEndWithoutStart => "frame end without a start; dropped",
            Self::FrameStartedTwice => "frame start before the last frame's end; that frame ends here",
            Self::FrameKindsMixed => "frame set mixes FrameMark with FrameMarkStart or FrameMarkEnd; dropped",
            Self::BadFrameImage => "frame image of a wrong size, or for a frame that cannot take one; dropped",
            Self::PlotNotFinite => "plot value is not a finite number; dropped",
            Self::UnknownFree => "memory free without an allocation; dropped",
            Self::AllocatedTwice => "memory allocation at an address that is in use; the earlier one is freed here",
            Self::UnknownLock => "event of a lock that is not announced; dropped",
            Self::LockAnnouncedTwice => "lock announced twice; dropped",
            Self::LockNotHeld { event } => return write!(f, "{event} of a lock that the thread does not hold; dropped"),
            Self::LockNotShared => "shared use of a lock that was announced as exclusive; dropped",
            Self::FiberNotEntered => "fiber leave without an enter; dropped",
            Self::SectionUnpaired => "section enter and leave do not pair; the odd one is dropped",
            Self::UnknownGpuContext => "event of a GPU context that was not created; dropped",
            Self::BadGpuContext => "GPU context created twice, or without a type or a period; dropped",
            Self::GpuNotCalibrated => "GPU calibration of a context that was created without it; dropped",
            Self::GpuTimeMissing => "GPU time never arrived; the zone is dropped, or cut short if already shown",
            Self::GpuTimeUnasked => "GPU time for a query that no zone waits for; dropped",
            Self::MissingPayload { event, payload } => return write!(f, "{event} without the {payload} that must precede it; left out"),
            Self::UnusedPayload { payload } => return write!(f, "{payload} without the event that must follow it; dropped"),
            Self::UnreadableName => "name or source location in memory that is not mapped; a stand-in is shown",
            Self::UnansweredQuery => "query for a name went unanswered; a stand-in is shown",
            Self::UnaskedAnswer => "answer to a query that tracyd did not send; dropped",
            Self::TooManyNames => "too many names and source locations; further ones share a stand-in",
            Self::TooManyUnnamedThreads => "too many threads wait for their names; further ones keep the kernel's",
            Self::TooLong { what } => return write!(f, "{what} too long for a viewer; cut"),
            Self::TooMany { what } => return write!(f, "too many {what}; further ones are dropped"),
            Self::Undecodable { reason } => return write!(f, "stream cannot be decoded ({reason}); disconnected"),
        })
    }
}
