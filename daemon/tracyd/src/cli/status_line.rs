//! The figures of a running session, on the terminal's last row.
//!
//! The profiled program writes to the same terminal whenever it likes, so the row is taken out of
//! the scrolling region, and each write of ours leaves the cursor where it was.

use std::io;
use std::time::{Duration, Instant};

use tracyd_control::Progress;

use super::terminal::{free_screen, has_color, print};

const INTERVAL: Duration = Duration::from_millis(500);
const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const SCROLL_ALL: &str = "\x1b[r";
/// This moves down a row and up again, which scrolls if the cursor is on the last one.
const MAKE_ROOM: &str = "\x1bD\x1bM";

/// The status line, which is erased when this is dropped.
pub struct StatusLine {
    started: Instant,
    asked: Instant,
    /// The row that the line occupies, while it is shown.
    row: Option<u16>,
}

impl StatusLine {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            asked: Instant::now(),
            row: None,
        }
    }

    /// Whether it is time to ask the session for new figures.
    pub fn wants_figures(&mut self) -> bool {
        if self.asked.elapsed() < INTERVAL {
            return false;
        }
        self.asked = Instant::now();
        self.row.is_some() || free_screen().is_some()
    }

    pub fn show(&mut self, progress: Progress) {
        let Some((rows, columns)) = free_screen() else {
            return self.release();
        };
        let mut out = String::new();
        if self.row != Some(rows) {
            if self.row.replace(rows).is_some() {
                // The terminal was resized, and the old line is somewhere below the cursor.
                out += &format!("{SAVE_CURSOR}{SCROLL_ALL}{RESTORE_CURSOR}\x1b[J");
            }
            out += MAKE_ROOM;
        }
        let Progress {
            samples,
            zones,
            lost,
            viewers,
        } = progress;
        let seconds = self.started.elapsed().as_secs();
        let mut text = format!(
            "tracyd {}:{:02}  samples {samples}  zones {zones}  lost {lost}  viewers {viewers}",
            seconds / 60,
            seconds % 60
        );
        text.truncate(usize::from(columns) - 1);
        let style = match (has_color(&io::stderr()), lost) {
            (false, _) => "",
            (true, 0) => ";7",
            (true, _) => ";7;33",
        };
        let last_scrolling = rows - 1;
        print(&format!(
            "{out}{SAVE_CURSOR}\x1b[1;{last_scrolling}r\x1b[{rows}H\x1b[0{style}m{text}\x1b[0m\x1b[K{RESTORE_CURSOR}"
        ));
    }

    fn release(&mut self) {
        if let Some(row) = self.row.take() {
            print(&format!(
                "{SAVE_CURSOR}{SCROLL_ALL}\x1b[{row}H\x1b[2K{RESTORE_CURSOR}"
            ));
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.release();
    }
}
