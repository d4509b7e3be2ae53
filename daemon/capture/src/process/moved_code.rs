//! Paces the search for code that a program has moved with `mremap`, of which the kernel has no
//! record. A stack that leads to an unknown address is the only sign of it.

use tracyd_recording::Time;

/// A damaged stack gives the same sign again and again. So the pause between two searches doubles
/// from the first to the second of these, until a search finds something.
const MIN_PAUSE: Time = 1_000_000;
const MAX_PAUSE: Time = 2_000_000_000;

/// Decides when one process's maps may be read again.
#[derive(Default)]
pub struct Searches {
    last: Time,
    pause: Time,
}

impl Searches {
    /// Returns whether a search may begin at `time`.
    pub fn begin(&mut self, time: Time) -> bool {
        let is_due = self.last + self.pause <= time;
        if is_due {
            (self.last, self.pause) = (time, (2 * self.pause).clamp(MIN_PAUSE, MAX_PAUSE));
        }
        is_due
    }

    pub fn note_success(&mut self) {
        self.pause = MIN_PAUSE;
    }
}
