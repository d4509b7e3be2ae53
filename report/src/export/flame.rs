//! The interactive flame graph, which inferno draws.

use std::io::{self, Write};

use inferno::flamegraph::color::BasicPalette;
use inferno::flamegraph::{self, Options, Palette, TextTruncateDirection};
use tracyd_common::text::printable;

use super::folded::Folded;
use crate::names::session_name;
use crate::summary::cut_to;
use crate::{Scope, Weight};

/// These bound the size of the graph. A box narrower than one such part of the whole is left out, and
/// its time stays in its caller. If too many boxes remain, so are the narrowest of those.
const PARTS: u64 = 10_000;
const MAX_BOXES: usize = 10_000;
/// Each box holds its name in full, so a longer name is cut.
const MAX_NAME_CHARACTERS: usize = 300;
/// Weights are capped so that inferno's sums cannot overflow, whatever a file claims.
const MAX_WEIGHT: u64 = 1 << 50;

pub(super) fn write(scope: &Scope, folded: &Folded, out: &mut dyn Write) -> io::Result<()> {
    let name = inert(&printable(&session_name(scope.recording)));
    let mut options = Options::default();
    options.deterministic = true;
    options.min_width = 0.0;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.title = match &scope.filter.weight {
        Weight::Cpu => format!("{name}: on CPU"),
        Weight::OffCpu => {
            options.colors = Palette::Basic(BasicPalette::Io);
            (options.factor, options.count_name) = (1e-3, "µs".into());
            format!("{name}: blocked")
        }
        Weight::Event(event) => {
            options.count_name = "events".into();
            format!("{name}: {}", printable(event))
        }
        memory => {
            options.colors = Palette::Basic(BasicPalette::Mem);
            options.count_name = "bytes".into();
            format!("{name}: {}", memory.title().to_lowercase())
        }
    };
    let lines = visible_lines(folded);
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

/// inferno holds all its input as text, so each stack is first cut where its box gets too narrow.
fn visible_lines(folded: &Folded) -> Vec<String> {
    let texts: Vec<_> = folded
        .texts
        .iter()
        .map(|text| inert(&cut_to(text, MAX_NAME_CHARACTERS)))
        .collect();
    let total = folded
        .lines
        .iter()
        .map(|it| it.weight)
        .fold(0, u64::saturating_add);
    let limits = std::iter::successors(Some(total / PARTS), |it| {
        Some(it.saturating_add(it / 2 + 1))
    });
    // One stack may be deeper than the graph has room for, and is then drawn whole.
    let mut attempts = limits
        .take_while(|&it| it < total)
        .map(|it| lines_from(folded, &texts, it, MAX_BOXES));
    (attempts.find_map(|it| it))
        .or_else(|| lines_from(folded, &texts, total / 2, usize::MAX))
        .unwrap_or_default()
}

/// Returns `None` if more than `most_boxes` boxes are as wide as `narrowest`.
fn lines_from(
    folded: &Folded,
    texts: &[String],
    narrowest: u64,
    mut most_boxes: usize,
) -> Option<Vec<String>> {
    let sum = |total: u64, more: u64| total.saturating_add(more);
    let weight = |first, count| {
        let lines = folded.lines.iter().skip(first).take(count);
        lines.map(|line| line.weight).fold(0, sum)
    };
    let mut rests: Vec<_> = folded.lines.iter().map(|line| line.names()).collect();
    let (mut lines, mut path) = (Vec::new(), String::new());
    // Each box is its lines, the length of its parent's path, and its name.
    let mut boxes = vec![(0..rests.len(), 0, None::<usize>)];
    while let Some((range, parent_length, name)) = boxes.pop() {
        most_boxes = most_boxes.checked_sub(1)?;
        path.truncate(parent_length);
        if let Some(name) = name {
            path += if path.is_empty() { "" } else { ";" };
            path += &texts[name];
        }
        let mut first = range.start;
        let next: Vec<_> = rests[range].iter_mut().map(Iterator::next).collect();
        let mut own = 0;
        for same in next.chunk_by(|a, b| a == b) {
            let width = weight(first, same.len());
            match same[0] {
                Some(_) if width >= narrowest => {
                    boxes.push((first..first + same.len(), path.len(), same[0]));
                }
                _ => own = sum(own, width),
            }
            first += same.len();
        }
        if own > 0 {
            let path = name.map_or("[other threads]", |_| &path);
            lines.push(format!("{path} {}", own.min(MAX_WEIGHT)));
        }
    }
    Some(lines)
}

/// inferno takes a last word that is a number for a count, and "# " for a comment. XML has no way
/// to write two of Unicode's code points.
fn inert(name: &str) -> String {
    const UNBREAKABLE_SPACE: &str = "\u{a0}";
    let name = name.trim().replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let is_number = |word: &str| word.chars().all(|c| c.is_ascii_digit() || c == '.');
    if name.is_empty() {
        "[blank]".into()
    } else if name.starts_with("# ") || name.rsplit(' ').next().is_some_and(is_number) {
        name.replace(' ', UNBREAKABLE_SPACE)
    } else {
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_of_narrow_boxes_stays_in_their_callers() {
        let folded = Folded::from_stacks(
            &["main", "hot", "rare", "idle"],
            &[
                (&[0], 5),
                (&[0, 1], 90_000),
                (&[0, 1, 2], 3),
                (&[0, 2, 1], 4),
                (&[3, 1], 2),
            ],
        );
        assert_eq!(
            visible_lines(&folded),
            ["[other threads] 2", "main 9", "main;hot 90003"]
        );
    }
}
