//! Writes each event to the journal, or else to standard error.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::libc::{O_NOCTTY, O_NONBLOCK, PIPE_BUF};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::entry::LogEntry;
use super::journal;

/// The layer that writes the log.
///
/// It waits for a slow reader only with the service's ordinary messages. Other lines are dropped
/// then, and the next line counts them, so that a log never stalls capture or a program's exit.
pub struct Writer {
    has_journal: bool,
    is_service: bool,
    dropped: AtomicU64,
    non_blocking: LazyLock<Option<File>>,
}

impl Writer {
    pub fn new(has_journal: bool, is_service: bool) -> Self {
        Self {
            has_journal,
            is_service,
            dropped: AtomicU64::new(0),
            non_blocking: LazyLock::new(reopen_stderr),
        }
    }

    fn write_or_drop(&self, level: Level, module: &str, message: &str) {
        // All processes share this clock, so their lines can be put in order.
        let (pid, seconds) = (std::process::id(), tracyd_sys::now() as f64 / 1e9);
        let mut line = String::new();
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            line += &format!("tracyd[{pid}] dropped {dropped} lines that were not read in time\n");
        }
        line += &format!("tracyd[{pid}] {seconds:.3} {level} {module}: {message}");
        // A pipe that has any room takes this much at once.
        line.truncate(line.floor_char_boundary(PIPE_BUF - 1));
        line.push('\n');
        // The standard library's lock is bypassed, since a blocked thread may hold it.
        let stderr = io::stderr();
        let target = self
            .non_blocking
            .as_ref()
            .map_or(stderr.as_fd(), AsFd::as_fd);
        let mut room = [PollFd::new(target, PollFlags::POLLOUT)];
        let is_written = poll(&mut room, PollTimeout::ZERO) == Ok(1)
            && nix::unistd::write(target, line.as_bytes()).is_ok();
        if !is_written {
            self.dropped.fetch_add(dropped + 1, Ordering::Relaxed);
        }
    }
}

/// A terminal or a shared pipe can block a write although `poll` has just seen room. Setting the flag
/// on standard error itself would change it for the profiled program too.
fn reopen_stderr() -> Option<File> {
    const PATH: &str = "/proc/self/fd/2";
    let kind = fs::metadata(PATH).ok()?.file_type();
    let mut options = File::options();
    options.write(true).custom_flags(O_NONBLOCK | O_NOCTTY);
    (kind.is_char_device() || kind.is_fifo()).then(|| options.open(PATH).ok())?
}

impl<S: Subscriber> Layer<S> for Writer {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let (level, entry) = (*event.metadata().level(), LogEntry::of(event));
        let is_ordinary = self.is_service && level <= Level::INFO;
        if self.has_journal && journal::send(level, &entry, is_ordinary).is_ok() {
            return;
        }
        if is_ordinary {
            let _ = io::stderr().write_all(format!("tracyd: {}\n", entry.message).as_bytes());
        } else {
            self.write_or_drop(level, event.metadata().target(), &entry.message);
        }
    }
}
