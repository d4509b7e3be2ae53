//! Resolves the addresses by which a client refers to strings and source locations.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_common::cached_map::CachedMap;
use tracyd_protocol::{KeyedString, Query};
use tracyd_recording::{Lane, Location, LocationId, NameId};

use crate::validate::{Output, Rule};

/// This many queries always fit a socket's buffer, so sending never blocks. Further ones wait.
const MAX_QUERIES_IN_FLIGHT: usize = 1024;

/// The protocol carries no longer text. A longer name keeps its start, and counts as a fault.
const MAX_TEXT_BYTES: usize = u16::MAX as usize;

/// Past this, the cache is emptied and names are resolved anew.
const MAX_CACHE_BYTES: usize = 32 << 20;
const ENTRY_BYTES: usize = 96;

/// All names and locations that the lane has no room for share this name.
const SURPLUS: &str = "[too many names]";

/// The memory that a client's addresses point into. The defaults suit a client whose addresses are
/// mere ids.
pub trait AddressSpace {
    /// Returns how many bytes were there to read, or `None` if the client has to be asked.
    fn read(&self, _address: u64, _buffer: &mut [u8]) -> Option<usize> {
        None
    }

    /// Returns the ranges, in order, that the client can be asked about now, or `None` for all.
    fn safe_to_ask(&self) -> Option<Vec<Range<u64>>> {
        None
    }
}

/// The address space of a home-made client, which looks its ids up and can be asked about any.
pub struct Ids;

impl AddressSpace for Ids {}

/// A source location whose strings are still addresses.
#[derive(Clone, Copy)]
pub struct RawLocation {
    pub name: u64,
    pub function: u64,
    pub file: u64,
    pub line: u32,
    pub color: u32,
}

#[derive(Clone)]
enum Lookup<T> {
    Wanted,
    Known(T),
    StandIn(Arc<str>),
}

type TextKey = (KeyedString, u64);

#[derive(Clone, Copy)]
enum Want {
    Text(TextKey),
    Location(u64),
}

/// The cache of a client's strings and source locations. Each lookup gives `None` until the answer
/// has come, and asks for it the first time.
pub struct ClientNames {
    space: Box<dyn AddressSpace>,
    texts: HashMap<TextKey, Lookup<Arc<str>>>,
    raw_locations: HashMap<u64, Lookup<RawLocation>>,
    locations: CachedMap<LocationId>,
    /// These tell pools, plots and frame sets apart, so a late answer does not change them.
    names: HashMap<TextKey, NameId>,
    bytes: usize,
    unsent: VecDeque<Want>,
    /// The answers about these have no key, and come in this order.
    asked_locations: VecDeque<u64>,
    asked_texts: foldhash::HashSet<TextKey>,
    stand_ins: u64,
    faults: Vec<Rule>,
}

impl ClientNames {
    pub fn new(space: Box<dyn AddressSpace>) -> Self {
        Self {
            space,
            texts: HashMap::default(),
            raw_locations: HashMap::default(),
            locations: CachedMap::default(),
            names: HashMap::default(),
            bytes: 0,
            unsent: VecDeque::new(),
            asked_locations: VecDeque::new(),
            asked_texts: Default::default(),
            stand_ins: 0,
            faults: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn known_location(&mut self, address: u64) -> Option<LocationId> {
        self.locations.get(address)
    }

    #[inline(always)]
    pub fn location(&mut self, address: u64, lane: &mut Lane) -> Option<LocationId> {
        (self.known_location(address)).or_else(|| self.resolve_location(address, lane))
    }

    #[cold]
    fn resolve_location(&mut self, address: u64, lane: &mut Lane) -> Option<LocationId> {
        if !self.raw_locations.contains_key(&address) {
            let lookup = self.fetch_location(address);
            self.raw_locations.insert(address, lookup);
            self.bytes += ENTRY_BYTES;
        }
        let location = match self.raw_locations[&address].clone() {
            Lookup::Wanted => return None,
            Lookup::Known(raw) => self.complete(raw)?,
            Lookup::StandIn(name) => place_named(name),
        };
        let id = lane.try_intern_location(&location).unwrap_or_else(|| {
            self.faults.push(Rule::TooManyNames);
            lane.intern_location(&place_named(SURPLUS.into()))
        });
        self.locations.insert(address, id);
        Some(id)
    }

    fn complete(&mut self, raw: RawLocation) -> Option<Location> {
        let addresses = [raw.name, raw.function, raw.file];
        let [name, function, file] = addresses.map(|it| self.text(KeyedString::String, it));
        Some(Location {
            name: name?,
            function: function?,
            file: file?,
            line: raw.line,
            color: raw.color & 0xff_ffff,
        })
    }

    pub fn name(&mut self, kind: KeyedString, address: u64, lane: &mut Lane) -> Option<NameId> {
        if let Some(&id) = self.names.get(&(kind, address)) {
            return Some(id);
        }
        let text = self.text(kind, address)?;
        let id = self.intern(&text, lane);
        self.names.insert((kind, address), id);
        Some(id)
    }

    pub fn intern(&mut self, name: &str, lane: &mut Lane) -> NameId {
        lane.try_intern_name(name).unwrap_or_else(|| {
            self.faults.push(Rule::TooManyNames);
            lane.intern_name(SURPLUS)
        })
    }

    pub fn text(&mut self, kind: KeyedString, address: u64) -> Option<Arc<str>> {
        let key = (kind, address);
        if !self.texts.contains_key(&key) {
            let lookup = self.fetch_text(key);
            self.texts.insert(key, lookup);
            self.bytes += ENTRY_BYTES;
        }
        match &self.texts[&key] {
            Lookup::Wanted => None,
            Lookup::Known(text) | Lookup::StandIn(text) => Some(text.clone()),
        }
    }

    fn fetch_location(&mut self, address: u64) -> Lookup<RawLocation> {
        let mut bytes = [0; 32];
        match self.space.read(address, &mut bytes) {
            None => self.want(Want::Location(address)),
            Some(32) => {
                let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
                self.checked(RawLocation {
                    name: word(0),
                    function: word(1),
                    file: word(2),
                    line: word(3) as u32,
                    color: (word(3) >> 32) as u32,
                })
            }
            Some(_) => self.stand_in(Rule::UnreadableName),
        }
    }

    /// Fresh memory that has taken the place of an unloaded library reads as a location without strings.
    fn checked(&mut self, raw: RawLocation) -> Lookup<RawLocation> {
        match [raw.name, raw.function, raw.file] {
            [0, 0, 0] => self.stand_in(Rule::UnreadableName),
            _ => Lookup::Known(raw),
        }
    }

    fn fetch_text(&mut self, key @ (_, address): TextKey) -> Lookup<Arc<str>> {
        const USUAL_TEXT_BYTES: usize = 256;
        if address == 0 {
            return Lookup::Known("".into());
        }
        for size in [USUAL_TEXT_BYTES, MAX_TEXT_BYTES + 1] {
            let mut bytes = vec![0; size];
            let Some(read) = self.space.read(address, &mut bytes) else {
                return self.want(Want::Text(key));
            };
            match bytes[..read].iter().position(|&byte| byte == 0) {
                Some(end) => return self.known(&bytes[..end]),
                None if read > MAX_TEXT_BYTES => {
                    self.faults.push(Rule::TooLong { what: "name" });
                    return self.known(&bytes[..MAX_TEXT_BYTES]);
                }
                None if read < size => break,
                None => {}
            }
        }
        self.stand_in(Rule::UnreadableName)
    }

    fn want<T>(&mut self, want: Want) -> Lookup<T> {
        self.unsent.push_back(want);
        Lookup::Wanted
    }

    fn known(&mut self, text: &[u8]) -> Lookup<Arc<str>> {
        self.bytes += text.len();
        Lookup::Known(String::from_utf8_lossy(text).into())
    }

    /// Makes a name for what cannot be resolved. Each is numbered, since an address would tell a
    /// viewer too much about the program's layout.
    fn stand_in<T>(&mut self, why: Rule) -> Lookup<T> {
        self.faults.push(why);
        self.stand_ins += 1;
        Lookup::StandIn(format!("[unknown name {}]", self.stand_ins).into())
    }

    fn settle_with_stand_in(&mut self, want: Want, why: Rule) {
        match want {
            Want::Text(key) => {
                let lookup = self.stand_in(why);
                self.texts.insert(key, lookup);
            }
            Want::Location(address) => {
                let lookup = self.stand_in(why);
                self.raw_locations.insert(address, lookup);
            }
        }
    }

    /// Adds the queries to send now, after checking that their addresses are still mapped.
    pub fn take_queries(&mut self, queries: &mut Vec<Query>) {
        if self.unsent.is_empty() || self.in_flight() >= MAX_QUERIES_IN_FLIGHT {
            return;
        }
        let safe = self.space.safe_to_ask();
        let is_safe = |address: u64| {
            safe.as_ref().is_none_or(|ranges| {
                let range = ranges.get(ranges.partition_point(|range| range.end <= address));
                range.is_some_and(|range| range.contains(&address))
            })
        };
        while self.in_flight() < MAX_QUERIES_IN_FLIGHT
            && let Some(want) = self.unsent.pop_front()
        {
            match want {
                Want::Location(address) if is_safe(address) => {
                    self.asked_locations.push_back(address);
                    queries.push(Query::SourceLocation(address));
                }
                Want::Text(key @ (kind, address)) if is_safe(address) => {
                    self.asked_texts.insert(key);
                    queries.push(match kind {
                        KeyedString::PlotName => Query::PlotName(address),
                        KeyedString::FrameName => Query::FrameName(address),
                        KeyedString::FiberName => Query::FiberName(address),
                        _ => Query::String(address),
                    });
                }
                _ => self.settle_with_stand_in(want, Rule::UnreadableName),
            }
        }
    }

    fn in_flight(&self) -> usize {
        self.asked_locations.len() + self.asked_texts.len()
    }

    pub fn answer_text(&mut self, kind: KeyedString, address: u64, text: &[u8]) {
        if !self.asked_texts.remove(&(kind, address)) {
            return self.faults.push(Rule::UnaskedAnswer);
        }
        let lookup = self.known(text);
        if let Some(Lookup::StandIn(_)) = self.texts.insert((kind, address), lookup) {
            self.locations = CachedMap::default();
        }
    }

    pub fn answer_location(&mut self, raw: RawLocation) {
        let Some(address) = self.asked_locations.pop_front() else {
            return self.faults.push(Rule::UnaskedAnswer);
        };
        let lookup = self.checked(raw);
        self.raw_locations.insert(address, lookup);
        self.locations.remove(address);
        self.complete(raw);
    }

    /// Settles every open question with a stand-in. A late answer still serves later events.
    pub fn give_up(&mut self) {
        let locations = self.asked_locations.iter().copied();
        let locations =
            locations.filter(|it| matches!(self.raw_locations.get(it), Some(Lookup::Wanted)));
        let texts = self.asked_texts.iter().copied();
        let texts = texts.filter(|key| matches!(self.texts.get(key), Some(Lookup::Wanted)));
        let mut open: Vec<_> =
            (locations.map(Want::Location).chain(texts.map(Want::Text))).collect();
        open.extend(self.unsent.drain(..));
        for want in open {
            self.settle_with_stand_in(want, Rule::UnansweredQuery);
        }
    }

    pub fn report_faults(&mut self, out: &mut Output) {
        for rule in mem::take(&mut self.faults) {
            out.fault(rule, None);
        }
    }

    /// Empties the cache if it is too large. Call it only while no event waits for a name.
    pub fn trim(&mut self) {
        if self.bytes > MAX_CACHE_BYTES {
            self.bytes = 0;
            self.texts = HashMap::default();
            self.raw_locations = HashMap::default();
            self.locations = CachedMap::default();
            self.names = HashMap::default();
        }
    }
}

fn place_named(name: Arc<str>) -> Location {
    Location {
        function: name.clone(),
        name,
        file: "".into(),
        line: 0,
        color: 0,
    }
}
