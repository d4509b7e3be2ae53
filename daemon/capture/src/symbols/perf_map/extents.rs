//! The mappings of one program's generated code, by which code without names is grouped.

use std::collections::BTreeMap;
use std::ops::Range;

/// Bounds the memory for a program that keeps mapping code. Code in further mappings counts as one.
const MAX_EXTENTS: usize = 1 << 16;

/// Disjoint ranges of offsets. An offset stays with the first mapping that covered it, because the
/// kernel reports a mapping that it has merged with its neighbours as one.
#[derive(Default)]
pub struct Extents {
    ends: BTreeMap<u64, u64>,
}

impl Extents {
    pub fn add(&mut self, mapping: Range<u64>) {
        let mut start = self.find(mapping.start).map_or(mapping.start, |it| it.end);
        while start < mapping.end && self.ends.len() < MAX_EXTENTS {
            let next = self.ends.range(start..mapping.end).next();
            let (end, next_start) = next.map_or((mapping.end, mapping.end), |(&a, &b)| (a, b));
            if start < end {
                self.ends.insert(start, end);
            }
            start = next_start;
        }
    }

    pub fn find(&self, offset: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.ends.range(..=offset).next_back()?;
        (offset < end).then_some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_mapping_adds_only_its_new_parts() {
        let mut extents = Extents::default();
        for mapping in [40..50, 20..30, 10..60, 25..45] {
            extents.add(mapping);
        }
        let found = [5, 15, 25, 35, 45, 55, 60].map(|it| extents.find(it).map(|it| it.start));
        assert_eq!(
            found,
            [None, Some(10), Some(20), Some(30), Some(40), Some(50), None]
        );
    }
}
