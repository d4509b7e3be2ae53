//! Turns the events of one lane into items.
//!
//! A cursor makes zones, locks and GPU queries pair up, but says nothing of times, of memory, or of
//! the viewer's limits, and its recording may come from any file. Those rules are kept here, against
//! what this viewer was sent. A handler returns `None` where an event goes no further.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_protocol::{Item, PlotValue, Version};
use tracyd_recording::{
    Batch, Event, LaneId, LocationId, Loss, NameId, SampleKind, Severity, Source, Time,
};

use super::counters::Counters;
use super::frames::FrameSets;
use super::gpu::Gpus;
use super::locks::Locks;
use super::memory::Pools;
use super::names::{TitleKind, UNKNOWN};
use super::omissions::Omission;
use super::resources::Resources;
use super::samples::SampleQueue;
use super::scheduler::Scheduler;
use super::sections::Sections;
use super::timeline::Timeline;
use super::zones::{self, ZoneSender};

/// The viewer's formats are number, memory, percentage and watt.
const PLOT_FORMATS: u8 = 4;
/// The kind of parameter after integer and boolean.
const TRIGGER: u8 = 2;

/// What the viewer keeps once, whichever lane tells of it.
pub struct Shared {
    pub zones: ZoneSender,
    pub scheduler: Scheduler,
    pub samples: SampleQueue,
}

/// Translates the events of one lane for one viewer.
pub struct LaneTranslator {
    lane: LaneId,
    source: Source,
    /// Tells this lane's plots, frame sets and pools from another's.
    owner: String,
    frames: FrameSets,
    locks: Locks,
    pools: Pools,
    resources: Resources,
    counters: Counters,
    gpus: Gpus,
    sections: Sections,
    plots: HashMap<NameId, u64>,
    /// A checkpoint repeats one whose value has changed, and the viewer would list it twice.
    parameters: HashSet<u32>,
}

impl LaneTranslator {
    pub fn new(&Batch { lane, source, .. }: &Batch, t: &Timeline) -> Self {
        let process = source.process().and_then(|id| t.recording.process(id));
        Self {
            lane,
            source,
            owner: process.map_or("tracyd".into(), |process| {
                format!("{} {}", process.name, process.pid)
            }),
            frames: FrameSets::default(),
            locks: Locks::default(),
            pools: Pools::default(),
            resources: Resources::default(),
            counters: Counters::default(),
            gpus: Gpus::default(),
            sections: Sections::default(),
            plots: HashMap::default(),
            parameters: HashSet::default(),
        }
    }

    pub fn handle_all(&mut self, mut events: &[Event], shared: &mut Shared, t: &mut Timeline) {
        while let Some(&event) = events.split_off_first() {
            if self.handle(event, shared, t).is_some()
                && let Event::ZoneBegin { thread, .. } | Event::ZoneEnd { thread, .. } = event
            {
                events = zones::send_run(thread, events, t);
            }
        }
    }

    fn handle(&mut self, event: Event, shared: &mut Shared, t: &mut Timeline) -> Option<()> {
        let Shared {
            zones,
            scheduler,
            samples,
        } = shared;
        match event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                stack,
            } => zones.begin(t.out.place(time), thread, location, stack, t)?,
            Event::ZoneEnd { time, thread } => zones.end(t.out.place(time), thread, t)?,
            Event::Sample {
                time,
                thread,
                stack,
                kind: SampleKind::CpuTime,
                weight,
                ..
            } => samples.sample(time, thread, stack, weight, t)?,
            Event::Sample {
                time,
                thread,
                stack,
                kind,
                weight,
                ..
            } => match kind {
                SampleKind::Allocation { block, .. } => {
                    self.resources
                        .allocate(time, thread, stack, (block, weight), t)?
                }
                SampleKind::PerfEvent { name } => {
                    self.counters
                        .sample(time, thread, stack, (name, weight), t)?
                }
                // The plot of resident memory shows the growth.
                SampleKind::PageFault { .. } | SampleKind::CpuTime => {}
            },
            Event::Release { time, block, bytes } => {
                self.resources.release(time, block, bytes, t)?
            }
            Event::Usage {
                time,
                process,
                usage,
            } => self.resources.usage(time, process, usage, t)?,
            Event::SamplingPeriod { period_ns, .. } => samples.period_ns = period_ns,
            Event::WaitStack {
                time,
                thread,
                stack,
                weight,
            } => samples.wait(time, thread, stack, weight, t)?,
            Event::Switch {
                time,
                cpu,
                from,
                to,
                state,
            } => {
                samples.count_switch();
                scheduler.switch(t.out.place(time)?, cpu, from, to, state, t)?;
            }
            Event::FoundRunning {
                cpu, thread, since, ..
            } => scheduler.found_running(cpu, thread, t.out.clamp(since), t)?,
            Event::Wakeup {
                time, cpu, thread, ..
            } => scheduler.wakeup(t.out.place(time)?, cpu, thread, t)?,
            // The viewer has no such events: a thread's switches show its life.
            Event::ThreadStart { .. }
            | Event::ProcessExit { .. }
            | Event::Migration { .. }
            | Event::SwitchGap { .. } => {}
            // Every zone and frame has an end in the viewer, and a note tells of calls that were not timed.
            Event::ZoneCut { .. } | Event::FrameCut { .. } | Event::Untimed { .. } => {}
            Event::Crash { crash, .. } => t.crashes.add(crash, &t.recording),

            Event::ZoneText { thread, text } => {
                let track = zones.select(thread, t)?;
                zones::admit_joined(track, text, t)?;
                t.out.send_with_text(text, Item::ZoneText);
            }
            Event::ZoneName { thread, name } => {
                zones.select(thread, t)?;
                t.out.send_with_text(name, Item::ZoneName);
            }
            Event::ZoneValue { thread, value } => {
                let track = zones.select(thread, t)?;
                // The viewer keeps a value as text.
                zones::admit_joined(track, value, t)?;
                t.out
                    .admit_text(value)
                    .then(|| t.out.send(Item::ZoneValue { value }))?;
            }
            Event::ZoneColor { thread, color } => {
                zones.select(thread, t)?;
                t.out.send(Item::ZoneColor { color });
            }
            Event::FiberEnter {
                time,
                thread,
                fiber,
                group,
            } => {
                let (time, thread, fiber) = (t.out.place(time)?, t.track(thread), t.track(fiber));
                t.threads.set_fiber_group(fiber, group);
                t.threads
                    .switch_fiber(self.lane, thread, Some(fiber), time, &mut t.out)?;
            }
            Event::FiberLeave { time, thread } => {
                let (time, thread) = (t.out.place(time)?, t.track(thread));
                t.threads
                    .switch_fiber(self.lane, thread, None, time, &mut t.out)?;
            }
            Event::ThreadGroup { thread, group } => t.set_group(thread, group)?,

            Event::Frame { time, set, mark } => {
                let time = t.out.place(time)?;
                self.frames.mark(time, set, mark, &self.owner, t)?;
            }
            Event::FrameImage {
                offset,
                width,
                height,
                flip,
                pixels,
            } => self
                .frames
                .image(offset, (width, height, flip), pixels, &self.owner, t)?,
            Event::Message {
                time,
                thread,
                text,
                color,
                severity,
                stack,
            } => {
                let (time, track) = (t.out.place(time)?, t.track(thread));
                t.message(
                    time,
                    t.threads.or_its_fiber(track),
                    text,
                    color,
                    severity,
                    stack,
                );
            }
            Event::AppInfo { time, text } => t.out.send_with_text(
                text,
                Item::AppInfo {
                    time: t.out.clamp(time),
                },
            ),
            Event::Plot { time, plot, value } => {
                // The viewer skips any other value without reading its time, and loses count.
                let time = t.out.place(time).filter(|_| value.is_finite())?;
                let name = self.plot(plot, t)?;
                t.out.send(Item::Plot {
                    name,
                    time,
                    value: PlotValue::Double(value),
                });
            }
            Event::PlotConfig {
                plot,
                format,
                step,
                fill,
                color,
            } => {
                let (name, format) = (
                    self.plot(plot, t)?,
                    if format < PLOT_FORMATS { format } else { 0 },
                );
                t.out.send(Item::PlotConfig {
                    name,
                    format,
                    step,
                    fill,
                    color,
                });
            }
            Event::Parameter {
                index,
                name,
                kind,
                value,
            } => self.parameter(index, name, kind, value, t)?,
            Event::Lock { lock, event } => self.locks.handle(lock, event, t)?,
            Event::Memory {
                time,
                thread,
                pool,
                event,
                stack,
            } => {
                let (time, thread) = (t.out.place(time)?, t.actor_tid(thread));
                self.pools
                    .pool(pool, &self.owner, t)?
                    .handle(time, thread, event, stack, t)?;
            }
            Event::Gpu { context, event } => self.gpus.handle(context, event, t)?,
            Event::SectionSetup { category, name } => self.sections.set_up(category, name, t)?,
            Event::SectionEnter {
                time,
                section,
                category,
                text,
            } => {
                let time = t.out.place(time)?;
                self.sections.enter(time, section, category, text, t)?;
            }
            Event::SectionLeave { time, section } => {
                let time = t.out.place(time)?;
                self.sections.leave(time, section, &mut t.out)?;
            }

            Event::Loss { time, cause, count } => self.say(
                time,
                Severity::Warning,
                &format!("{count} {}", describe_loss(cause)),
                t,
            ),
            Event::Fault {
                time,
                rule,
                location,
                count,
            } => {
                let text = describe_fault(rule, location, count, t);
                self.say(time, Severity::Error, &text, t);
            }
            Event::Note { time, text } => self.say(time, Severity::Info, text, t),
        }
        Some(())
    }

    /// Gives back what the lane took of limits that only this side has.
    pub fn end(self, t: &mut Timeline) {
        t.issued.live_allocations -=
            self.pools.live_allocations() + self.resources.live_allocations();
    }

    fn plot(&mut self, name: NameId, t: &mut Timeline) -> Option<u64> {
        if let Some(&title) = self.plots.get(&name) {
            return Some(title);
        }
        let text = text_of(name, t);
        let title = t
            .names
            .issue_title(TitleKind::Plot, &text, &self.owner, &mut t.out)?;
        self.plots.insert(name, title);
        Some(title)
    }

    fn parameter(
        &mut self,
        index: u32,
        name: NameId,
        kind: u8,
        value: i32,
        t: &mut Timeline,
    ) -> Option<()> {
        self.parameters.insert(index).then_some(())?;
        if kind >= TRIGGER && t.out.writer.version() < Version::V82 {
            return t.out.omit(Omission::OldTriggers);
        }
        let text = text_of(name, t);
        t.names.admit_title(text.len(), &mut t.out)?;
        let name = t.names.issue_string(&text);
        t.out.send(Item::ParamSetup {
            index: t.issued.parameters,
            name,
            kind: kind.min(TRIGGER),
            value,
        });
        t.issued.parameters = t.issued.parameters.wrapping_add(1);
        Some(())
    }

    fn say(&self, time: Time, severity: Severity, text: &str, t: &mut Timeline) {
        match self.source.process() {
            Some(_) => t.say(
                t.out.clamp(time),
                severity,
                &format!("{}: {text}", self.owner),
            ),
            None => t.say(t.out.clamp(time), severity, text),
        }
    }
}

fn text_of(name: NameId, t: &Timeline) -> Arc<str> {
    t.recording.name(name).unwrap_or(UNKNOWN.into())
}

fn describe_fault(rule: NameId, location: Option<LocationId>, count: u64, t: &Timeline) -> String {
    let location = location.and_then(|location| t.recording.location(location));
    let place = location.map(|at| format!(", in {} at {}:{}", at.function, at.file, at.line));
    let times = (count > 1).then(|| format!(" ({count} times)"));
    format!(
        "{}{}{}",
        text_of(rule, t),
        place.unwrap_or_default(),
        times.unwrap_or_default()
    )
}

fn describe_loss(cause: Loss) -> &'static str {
    match cause {
        Loss::Samples => "samples lost: the kernel's buffer was full",
        Loss::Switches => "context switches lost: the kernel's buffer was full",
        Loss::UnreportedSwitches => "context switches missing: the kernel did not report them",
        Loss::WaitStacks => "wait stacks lost: the kernel's buffer was full",
        Loss::Lifecycle => {
            "starts, exits or renames of threads lost: the kernel's buffer was full, or it skipped a probe"
        }
        Loss::Mappings => "changes of mappings lost: the kernel's buffer was full",
        Loss::ClientSystemEvents => {
            "samples and system events of the client left out: they would double tracyd's"
        }
        Loss::ClientEvents => "events of the client lost: they could not be used",
        Loss::History => "events lost: they left the history before this viewer read them",
        Loss::Listings => {
            "sampled functions or source files not kept for the symbol view: no room or time"
        }
        Loss::ProbeHits => "entries or exits of timed functions lost: the kernel's buffer was full",
        Loss::MemoryEvents => "samples or releases of memory lost: a buffer or a table was full",
        Loss::PerfEvents => "samples of perf events lost: the kernel's buffer was full",
        Loss::Damage => "events lost: the file is damaged",
        Loss::UnknownEvents => "events skipped: they need a newer tracyd",
        Loss::PartlyUnknownEvents => "events shown only in part: the rest needs a newer tracyd",
        Loss::Other => "events lost: only a newer tracyd knows the cause",
    }
}
