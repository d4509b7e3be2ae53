//! File system calls with a timeout. A call on a hung mount cannot be cancelled, so it runs on a
//! thread that may be left behind.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

/// A hung mount must not hold up a session. Past this, the user gets a notice and the file's frames
/// lack names, until the file system answers.
pub const FILE_TIMEOUT: Duration = Duration::from_secs(10);
/// A wait is made of steps of this length, so that the time in which this process was stopped does
/// not count.
const SLICE: Duration = Duration::from_millis(100);

/// A place that times out twice within this interval is reported as recovered only after as long
/// again, since each retry stalls its caller.
const REPEAT_INTERVAL: Duration = Duration::from_secs(600);

/// A circuit breaker for file system calls. A `Place`, such as a device, in which one thread is
/// stuck gets no other until that one returns.
pub struct FsTimeout<Place>(Mutex<Vec<TimedOutCall<Place>>>);

struct TimedOutCall<Place> {
    place: Place,
    thread: Weak<()>,
    at: Instant,
    is_repeat: bool,
    is_recovery_told: bool,
}

impl<Place> TimedOutCall<Place> {
    fn is_recent(&self) -> bool {
        self.at.elapsed() < REPEAT_INTERVAL
    }

    fn is_stuck(&self) -> bool {
        self.thread.strong_count() > 0
    }

    fn has_recovered(&self) -> bool {
        !(self.is_stuck() || (self.is_repeat && self.is_recent()))
    }
}

impl<Place> Default for FsTimeout<Place> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Place: PartialEq> FsTimeout<Place> {
    /// Runs `work` on a thread of its own, and fails with `TimedOut` after `limit`.
    pub fn wait_for<T: Send + 'static>(
        &self,
        place: Place,
        limit: Duration,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let silence = || io::Error::new(ErrorKind::TimedOut, "its file system does not answer");
        let is_stuck = |it: &TimedOutCall<Place>| it.place == place && it.is_stuck();
        if self.0.lock().unwrap().iter().any(is_stuck) {
            return Err(silence());
        }
        let (running, (done, outcome)) = (Arc::new(()), mpsc::channel());
        let thread = Arc::downgrade(&running);
        thread::Builder::new().name("open".into()).spawn(move || {
            let _ = done.send(work());
            drop(running);
        })?;
        for _ in 0..limit.as_millis() / SLICE.as_millis() {
            match outcome.recv_timeout(SLICE) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(io::Error::other("a fault in tracyd"));
                }
            }
        }
        let mut timeouts = self.0.lock().unwrap();
        timeouts.retain(|it| it.is_recent() || it.is_stuck());
        let is_repeat = timeouts.iter().any(|it| it.place == place);
        timeouts.push(TimedOutCall {
            place,
            thread,
            at: Instant::now(),
            is_repeat,
            is_recovery_told: false,
        });
        Err(silence())
    }

    /// Whether any place has become worth another try since the last call.
    pub fn take_recovered(&self) -> bool {
        let mut timeouts = self.0.lock().unwrap();
        let untold = timeouts
            .iter_mut()
            .filter(|it| !it.is_recovery_told && it.has_recovered());
        untold.fold(false, |_, it| {
            it.is_recovery_told = true;
            true
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_place_gets_no_second_thread_until_it_answers() {
        let timeout = FsTimeout::default();
        let (release, held) = mpsc::channel::<()>();
        let stuck = timeout.wait_for("hung", SLICE, move || Ok(held.recv()));
        assert_eq!(stuck.unwrap_err().kind(), ErrorKind::TimedOut);
        let ask = |place| timeout.wait_for(place, FILE_TIMEOUT, || Ok(()));
        assert!(ask("hung").is_err() && ask("healthy").is_ok());
        drop(release);
        tracyd_test_support::wait_for("the thread's return", || ask("hung").ok());
        assert!(timeout.take_recovered() && !timeout.take_recovered());
    }

    #[test]
    fn a_place_that_is_slow_again_is_tried_only_when_asked() {
        let timeout = FsTimeout::default();
        let is_retried = [1, 2].map(|_| {
            let (release, held) = mpsc::channel::<()>();
            assert!(
                timeout
                    .wait_for("slow", SLICE, move || Ok(held.recv()))
                    .is_err()
            );
            drop(release);
            let thread = timeout.0.lock().unwrap().last().unwrap().thread.clone();
            tracyd_test_support::wait_for("the thread's return", || {
                (thread.strong_count() == 0).then_some(())
            });
            (
                timeout.take_recovered(),
                timeout.wait_for("slow", FILE_TIMEOUT, || Ok(())).is_ok(),
            )
        });
        assert_eq!(is_retried, [(true, true), (false, true)]);
    }
}
