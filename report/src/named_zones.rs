//! Gives each zone the name under which reports list it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_recording::{
    Event, LaneId, LocationId, Origin, PairedZone, Recording, Time, ZonePairer,
};

use crate::names::{NameTable, UNKNOWN};

/// Bounds the memory for a program that puts ids in the names of its zones. Past this many names, a
/// zone goes by its place in the source, and a note counts those.
pub(crate) const MAX_NAMES: usize = 16_384;
/// This stands for the zones of further places, once those have taken as many names again.
const OTHER_ZONES: &str = "[other zones]";

/// A zone whose `data` is the number of its name in [`NamedZones::names`].
pub(crate) type NamedZone = PairedZone<usize>;

/// Turns events into whole zones with their names.
#[derive(Default)]
pub(crate) struct NamedZones {
    pub names: NameTable,
    locations: Locations,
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
            self.locations.ignored_names += u64::from(name.is_none());
            *self.pairer.innermost(lane, thread)? = name?;
            return None;
        }
        let name_of = |location| self.locations.name(recording, &mut self.names, location);
        self.pairer.add(lane, origin, event, name_of)
    }

    pub fn name_of(&mut self, recording: &Recording, location: LocationId) -> usize {
        self.locations.name(recording, &mut self.names, location)
    }

    /// How many zones do not go by their own names, because of [`MAX_NAMES`].
    pub fn ignored_names(&self) -> u64 {
        self.locations.ignored_names
    }

    /// Ends the zones that are still open, as in a live recording.
    pub fn close_all(&mut self, time: Time) -> Vec<NamedZone> {
        self.pairer.close_all(time)
    }
}

/// The names of the locations at which zones begin.
#[derive(Default)]
pub(crate) struct Locations {
    /// It holds only the locations that go by their own names, and only so many of those.
    numbers: HashMap<LocationId, usize>,
    /// The files and lines that have given a name.
    places: HashSet<(Arc<str>, u32)>,
    ignored_names: u64,
}

impl Locations {
    #[inline]
    pub fn name(&mut self, recording: &Recording, names: &mut NameTable, id: LocationId) -> usize {
        match self.numbers.get(&id) {
            Some(&number) => number,
            None => self.look_up(recording, names, id),
        }
    }

    /// The first name of each place is kept past [`MAX_NAMES`], so that one place with ever new names
    /// takes no name from the others.
    fn look_up(&mut self, recording: &Recording, names: &mut NameTable, id: LocationId) -> usize {
        let Some(location) = recording.location(id) else {
            return names.number(UNKNOWN.into());
        };
        let (name, count) = (location.zone_name(), names.texts.len());
        let has_room = count < 2 * MAX_NAMES;
        let is_first_of_place =
            has_room && self.places.insert((location.file.clone(), location.line));
        if count < MAX_NAMES || is_first_of_place || names.find(name).is_some() {
            let number = names.number(name.clone());
            if self.numbers.len() < 4 * MAX_NAMES {
                self.numbers.insert(id, number);
            }
            return number;
        }
        self.ignored_names += 1;
        let fits = has_room || names.find(&location.function).is_some();
        names.number(match fits && !location.function.is_empty() {
            true => location.function,
            false => OTHER_ZONES.into(),
        })
    }
}
