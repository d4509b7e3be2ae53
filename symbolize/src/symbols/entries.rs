//! Reads single entries of DWARF, and follows their references into other units and files.

use std::path::{Component, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use gimli::{
    AttributeValue, DebuggingInformationEntry, DwAt, Dwarf, Unit, UnitHeader, UnitOffset, UnitRef,
};

use super::reader::Reader;
use crate::elf::MAX_MANGLED_NAME;

/// A declaration is this many references away at most. One that is further is not found.
const MAX_REFERENCES: usize = 8;
/// This many parsed units are kept for references into them, and then all are dropped.
const MAX_CACHED_UNITS: usize = 1024;

/// Where an entry or a unit is: the address of its file's [`Dwarf`], and its offset there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Place(usize, usize);

impl Place {
    fn new(dwarf: &Dwarf<Reader>, offset: usize) -> Self {
        Self(std::ptr::from_ref(dwarf).addr(), offset)
    }
}

/// An entry, with the unit and the file that its attributes refer to.
#[derive(Clone)]
pub(super) struct Entry<'a> {
    pub dwarf: &'a Dwarf<Reader>,
    pub unit: Arc<Unit<Reader>>,
    pub die: DebuggingInformationEntry<Reader>,
}

impl<'a> Entry<'a> {
    pub fn new(dwarf: &'a Dwarf<Reader>, unit: Arc<Unit<Reader>>, at: UnitOffset) -> Option<Self> {
        let die = unit.entry(at).ok()?;
        Some(Self { dwarf, unit, die })
    }

    /// Returns another entry of the same unit.
    pub fn at(&self, offset: UnitOffset) -> Option<Self> {
        Self::new(self.dwarf, self.unit.clone(), offset)
    }

    pub fn children(&self) -> impl Iterator<Item = Self> {
        let mut cursor = self.unit.entries_at_offset(self.die.offset()).ok();
        let mut is_first = true;
        std::iter::from_fn(move || {
            let cursor = cursor.as_mut().filter(|_| self.die.has_children())?;
            let die = match std::mem::take(&mut is_first) {
                true => (cursor.next_entry().and_then(|_| cursor.next_entry()).ok())
                    .and_then(|_| cursor.current())?,
                false => cursor.next_sibling().ok()??,
            };
            self.at(die.offset())
        })
    }

    pub fn place(&self) -> Place {
        Place::new(
            self.dwarf,
            self.unit.header.offset().0 + self.die.offset().0,
        )
    }

    pub fn unit_place(&self) -> Place {
        Place::new(self.dwarf, self.unit.header.offset().0)
    }

    /// Returns the place of the function that this is an inlined or a real instance of.
    pub fn origin(&self) -> Option<Place> {
        let (dwarf, offset) = self.target(gimli::DW_AT_abstract_origin)?;
        Some(Place::new(dwarf, offset))
    }

    pub fn has(&self, attribute: DwAt) -> bool {
        self.die.attr_value(attribute).is_some()
    }

    pub fn number(&self, attribute: DwAt) -> Option<u64> {
        self.die.attr(attribute)?.udata_value()
    }

    pub fn name(&self) -> Option<Reader> {
        self.text(self.die.attr_value(gimli::DW_AT_name)?)
    }

    pub fn linkage_name(&self) -> Option<Reader> {
        let names = [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name];
        self.text(names.into_iter().find_map(|it| self.die.attr_value(it))?)
    }

    /// Returns the lowest address of the first range of its code.
    pub fn start(&self) -> Option<u64> {
        let mut ranges = self.dwarf.die_ranges(&self.unit, &self.die).ok()?;
        Some(ranges.next().ok()??.begin)
    }

    /// Returns the file that declares it. Units spell one path in many ways, so `..` is resolved.
    pub fn file(&self) -> Option<String> {
        let header = self.unit.line_program.as_ref()?.header();
        let file = header.file(self.number(gimli::DW_AT_decl_file)?)?;
        let directory = (file.directory(header)).filter(|_| file.directory_index() != 0);
        let directory = directory.and_then(|it| self.text(it));
        let parts = [
            self.unit.comp_dir.clone(),
            directory,
            self.text(file.path_name()),
        ];
        let parts = parts
            .iter()
            .flatten()
            .map(|it| String::from_utf8_lossy(it.bytes()).into_owned());
        let mut path = PathBuf::new();
        for component in PathBuf::from_iter(parts).components() {
            match component {
                Component::ParentDir if path.file_name().is_some() => drop(path.pop()),
                _ => path.push(component),
            }
        }
        path.into_os_string().into_string().ok()
    }

    fn text(&self, value: AttributeValue<Reader>) -> Option<Reader> {
        let text = self.dwarf.attr_string(&self.unit, value).ok()?;
        (text.bytes().len() <= MAX_MANGLED_NAME).then_some(text)
    }

    /// Returns the file, and the offset in its `.debug_info`, that an attribute refers to.
    fn target(&self, attribute: DwAt) -> Option<(&'a Dwarf<Reader>, usize)> {
        Some(match self.die.attr_value(attribute)? {
            AttributeValue::UnitRef(it) => {
                (self.dwarf, self.unit.header.offset().0.checked_add(it.0)?)
            }
            AttributeValue::DebugInfoRef(it) => (self.dwarf, it.0),
            AttributeValue::DebugInfoRefSup(it) => (self.dwarf.sup()?, it.0),
            _ => return None,
        })
    }
}

/// The units that references have led into. Their files must neither move nor be dropped.
#[derive(Default)]
pub(super) struct Entries {
    headers: HashMap<Place, Vec<UnitHeader<Reader>>>,
    units: HashMap<Place, Option<Arc<Unit<Reader>>>>,
}

impl Entries {
    pub fn open<'a>(&mut self, unit: UnitRef<'a, Reader>, at: UnitOffset) -> Option<Entry<'a>> {
        let own = self.unit(unit.dwarf, &unit.header, Some(unit.unit))?;
        Entry::new(unit.dwarf, own, at)
    }

    pub fn follow<'a>(&mut self, from: &Entry<'a>, attribute: DwAt) -> Option<Entry<'a>> {
        if let AttributeValue::UnitRef(offset) = from.die.attr_value(attribute)? {
            return from.at(offset);
        }
        let (dwarf, offset) = from.target(attribute)?;
        let headers = (self.headers.entry(Place::new(dwarf, 0))).or_insert_with(|| headers(dwarf));
        let header = headers[..headers.partition_point(|it| it.offset().0 <= offset)].last()?;
        let header = header.clone();
        let unit = self.unit(dwarf, &header, None)?;
        Entry::new(dwarf, unit, UnitOffset(offset - header.offset().0))
    }

    /// Returns the entries that describe one thing together, from `entry` to its declaration.
    pub fn chain<'a>(&mut self, entry: Entry<'a>) -> Vec<Entry<'a>> {
        let links = [gimli::DW_AT_specification, gimli::DW_AT_abstract_origin];
        let next = |entry: &Entry<'a>| links.into_iter().find_map(|it| self.follow(entry, it));
        Vec::from_iter(std::iter::successors(Some(entry), next).take(MAX_REFERENCES))
    }

    /// A split unit needs the addresses that `known` has from its skeleton.
    fn unit(
        &mut self,
        dwarf: &Dwarf<Reader>,
        header: &UnitHeader<Reader>,
        known: Option<&Unit<Reader>>,
    ) -> Option<Arc<Unit<Reader>>> {
        if self.units.len() >= MAX_CACHED_UNITS {
            self.units.clear();
        }
        let parse = || {
            let mut unit = dwarf.unit(header.clone()).ok()?;
            known.inspect(|it| unit.copy_relocated_attributes(it));
            Some(Arc::new(unit))
        };
        let place = Place::new(dwarf, header.offset().0);
        self.units.entry(place).or_insert_with(parse).clone()
    }
}

pub(super) fn headers(dwarf: &Dwarf<Reader>) -> Vec<UnitHeader<Reader>> {
    let mut units = dwarf.units();
    std::iter::from_fn(|| units.next().ok()?).collect()
}
