//! Gives each zone the name under which reports list it.

use tracyd_recording::{Event, LaneId, Origin, PairedZone, Recording, Time, ZonePairer};

use crate::names::NameTable;

/// Bounds the memory for a program that puts ids in the names of its zones. Past this many names,
/// a zone that is renamed as it runs goes by its place in the source, and a note counts those.
pub(crate) const MAX_NAMES: usize = 16_384;

/// A zone whose `data` is the number of its name in [`NamedZones::names`].
pub(crate) type NamedZone = PairedZone<usize>;

/// Turns events into whole zones with their names.
#[derive(Default)]
pub(crate) struct NamedZones {
    pub names: NameTable,
    /// How many renames were ignored because of [`MAX_NAMES`].
    pub ignored_renames: u64,
    pairer: ZonePairer<usize>,
}

impl NamedZones {
    /// Returns the zone that the event ends, if it ends one.
    #[inline]
    pub fn add(
        &mut self,
        recording: &Recording,
        lane: LaneId,
        origin: Origin,
        event: &Event,
    ) -> Option<NamedZone> {
        if let Event::ZoneName { thread, name } = *event {
            let has_room = self.names.texts.len() < MAX_NAMES;
            let known = self.names.find(name);
            let name = known.or_else(|| has_room.then(|| self.names.number(name.into())));
            self.ignored_renames += u64::from(name.is_none());
            *self.pairer.innermost(lane, thread)? = name?;
            return None;
        }
        let name_of = |location| self.names.of_zone(recording, location);
        self.pairer.add(lane, origin, event, name_of)
    }

    /// Ends the zones that are still open, as in a live recording.
    pub fn close_all(&mut self, time: Time) -> Vec<NamedZone> {
        self.pairer.close_all(time)
    }
}
