//! Walks all of a file's DWARF, to count the places where functions were inlined.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use addr2line::SplitDwarfLoad;
use foldhash::HashMap;
use gimli::{AttributeValue, Dwarf, Unit, UnitHeader, UnitOffset};

use super::reader::Reader;
use crate::arch::MachineCode;
use crate::elf::{Image, MAX_MANGLED_NAME};

/// The counts only serve a notice, so the walk ends after this time with what it has found.
const MAX_TIME: Duration = Duration::from_secs(2);
const ENTRIES_PER_TIME_CHECK: usize = 1024;
/// A name is this many references away at most. One that is further is not found.
const MAX_REFERENCES: usize = 8;
/// This many parsed units are kept for references into them, and then all are dropped.
const MAX_CACHED_UNITS: usize = 256;
/// Further functions are not counted, to bound the memory that their names take.
const MAX_NAMES: usize = 4096;

/// The number of places where each function was inlined, by its mangled name.
pub(crate) type InlinedCalls = BTreeMap<Vec<u8>, usize>;

type LoadSplitUnit<'a> = &'a dyn Fn(&SplitDwarfLoad<Reader>) -> Option<Dwarf<Reader>>;

pub(super) fn count(
    image: &Image,
    dwarf: &Arc<Dwarf<Reader>>,
    load: LoadSplitUnit,
    wanted: &dyn Fn(&[u8]) -> bool,
) -> InlinedCalls {
    let mut walk = Walk {
        image,
        wanted,
        deadline: Instant::now() + MAX_TIME,
        calls: InlinedCalls::new(),
    };
    let mut file = Entries::new(dwarf);
    for header in headers(dwarf) {
        if Instant::now() > walk.deadline {
            break;
        }
        // A bad unit costs only its own counts.
        let Ok(unit) = dwarf.unit(header) else {
            continue;
        };
        match split_unit(dwarf, &unit, load) {
            Some((split, unit)) => walk.unit(&mut Entries::new(&split), Rc::new(unit)),
            None => walk.unit(&mut file, Rc::new(unit)),
        };
    }
    walk.calls
}

fn headers(dwarf: &Dwarf<Reader>) -> Vec<UnitHeader<Reader>> {
    let mut units = dwarf.units();
    std::iter::from_fn(|| units.next().ok()?).collect()
}

/// Returns the unit that `skeleton` stands for, with the DWARF of its file.
fn split_unit(
    parent: &Arc<Dwarf<Reader>>,
    skeleton: &Unit<Reader>,
    load: LoadSplitUnit,
) -> Option<(Dwarf<Reader>, Unit<Reader>)> {
    let dwo_id = skeleton.dwo_id?;
    let path = skeleton.dwo_name().ok()?;
    let split = load(&SplitDwarfLoad {
        dwo_id,
        comp_dir: skeleton.comp_dir.clone(),
        path: path.and_then(|it| parent.attr_string(skeleton, it).ok()),
        parent: parent.clone(),
    })?;
    let mut unit = split.unit(split.units().next().ok()??).ok()?;
    unit.copy_relocated_attributes(skeleton);
    Some((split, unit))
}

struct Walk<'a> {
    image: &'a Image,
    wanted: &'a dyn Fn(&[u8]) -> bool,
    deadline: Instant,
    calls: InlinedCalls,
}

impl Walk<'_> {
    fn unit(&mut self, file: &mut Entries, unit: Rc<Unit<Reader>>) -> Option<()> {
        let mut names = HashMap::default();
        let mut entries = unit.entries_raw(None).ok()?;
        for index in 1.. {
            if entries.is_empty()
                || index % ENTRIES_PER_TIME_CHECK == 0 && Instant::now() > self.deadline
            {
                break;
            }
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation().ok()? else {
                continue;
            };
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            if abbreviation.tag() != gimli::DW_TAG_inlined_subroutine {
                continue;
            }
            let entry = unit.entry(offset).ok()?;
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            let Some(origin) = origin.and_then(|it| Place::of(it, &unit, false)) else {
                continue;
            };
            let name = (names.entry(origin)).or_insert_with(|| {
                file.name(origin, &unit)
                    .filter(|it| (self.wanted)(it.bytes()))
            });
            let Some(name) = name.as_ref().map(Reader::bytes) else {
                continue;
            };
            // The entries of code that the linker discarded remain.
            let first = (file.dwarf.die_ranges(&unit, &entry).ok())
                .and_then(|mut ranges| ranges.next().ok()?);
            let has_room = self.calls.len() < MAX_NAMES || self.calls.contains_key(name);
            if has_room && first.is_some_and(|it| self.image.is_code(it.begin)) {
                *self.calls.entry(name.to_vec()).or_default() += 1;
            }
        }
        Some(())
    }
}

/// Where an entry is in `.debug_info`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    in_supplement: bool,
    offset: usize,
}

impl Place {
    /// Returns the place that an attribute of an entry in `unit` refers to.
    fn of(value: AttributeValue<Reader>, unit: &Unit<Reader>, in_supplement: bool) -> Option<Self> {
        let (in_supplement, offset) = match value {
            AttributeValue::UnitRef(it) => {
                (in_supplement, unit.header.offset().0.checked_add(it.0)?)
            }
            AttributeValue::DebugInfoRef(it) => (in_supplement, it.0),
            AttributeValue::DebugInfoRefSup(it) => (true, it.0),
            _ => return None,
        };
        Some(Self {
            in_supplement,
            offset,
        })
    }
}

/// Reads entries at any place of a file and its supplement.
struct Entries<'a> {
    dwarf: &'a Dwarf<Reader>,
    /// The units of the file, and then those of its supplement.
    headers: [Vec<UnitHeader<Reader>>; 2],
    units: HashMap<(bool, usize), Option<Rc<Unit<Reader>>>>,
}

impl<'a> Entries<'a> {
    fn new(dwarf: &'a Dwarf<Reader>) -> Self {
        Self {
            dwarf,
            headers: [headers(dwarf), dwarf.sup().map(headers).unwrap_or_default()],
            units: HashMap::default(),
        }
    }

    /// Returns the linkage name of the function at `place`, or else its plain name.
    fn name(&mut self, mut place: Place, current: &Rc<Unit<Reader>>) -> Option<Reader> {
        let mut plain = None;
        for _ in 0..MAX_REFERENCES {
            let dwarf = self.file(place)?;
            let unit = self.unit(place, current)?;
            let offset = UnitOffset(place.offset.checked_sub(unit.header.offset().0)?);
            let entry = unit.entry(offset).ok()?;
            let text = |name| {
                let text = dwarf.attr_string(&unit, entry.attr_value(name)?).ok()?;
                (text.bytes().len() <= MAX_MANGLED_NAME).then_some(text)
            };
            let linkage_name =
                text(gimli::DW_AT_linkage_name).or_else(|| text(gimli::DW_AT_MIPS_linkage_name));
            if linkage_name.is_some() {
                return linkage_name;
            }
            plain = plain.or_else(|| text(gimli::DW_AT_name));
            let next = (entry.attr_value(gimli::DW_AT_specification))
                .or_else(|| entry.attr_value(gimli::DW_AT_abstract_origin));
            match next.and_then(|it| Place::of(it, &unit, place.in_supplement)) {
                Some(next) => place = next,
                None => break,
            }
        }
        plain
    }

    fn file(&self, place: Place) -> Option<&'a Dwarf<Reader>> {
        match place.in_supplement {
            true => self.dwarf.sup(),
            false => Some(self.dwarf),
        }
    }

    fn unit(&mut self, place: Place, current: &Rc<Unit<Reader>>) -> Option<Rc<Unit<Reader>>> {
        let dwarf = self.file(place)?;
        let headers = &self.headers[usize::from(place.in_supplement)];
        let header =
            headers[..headers.partition_point(|it| it.offset().0 <= place.offset)].last()?;
        if !place.in_supplement && header.offset() == current.header.offset() {
            return Some(current.clone());
        }
        if self.units.len() >= MAX_CACHED_UNITS {
            self.units.clear();
        }
        let unit = self.units.entry((place.in_supplement, header.offset().0));
        (unit.or_insert_with(|| dwarf.unit(header.clone()).ok().map(Rc::new))).clone()
    }
}
