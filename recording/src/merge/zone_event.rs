//! The events of zones and fibers, in a form that outlives their batch.

use crate::{Event, ThreadId};

/// An event of a zone or a fiber that owns its text.
pub(super) enum ZoneEvent {
    Plain(Event<'static>),
    Text(ThreadId, Box<str>),
    Name(ThreadId, Box<str>),
}

impl ZoneEvent {
    /// Returns `None` for an event of another kind.
    #[rustfmt::skip]
    pub fn new(event: &Event) -> Option<Self> {
        use Event::*;
        Some(Self::Plain(match *event {
            ZoneText { thread, text } => return Some(Self::Text(thread, text.into())),
            ZoneName { thread, name } => return Some(Self::Name(thread, name.into())),
            ZoneBegin { time, thread, location, stack } => ZoneBegin { time, thread, location, stack },
            ZoneEnd { time, thread } => ZoneEnd { time, thread },
            ZoneValue { thread, value } => ZoneValue { thread, value },
            ZoneColor { thread, color } => ZoneColor { thread, color },
            ZoneCut { thread } => ZoneCut { thread },
            FiberEnter { time, thread, fiber, group } => FiberEnter { time, thread, fiber, group },
            FiberLeave { time, thread } => FiberLeave { time, thread },
            _ => return None,
        }))
    }

    pub fn event(&self) -> Event<'_> {
        match *self {
            Self::Plain(event) => event,
            Self::Text(thread, ref text) => Event::ZoneText { thread, text },
            Self::Name(thread, ref name) => Event::ZoneName { thread, name },
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(_) => size_of::<Self>(),
            Self::Text(_, text) | Self::Name(_, text) => size_of::<Self>() + text.len(),
        }
    }
}

/// The thread or the fiber whose zone the event is about.
#[inline]
pub(super) fn zone_thread(event: &Event) -> Option<ThreadId> {
    match *event {
        Event::ZoneBegin { thread, .. }
        | Event::ZoneEnd { thread, .. }
        | Event::ZoneText { thread, .. }
        | Event::ZoneName { thread, .. }
        | Event::ZoneValue { thread, .. }
        | Event::ZoneColor { thread, .. }
        | Event::ZoneCut { thread } => Some(thread),
        _ => None,
    }
}
