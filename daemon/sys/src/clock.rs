//! The clock with which every event is stamped.

use std::sync::LazyLock;

use nix::libc;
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

/// Returns the nanoseconds since 1970 at a time of [`now`], by the wall clock as it is set now.
pub fn unix_ns_at(time: u64) -> u64 {
    let wall = clock_gettime(ClockId::CLOCK_REALTIME).expect("Linux has a wall clock");
    (std::time::Duration::from(wall).as_nanos() as u64)
        .saturating_add(time)
        .saturating_sub(now())
}

/// Returns the kernel's bound on the error of the wall clock, if something synchronizes that.
#[expect(unsafe_code, reason = "adjtimex has no safe wrapper")]
pub fn wall_clock_error_ns() -> Option<u64> {
    // SAFETY: the structure has only integers.
    let mut state: libc::timex = unsafe { std::mem::zeroed() };
    // SAFETY: `state` outlives the call, which only reads the clock since no mode is set.
    let status = unsafe { libc::adjtimex(&mut state) };
    (0..libc::TIME_ERROR)
        .contains(&status)
        .then_some(state.maxerror as u64 * 1000)
}
