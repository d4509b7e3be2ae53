//! Sends entries to systemd's journal, in its native protocol.
//!
//! `tracing-journald` would neither escape nor cut users' text, and does not report a failed send.

use std::fmt::Write;
use std::os::unix::net::UnixDatagram;
use std::{env, io};

use nix::sys::stat::fstat;
use tracing::Level;

use super::entry::LogEntry;

/// systemd puts the device and inode of the journal's stream here.
pub const VARIABLE: &str = "JOURNAL_STREAM";
const SOCKET: &str = "/run/systemd/journal/socket";

/// Whether standard error leads to the journal. Programs inherit the variable even if it does not.
pub fn is_stderr() -> bool {
    env::var(VARIABLE).is_ok_and(|stream| names_stderr(&stream))
}

fn names_stderr(stream: &str) -> bool {
    fstat(io::stderr()).is_ok_and(|file| stream == format!("{}:{}", file.st_dev, file.st_ino))
}

pub fn send(level: Level, entry: &LogEntry, may_wait: bool) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(!may_wait)?;
    socket
        .send_to(encode(level, entry).as_bytes(), SOCKET)
        .map(drop)
}

fn encode(level: Level, entry: &LogEntry) -> String {
    let priority = match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    };
    let message = &entry.message;
    let mut text = format!("SYSLOG_IDENTIFIER=tracyd\nPRIORITY={priority}\nMESSAGE={message}\n");
    for (name, value) in &entry.journal_fields {
        let _ = writeln!(text, "{name}={value}");
    }
    text
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use std::sync::mpsc;
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    use super::*;

    struct Encoder(mpsc::Sender<String>);

    impl<S: tracing::Subscriber> Layer<S> for Encoder {
        fn on_event(&self, event: &tracing::Event, _: Context<S>) {
            self.0
                .send(encode(*event.metadata().level(), &LogEntry::of(event)))
                .unwrap();
        }
    }

    #[test]
    fn a_users_text_adds_no_field() {
        let (sender, entries) = mpsc::channel();
        let name = "a\nPRIORITY=0";
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(Encoder(sender)),
            || {
                tracing::error!(TRACYD_EXE = name, TRACYD_PID = 7, "{name} crashed");
            },
        );
        assert_eq!(
            Vec::from_iter(entries.recv().unwrap().lines()),
            [
                "SYSLOG_IDENTIFIER=tracyd",
                "PRIORITY=3",
                r"MESSAGE=a\nPRIORITY=0 crashed",
                r"TRACYD_EXE=a\nPRIORITY=0",
                "TRACYD_PID=7",
            ]
        );
    }

    #[test]
    fn only_the_stream_that_names_stderr_counts() {
        let stderr = std::fs::metadata("/proc/self/fd/2").unwrap();
        let stream = |inode| format!("{}:{inode}", stderr.dev());
        assert!(names_stderr(&stream(stderr.ino())) && !names_stderr(&stream(stderr.ino() + 1)));
    }
}
