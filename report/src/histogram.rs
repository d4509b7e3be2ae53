//! Percentiles of any number of lengths, in bounded memory.

use serde::Serialize;

use crate::add;

/// Up to this many lengths are kept as they are. More are counted in buckets, which bounds the
/// memory and makes percentiles true to 0.8%.
const MAX_EXACT: usize = 1024;
/// With 64 buckets to each doubling, a bucket's middle is within 0.8% of all in it.
const BUCKET_BITS: u32 = 6;

/// The distribution of some lengths. All figures are zero if nothing was timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Percentiles {
    pub min_ns: u64,
    pub mean_ns: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
}

/// A histogram collects lengths of time, and gives their percentiles.
#[derive(Clone, Default)]
pub(crate) struct Histogram {
    pub count: u64,
    pub total_ns: u64,
    min_ns: u64,
    max_ns: u64,
    exact: Vec<u64>,
    buckets: Vec<u64>,
}

impl Histogram {
    #[inline]
    pub fn add(&mut self, ns: u64) {
        self.min_ns = if self.count == 0 {
            ns
        } else {
            self.min_ns.min(ns)
        };
        self.max_ns = self.max_ns.max(ns);
        self.count += 1;
        add(&mut self.total_ns, ns);
        match self.buckets.get_mut(bucket(ns)) {
            Some(count) => *count += 1,
            None => self.add_beyond_buckets(ns),
        }
    }

    fn add_beyond_buckets(&mut self, ns: u64) {
        self.exact.push(ns);
        if self.count > MAX_EXACT as u64 {
            self.buckets.resize(bucket(self.max_ns) + 1, 0);
            for ns in std::mem::take(&mut self.exact) {
                self.buckets[bucket(ns)] += 1;
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.exact.iter().for_each(|&ns| self.add(ns));
        if other.buckets.is_empty() {
            return;
        }
        let exact = std::mem::take(&mut self.exact);
        self.min_ns = match self.count {
            0 => other.min_ns,
            _ => self.min_ns.min(other.min_ns),
        };
        self.max_ns = self.max_ns.max(other.max_ns);
        self.count += other.count;
        add(&mut self.total_ns, other.total_ns);
        self.buckets.resize(bucket(self.max_ns) + 1, 0);
        exact
            .into_iter()
            .for_each(|ns| self.buckets[bucket(ns)] += 1);
        (self.buckets.iter_mut().zip(&other.buckets)).for_each(|(own, more)| *own += more);
    }

    /// The least length that this share of them does not exceed.
    pub fn quantile(&self, share: f64) -> u64 {
        if self.count == 0 {
            return 0;
        }
        let rank = ((share * self.count as f64).ceil() as u64).clamp(1, self.count);
        if self.buckets.is_empty() {
            return *self.exact.clone().select_nth_unstable(rank as usize - 1).1;
        }
        let mut seen = 0;
        let index = self.buckets.iter().take_while(|&&count| {
            seen += count;
            seen < rank
        });
        middle(index.count()).clamp(self.min_ns, self.max_ns)
    }

    /// How far a quantile of about `ns` may be off.
    pub fn error(&self, ns: u64) -> u64 {
        if self.buckets.is_empty() {
            0
        } else {
            ns >> (BUCKET_BITS + 1)
        }
    }

    pub fn percentiles(&self) -> Percentiles {
        Percentiles {
            min_ns: self.min_ns,
            mean_ns: self.total_ns / self.count.max(1),
            p50_ns: self.quantile(0.5),
            p90_ns: self.quantile(0.9),
            p99_ns: self.quantile(0.99),
            max_ns: self.max_ns,
        }
    }
}

#[inline]
fn bucket(ns: u64) -> usize {
    let shift = (ns | 1).ilog2().saturating_sub(BUCKET_BITS);
    ((shift as usize) << BUCKET_BITS) + (ns >> shift) as usize
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> BUCKET_BITS).saturating_sub(1);
    let start = ((bucket - (shift << BUCKET_BITS)) as u64) << shift;
    start + (1 << shift >> 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_are_exact_and_many_are_within_a_percent() {
        for (count, tolerance) in [(1000u64, 0), (100_000, 8)] {
            let mut lengths = Histogram::default();
            (1..=count).for_each(|n| lengths.add(n * n));
            for percent in [1, 50, 90, 99] {
                let expected = (count * percent / 100).pow(2);
                let found = lengths.quantile(percent as f64 / 100.0);
                assert!(
                    found.abs_diff(expected) <= expected * tolerance / 1000,
                    "{found}"
                );
            }
            assert!(lengths.buckets.len() + lengths.exact.len() < 2000);
        }
    }

    #[test]
    fn every_length_lies_in_its_buckets_range() {
        for ns in (0..300).chain([1 << 40, u64::MAX]) {
            assert_eq!(bucket(middle(bucket(ns))), bucket(ns));
        }
    }
}
