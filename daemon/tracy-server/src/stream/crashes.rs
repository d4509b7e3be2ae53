//! Shows crashes. Each is a message with a stack on every one of its threads. The viewer has a
//! dialog for only one crash, which goes to the first of the most severe.

use tracyd_protocol::Item;
use tracyd_recording::{Crash, Severity, ThreadStack};
use tracyd_report::{CrashReport, ThreadsReport};

use super::crash_queue::CrashSeverity;
use super::omissions::Omission;
use super::output::{MAX_TEXT_SIZE, Ticks, clip};
use super::threads::TrackId;
use super::timeline::Timeline;

const CRASH_COLOR: u32 = 0xff_40_40;
/// Bounds what one crash adds to the output. Further threads go without their stacks, and are
/// counted.
const MAX_FRAMES: usize = 1 << 20;

/// Shows the next crash, and returns whether one was due.
pub fn show_next(t: &mut Timeline) -> bool {
    let Some((id, _hold)) = t.crashes.due.pop_front() else {
        return false;
    };
    let crash = t.recording.crash(id);
    if let Some(crash) = t.out.paired(crash)
        && let Some(time) = t.out.place(crash.time)
    {
        show(&crash, time, t);
    }
    true
}

fn show(crash: &Crash, time: Ticks, t: &mut Timeline) {
    let report = CrashReport::without_threads(&t.recording, crash);
    let address = report.address.map(|it| format!("address {:#x}", it.0));
    let message = report.message.as_ref().map(|it| it.sentence());
    let parts = [
        Some(report.headline()),
        message,
        address,
        report.aftermath(),
    ];
    let reason = Vec::from_iter(parts.into_iter().flatten()).join("; ");

    // After a kill no thread has crashed, and the main one stands for the process.
    let is_main =
        |it: &ThreadStack| t.recording.thread(it.thread).map(|it| it.tid) == Some(report.pid);
    let mut threads = Vec::from_iter(&crash.threads);
    threads.sort_by_cached_key(|thread| (!thread.crashed, !is_main(thread)));

    if CrashSeverity::of(crash) > t.crashes.most_severe {
        t.crashes.most_severe = CrashSeverity::of(crash);
        report_crash(time, threads.first().copied(), &reason, t);
    }
    if threads.is_empty() {
        t.say(time, Severity::Fatal, &reason);
    }
    let aside = format!("here when {}", report.headline());
    let mut frames = 0;
    for (index, thread) in threads.into_iter().enumerate() {
        let (mut text, color, severity) = match index {
            0 => (reason.clone(), Some(CRASH_COLOR), Severity::Fatal),
            _ => (aside.clone(), None, Severity::Info),
        };
        let stack = match thread.stack {
            Ok(_) if frames > MAX_FRAMES => t.out.omit(Omission::CrashStacks),
            Ok(id) => {
                frames += t.recording.stack(id).map_or(0, |it| it.frames.len());
                Some(id)
            }
            Err(_) => {
                let alone = ThreadsReport::of(&t.recording, std::slice::from_ref(thread));
                text.extend(alone.threads[0].shortfall().map(|why| format!("; {why}")));
                None
            }
        };
        select(Some(thread), t);
        let track = t.track(thread.thread);
        t.message(time, track, &text, color, severity, stack);
    }
}

/// The viewer reads on after a crash, and keeps the last that it gets.
fn report_crash(time: Ticks, thread: Option<&ThreadStack>, reason: &str, t: &mut Timeline) {
    select(thread, t);
    t.park_stack(thread.and_then(|it| it.stack.ok()), Item::Callstack);
    let text = t.names.issue_string(&clip(reason, MAX_TEXT_SIZE).into());
    t.out.send(Item::CrashReport { time, text });
    t.out.send(Item::Crash);
}

/// Parts the thread from a fiber at that fiber's last event, since its client may still deliver
/// zones from before the crash.
fn select(thread: Option<&ThreadStack>, t: &mut Timeline) {
    let track = thread.map_or(TrackId::DAEMON, |it| t.track(it.thread));
    t.threads.select(track, t.out.clamp(0), &mut t.out);
}
