//! Reports, explanations and comparisons as text for people.

mod busy;
mod diff;
mod explanation;
mod function;
mod groups;
mod profile;
mod report;
mod waits;

use std::fmt::Write;

use serde::Serialize;
use tracyd_common::text::printable;

use crate::callers::is_runtime;
use crate::summary::shortened;
use crate::{Callers, Filter, FrameLine, HotFrame, HotPath, Percentiles, Unit};

pub(crate) use self::profile::growth_text;

const INDENT: &str = "  ";
/// The functions of a hot path that have at least this percentage of the samples say what was done.
/// Those further in say how a part of it was done.
const COMMON_PERCENT: u64 = 80;
/// The page shows only so many of the innermost functions of either kind.
const COMMON_FRAMES: usize = 10;
const PARTIAL_FRAMES: usize = 3;

/// How a line stands out. The numbers are a terminal's codes.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Tone {
    Plain = 0,
    Heading = 1,
    Faint = 2,
    Bad = 31,
    Good = 32,
}

/// One line of a page. Its text is safe to print on a terminal, whatever names it holds.
#[derive(Clone, Serialize)]
pub(crate) struct Line {
    pub depth: usize,
    pub tone: Tone,
    pub text: String,
}

/// Text for people, which a terminal and the HTML page both show.
#[derive(Default)]
pub(crate) struct Page {
    pub lines: Vec<Line>,
}

impl Page {
    fn text(&self, has_color: bool) -> String {
        let mut all = String::new();
        for Line { depth, tone, text } in &self.lines {
            let indent = INDENT.repeat(*depth);
            let _ = match *tone as u8 {
                code @ 1.. if has_color => writeln!(all, "{indent}\x1b[{code}m{text}\x1b[0m"),
                _ => writeln!(all, "{indent}{text}"),
            };
        }
        all
    }

    pub fn line(&mut self, depth: usize, tone: Tone, text: &str) {
        let text = printable(text.trim_end_matches(' ')).into_owned();
        self.lines.push(Line { depth, tone, text });
    }

    pub fn heading(&mut self, text: &str) {
        if !self.lines.is_empty() {
            self.line(0, Tone::Plain, "");
        }
        self.line(0, Tone::Heading, text);
    }

    /// Figures go to the right of their columns. The name comes last, as it may have any width.
    /// A column without a title is left out.
    fn table<const N: usize>(
        &mut self,
        titles: [&str; N],
        rows: impl Iterator<Item = (Tone, [String; N])>,
    ) {
        let rows = rows.map(|(tone, mut row)| {
            row[N - 1] = shortened(&row[N - 1]);
            (tone, row)
        });
        self.table_as_is(titles, rows);
    }

    /// A table whose names the caller has shortened, so that a remark after a long one is kept.
    fn table_as_is<const N: usize>(
        &mut self,
        titles: [&str; N],
        rows: impl Iterator<Item = (Tone, [String; N])>,
    ) {
        let rows: Vec<_> = [(Tone::Faint, titles.map(String::from))]
            .into_iter()
            .chain(rows)
            .collect();
        let width = |column: usize| {
            rows.iter()
                .map(|(_, row)| row[column].len())
                .max()
                .unwrap_or(0)
        };
        let widths: Vec<_> = (0..N - 1).map(width).collect();
        for (tone, row) in &rows {
            let figures = row
                .iter()
                .zip(&widths)
                .zip(titles)
                .filter(|(_, title)| !title.is_empty())
                .map(|((cell, width), _)| format!("{cell:>width$}  "));
            self.line(1, *tone, &(figures.collect::<String>() + &row[N - 1]));
        }
    }

    fn more(&mut self, all: usize, shown: usize) {
        if all > shown {
            self.line(1, Tone::Faint, &format!("and {} more", all - shown));
        }
    }

    /// A time and what it went to, above the outline of the stack.
    fn entry(&mut self, depth: usize, time: &str, what: &str, stack: Option<&Callers>) {
        self.line(depth, Tone::Plain, &format!("{time:>8}  {what}"));
        let Some(stack) = stack else { return };
        for &index in &stack.outline {
            let frame = frame_text(&stack.frames[index], index < stack.kernel_frames);
            self.line(depth + 6, Tone::Faint, &frame);
        }
    }

    /// The inner functions of a path, each with its share of the samples. Of the kernel's, it shows
    /// only the innermost.
    fn hot_path(&mut self, depth: usize, path: &HotPath) {
        // The library's calls that lead to the program's own functions would crowd those out.
        let is_own = |it: &HotFrame| !is_runtime("", &it.place);
        let innermost_own = path.frames.iter().skip(path.kernel_frames).position(is_own);
        let inner_count = innermost_own.map_or(usize::MAX, |it| it + path.kernel_frames);
        let frames = path
            .frames
            .iter()
            .enumerate()
            .filter(|&(index, it)| index < inner_count || is_own(it));
        let frames = frames.filter(|&(index, _)| index == 0 || index >= path.kernel_frames);
        let (common, partial): (Vec<_>, Vec<_>) =
            frames.partition(|(_, it)| it.total_ns >= path.sampled_ns / 100 * COMMON_PERCENT);
        for (frames, most) in [(partial, PARTIAL_FRAMES), (common, COMMON_FRAMES)] {
            for &(index, frame) in frames.iter().take(most) {
                let share = percent(frame.total_ns, path.sampled_ns);
                let frame = frame_text(&frame.place, index < path.kernel_frames);
                self.line(depth, Tone::Faint, &format!("{share:>6}  {frame}"));
            }
            if frames.len() > most {
                self.line(depth + 4, Tone::Faint, "...");
            }
        }
    }

    pub fn filter(&mut self, filter: &Filter) {
        let list = |what, names: &[String]| {
            (!names.is_empty()).then(|| format!("{what} {}", names.join(" or ")))
        };
        let parts = [
            list("process", &filter.processes),
            list("thread", &filter.threads),
            filter.from_ns.map(|ns| format!("from {}", time(ns))),
            filter.to_ns.map(|ns| format!("up to {}", time(ns))),
            filter
                .zone
                .as_ref()
                .map(|name| format!("within zone {name}")),
        ];
        let labels = filter
            .labels
            .iter()
            .map(|(label, names)| list(label.noun(), names));
        let parts: Vec<_> = labels.chain(parts).flatten().collect();
        if !parts.is_empty() {
            self.line(0, Tone::Plain, &format!("Only {}", parts.join(", ")));
        }
    }
}

fn frame_text(frame: &FrameLine, in_kernel: bool) -> String {
    let place = match frame.file.rsplit('/').next() {
        _ if in_kernel => "[kernel]".into(),
        Some(file) if frame.line > 0 => format!("{file}:{}", frame.line),
        _ => String::new(),
    };
    format!("{}  {place}", shortened(&frame.function))
}

/// Formats a time with three significant digits.
pub(crate) fn time(ns: u64) -> String {
    let (value, unit) = match ns {
        0 => return "0".into(),
        1..1000 => return format!("{ns} ns"),
        1000..999_500 => (ns as f64 / 1e3, "us"),
        999_500..999_500_000 => (ns as f64 / 1e6, "ms"),
        _ => (ns as f64 / 1e9, "s"),
    };
    with_three_digits(value, unit)
}

/// Formats an amount of any unit. Sizes are in powers of 1024.
pub(crate) fn amount(unit: Unit, value: u64) -> String {
    match (unit, value) {
        (Unit::Nanoseconds, _) => time(value),
        (Unit::Events, _) | (Unit::Bytes, 0) => value.to_string(),
        (Unit::Bytes, 1..1024) => format!("{value} B"),
        (Unit::Bytes, _) => {
            let power = (value.ilog2() / 10).min(4);
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            with_three_digits(value as f64 / f64::from(10 * power).exp2(), unit)
        }
    }
}

fn with_three_digits(value: f64, unit: &str) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

pub(crate) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", part as f64 * 100.0 / whole.max(1) as f64)
}

fn spread(lengths: &Percentiles) -> [String; 4] {
    let all = [
        lengths.p50_ns,
        lengths.p90_ns,
        lengths.p99_ns,
        lengths.max_ns,
    ];
    all.map(|ns| {
        if lengths.max_ns == 0 {
            "-".into()
        } else {
            time(ns)
        }
    })
}

fn woken_by(waker: &str) -> String {
    match waker {
        "" => "no wake-up seen".into(),
        "[interrupt]" => "woken by a timer or an interrupt".into(),
        _ => format!("woken by {}", shortened(waker)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_have_three_digits() {
        let times = [0, 999, 1000, 99_960, 999_500, 16_666_667, 7_200_000_000_000].map(super::time);
        assert_eq!(
            times,
            [
                "0", "999 ns", "1.00 us", "100 us", "1.00 ms", "16.7 ms", "7200 s"
            ]
        );
    }
}
