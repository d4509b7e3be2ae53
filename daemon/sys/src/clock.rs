//! The clock with which every event is stamped.

use std::sync::LazyLock;

use nix::time::{ClockId, clock_gettime};

/// How far the monotonic clocks of tracyd's own time namespace are ahead of the host's.
pub static CLOCK_OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets");
    clock_offset(&offsets.unwrap_or_default()).unwrap_or(0)
});

/// In nanoseconds, from the text of a `timens_offsets`.
pub fn clock_offset(offsets: &str) -> Option<i64> {
    let mut fields = offsets.strip_prefix("monotonic")?.split_whitespace();
    let mut number = || fields.next()?.parse::<i64>().ok();
    number()?.checked_mul(1_000_000_000)?.checked_add(number()?)
}

/// The clock of every event: the host's monotonic one, which the kernel stamps its records with.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    (std::time::Duration::from(time).as_nanos() as u64).wrapping_sub(*CLOCK_OFFSET as u64)
}
