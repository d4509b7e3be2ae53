//! Turns one program's present calls into frames, each counted once.

use std::mem;
use std::sync::Arc;

use tracyd_recording::{Event, FrameMark, NameId, Time};

use super::lazy_lane::LazyLane;

const SECOND: Time = 1_000_000_000;
/// A Tracy client's own frames arrive within this long, if it has any.
const CLIENT_TIME: Time = 3 * SECOND;
/// Another source takes over once it has gone on alone for this long, and for this many frames. A
/// source that only lags behind never does.
const TAKEOVER_TIME: Time = SECOND / 2;
const TAKEOVER_FRAMES: usize = 8;

/// The frames of one program. One graphics API may present through another, so only the source that
/// is hit first counts.
#[derive(Default)]
pub struct Frames {
    source: Option<Arc<str>>,
    /// The marks of one other source since the last of `source`.
    rival: Option<(Arc<str>, Vec<Time>)>,
    /// Marks that wait until it is known whether the program's Tracy client has frames. One without
    /// a kind is a cut.
    held: Vec<(Time, Option<FrameMark>)>,
    is_default: bool,
    state: State,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Undecided,
    /// The marks go to this set, or with `None`, to the main frames.
    Marking(Option<NameId>),
    /// The client's frames have taken the place of these.
    Replaced,
}

/// What is known of a program's Tracy client.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    None,
    MayMarkFrames,
    MarksFrames,
}

impl Frames {
    pub fn mark(&mut self, time: Time, source: &Arc<str>, is_default: bool) {
        self.is_default = is_default;
        if self.source.get_or_insert_with(|| source.clone()) == source {
            self.rival = None;
            return self.held.push((time, Some(FrameMark::Boundary)));
        }
        let (rival, marks) = self
            .rival
            .get_or_insert_with(|| (source.clone(), Vec::new()));
        if rival == source {
            marks.push(time);
            if marks.len() >= TAKEOVER_FRAMES && marks[0] + TAKEOVER_TIME <= time {
                self.held
                    .extend(marks.iter().map(|&it| (it, Some(FrameMark::Boundary))));
                (self.source, self.rival) = (Some(source.clone()), None);
            }
        }
    }

    /// Notes that marks may be missing from here on.
    pub fn cut(&mut self, time: Time) {
        self.held.push((time, None));
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Records the marks that need not wait any longer. Returns true once, when the client's frames
    /// have taken their place.
    pub fn release(&mut self, lane: &mut LazyLane, time: Time, client: Client) -> bool {
        let Some((&(first, _), source)) = self.held.first().zip(self.source.as_ref()) else {
            return false;
        };
        let before = self.state;
        self.state = match (before, client) {
            (_, Client::MarksFrames) if self.is_default => State::Replaced,
            (State::Undecided | State::Marking(None), Client::MarksFrames) => {
                State::Marking(Some(lane.get().intern_name(source)))
            }
            (State::Undecided, Client::MayMarkFrames) if time < first + CLIENT_TIME => {
                return false;
            }
            (State::Undecided, _) => State::Marking(None),
            (state, _) => state,
        };
        for (time, mark) in mem::take(&mut self.held) {
            if let State::Marking(set) = self.state {
                lane.get()
                    .push(&mark.map_or(Event::FrameCut { time }, |mark| Event::Frame {
                        time,
                        set,
                        mark,
                    }));
            }
        }
        self.state == State::Replaced && before != State::Replaced
    }
}
