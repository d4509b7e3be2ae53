//! Finds the function that each `.cold` symbol belongs to.

use std::ops::Range;

use foldhash::HashMap;

use super::suffix::cold_part_owner;
use crate::elf::{FunctionName, Image, RawSymbols};

/// The extents of cold parts, by the start of their function.
pub(super) struct ColdParts(HashMap<u64, Vec<Range<u64>>>);

impl ColdParts {
    pub fn find(image: &Image, tables: impl Iterator<Item = RawSymbols>) -> Self {
        let mut parts = HashMap::<_, Vec<_>>::default();
        for table in tables {
            let with_owner = |part: FunctionName<'_>| cold_part_owner(part.name).is_some();
            let cold: Vec<_> = (table.functions(image).filter(|it| with_owner(*it))).collect();
            // Static functions may share a name. A part belongs to the one in its own source file,
            // or else to the last in the table, where the linker puts those that are not static.
            let mut owners: HashMap<_, Option<u64>> = (cold.iter())
                .filter_map(|part| Some((cold_part_owner(part.name)?, part.file)))
                .flat_map(|(name, file)| [((name, file), None), ((name, None), None)])
                .collect();
            for function in table.functions(image) {
                for file in [function.file, None] {
                    if let Some(owner) = owners.get_mut(&(function.name, file)) {
                        *owner = Some(function.start);
                    }
                }
            }
            for part in cold.iter().filter(|it| it.size > 0) {
                let owner = |file| *owners.get(&(cold_part_owner(part.name)?, file))?;
                if let Some(owner) = owner(part.file).or_else(|| owner(None)) {
                    let end = part.start.saturating_add(part.size);
                    parts.entry(owner).or_default().push(part.start..end);
                }
            }
        }
        Self(parts)
    }

    pub fn of(&self, start: u64) -> &[Range<u64>] {
        self.0.get(&start).map_or(&[], Vec::as_slice)
    }
}
