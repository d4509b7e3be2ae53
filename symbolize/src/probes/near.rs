//! Suggests names for a pattern that matches nothing.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use super::names::{self, is_identifier};
use super::usdt::{UsdtPair, usdt_pairs};
use crate::symbols::{Symbols, demangle, is_mangled};

/// Edit distances take quadratic time, so only this many bytes of a name are compared.
const MAX_COMPARED: usize = 128;
/// A shorter word is part of too many names by chance.
const MIN_CONTAINED: usize = 4;
const USDT_PREFIX: &str = "usdt:";

// A distance is the sum of these.
const PER_EDIT: usize = 10;
const OTHER_SCOPE: usize = 5;
const NOT_THE_LAST_WORD: usize = 20;
const ONLY_CONTAINED: usize = 30;

impl Symbols {
    /// Returns up to `count` names that `text` may have meant, the nearest first. Each has its
    /// distance, which depends on nothing but the two names.
    pub fn near_names(&mut self, text: &str, count: usize) -> Vec<(u32, String)> {
        let Some(wanted) = Wanted::new(text) else {
            return Vec::new();
        };
        let mut nearest = BTreeSet::new();
        let mut offer = |distance: Option<usize>, name: String| {
            nearest.extend(distance.map(|it| (it as u32, name)));
            if nearest.len() > count {
                nearest.pop_last();
            }
        };
        let wants_usdt = text.starts_with(USDT_PREFIX);
        for UsdtPair {
            provider,
            start,
            done,
            ..
        } in usdt_pairs(&self.image().usdt_probes())
        {
            let name = format!("{USDT_PREFIX}{provider}:{start},{done}");
            let distance = match wants_usdt {
                true => Some(PER_EDIT * edits(text.as_bytes(), name.as_bytes())),
                false => wanted.distance(&name),
            };
            offer(distance, name);
        }
        if !wants_usdt {
            let _ = self.each_function(|symbol| {
                if !is_mangled(symbol.name) || wanted.may_be_near(symbol.name) {
                    let name = names::shortest(&demangle(symbol.name));
                    offer(wanted.distance(&name), name);
                }
                ControlFlow::Continue(())
            });
        }
        nearest.into_iter().collect()
    }
}

/// What the user typed, without wildcards.
struct Wanted {
    path: String,
    /// The last identifier of the path.
    word: Vec<u8>,
    /// The most edits that a slip in the word explains.
    max_edits: usize,
}

impl Wanted {
    fn new(text: &str) -> Option<Self> {
        let path = names::shortest(text.trim_matches(['*', '?']));
        let word = Vec::from(words(&path).next_back()?);
        let max_edits = (word.len() / 4).min(3);
        Some(Self {
            path,
            word,
            max_edits,
        })
    }

    /// Returns `None` for a name that is no plausible suggestion.
    fn distance(&self, name: &str) -> Option<usize> {
        let by_word = words(name).rev().enumerate().filter_map(|(index, word)| {
            let position = if index == 0 { 0 } else { NOT_THE_LAST_WORD };
            let longer_by = || word.len().saturating_sub(self.word.len()).min(MAX_COMPARED);
            let spelling = match self.edits_to(word) {
                Some(edits) => PER_EDIT * edits,
                None => self.is_in(word).then(|| ONLY_CONTAINED + longer_by())?,
            };
            Some(position + spelling)
        });
        let by_word = by_word.min()?;
        // Among names with the same word, the one with the nearest scope is first.
        let by_path = edits(self.path.as_bytes(), name.as_bytes());
        Some((PER_EDIT * by_path).min(by_word + OTHER_SCOPE + by_path.min(PER_EDIT)))
    }

    /// Looks at the identifiers of a mangled name, each of which follows its length.
    fn may_be_near(&self, mangled: &[u8]) -> bool {
        let identifier = |at: usize| {
            let digits = mangled[at..]
                .iter()
                .take(3)
                .take_while(|it| it.is_ascii_digit());
            let (count, length) = digits.fold((0, 0), |(count, length), digit| {
                (count + 1, 10 * length + usize::from(digit - b'0'))
            });
            mangled[at + count..].get(..length).filter(|_| length > 0)
        };
        (0..mangled.len())
            .filter_map(identifier)
            .any(|word| self.edits_to(word).is_some() || self.is_in(word))
    }

    fn edits_to(&self, word: &[u8]) -> Option<usize> {
        (word.len().abs_diff(self.word.len()) <= self.max_edits)
            .then(|| edits(&self.word, word))
            .filter(|edits| *edits <= self.max_edits)
    }

    fn is_in(&self, word: &[u8]) -> bool {
        self.word.len() >= MIN_CONTAINED
            && (word.windows(self.word.len())).any(|it| it.eq_ignore_ascii_case(&self.word))
    }
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = &[u8]> {
    let words = name.split(|it| !is_identifier(it));
    words.filter(|it| !it.is_empty()).map(str::as_bytes)
}

/// Counts the insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`,
/// whatever their case.
fn edits(a: &[u8], b: &[u8]) -> usize {
    let [a, b] = [a, b].map(|it| &it[..it.len().min(MAX_COMPARED)]);
    let same = |i: usize, j: usize| a[i].eq_ignore_ascii_case(&b[j]);
    // Row `i % 3` holds the distances from the first `i` bytes of `a` to each prefix of `b`.
    let mut rows = [[0u8; MAX_COMPARED + 1]; 3];
    for i in 0..=a.len() {
        for j in 0..=b.len() {
            let above = &rows[(i + 2) % 3];
            let mut best = i.max(j) as u8;
            if i > 0 && j > 0 {
                let replaced = above[j - 1] + u8::from(!same(i - 1, j - 1));
                best = replaced.min(above[j].min(rows[i % 3][j - 1]) + 1);
            }
            if i > 1 && j > 1 && same(i - 1, j - 2) && same(i - 2, j - 1) {
                best = best.min(rows[(i + 1) % 3][j - 2] + 1);
            }
            rows[i % 3][j] = best;
        }
    }
    rows[a.len() % 3][b.len()].into()
}
