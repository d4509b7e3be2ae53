//! Names the frames of one program's generated code, also those that its map lists only later.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tracyd_recording::{FrameId, Recording, Symbol};
use tracyd_symbolize::SourceFrame;
use tracyd_sys::user::Owner;

use super::map::JitMap;
use super::sightings::MAX_SIGHTINGS;
use crate::symbols::batch::{FrameBatch, to_frame, unnamed};

/// At most this many frames are tried again when the map grows, which bounds memory and work.
/// Further ones keep their addresses, with a notice.
const MAX_UNNAMED: usize = 1 << 18;
/// A frame waits this long for its line before it gets an empty symbol. A JIT may run a function
/// just before it writes the line, and a viewer keeps the first answer.
const MAX_WAIT_FOR_LINE: Duration = Duration::from_millis(200);

/// The frames of one module that a [`JitMap`] has yet to name.
pub struct JitNames {
    map: Arc<JitMap>,
    /// The map's count of changes when `unnamed` were last tried.
    changes: u64,
    unnamed: FrameBatch,
    /// Unnamed frames that have no symbol yet, each with the time when it first missed.
    awaited: VecDeque<(FrameId, Instant)>,
    /// The named frames by their offsets, in case a jitdump's late record proves a name wrong.
    named: HashMap<u64, FrameId>,
    has_failed: bool,
    has_overflowed: bool,
}

impl JitNames {
    pub fn new(map: Arc<JitMap>) -> Self {
        Self {
            map,
            changes: 0,
            unnamed: FrameBatch::new(),
            awaited: VecDeque::new(),
            named: HashMap::default(),
            has_failed: false,
            has_overflowed: false,
        }
    }

    /// `is_last` says that the program has ended, and has flushed what it had buffered.
    pub fn wants_another_scan(&self, is_last: bool) -> bool {
        let may_be_wrong = self.map.has_revised() || (is_last && !self.named.is_empty());
        may_be_wrong || !self.unnamed.is_empty() || !self.awaited.is_empty()
    }

    /// Names new frames, and those that the map now has. Returns each kind of problem once.
    /// With `is_last`, no frame is left without a symbol.
    pub fn name(
        &mut self,
        mut frames: FrameBatch,
        is_last: bool,
        recording: &Recording,
        owner: &Owner,
    ) -> Option<String> {
        // Nothing would read a later line of a map that is not followed.
        let is_last = is_last || !self.map.is_followed();
        if is_last || !self.map.is_current() {
            self.map.read_all(owner);
        }
        let (new_frames, had_overflowed) = (frames.len(), self.has_overflowed);
        let (revised, changes) = (self.map.take_revised(), self.map.changes());
        if mem::replace(&mut self.changes, changes) != changes || !revised.is_empty() {
            frames.append(&mut self.unnamed);
        }
        for (offset, id) in revised.iter().filter_map(|it| self.named.remove_entry(it)) {
            recording.set_symbol(id, unnamed(self.map.mapping_at(offset)));
            frames.push((id, offset));
        }
        for (index, (id, offset)) in frames.into_iter().enumerate() {
            if let Some(function) = self.map.source(offset) {
                recording.set_symbol(id, symbol(function));
                if self.map.has_dump() && self.named.len() < MAX_SIGHTINGS {
                    self.named.insert(offset, id);
                }
            } else if self.unnamed.len() == MAX_UNNAMED {
                self.has_overflowed = true;
                recording.set_symbol(id, unnamed(self.map.mapping_at(offset)));
            } else {
                self.unnamed.push((id, offset));
                (self.awaited).extend((index < new_frames).then(|| (id, Instant::now())));
            }
        }
        let is_over = |it: &mut (_, Instant)| is_last || it.1.elapsed() > MAX_WAIT_FOR_LINE;
        while let Some((id, _)) = self.awaited.pop_front_if(is_over) {
            if recording.symbol(id).is_none() {
                let mapping = (recording.frame(id)).and_then(|it| self.map.mapping_at(it.offset));
                recording.set_symbol(id, unnamed(mapping));
            }
        }
        let path = self.map.path().display();
        if self.has_overflowed && !had_overflowed {
            return Some(format!(
                "{MAX_UNNAMED} frames of JIT code wait for {path}, and further ones keep their addresses; have the runtime write it sooner"
            ));
        }
        let problem = self.map.problem()?;
        (!mem::replace(&mut self.has_failed, true)).then(|| problem.to_owned())
    }
}

/// Makes a symbol without a range, since the frames of one function need not have neighbouring
/// offsets.
pub fn symbol(function: SourceFrame) -> Symbol {
    Symbol {
        frames: vec![to_frame(function)],
        ..Symbol::default()
    }
}

#[cfg(test)]
mod limits {
    use super::*;
    use crate::symbols::perf_map::MapWriter;

    #[test]
    fn too_many_frames_without_a_map_are_told_of_once() {
        let recording = Recording::new(Default::default(), 1 << 20);
        let mut names = JitNames::new(JitMap::new(MapWriter::without_root(), 0, None));
        let mut name = |count| {
            let frames = vec![(FrameId(1), 0); count];
            names.name(frames, false, &recording, &Owner::Current)
        };
        assert_eq!(name(MAX_UNNAMED), None);
        assert!(name(1).unwrap().contains("keep their addresses"));
        assert_eq!((name(1), names.unnamed.len()), (None, MAX_UNNAMED));
    }
}
