//! The frame sets of one lane.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use tracyd_protocol::{Encoder, FrameMarkKind, Item};
use tracyd_recording::{FrameMark, NameId};

use super::names::{TitleKind, UNKNOWN};
use super::omissions::Omission;
use super::output::{Output, Ticks};
use super::timeline::Timeline;

/// The viewer's own set, which the first lane to mark a main frame gets.
const MAIN: u64 = 0;
/// A client's image is at most 255 frames late.
const REMEMBERED_IMAGES: usize = 1024;

/// The frame sets of one lane, as the viewer knows them.
#[derive(Default)]
pub struct FrameSets {
    /// The key is the name, and whether one frame's end is the next one's start.
    sets: HashMap<(Option<NameId>, bool), FrameSet>,
    /// The latest main frames that have an image.
    images: BTreeSet<u32>,
}

struct FrameSet {
    name: u64,
    latest: Ticks,
    marks: u64,
    is_open: bool,
}

impl FrameSets {
    pub fn mark(
        &mut self,
        time: Ticks,
        name: Option<NameId>,
        mark: FrameMark,
        owner: &str,
        t: &mut Timeline,
    ) -> Option<()> {
        let set = self.set(name, mark == FrameMark::Boundary, owner, t)?;
        set.latest = set.latest.max(time);
        match mark {
            FrameMark::Boundary => set.send(FrameMarkKind::Continuous, &mut t.out),
            FrameMark::Start => {
                set.end(&mut t.out);
                set.send(FrameMarkKind::Start, &mut t.out);
            }
            FrameMark::End if set.is_open => set.end(&mut t.out),
            FrameMark::End => return t.out.omit(Omission::Unpaired),
        }
        if set.marks == 1 && set.name != MAIN {
            t.nameless_frame_sets.insert(set.name);
        }
        Some(())
    }

    pub fn image(
        &mut self,
        offset: i32,
        (width, height, flip): (u16, u16, bool),
        pixels: &[u8],
        owner: &str,
        t: &mut Timeline,
    ) -> Option<()> {
        // DXT1 has 8 bytes for each block of 4 by 4 pixels.
        let is_whole = width % 4 == 0
            && height % 4 == 0
            && pixels.len() == usize::from(width) * usize::from(height) / 2
            && (1..=Encoder::MAX_DATA_SIZE).contains(&pixels.len());
        let set = self.set(None, true, owner, t)?;
        let frame = set
            .marks
            .checked_add_signed(offset.into())
            .filter(|_| is_whole && set.name == MAIN);
        let frame = frame
            .and_then(|frame| frame.try_into().ok())
            .filter(|&frame| self.claim_image(frame));
        let frame = frame.or_else(|| t.out.omit(Omission::FrameImages))?;
        t.out.send(Item::FrameImageData(pixels));
        t.out.send(Item::FrameImage {
            frame,
            width,
            height,
            flip,
        });
        Some(())
    }

    fn set(
        &mut self,
        name: Option<NameId>,
        is_continuous: bool,
        owner: &str,
        t: &mut Timeline,
    ) -> Option<&mut FrameSet> {
        let entry = match self.sets.entry((name, is_continuous)) {
            Entry::Occupied(known) => return Some(known.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let name = match name.map(|name| t.recording.name(name).unwrap_or(UNKNOWN.into())) {
            None if is_continuous && !std::mem::replace(&mut t.issued.main_frames, true) => MAIN,
            name => t.names.issue_title(
                TitleKind::FrameSet,
                name.as_deref().unwrap_or("Frame"),
                owner,
                &mut t.out,
            )?,
        };
        Some(entry.insert(FrameSet {
            name,
            latest: t.out.earliest_frame,
            marks: 0,
            is_open: false,
        }))
    }

    /// Whether `frame` surely has no image yet.
    fn claim_image(&mut self, frame: u32) -> bool {
        let is_new = self.images.insert(frame);
        let forgotten = (self.images.len() > REMEMBERED_IMAGES).then(|| self.images.pop_first());
        is_new && forgotten.flatten() != Some(frame)
    }
}

impl FrameSet {
    fn end(&mut self, out: &mut Output) {
        if self.is_open {
            self.send(FrameMarkKind::End, out);
        }
    }

    fn send(&mut self, kind: FrameMarkKind, out: &mut Output) {
        self.marks += 1;
        self.is_open = kind == FrameMarkKind::Start;
        out.send(Item::FrameMark {
            time: self.latest,
            name: self.name,
            kind,
        });
    }
}
