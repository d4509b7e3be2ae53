//! A Perfetto trace, written in one pass. Its reader sorts the packets by time.

mod gpu;
mod kernel;
mod samples;
mod trace;
mod zones;

use std::io::{self, Write};

use foldhash::HashMap;
use tracyd_recording::{Batch, Event, FrameMark, LaneId, NameId, Origin, ProcessId, Status, Time};

use self::trace::{DOUBLE_COUNTER_VALUE, Trace, Track, TrackEventType, annotated, named};
use super::protobuf::message;
use crate::names::UNKNOWN;
use crate::{Scope, UsagePlot};

pub(super) fn write(scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
    let mut trace = Trace::new(scope, out);
    let remarks = trace.track(None, "tracyd");
    let (mut kernel, mut zones) = (
        kernel::FtraceEvents::default(),
        zones::ZoneSlices::new(scope.recording),
    );
    let (mut gpus, mut series) = (gpu::GpuSlices::default(), Series::default());
    let mut samples = samples::PerfSamples::new(scope);
    let mut cursor = scope.recording.cursor().merged().nested();
    let mut status = Status::Busy;
    while trace.outcome.is_ok() && status == Status::Busy {
        status = cursor.read(None, &mut |batch| {
            let process = batch.source.process();
            if process.is_some_and(|process| !scope.has_process(process)) {
                return;
            }
            for event in &batch.events {
                kernel.add(&mut trace, event);
                samples.add(&mut trace, event);
                zones.add(&mut trace, batch, event);
                gpus.add(&mut trace, batch, process, event);
                series.add(&mut trace, batch, process, event);
                remark(&mut trace, remarks, event);
            }
        });
    }
    let unit = samples.add_other_weight(&mut trace);
    for text in gpus.omissions().chain(unit) {
        trace.event(
            remarks,
            TrackEventType::Instant,
            scope.recording.end_time(),
            named(&text),
        );
    }
    trace.outcome
}

/// The program's messages go on their threads, and what tracyd has to say on a track of its own.
fn remark(trace: &mut Trace, mut track: Track, event: &Event) {
    let details = match *event {
        Event::Message {
            time, thread, text, ..
        } if trace.scope.has(thread, time) => {
            track = trace.thread_track(thread);
            named(text)
        }
        Event::Note { text, .. } => named(text),
        Event::Crash { .. } => named("crash; `tracyd report` has the stacks"),
        Event::Loss { cause, count, .. } => named(&format!("lost {count} events: {cause:?}")),
        Event::Fault { rule, count, .. } => {
            let rule = trace.recording.name(rule);
            let fault = named(rule.as_deref().unwrap_or(UNKNOWN));
            annotated(fault, "count", &count.to_string())
        }
        _ => return,
    };
    if let Some(time) = event.time().filter(|&time| trace.scope.has_time(time)) {
        trace.event(track, TrackEventType::Instant, time, details);
    }
}

/// Plots and frames, which belong to a process as a whole.
#[derive(Default)]
struct Series {
    plots: HashMap<(LaneId, NameId), Track>,
    usage: HashMap<(ProcessId, UsagePlot), Track>,
    /// Each track comes with the start of the frame that is under way.
    frames: HashMap<(LaneId, Option<NameId>), (Track, Option<Time>)>,
}

impl Series {
    fn add(&mut self, trace: &mut Trace, batch: &Batch, process: Option<ProcessId>, event: &Event) {
        let recording = trace.recording;
        let name = |id| recording.name(id).unwrap_or_else(|| UNKNOWN.into());
        match *event {
            Event::Plot { time, plot, value } if trace.scope.has_time(time) => {
                let track = *(self.plots.entry((batch.lane, plot)))
                    .or_insert_with(|| trace.counter_track(process, &name(plot)));
                let value = message().double(DOUBLE_COUNTER_VALUE, value);
                trace.event(track, TrackEventType::Counter, time, value);
            }
            Event::Usage {
                time,
                process,
                usage,
            } if trace.scope.has_time(time) && trace.scope.has_process(process) => {
                for (plot, value) in UsagePlot::ALL
                    .into_iter()
                    .filter_map(|it| Some((it, it.value(&usage)?)))
                {
                    let track = *(self.usage.entry((process, plot)))
                        .or_insert_with(|| trace.counter_track(Some(process), plot.name()));
                    // A counter keeps its value until the next, so a rate belongs at its interval's start.
                    let time = if plot == UsagePlot::Resident {
                        time
                    } else {
                        time.saturating_sub(usage.interval_ns)
                    };
                    trace.event(
                        track,
                        TrackEventType::Counter,
                        time,
                        message().double(DOUBLE_COUNTER_VALUE, value),
                    );
                }
            }
            Event::Frame { time, set, mark } if !batch.is_synthetic() => {
                let (track, start) = self.frames.entry((batch.lane, set)).or_insert_with(|| {
                    let name = set.map_or("Frames".into(), name);
                    (trace.track(process, &name), None)
                });
                let next = (mark != FrameMark::End).then_some(time);
                if let Some(start) = std::mem::replace(start, next)
                    && trace.touches_range(start, time)
                {
                    trace.slice(*track, start, time.max(start), "frame");
                }
            }
            // No frame spans missing events.
            Event::Loss { .. } if batch.origin == Origin::Gap => {
                let of_lane = self
                    .frames
                    .iter_mut()
                    .filter(|(key, _)| key.0 == batch.lane);
                of_lane.for_each(|(_, (_, start))| *start = None);
            }
            _ => {}
        }
    }
}
