//! Finds a program's frames, and the thread that marks them.

use std::collections::BTreeMap;
use std::sync::Arc;

use tracyd_recording::{ProcessId, Source, ThreadId};

use crate::activity::{Activity, Stretch, read_stretches};
use crate::frames::Frames;
use crate::spans::Span;
use crate::{NoMatch, Scope, add, read_all};

/// The client's clock and the kernel's agree at least this well.
const CLOCK_SLACK_NS: u64 = 20_000;

/// The frames of one set, with the thread that marks them.
pub(crate) struct MarkedFrames {
    pub name: Arc<str>,
    pub thread: ThreadId,
    pub spans: Vec<Span>,
    pub first_number: u64,
}

impl MarkedFrames {
    /// Without a name it takes main frames if there are any. Of several sets, it takes the largest.
    pub fn find(scope: &Scope, name: Option<&str>) -> Result<Self, NoMatch> {
        let (mut frames, mut spans) = (Frames::default(), BTreeMap::new());
        let cursor = scope.recording.cursor();
        read_all(cursor.only(Source::may_have_zones), |batch| {
            for event in &batch.events {
                if let Some((key, number, span)) = frames.add(scope, batch, event) {
                    spans
                        .entry(key)
                        .or_insert((number, Vec::new()))
                        .1
                        .push(span);
                }
            }
        });
        let named = spans
            .into_iter()
            .map(|(key, spans)| (&frames.sets[&key], spans));
        let wanted = named.filter(|(set, _)| name.is_none_or(|name| name == &*set.name));
        let chosen = wanted.max_by_key(|(set, _)| (set.name.is_empty(), set.lengths.count));
        let Some((set, (first_number, spans))) = chosen else {
            let names = frames.sets.values().map(|set| set.name.to_string());
            return Err(match name {
                Some(name) => NoMatch::among(
                    "frame set",
                    name,
                    names.filter(|it| !it.is_empty()).collect(),
                ),
                None => NoMatch(
                    "there are no frames; name a function that runs once a frame with --frame-at of `run` or `attach`, or mark frames with Tracy's FrameMark".into(),
                ),
            });
        };
        let thread = marking_thread(scope, set.process, set.pid, &spans).ok_or_else(|| {
            NoMatch(format!(
                "no chosen thread of process {} ran during its frames",
                set.pid
            ))
        })?;
        Ok(Self {
            name: set.name.clone(),
            thread,
            spans,
            first_number,
        })
    }
}

/// A recording does not tell which thread marks a frame, but that thread is on a CPU at every mark.
fn marking_thread(
    scope: &Scope,
    process: Option<ProcessId>,
    pid: u32,
    frames: &[Span],
) -> Option<ThreadId> {
    let recording = scope.recording;
    let all = Span {
        start: frames.first()?.start,
        end: frames.last()?.end,
    };
    let mut threads: BTreeMap<ThreadId, Presence> = BTreeMap::new();
    let on_stretch = |stretch: Stretch| {
        let (thread, start, end) = (stretch.thread, stretch.start, stretch.end);
        if matches!(stretch.activity, Activity::Running) && scope.has_thread(thread) {
            let presence = threads.entry(thread).or_default();
            let before = |time: u64| frames.partition_point(|frame| frame.end < time);
            let first = before(start.saturating_sub(CLOCK_SLACK_NS)).max(presence.next_mark);
            presence.next_mark = before(end.saturating_add(CLOCK_SLACK_NS)).max(first);
            presence.marks += presence.next_mark - first;
            add(
                &mut presence.running_ns,
                Span { start, end }.within(all).length(),
            );
        }
    };
    read_stretches(recording, |_| {}, on_stretch);

    threads.retain(|&id, _| {
        recording
            .thread(id)
            .is_some_and(|it| process.is_none_or(|own| it.process == own))
    });
    let most = threads.values().map(|it| it.marks).max()?;
    // The kernel fails to report a few switches.
    threads.retain(|_, it| it.marks * 100 >= most * 97);
    // A thread that always runs is on a CPU at the marks by chance. If that does not decide, the
    // main thread is likeliest.
    let likeliest = threads.into_iter().max_by_key(|(id, it)| {
        let is_main = recording.thread(*id).is_some_and(|it| it.tid == pid);
        (it.running_ns < all.length() / 10 * 8, is_main, it.marks)
    });
    likeliest.map(|(id, _)| id)
}

#[derive(Default)]
struct Presence {
    marks: usize,
    next_mark: usize,
    running_ns: u64,
}
