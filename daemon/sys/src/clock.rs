//! The clock with which every event is stamped.

use std::sync::LazyLock;

use nix::time::{ClockId, clock_gettime};

/// The nanoseconds by which the monotonic clock of tracyd's time namespace is ahead of the host's.
pub static CLOCK_OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets");
    clock_offset(&offsets.unwrap_or_default()).unwrap_or(0)
});

/// Parses the monotonic clock's offset, in nanoseconds, from the text of a `timens_offsets`.
pub fn clock_offset(offsets: &str) -> Option<i64> {
    let mut fields = offsets.strip_prefix("monotonic")?.split_whitespace();
    let mut number = || fields.next()?.parse::<i64>().ok();
    number()?.checked_mul(1_000_000_000)?.checked_add(number()?)
}

/// Reads the host's monotonic clock, with which the kernel stamps its records too.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    (std::time::Duration::from(time).as_nanos() as u64).wrapping_sub(*CLOCK_OFFSET as u64)
}
