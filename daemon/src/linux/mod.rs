//! System calls that no library wraps safely. All of the daemon's `unsafe` is here.
#![expect(unsafe_code, reason = "these calls have no safe wrapper")]

pub mod credentials;
pub mod descriptors;
pub mod perf;
pub mod process;
pub mod terminal;
pub mod timer;

use nix::time::{ClockId, clock_gettime};
use tracyd_recording::Time;

/// The clock of every event.
pub fn now() -> Time {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    std::time::Duration::from(time).as_nanos() as Time
}

/// Gives the kernel back what the allocator holds after a large, passing job.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and touches only free memory.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
