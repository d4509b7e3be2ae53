//! Prints a session's crashes as they happen.

use std::sync::Arc;

use tracyd_recording::{Crash, Ending, Recording};
use tracyd_report::CrashReport;

use super::terminal::{print, say};

/// Later ones get one line each, so that a crash loop does not bury the first.
const PRINTED_IN_FULL: usize = 10;

#[derive(Default)]
pub struct CrashLog {
    last: Option<Arc<Crash>>,
    count: usize,
}

impl CrashLog {
    /// A crash waits until its frames have their names.
    pub fn print_new(&mut self, recording: &Recording) {
        let crashes = recording.crashes();
        let printed = self
            .last
            .as_ref()
            .and_then(|last| crashes.iter().rposition(|it| Arc::ptr_eq(it, last)));
        for crash in &crashes[printed.map_or(0, |index| index + 1)..] {
            if !recording.is_finished() && !is_named(recording, crash) {
                return;
            }
            let report = CrashReport::of(recording, crash);
            match self.count < PRINTED_IN_FULL {
                true => print(&format!("\n{}\n", report.text())),
                false => say(&report.headline()),
            }
            self.count += 1;
            self.last = Some(crash.clone());
        }
    }
}

fn is_named(recording: &Recording, crash: &Crash) -> bool {
    let mut stacks = crash
        .threads
        .iter()
        .filter_map(|thread| recording.stack(thread.stack.ok()?));
    stacks.all(|stack| {
        stack
            .frames
            .iter()
            .all(|&frame| recording.symbol(frame).is_some())
    })
}

/// The signal in whose handler this process hangs, if it does.
pub fn hung_signal(recording: &Recording, pid: u32) -> Option<i32> {
    let crashes = recording.crashes();
    let mut hung = crashes.iter().filter(|crash| crash.ending == Ending::Hung);
    let own = hung.find(|crash| {
        recording
            .process(crash.process)
            .is_some_and(|process| process.pid == pid)
    });
    own.map(|crash| crash.signal)
}
