//! Cuts a live recording into windows, so that each sample and each wait is in exactly one.

use std::mem;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tracyd_recording::{
    Batch, Cursor, Event, Hold, Key, Loss, Next, Origin, ProcessId, Recording, SampleKind, Source,
    StackId, ThreadId, ThreadKind, Time,
};

use super::{OtlpWindow, SampleType};
use crate::activity::{Activities, Activity, Stretch};
use crate::processes::process_of;
use crate::thinning::{Blocked, Thinning};
use crate::{MemoryView, Weight, add};

/// Follows a recording. A wait is in the window in which it ends, and memory is in each at whose end it is held.
pub struct OtlpWindows {
    cursor: Cursor,
    sums: Sums,
}

struct Sums {
    recording: Recording,
    window: OtlpWindow,
    period_ns: u64,
    activities: Activities,
    thinning: Thinning,
    /// The sampled pages that are held, by the numbers of their blocks.
    pages: HashMap<u64, Pages>,
    exited: HashSet<ProcessId>,
    /// These keep the ids of the waits and the pages valid.
    held: HashSet<Key>,
    hold: Hold,
}

struct Pages {
    process: Option<ProcessId>,
    thread: ThreadId,
    stack: StackId,
    bytes: u64,
}

impl OtlpWindows {
    pub fn new(recording: &Recording) -> Self {
        let info = recording.info();
        Self {
            cursor: recording.cursor().only(|it| !it.may_have_zones()),
            sums: Sums {
                recording: recording.clone(),
                window: OtlpWindow::new(recording, info.start..info.start),
                period_ns: info.sampling_period_ns,
                activities: Activities::default(),
                thinning: Thinning::default(),
                pages: HashMap::default(),
                exited: HashSet::default(),
                held: HashSet::default(),
                hold: recording.empty_hold(),
            },
        }
    }

    /// When the open window began.
    pub fn start(&self) -> Time {
        self.sums.window.span.start
    }

    /// Adds all that is new in the recording to the open window.
    pub fn read(&mut self) {
        while let Next::Batch(batch) = self.cursor.next(Duration::ZERO) {
            batch
                .events
                .iter()
                .for_each(|event| self.sums.add(&batch, event));
        }
    }

    /// Ends the open window, and begins the next. The last one takes the waits that have not ended too.
    pub fn close(&mut self, is_last: bool) -> OtlpWindow {
        let sums = &mut self.sums;
        let (recording, mut ended) = (sums.recording.clone(), Vec::new());
        if is_last {
            sums.activities.finish(&recording, &mut |it| ended.push(it));
        }
        ended.iter().for_each(|it| sums.add_stretch(it));
        mem::take(&mut sums.thinning).finish(|wait| sums.add_wait(wait));
        let (exited, kind) = (
            mem::take(&mut sums.exited),
            SampleType::of(&Weight::Growth(MemoryView::End)),
        );
        sums.pages
            .retain(|_, it| it.process.is_none_or(|it| !exited.contains(&it)));
        for it in sums.pages.values() {
            sums.window.add(
                &recording,
                &kind,
                (it.thread, Some(it.stack), None),
                it.bytes,
            );
        }
        // No event ends the stretch of a thread outside the session.
        sums.activities.retain(|it| {
            recording
                .thread(it)
                .is_some_and(|it| it.kind == ThreadKind::Profiled)
        });
        let of_pages = sums.pages.values().map(|it| (it.thread, Some(it.stack)));
        let (hold, mut held) = (recording.empty_hold(), HashSet::default());
        for (thread, stack) in of_pages.chain(sums.activities.open_stacks()) {
            let keys = stack.map(Key::from).into_iter().chain([thread.into()]);
            keys.filter(|&key| held.insert(key))
                .for_each(|key| hold.add(key));
        }
        (sums.hold, sums.held) = (hold, held);
        let end = recording.end_time();
        sums.window.span.end = end;
        mem::replace(&mut sums.window, OtlpWindow::new(&recording, end..end))
    }
}

impl Sums {
    fn add(&mut self, batch: &Batch, event: &Event) {
        match *event {
            Event::SamplingPeriod { period_ns, .. } => self.period_ns = period_ns,
            Event::Sample {
                thread,
                stack,
                kind: SampleKind::CpuTime,
                weight,
                ..
            } => {
                let ns = self.period_ns.saturating_mul(weight);
                self.window.add(
                    &self.recording,
                    &SampleType::of(&Weight::Cpu),
                    (thread, Some(stack), None),
                    ns,
                );
            }
            Event::Sample {
                thread,
                stack,
                kind: SampleKind::PageFault { block, .. },
                weight: bytes,
                ..
            } => {
                self.keep([thread.into(), stack.into()]);
                self.pages.insert(
                    block,
                    Pages {
                        process: process_of(&self.recording, thread),
                        thread,
                        stack,
                        bytes,
                    },
                );
            }
            Event::Release { block, bytes, .. } => {
                if let Some(pages) = self.pages.remove(&block).filter(|it| it.bytes > bytes) {
                    self.pages.insert(
                        block,
                        Pages {
                            bytes: pages.bytes - bytes,
                            ..pages
                        },
                    );
                }
            }
            Event::Usage { process, usage, .. } if usage.is_last => _ = self.exited.insert(process),
            Event::WaitStack { thread, stack, .. } => self.keep([thread.into(), stack.into()]),
            Event::Switch {
                from: Some(thread), ..
            }
            | Event::ThreadStart { thread, .. } => self.keep([thread.into()]),
            Event::Loss {
                cause: Loss::History,
                count,
                ..
            } if batch.origin == Origin::Gap => {
                add(&mut self.window.missed_events, count);
                // Their releases may be among the missed events.
                if batch.source == Source::Resources {
                    self.pages.clear();
                }
            }
            _ => {}
        }
        if batch.source == Source::Kernel {
            let mut ended = Vec::new();
            self.activities
                .add(batch.lane, batch.origin, event, &mut |it| ended.push(it));
            ended.iter().for_each(|it| self.add_stretch(it));
        }
    }

    fn keep<const N: usize>(&mut self, keys: [Key; N]) {
        keys.into_iter()
            .filter(|&key| self.held.insert(key))
            .for_each(|key| self.hold.add(key));
    }

    fn add_stretch(&mut self, stretch: &Stretch) {
        if let Activity::Blocked(block) = stretch.activity
            && stretch.end > stretch.start
            && self
                .recording
                .thread(stretch.thread)
                .is_some_and(|it| it.kind == ThreadKind::Profiled)
            && let Some(wait) = self
                .thinning
                .add(stretch, block, stretch.end - stretch.start)
        {
            self.add_wait(wait);
        }
    }

    fn add_wait(&mut self, wait: Blocked) {
        self.window.add(
            &self.recording,
            &SampleType::of(&Weight::OffCpu),
            (wait.thread, wait.stack, None),
            wait.total_ns,
        );
    }
}
