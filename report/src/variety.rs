//! Shortens a list of threads so that a pool of like ones does not crowd out the others.

use std::cmp::Reverse;

use foldhash::HashMap;

/// Threads are of one family if their names, and their processes' names, differ only in digits.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Family([String; 2]);

impl Family {
    pub fn of(process: &str, thread: &str) -> Self {
        Self([process, thread].map(|name| name.replace(|it: char| it.is_ascii_digit(), "")))
    }
}

/// Keeps `most` items: the longest of each family, then the second longest of each, and so on.
/// They end up longest first.
pub(crate) fn keep_varied<T>(
    items: &mut Vec<T>,
    most: usize,
    family: impl Fn(&T) -> Family,
    length: impl Fn(&T) -> u64,
) {
    items.sort_by_key(|it| Reverse(length(it)));
    let mut counts = HashMap::<Family, usize>::default();
    items.sort_by_cached_key(|it| {
        *counts
            .entry(family(it))
            .and_modify(|n| *n += 1)
            .or_default()
    });
    items.truncate(most);
    items.sort_by_key(|it| Reverse(length(it)));
}
