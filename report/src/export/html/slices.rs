//! Sums by slice of time, from which the page adds up any range that its reader selects.
//!
//! A series joins neighbouring slices when it has too many entries, so its size does not grow with
//! the recording. The ends of the slowest frames stay edges, so that those can be selected exactly.

use std::collections::BTreeMap;
use std::mem;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::Time;

use crate::add;
use crate::spans::Span;

/// The finest grid has 2 to this power slices. Each level of joining halves that.
const GRID_BITS: u32 = 12;
/// A slow frame is divided into 2 to this power slices of its own.
const DETAIL_BITS: u32 = 5;
/// The edges of this rank outlast the coarsest level.
const LASTING: u32 = GRID_BITS;

/// Every time that may be an edge between slices, with the last level at which it is one.
pub(super) struct Grid {
    span: Span,
    ranks: BTreeMap<Time, u32>,
}

impl Grid {
    pub fn new(Span { start, end }: Span) -> Self {
        let span = Span {
            start: start.min(Time::MAX - 1),
            end: end.max(start.saturating_add(1)),
        };
        let mut grid = Self {
            span,
            ranks: BTreeMap::new(),
        };
        grid.divide(span, GRID_BITS);
        grid
    }

    /// Makes a span selectable at every level, and its parts at all but the coarsest.
    pub fn add_slow(&mut self, span: Span) {
        self.divide(span, DETAIL_BITS);
    }

    /// Makes a span selectable at the finest level.
    pub fn add_ordinary(&mut self, span: Span) {
        self.add_edge(span.start, 0);
        self.add_edge(span.end, 0);
    }

    fn divide(&mut self, span: Span, bits: u32) {
        for step in 0..=1u64 << bits {
            let offset = (u128::from(span.length()) * u128::from(step)) >> bits;
            let rank = step.trailing_zeros().min(bits) + (LASTING - bits);
            // The parts of slow frames must also make room, before the grid is down to a few slices.
            let rank = if rank < LASTING {
                rank - (LASTING - bits) / 2
            } else {
                rank
            };
            self.add_edge(span.start + offset as u64, rank);
        }
    }

    fn add_edge(&mut self, time: Time, rank: u32) {
        let known = self
            .ranks
            .entry(time.clamp(self.span.start, self.span.end))
            .or_default();
        *known = rank.max(*known);
    }

    /// There are always at least two.
    pub fn edges(&self, level: u32) -> Vec<Time> {
        self.ranks
            .iter()
            .filter(|it| *it.1 >= level)
            .map(|it| *it.0)
            .collect()
    }

    /// The length of a slice of the regular grid.
    pub fn step(&self, level: u32) -> u64 {
        self.span.length() >> (GRID_BITS - level)
    }
}

/// What the two slices of an entry mean.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Timing {
    /// The values are spread evenly over the time from the first slice to the last.
    Spread,
    /// The values were taken in the first slice, and given back in the last.
    Held,
}

/// Sums of `N` values, by their first slice, their last slice and a key.
pub(super) struct Series<'a, const N: usize> {
    grid: &'a Grid,
    timing: Timing,
    most_entries: usize,
    level: u32,
    edges: Vec<Time>,
    entries: HashMap<[u32; 3], [u64; N]>,
}

/// A series as the page gets it.
#[derive(Serialize)]
pub(super) struct SeriesData {
    timing: Timing,
    /// The number of values in an entry.
    width: usize,
    /// All values were divided by this, which shortens the usual multiples of a sampling period.
    scale: u64,
    /// Each entry is its first slice, the distance to its last, its key and its values.
    entries: Vec<u64>,
}

impl<'a, const N: usize> Series<'a, N> {
    pub fn new(grid: &'a Grid, timing: Timing, most_entries: usize) -> Self {
        Self {
            grid,
            timing,
            most_entries,
            level: 0,
            edges: grid.edges(0),
            entries: HashMap::default(),
        }
    }

    pub fn level(&self) -> u32 {
        self.level
    }

    /// The slice that holds `time`. The first and the last reach to the ends of time.
    pub fn slice_at(&self, time: Time) -> Span {
        let (index, last) = (self.index(time), self.edges.len() - 2);
        let start = if index == 0 { 0 } else { self.edges[index] };
        Span {
            start,
            end: if index == last {
                Time::MAX
            } else {
                self.edges[index + 1]
            },
        }
    }

    fn index(&self, time: Time) -> usize {
        self.edges
            .partition_point(|&it| it <= time)
            .clamp(1, self.edges.len() - 1)
            - 1
    }

    pub fn add(&mut self, span: Span, key: u32, values: [u64; N]) {
        self.insert(span, key, values);
        while self.entries.len() > self.most_entries && self.level < LASTING {
            self.join(self.level + 1);
        }
    }

    fn insert(&mut self, span: Span, key: u32, values: [u64; N]) {
        let (first, count) = (self.index(span.start), self.edges.len() - 1);
        if self.timing == Timing::Held {
            let last = if span.end >= self.edges[count] {
                count
            } else {
                self.index(span.end)
            };
            if last > first {
                self.sum([first, last], key, values);
            }
            return;
        }
        let last = self.index(span.end.saturating_sub(1)).max(first);
        if last == first {
            return self.sum([first, last], key, values);
        }
        // The first and the last slice are covered only in part, so each has an entry of its own.
        let until = |time: Time| {
            values.map(|it| {
                (u128::from(it) * u128::from(time - span.start) / u128::from(span.length())) as u64
            })
        };
        let (head, body) = (until(self.edges[first + 1]), until(self.edges[last]));
        let between =
            |early: [u64; N], late: [u64; N]| std::array::from_fn(|at| late[at] - early[at]);
        self.sum([first, first], key, head);
        self.sum([first + 1, last - 1], key, between(head, body));
        self.sum([last, last], key, between(body, values));
    }

    fn sum(&mut self, [first, last]: [usize; 2], key: u32, values: [u64; N]) {
        if values != [0; N] {
            let sums = self
                .entries
                .entry([first as u32, last as u32, key])
                .or_insert([0; N]);
            sums.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| add(sum, value));
        }
    }

    fn join(&mut self, level: u32) {
        self.level = level;
        let edges = mem::replace(&mut self.edges, self.grid.edges(level));
        for ([first, last, key], values) in mem::take(&mut self.entries) {
            let end = edges[last as usize + usize::from(self.timing == Timing::Spread)];
            self.insert(
                Span {
                    start: edges[first as usize],
                    end,
                },
                key,
                values,
            );
        }
    }

    /// All series of a page must be finished at one level, which is the highest of theirs.
    pub fn finish(mut self, level: u32) -> SeriesData {
        if level > self.level {
            self.join(level);
        }
        let scale = self
            .entries
            .values()
            .flatten()
            .fold(0, |a, &b| greatest_common_divisor(a, b))
            .max(1);
        let mut entries = Vec::from_iter(self.entries);
        entries.sort_unstable();
        let numbers = entries
            .into_iter()
            .flat_map(|([first, last, key], values)| {
                [first, last - first, key]
                    .map(u64::from)
                    .into_iter()
                    .chain(values.map(|it| it / scale))
            });
        SeriesData {
            timing: self.timing,
            width: N,
            scale,
            entries: numbers.collect(),
        }
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joined_slices_keep_every_sum_and_the_edges_of_a_slow_frame() {
        let slow = Span {
            start: 300_001,
            end: 300_777,
        };
        let mut grid = Grid::new(Span {
            start: 0,
            end: 1_000_000,
        });
        grid.add_slow(slow);
        let (mut series, mut random) = (
            Series::new(&grid, Timing::Spread, 500),
            fastrand::Rng::with_seed(1),
        );
        let (mut all, mut in_slow) = (0, 0);
        for _ in 0..20_000 {
            let start = random.u64(..990_000);
            let span = Span {
                start,
                end: start + random.u64(1..10_000),
            };
            series.add(span, random.u32(..3), [span.length()]);
            (all, in_slow) = (all + span.length(), in_slow + span.within(slow).length());
        }
        let (level, edges) = (series.level(), series.edges.clone());
        let data = series.finish(level);
        assert!(level > 0 && data.entries.len() <= 4 * 500);
        assert!(edges.contains(&slow.start) && edges.contains(&slow.end));
        let entries = data.entries.chunks(4).map(|it| {
            (
                Span {
                    start: edges[it[0] as usize],
                    end: edges[(it[0] + it[1] + 1) as usize],
                },
                it[3] * data.scale,
            )
        });
        assert_eq!(entries.clone().map(|it| it.1).sum::<u64>(), all);
        assert_eq!(
            entries
                .map(|(span, ns)| ns * span.within(slow).length() / span.length())
                .sum::<u64>(),
            in_slow
        );
    }
}
