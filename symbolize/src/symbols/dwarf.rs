//! Finds files, lines and inlined functions in DWARF.

use std::cell::{OnceCell, RefCell};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use addr2line::{Context, LookupContinuation, LookupResult};
use gimli::{Reader as _, SectionId, UnitOffset};

use super::budget::{Budget, REFUSED};
use super::declarations::{Declarations, SymbolAt};
use super::demangle::{Demangler, MAX_NAME, is_mangled, shortened};
use super::inlined::{self, InlinedCalls};
use super::problems::Problems;
use super::reader::Reader;
use super::resolved::{Definition, SourceFrame};
use super::search::Search;
use super::split::SplitUnits;
use super::suffix::source_function;
use super::units::{DwarfSections, Units};
use super::variables::{EntryReader, Scopes};
use crate::elf::Image;
use crate::error::{Error, Result};
use crate::limit::Limit;

/// A file's sections are held in memory together, decompressed. Past this size, a notice says so
/// and names come from the symbol table.
const MAX_DEBUG_INFO: Limit = Limit::new("debug information", 4 << 30);
/// Reading more than this may take a second.
const QUICKLY_READ_BYTES: u64 = 32 << 20;
/// These speeds are rough, in bytes of DWARF a second.
const READING_SPEED: f64 = 1e9;
const UNPACKING_SPEED: f64 = 2e8;
/// A file is read if this many times its sections' size is free: parsed units need room too.
const MEMORY_FACTOR: u64 = 2;
/// Each level becomes a frame of every stack through the address. Past this depth, a notice says so
/// and the name comes from the symbol table.
const MAX_INLINE_DEPTH: usize = 256;
const BAD_NESTING: Error = Error::Malformed("nesting of inlined functions");
/// Each entry takes a step for each attribute of its abbreviation, even for one without bytes. A
/// file with an abbreviation much longer than this many bytes is refused, with a notice.
const MAX_ABBREVIATION: usize = 512;
/// The linker leaves the functions that it discards at address zero. None is taken to be larger.
const MAX_DISCARDED_BYTES: u64 = 1 << 20;
const NEEDED_SECTIONS: [SectionId; 11] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugCuIndex,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// These are read with split units, whose variables need the first two. A package's index is checked
/// against the sizes of all.
const INDEXED_SECTIONS: [SectionId; 4] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
];

impl DwarfSections {
    pub fn read(
        file: &Image,
        name_of: fn(SectionId) -> Option<&'static str>,
        search: Option<&Search>,
    ) -> Result<Self> {
        /// Keeps two threads from counting on the same free memory.
        static ALLOCATING: Mutex<()> = Mutex::new(());

        let mut sections = Vec::new();
        let mut total = 0u64;
        let is_split = name_of(SectionId::DebugInfo) == SectionId::DebugInfo.dwo_name();
        for id in NEEDED_SECTIONS
            .into_iter()
            .chain(INDEXED_SECTIONS.into_iter().filter(|_| is_split))
        {
            if let Some(section) = name_of(id).and_then(|name| file.section(name)) {
                let size = file.unpacked_size(section, MAX_DEBUG_INFO)?;
                total = total.saturating_add(size);
                sections.push((id, section, size));
            }
        }
        MAX_DEBUG_INFO.check(total)?;
        let source = search.map(|search| &search.source);
        if let Some(source) = source.filter(|_| total > QUICKLY_READ_BYTES) {
            let seconds = sections.iter().map(|&(_, section, size)| {
                size as f64
                    / if section.compressed {
                        UNPACKING_SPEED
                    } else {
                        READING_SPEED
                    }
            });
            source.expect_delay(Duration::from_secs_f64(seconds.sum()));
        }
        let allocating = ALLOCATING.lock().unwrap_or_else(PoisonError::into_inner);
        if source.is_some_and(|source| source.memory_left() < total * MEMORY_FACTOR) {
            return Err(Error::NoRoom(total));
        }
        let zeroed = |size| std::iter::repeat_n(0, size as usize).collect::<Arc<[u8]>>();
        let mut loaded: Vec<_> =
            (sections.iter().map(|&(id, _, size)| (id, zeroed(size)))).collect();
        drop(allocating);
        for ((_, section, _), (_, bytes)) in sections.iter().zip(&mut loaded) {
            file.read_section_into(section, Arc::make_mut(bytes), MAX_DEBUG_INFO)?;
        }
        let sections = Self(loaded);
        if has_long_abbreviation(sections.get(SectionId::DebugAbbrev).bytes()) {
            return Err(Error::Malformed(
                "DWARF: an abbreviation has too many attributes",
            ));
        }
        Budget::grow(total);
        Ok(sections)
    }
}

/// Wherever an abbreviation begins, it ends by the next two zeros that follow a whole number.
fn has_long_abbreviation(table: &[u8]) -> bool {
    let has_end = |part: &[u8]| part.windows(3).any(|it| matches!(it, [..0x80, 0, 0]));
    !table.chunks_exact(MAX_ABBREVIATION).all(has_end)
}

/// What the symbol table says of the function at an address.
pub(super) struct Symbol<'a> {
    pub start: u64,
    pub name: &'a [u8],
    pub definition: &'a dyn Fn() -> Option<Definition>,
}

/// The DWARF of one image, which is parsed as lookups need it.
pub(super) struct DebugInfo {
    units: Units,
    split_units: SplitUnits,
    demangler: Demangler,
    declarations: RefCell<Declarations>,
    budget: Budget,
    entries: OnceCell<Option<EntryReader>>,
}

impl DebugInfo {
    pub fn load(file: &Image, supplement: Option<&Image>, search: Option<&Search>) -> Result<Self> {
        let read = |file| DwarfSections::read(file, |id| Some(id.name()), search);
        let budget = Budget::new();
        let units = budget.spend_on(search, || {
            Units::new(read(file)?, supplement.map(read).transpose()?)
        });
        Ok(Self {
            units: units?,
            budget,
            split_units: SplitUnits::default(),
            demangler: Demangler::default(),
            declarations: RefCell::default(),
            entries: OnceCell::new(),
        })
    }

    /// Returns the frames at `address`, innermost first.
    pub fn frames(
        &self,
        address: u64,
        symbol: Option<&Symbol>,
        symbol_at: SymbolAt,
        search: Option<&Search>,
        problems: &Problems,
    ) -> Result<Vec<SourceFrame>> {
        let look_in = |it| self.frames_in(it, address, symbol, symbol_at, search, problems);
        let look = || match self.units.alone(address).map(look_in).transpose()? {
            Some(frames) if !frames.is_empty() => Ok(frames),
            _ if self.units.lacks(address) => Ok(Vec::new()),
            _ => look_in(self.units.whole()?),
        };
        self.budget.spend_on(search, look)
    }

    /// Returns the names of the functions that start at `start`, in the unit of that address.
    pub fn names_at(&self, start: u64, search: Option<&Search>) -> Result<Vec<String>> {
        self.budget.spend_on(search, || {
            let context = self
                .units
                .alone(start)
                .map_or_else(|| self.units.whole(), Ok)?;
            let unit = context.find_dwarf_and_unit(start).skip_all_loads();
            let names = unit.and_then(|it| self.declarations.borrow_mut().names_at(it, start));
            Ok(names.unwrap_or_default())
        })
    }

    /// Returns the variables at an `address` that [`frames`](Self::frames) has looked up. `file` is
    /// the one that this was loaded from.
    pub fn scopes(
        &self,
        file: &Image,
        address: u64,
        symbol: Option<&[u8]>,
        search: Option<&Search>,
        problems: &Problems,
    ) -> Option<Scopes> {
        if self.units.lacks(address) {
            return None;
        }
        let reader = self.entries.get_or_init(|| {
            let room = search.map_or(u64::MAX, |it| it.source.memory_left());
            problems.or_note(EntryReader::new(self.units.bare_dwarf(), file, room).map(Some))
        });
        let reader = reader.as_ref().filter(|_| self.budget.check().is_ok())?;
        let read = || {
            let context = self
                .units
                .alone(address)
                .map_or_else(|| self.units.whole(), Ok)?;
            Ok(Scopes::read(reader, context, address, symbol))
        };
        // Crashes must not use up what the names need.
        Budget::new().spend_on(search, read).ok()?
    }

    /// Counts the places where each function is inlined whose name is `wanted`.
    pub fn inlined_calls(
        &self,
        image: &Image,
        wanted: &dyn Fn(&[u8]) -> bool,
        search: Option<&Search>,
        problems: &Problems,
    ) -> InlinedCalls {
        // Lookups need their own budget, and their own turns at each `.dwo` file.
        let (budget, split_units) = (Budget::new(), SplitUnits::default());
        let load = |unit: &_| split_units.load(unit, search?, problems);
        problems.or_note(budget.spend_on(search, || {
            let dwarf = Arc::new(self.units.dwarf()?);
            Budget::grow(gimli::Section::reader(&dwarf.debug_info).len() as u64);
            Ok(inlined::count(image, &dwarf, &load, wanted))
        }))
    }

    fn frames_in(
        &self,
        context: &Context<Reader>,
        address: u64,
        symbol: Option<&Symbol>,
        symbol_at: SymbolAt,
        search: Option<&Search>,
        problems: &Problems,
    ) -> Result<Vec<SourceFrame>> {
        let mut lookup = context.find_frames(address);
        let found = loop {
            match lookup {
                LookupResult::Output(found) => break found,
                LookupResult::Load { load, continuation } => {
                    let unit = search.and_then(|it| self.split_units.load(&load, it, problems));
                    lookup = continuation.resume(unit.map(Arc::new));
                }
            }
        };
        let mut found = match found {
            Err(REFUSED) => return Err(BAD_NESTING),
            found => found?,
        };
        let mut outermost_entry = None;
        let mut frames = Vec::new();
        let mut outermost_name = Vec::new();
        let unit = context.find_dwarf_and_unit(address).skip_all_loads();
        let source = unit
            .and_then(|it| it.unit.name.as_ref())
            .map_or(&[][..], Reader::bytes);
        while let Some(frame) = found.next()? {
            if frames.len() > MAX_INLINE_DEPTH {
                return Err(BAD_NESTING);
            }
            outermost_entry = frame.dw_die_offset;
            let name = frame
                .function
                .as_ref()
                .map(|it| it.name.to_slice())
                .transpose()?;
            outermost_name = name.unwrap_or_default().into_owned();
            let declaration = (unit.zip(frame.dw_die_offset))
                .and_then(|(unit, at)| self.declarations.borrow_mut().of(unit, at, symbol_at))
                .unwrap_or_default();
            let file = frame.location.as_ref().and_then(|it| it.file);
            frames.push(SourceFrame {
                function: (declaration.name)
                    .unwrap_or_else(|| self.demangler.demangle(&outermost_name)),
                file: file.map(|it| it[..it.floor_char_boundary(MAX_NAME)].to_owned()),
                line: frame.location.and_then(|it| it.line),
                definition: (declaration.definition)
                    .map(|it| completed(it, file.unwrap_or_default(), source)),
            });
        }
        if outermost_entry.is_some_and(|entry| is_discarded(context, entry, address)) {
            return Ok(Vec::new());
        }
        if let (Some(outermost), Some(symbol)) = (frames.last_mut(), symbol)
            && !is_mangled(&outermost_name)
        {
            // DWARF has no name for assembly, and none that is mangled for a C++ function without
            // linkage. In libc it has the inner name, such as `__GI___libc_malloc`.
            let is_better = outermost_name.is_empty()
                || is_mangled(symbol.name)
                || is_plainer(symbol.name, &outermost_name);
            let name = if is_better {
                source_function(symbol.name)
            } else {
                &outermost_name
            };
            outermost.function = self.demangler.demangle(name);
            // Clang's bare line tables declare nothing, and lack the functions that inline none.
            let is_undeclared = outermost_entry.is_none()
                || outermost.definition.as_ref().is_some_and(|it| it.line == 0);
            if is_undeclared && is_mangled(symbol.name) {
                outermost.definition = (symbol.definition)();
            } else if is_undeclared {
                let file = context.find_location(symbol.start)?.and_then(|it| it.file);
                outermost.definition = file.map(|it| Definition {
                    file: shortened(it),
                    ..Definition::default()
                });
            }
        }
        frames.retain(|frame| !frame.function.is_empty());
        Ok(frames)
    }
}

/// Gives a definition that lacks a file that of the function's line. `source` is the unit's own file.
fn completed(mut definition: Definition, file: &str, source: &[u8]) -> Definition {
    if definition.file.is_empty() {
        definition.file = shortened(file);
    }
    // Each unit has another number for a header's function.
    let is_slash = |it: &u8| *it == b'/';
    if definition.file.as_bytes().rsplit(is_slash).next() != source.rsplit(is_slash).next() {
        definition.number = 0;
    }
    definition
}

/// Whether the function that was just found at `address` claims it only by starting at zero.
fn is_discarded(context: &Context<Reader>, function: UnitOffset, address: u64) -> bool {
    let starts_at_zero = || {
        let unit = context.find_dwarf_and_unit(address).skip_all_loads()?;
        let mut ranges = unit.die_ranges(&unit.entry(function).ok()?).ok()?;
        std::iter::from_fn(|| ranges.next().ok()?).find(|it| it.begin == 0 && address < it.end)
    };
    address < MAX_DISCARDED_BYTES && starts_at_zero().is_some()
}

/// Whether `name` is a library's own, and `symbol` is no clone such as `f.cold`.
fn is_plainer(symbol: &[u8], name: &[u8]) -> bool {
    let base = symbol.split(|&byte| byte == b'@').next().unwrap_or(symbol);
    name.starts_with(b"_") && !base.contains(&b'.')
}
