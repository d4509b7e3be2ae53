//! A frame set is continuous, or alternates between start and end. A frame has one image at most.

use std::collections::BTreeSet;

use tracyd_recording::{Event, FrameMark, NameId, Time};

use super::checker::Checker;
use super::rule::Rule;

/// An image may belong this many frames back or ahead, and is otherwise dropped as a fault. A stock
/// client names up to 255 back, and compresses the image on another thread.
const MAX_IMAGE_DISTANCE: u32 = 1 << 16;

/// The position in the main frame set, and the frames that have an image.
pub struct Frames {
    /// The client's numbers of the lane's first main frame, and of the current one.
    first: u64,
    current: u64,
    pictured: BTreeSet<u64>,
}

impl Frames {
    pub fn after(unseen: u64) -> Self {
        Self {
            first: unseen,
            current: unseen,
            pictured: BTreeSet::new(),
        }
    }
}

impl Checker<'_, Frames> {
    pub fn mark(&mut self, time: Time, set: Option<NameId>, mark: FrameMark) {
        let last = self.out.lane.state().frame_set(set).copied();
        let previous = last.map(|last| last.last_mark);
        let is_continuous = set.is_none() || previous.unwrap_or(mark) == FrameMark::Boundary;
        if is_continuous != (mark == FrameMark::Boundary) {
            return self.out.fault(Rule::FrameKindsMixed, None);
        }
        let is_started = previous == Some(FrameMark::Start);
        if mark == FrameMark::End && !is_started {
            return match previous {
                Some(_) => self.out.fault(Rule::FrameEndWithoutStart, None),
                None => self.out.unpaired(Rule::FrameEndWithoutStart, None),
            };
        }
        let previous_time = last.map_or(0, |last| last.last_time);
        let time = self.out.in_order(time, previous_time, "frame set");
        if mark == FrameMark::Start && is_started {
            self.out.fault(Rule::FrameStartedTwice, None);
            let mark = FrameMark::End;
            self.out.lane.push(&Event::Frame { time, set, mark });
        }
        if self.out.lane.push(&Event::Frame { time, set, mark }) && set.is_none() {
            self.state.current = self.state.current.saturating_add(1);
        }
    }

    pub fn image(&mut self, frame: u32, size: (u16, u16), flip: bool, pixels: &[u8]) {
        let (frames, frame, (width, height)) = (&mut *self.state, u64::from(frame), size);
        if frame < frames.first {
            return self.out.unpaired(Rule::BadFrameImage, None);
        }
        // DXT1 packs four by four pixels into eight bytes.
        let is_whole = (width | height) % 4 == 0
            && !pixels.is_empty()
            && pixels.len() == usize::from(width) * usize::from(height) / 2;
        let is_near = |frame: u64| frame.abs_diff(frames.current) <= MAX_IMAGE_DISTANCE.into();
        if !is_whole || !is_near(frame) || !frames.pictured.insert(frame) {
            return self.out.fault(Rule::BadFrameImage, None);
        }
        while frames.pictured.first().is_some_and(|&old| !is_near(old)) {
            frames.pictured.pop_first();
        }
        self.out.lane.push(&Event::FrameImage {
            offset: frame.wrapping_sub(frames.current) as i32,
            width,
            height,
            flip,
            pixels,
        });
    }
}
