//! The service's log: structured entries under systemd, and lines on standard error elsewhere.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;

use nix::sys::stat::fstat;
use tracyd_common::text::printable;

const SOCKET: &str = "/run/systemd/journal/socket";
const MAX_VALUE: usize = 4096;

/// Marks the entries of crashes, for `journalctl MESSAGE_ID=...`.
pub const CRASH_MESSAGE_ID: &str = "7c1f0e6b5d9a4b3f8e2a41c6d07b95e3";

#[derive(Clone, Copy)]
pub enum Priority {
    Error = 3,
    Warning = 4,
    Info = 6,
}

pub fn info(message: &str) {
    entry(Priority::Info, message, &[]);
}

pub fn warn(message: &str) {
    entry(Priority::Warning, message, &[]);
}

pub fn entry(priority: Priority, message: &str, fields: &[(&str, &str)]) {
    // No value holds a newline afterwards, so none can add a field or a line.
    let safe = |text: &str| printable(text).chars().take(MAX_VALUE).collect::<String>();
    let mut entry = format!(
        "SYSLOG_IDENTIFIER=tracyd\nPRIORITY={}\nMESSAGE={}\n",
        priority as u8,
        safe(message)
    );
    for (name, value) in fields {
        let _ = writeln!(entry, "{name}={}", safe(value));
    }
    let send = || UnixDatagram::unbound()?.send_to(entry.as_bytes(), SOCKET);
    let has_journal = std::env::var("JOURNAL_STREAM").is_ok_and(|stream| is_stderr(&stream));
    if !has_journal || send().is_err() {
        let _ = io::stderr().write_all(format!("tracyd: {}\n", safe(message)).as_bytes());
    }
}

/// Programs inherit the variable that names the journal's stream even where stderr goes elsewhere.
fn is_stderr(stream: &str) -> bool {
    fstat(io::stderr()).is_ok_and(|file| stream == format!("{}:{}", file.st_dev, file.st_ino))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn only_the_stream_that_is_stderr_counts() {
        let stderr = std::fs::metadata("/proc/self/fd/2").unwrap();
        let stream = |inode| format!("{}:{inode}", stderr.dev());
        assert!(is_stderr(&stream(stderr.ino())) && !is_stderr(&stream(stderr.ino() + 1)));
    }
}
