//! Shows that a long reading of a recording is under way.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use tracyd_recording::Recording;

use super::terminal::{free_screen, print};

/// The line is updated this often, so work that is done sooner shows nothing.
const INTERVAL: Duration = Duration::from_millis(500);
const ERASE_LINE: &str = "\r\x1b[K";

/// Shows the progress while `work` runs, which must not write to the terminal.
pub fn while_reading<T>(recordings: &[&Recording], work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut is_shown = false;
            while done.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if let Some((_, columns)) = free_screen() {
                    let mut text = describe(recordings);
                    text.truncate(usize::from(columns) - 1);
                    print(&format!("{ERASE_LINE}{text}"));
                    is_shown = true;
                }
            }
            if is_shown {
                print(ERASE_LINE);
            }
        });
        let _working = working;
        work()
    })
}

/// Some answers take several passes over some of the events, so there is no percentage.
fn describe(recordings: &[&Recording]) -> String {
    let millions = |count: fn(&Recording) -> u64| {
        recordings.iter().map(|it| count(it) as f64).sum::<f64>() / 1e6
    };
    format!(
        "tracyd: {:.1} million events read; {:.1} million were recorded",
        millions(Recording::events_read),
        millions(|it| it.totals().events)
    )
}
