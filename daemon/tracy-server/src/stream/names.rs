//! The strings and source locations that one viewer has ids for.
//!
//! Each is copied when its id is issued, since the recording may drop it before the viewer asks.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_common::cached_map::CachedMap;
use tracyd_protocol::Item;
use tracyd_recording::{Location, LocationId, Recording};

use super::omissions::Omission;
use super::output::{MAX_TEXT_SIZE, Output, clip};

/// The viewer has two tables of locations, each just under 2^15 long: one for those that it asks
/// for by id, and one for those that come with each zone. Further locations share one entry and are
/// counted, but their zones keep their names.
const MAX_LOCATIONS: usize = 32_760;
/// Three texts of this size fit in one payload. A longer one is cut.
const MAX_PAYLOAD_TEXT_SIZE: usize = 20_000;
/// Keeps the ids of plots, frame sets and pools apart from those of plain strings.
const FIRST_TITLE: u64 = 1 << 40;
/// Bounds the names of plots, frame sets, pools and parameters, which outlast their clients. The
/// events of further ones are counted.
const MAX_TITLE_BYTES: usize = 64 << 20;
const TITLE_OVERHEAD: usize = 128;
const SHARED_LOCATION: u64 = 1;

/// How a zone tells the viewer its location.
pub enum ZoneLocation {
    Id(u64),
    /// The payload was sent.
    Payload,
    /// It has the location of all that found no room, and goes by this name.
    Shared(u64, Arc<str>),
}

impl ZoneLocation {
    pub fn id(&self) -> Option<u64> {
        match *self {
            Self::Id(id) | Self::Shared(id, _) => Some(id),
            Self::Payload => None,
        }
    }
}

/// The kind of thing that a title names. The viewer merges two of one kind that have the same
/// title.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TitleKind {
    Plot,
    FrameSet,
    Pool,
}

/// The strings, titles and locations that one viewer has been given ids for.
pub struct ViewerNames {
    strings: Vec<Arc<str>>,
    string_ids: HashMap<Arc<str>, u64>,
    titles: Vec<Arc<str>>,
    title_bytes: usize,
    taken_titles: HashSet<(TitleKind, Arc<str>)>,
    locations: Vec<Location>,
    /// A location that left the recording comes back under a new id, so these go by content.
    location_ids: HashMap<Location, u64>,
    payloads: HashSet<Location>,
    /// A cache in front of `location_ids`.
    recent: CachedMap<u64>,
    /// The only paths whose text the viewer may ask for.
    files: HashSet<Arc<str>>,
}

impl Default for ViewerNames {
    fn default() -> Self {
        Self {
            strings: Vec::new(),
            string_ids: HashMap::default(),
            titles: Vec::new(),
            title_bytes: 0,
            taken_titles: HashSet::from_iter([(TitleKind::FrameSet, "Frame".into())]),
            locations: vec![placeholder("[past the viewer's limit of locations]")],
            location_ids: HashMap::default(),
            payloads: HashSet::default(),
            recent: CachedMap::default(),
            files: HashSet::default(),
        }
    }
}

impl ViewerNames {
    pub fn issue_string(&mut self, text: &Arc<str>) -> u64 {
        *self.string_ids.entry(text.clone()).or_insert_with(|| {
            self.strings.push(text.clone());
            self.strings.len() as u64
        })
    }

    /// Takes the room for one more title or parameter, or counts the event that needed it.
    pub fn admit_title(&mut self, size: usize, out: &mut Output) -> Option<()> {
        if self.title_bytes >= MAX_TITLE_BYTES {
            return out.omit(Omission::Titles);
        }
        self.title_bytes += TITLE_OVERHEAD + size;
        Some(())
    }

    /// Issues an id for `name`, which gets `owner` added if another lane has it already.
    pub fn issue_title(
        &mut self,
        kind: TitleKind,
        name: &str,
        owner: &str,
        out: &mut Output,
    ) -> Option<u64> {
        let (name, owner) = (
            clip(name, MAX_PAYLOAD_TEXT_SIZE),
            clip(owner, MAX_PAYLOAD_TEXT_SIZE),
        );
        self.admit_title(name.len() + owner.len(), out)?;
        let id = FIRST_TITLE + self.titles.len() as u64;
        let mut title: Arc<str> = name.into();
        let mut attempt = 0;
        while !self.taken_titles.insert((kind, title.clone())) {
            title = match attempt {
                0 => format!("{name} ({owner})").into(),
                _ => format!("{name} ({owner}) #{}", self.titles.len() + attempt).into(),
            };
            attempt += 1;
        }
        self.titles.push(title);
        Some(id)
    }

    /// Reserves a title for what the viewer shows without an id. Returns whether it was free.
    pub fn reserve_title(&mut self, kind: TitleKind, name: &str) -> bool {
        self.taken_titles.insert((kind, name.into()))
    }

    /// The text of a string or a title.
    pub fn text(&self, id: u64) -> Option<&str> {
        let text = match id.checked_sub(FIRST_TITLE) {
            Some(index) => self.titles.get(index as usize),
            None => self.strings.get((id as usize).checked_sub(1)?),
        };
        text.map(|text| clip(text, MAX_TEXT_SIZE))
    }

    /// The viewer's id for a location that it has been given lately.
    #[inline(always)]
    pub fn recent(&mut self, id: LocationId) -> Option<u64> {
        self.recent.get(id.0.into())
    }

    #[inline]
    pub fn place(
        &mut self,
        id: LocationId,
        recording: &Recording,
        out: &mut Output,
    ) -> ZoneLocation {
        if let Some(issued) = self.recent(id) {
            return ZoneLocation::Id(issued);
        }
        let location = look_up(id, recording);
        match self.issue_location(id, &location) {
            Some(issued) => ZoneLocation::Id(issued),
            None => self.place_past_ids(location, out),
        }
    }

    /// Returns the id of a lock's location, which cannot be sent as a payload.
    pub fn place_by_id(&mut self, id: LocationId, recording: &Recording, out: &mut Output) -> u64 {
        let issued = self.recent(id);
        let issued = issued.or_else(|| self.issue_location(id, &look_up(id, recording)));
        issued
            .or_else(|| out.omit(Omission::Locations))
            .unwrap_or(SHARED_LOCATION)
    }

    fn issue_location(&mut self, id: LocationId, location: &Location) -> Option<u64> {
        if self.locations.len() < MAX_LOCATIONS && !self.location_ids.contains_key(location) {
            self.locations.push(location.clone());
            self.location_ids
                .insert(location.clone(), self.locations.len() as u64);
        }
        let issued = *self.location_ids.get(location)?;
        if self.recent.len() > 2 * MAX_LOCATIONS {
            self.recent = CachedMap::default();
        }
        self.recent.insert(id.0.into(), issued);
        Some(issued)
    }

    fn place_past_ids(&mut self, location: Location, out: &mut Output) -> ZoneLocation {
        if !self.payloads.contains(&location) {
            if self.payloads.len() == MAX_LOCATIONS {
                out.omissions.count(Omission::Locations);
                return ZoneLocation::Shared(SHARED_LOCATION, location.zone_name().clone());
            }
            self.issue_file(&location.file);
            self.payloads.insert(location.clone());
        }
        let Location {
            name,
            function,
            file,
            line,
            color,
        } = location;
        let [name, function, file] =
            [&name, &function, &file].map(|text| clip(text, MAX_PAYLOAD_TEXT_SIZE).as_bytes());
        out.send(Item::SourceLocationPayload {
            color,
            line,
            function,
            file,
            name,
        });
        ZoneLocation::Payload
    }

    /// The answer to a query for a location.
    pub fn describe_location(&mut self, id: u64) -> Item<'static> {
        let known = (id as usize)
            .checked_sub(1)
            .and_then(|index| self.locations.get(index));
        let Location {
            name,
            function,
            file,
            line,
            color,
        } = known.cloned().unwrap_or_else(|| placeholder(UNKNOWN));
        self.issue_file(&file);
        Item::SourceLocation {
            name: if name.is_empty() {
                0
            } else {
                self.issue_string(&name)
            },
            function: self.issue_string(&function),
            file: self.issue_string(&file),
            line,
            color,
        }
    }

    pub fn issue_file(&mut self, path: &Arc<str>) {
        if !matches!(&**path, "" | UNKNOWN) {
            self.files.insert(path.clone());
        }
    }

    pub fn is_issued_file(&self, path: &str) -> bool {
        self.files.contains(path)
    }
}

/// What stock clients call a function or a file that they do not know.
pub const UNKNOWN: &str = "[unknown]";

fn look_up(id: LocationId, recording: &Recording) -> Location {
    recording
        .location(id)
        .unwrap_or_else(|| placeholder(UNKNOWN))
}

fn placeholder(function: &str) -> Location {
    Location {
        name: "".into(),
        function: function.into(),
        file: UNKNOWN.into(),
        line: 0,
        color: 0,
    }
}
