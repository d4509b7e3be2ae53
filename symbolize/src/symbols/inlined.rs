//! Walks all of a file's DWARF, to count the places where functions were inlined.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use addr2line::SplitDwarfLoad;
use foldhash::HashMap;
use gimli::{Dwarf, Unit};

use super::entries::{Entries, Entry, headers};
use super::reader::Reader;
use crate::arch::MachineCode;
use crate::elf::Image;

/// The counts only serve a notice, so the walk ends after this time with what it has found.
const MAX_TIME: Duration = Duration::from_secs(2);
const ENTRIES_PER_TIME_CHECK: usize = 1024;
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
    let mut file = Entries::default();
    for header in headers(dwarf) {
        if Instant::now() > walk.deadline {
            break;
        }
        // A bad unit costs only its own counts.
        let Ok(unit) = dwarf.unit(header) else {
            continue;
        };
        match split_unit(dwarf, &unit, load) {
            Some((split, unit)) => walk.unit(&split, Arc::new(unit), &mut Entries::default()),
            None => walk.unit(dwarf, Arc::new(unit), &mut file),
        };
    }
    walk.calls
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
    fn unit(
        &mut self,
        dwarf: &Dwarf<Reader>,
        unit: Arc<Unit<Reader>>,
        file: &mut Entries,
    ) -> Option<()> {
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
            let entry = Entry::new(dwarf, unit.clone(), offset)?;
            let Some(origin) = entry.origin() else {
                continue;
            };
            let name = (names.entry(origin)).or_insert_with(|| {
                let chain = file.chain(entry.clone());
                (chain.iter().find_map(Entry::linkage_name))
                    .or_else(|| chain.iter().find_map(Entry::name))
                    .filter(|it| (self.wanted)(it.bytes()))
            });
            let Some(name) = name.as_ref().map(Reader::bytes) else {
                continue;
            };
            // The entries of code that the linker discarded remain.
            let is_kept = entry.start().is_some_and(|it| self.image.is_code(it));
            let has_room = self.calls.len() < MAX_NAMES || self.calls.contains_key(name);
            if has_room && is_kept {
                *self.calls.entry(name.to_vec()).or_default() += 1;
            }
        }
        Some(())
    }
}
