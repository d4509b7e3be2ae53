//! Decides how long to go on reading a client after its session has ended.

use tracyd_recording::Time;

/// A client is drained once it has sent nothing from before the session's end for this long. It
/// sleeps for 10 ms between checks of its queues.
const QUIET_NS: Time = 50_000_000;
/// A stopped or hung client must not hold up the session's end. After this long, its queued events
/// are lost, and the user gets a notice.
const MAX_SILENCE_NS: Time = 1_000_000_000;
/// The same happens after this long to a client that is still sending its backlog.
const MAX_DRAIN_NS: Time = 10_000_000_000;

/// The test of whether a running client has sent all that happened before the session's end.
pub struct Drain {
    deadline: Time,
    last_heard: Time,
    last_behind: Time,
    has_answered: bool,
}

impl Drain {
    pub fn new(end: Time, now: Time) -> Self {
        Self {
            deadline: end + MAX_DRAIN_NS,
            last_heard: now,
            last_behind: now,
            has_answered: false,
        }
    }

    pub fn is_over(
        &mut self,
        now: Time,
        heard: bool,
        is_behind: bool,
        is_settled: bool,
    ) -> Result<bool, String> {
        if heard {
            self.last_heard = now;
        }
        if is_behind || !self.has_answered {
            self.last_behind = now;
        }
        self.has_answered |= is_settled;
        if now >= self.deadline {
            return Err("its Tracy client had more events queued, which are lost".into());
        }
        let is_drained = is_settled && now >= self.last_behind + QUIET_NS;
        let is_silent = now >= self.last_heard + MAX_SILENCE_NS;
        if is_silent && !self.has_answered {
            return Err(
                "its Tracy client is stopped or hung; any events that it had queued are lost"
                    .into(),
            );
        }
        Ok(is_drained || is_silent)
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn a_client_that_is_not_drained_in_time_is_named() {
        let is_over = |now, heard| Drain::new(0, 0).is_over(now, heard, true, false);
        assert_eq!(is_over(MAX_DRAIN_NS - 1, true), Ok(false));
        assert!(
            is_over(MAX_DRAIN_NS, true)
                .unwrap_err()
                .contains("more events")
        );
        assert!(
            is_over(MAX_SILENCE_NS, false)
                .unwrap_err()
                .contains("stopped or hung")
        );
    }
}
