//! Waits for a file system only so long. A call on a hung mount cannot be called off, so it runs
//! on a thread that may be left behind.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

pub const FILE_PATIENCE: Duration = Duration::from_secs(10);
/// Waits are counted in these, so that a time in which this process was stopped does not count.
const SLICE: Duration = Duration::from_millis(100);

/// The places that have a thread stuck in them. None gets another until that one returns.
pub struct Patience<Place>(Mutex<Vec<(Place, Weak<()>)>>);

impl<Place> Default for Patience<Place> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Place: PartialEq> Patience<Place> {
    pub fn wait_for<T: Send + 'static>(
        &self,
        place: Place,
        limit: Duration,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let silence = || io::Error::new(ErrorKind::TimedOut, "its file system does not answer");
        let is_stuck =
            |(other, thread): &(Place, Weak<()>)| *other == place && thread.strong_count() > 0;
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
        self.take_recovered();
        self.0.lock().unwrap().push((place, thread));
        Err(silence())
    }

    /// Forgets the places whose threads have returned, and tells whether there were any.
    pub fn take_recovered(&self) -> bool {
        let has_returned = |(_, thread): &mut (Place, Weak<()>)| thread.strong_count() == 0;
        self.0.lock().unwrap().extract_if(.., has_returned).count() > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_place_gets_no_second_thread_until_it_answers() {
        let patience = Patience::default();
        let (release, held) = mpsc::channel::<()>();
        let stuck = patience.wait_for("hung", SLICE, move || Ok(held.recv()));
        assert_eq!(stuck.unwrap_err().kind(), ErrorKind::TimedOut);
        let ask = |place| patience.wait_for(place, FILE_PATIENCE, || Ok(()));
        assert!(ask("hung").is_err() && ask("healthy").is_ok());
        drop(release);
        tracyd_test_support::wait_for("the thread's return", || ask("hung").ok());
        assert!(patience.take_recovered() && !patience.take_recovered());
    }
}
