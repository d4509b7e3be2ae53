//! Finds the functions that each `.part` symbol may have been split from.

use foldhash::HashMap;

use super::suffix::{split_count, without_suffixes};
use crate::elf::{Image, RawSymbols};

/// Static functions may share a name. This many on either side of a part are considered, since the
/// code of one source file stays together.
const MAX_NEIGHBOURS: usize = 8;

/// For each name that has a part, the start and the split count of its functions, sorted.
pub(super) struct SplitFunctions(HashMap<Vec<u8>, Vec<(u64, usize)>>);

impl SplitFunctions {
    pub fn find(image: &Image, tables: impl Iterator<Item = RawSymbols>) -> Self {
        let mut names = HashMap::<_, Vec<_>>::default();
        for table in tables {
            for part in table.functions(image).filter(|it| split_count(it.name) > 0) {
                names
                    .entry(without_suffixes(part.name).to_vec())
                    .or_default();
            }
            for function in table.functions(image) {
                if let Some(functions) = names.get_mut(without_suffixes(function.name)) {
                    functions.push((function.start, split_count(function.name)));
                }
            }
        }
        for functions in names.values_mut() {
            functions.sort_unstable();
            functions.dedup();
        }
        Self(names)
    }

    /// Returns the starts of the functions that have the name of a part and were split less often.
    pub fn owners(&self, start: u64, part: &[u8]) -> Vec<u64> {
        let functions = (self.0.get(without_suffixes(part))).map_or(&[][..], Vec::as_slice);
        let (before, after) = functions.split_at(functions.partition_point(|it| it.0 <= start));
        let near =
            (before.iter().rev().take(MAX_NEIGHBOURS)).chain(after.iter().take(MAX_NEIGHBOURS));
        let count = split_count(part);
        near.filter(|it| it.1 < count).map(|it| it.0).collect()
    }
}
