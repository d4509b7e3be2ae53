//! Lifecycle records that were never written, because the kernel skipped their probe.

use std::io::Read;

use tracyd_recording::Time;

use crate::door::Door;

const CHECK_INTERVAL: Time = 1_000_000_000;

#[derive(Default)]
pub struct Skips {
    count: u64,
    pub next_check: Time,
}

impl Skips {
    /// Since the probes were loaded. Some may have been for tasks outside the session.
    pub fn count(&mut self, door: &dyn Door, now: Time) -> u64 {
        if now >= self.next_check {
            self.next_check = now + CHECK_INTERVAL;
            let mut bytes = [0; size_of::<u64>()];
            if (door.skipped_probes()).is_ok_and(|mut file| file.read_exact(&mut bytes).is_ok()) {
                self.count = u64::from_ne_bytes(bytes);
            }
        }
        self.count
    }
}
