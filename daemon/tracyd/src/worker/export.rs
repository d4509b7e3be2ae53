//! Makes a session's OTLP requests at intervals, and hands them to the service.

use std::os::fd::AsFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tracyd_common::notifier::Notifier;
use tracyd_control::otlp::ExportPolicy;
use tracyd_control::worker::WorkerEvent;
use tracyd_recording::Recording;
use tracyd_report::{OtlpWindow, OtlpWindows};
use tracyd_sys::clock::unix_ns_at;
use tracyd_sys::fs::memory_file;
use tracyd_sys::ipc::Sender;

use super::notifier::ToService;

/// The recording is read this often, so that a small buffer drops nothing before that.
const READ_INTERVAL: Duration = Duration::from_secs(1);
/// A window waits this many nanoseconds for the names of its frames, and then goes with those that it has.
const MAX_NAMING: u64 = 60_000_000_000;

/// The handle of the thread that exports one session.
pub struct PeriodicExport {
    /// Dropping it makes the thread export the rest and end.
    running: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl PeriodicExport {
    pub fn start(recording: Recording, policy: ExportPolicy, events: Sender) -> Self {
        let (running, ended) = mpsc::channel();
        let thread = thread::spawn(move || run(&recording, &policy, &events, &ended));
        Self { running, thread }
    }

    /// Call it once the recording is finished.
    pub fn finish(self) {
        drop(self.running);
        // A panic has been printed.
        let _ = self.thread.join();
    }
}

fn run(recording: &Recording, policy: &ExportPolicy, events: &Sender, ended: &mpsc::Receiver<()>) {
    let (mut windows, mut unnamed) = (OtlpWindows::new(recording), Vec::<OtlpWindow>::new());
    let tell = |text: String| ToService(events.clone()).tell(&text);
    loop {
        let is_last = ended.recv_timeout(READ_INTERVAL) != Err(RecvTimeoutError::Timeout);
        windows.read();
        let now = recording.end_time();
        if is_last || Duration::from_nanos(now - windows.start()) >= policy.interval {
            let window = windows.close(is_last);
            if window.missed_events > 0 {
                tell(format!(
                    "{} events left the buffer before they were exported; raise the rule's `buffer`",
                    window.missed_events
                ));
            }
            unnamed.push(window);
        }
        for window in unnamed.extract_if(.., |it| {
            is_last || it.span.end + MAX_NAMING < now || it.has_names(recording)
        }) {
            let start_unix_ns = unix_ns_at(window.span.start);
            window.encode(
                recording,
                start_unix_ns,
                &policy.attributes,
                policy.max_request_bytes as usize,
                |request, count| {
                    let sent = memory_file(&request).and_then(|file| {
                        events.send_with(&WorkerEvent::Profiles { count }, &[file.as_fd()])
                    });
                    if let Err(error) = sent {
                        tell(format!("{count} profiles are not exported: {error}"));
                    }
                },
            );
        }
        if is_last {
            return;
        }
    }
}
