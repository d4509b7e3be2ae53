//! Deadlines and bounds on samples, which are looser in a guest.

use std::path::Path;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

/// How long anything may take before a test fails. It only has to catch hangs.
pub const DEADLINE: Duration = Duration::from_secs(120);

static IS_IN_GUEST: LazyLock<bool> = LazyLock::new(|| Path::new("/guest/agent").exists());

pub fn is_in_guest() -> bool {
    *IS_IN_GUEST
}

/// A lower bound on a count of samples. In a guest most ticks of the timer never come, to perf as
/// to tracyd, since a virtual CPU's clock runs on while it waits for a real one.
pub fn few_samples(on_host: u64) -> u64 {
    on_host.div_ceil(if *IS_IN_GUEST { 25 } else { 1 })
}

/// How long a program must run for its start to be a small part of its samples.
pub fn past_the_start(seconds_on_host: u64) -> u64 {
    seconds_on_host * if *IS_IN_GUEST { 10 } else { 1 }
}

/// Polls until `probe` gives a value, and panics with `what` at the deadline.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(DEADLINE, probe) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Lengthens a wait in a guest, where everything takes longer and polling itself is costly.
pub(crate) fn keep_waiting(on_host: Duration) -> Duration {
    on_host * if *IS_IN_GUEST { 4 } else { 1 }
}

/// Polls until `probe` gives a value, or returns `None` after `limit`.
pub(crate) fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = probe();
        if value.is_some() || start.elapsed() > keep_waiting(limit) {
            return value;
        }
        thread::sleep(keep_waiting(Duration::from_millis(10)));
    }
}
