//! What the recording holds and one viewer was not shown, counted by cause.

use std::collections::BTreeMap;

/// An omission is a cause for which a viewer is not shown something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    OldSections,
    OldGpuSync,
    OldGpuAnnotations,
    OldThreadGroups,
    OldTriggers,
    OldWaitStacks,
    Locations,
    Tracks,
    ThreadZones,
    ForeignThreads,
    LockUsers,
    GpuContexts,
    GpuTimes,
    GpuClock,
    Cpus,
    Allocations,
    Resources,
    ViewerStacks,
    WaitCopies,
    CrashStacks,
    LateNames,
    Texts,
    Titles,
    FrameImages,
    TooEarly,
    TooLate,
    Unpaired,
}

impl Omission {
    fn describe(self) -> &'static str {
        match self {
            Self::OldSections => "section events not sent: they need Tracy 0.14",
            Self::OldGpuSync => "GPU clock resynchronisations not sent: they need Tracy 0.11",
            Self::OldGpuAnnotations => "GPU annotations not sent: they need Tracy 0.13",
            Self::OldThreadGroups => "thread groups not sent: they need Tracy 0.11.1",
            Self::OldTriggers => "trigger parameters not sent: they need Tracy 0.14",
            Self::OldWaitStacks => {
                "wait stacks not sent: Tracy 0.12 and 0.13 would count them as CPU time; use Tracy 0.14 or `tracyd report --off-cpu`"
            }
            Self::Locations => "events share one source location: the viewer holds no more",
            Self::Tracks => "threads share tracks: the viewer holds no more threads",
            Self::ThreadZones => "zones not sent: another thread was using their shared track",
            Self::ForeignThreads => {
                "switches to other programs' threads shown without their names: the viewer holds no more threads"
            }
            Self::LockUsers => "lock events not sent: the viewer holds 64 threads for each lock",
            Self::GpuContexts => "GPU events not sent: the viewer holds 256 contexts",
            Self::GpuTimes => {
                "impossible GPU times or calibrations left out: the last possible one stands for each"
            }
            Self::GpuClock => "GPU events not sent: their context's clock gives no possible time",
            Self::Cpus => "scheduler events not sent: the viewer holds 256 CPUs",
            Self::Allocations => "allocations not sent: too many are live at once",
            Self::Resources => {
                "points of plots and heap samples not sent: only 16 processes get them; `tracyd report` has all"
            }
            Self::ViewerStacks => "stacks replaced by a marker: the viewer holds no more",
            Self::WaitCopies => {
                "waits missing from the counts of wait stacks: `tracyd report --off-cpu` has them"
            }
            Self::CrashStacks => "stacks of a very large crash not sent: `tracyd report` has them",
            Self::LateNames => "frames shown by address: their names came too late; connect again",
            Self::Texts => "texts left out: the viewer holds no more strings",
            Self::Titles => {
                "events not sent: this viewer has too many plots, frame sets, pools and parameters; connect again"
            }
            Self::FrameImages => {
                "frame images not sent: the viewer takes one for each frame of its main set"
            }
            Self::TooEarly => {
                "events precede the timeline: they are moved to its start, or left out if they are samples"
            }
            Self::TooLate => {
                "events not sent: the viewer's timeline ends after 39 hours; connect again to see them"
            }
            Self::Unpaired => "events not sent: what they belong to is not in the history",
        }
    }
}

/// The count of each cause of omission, and how much of it the viewer was told.
#[derive(Default)]
pub struct Omissions {
    counts: BTreeMap<Omission, Count>,
}

#[derive(Default)]
struct Count {
    total: u64,
    reported: u64,
}

impl Omissions {
    #[cold]
    pub fn count(&mut self, cause: Omission) {
        self.add(cause, 1);
    }

    pub fn add(&mut self, cause: Omission, count: u64) {
        self.counts.entry(cause).or_default().total += count;
    }

    /// A line for each cause that was never reported or, with `updates`, whose total has grown.
    pub fn take_unreported(&mut self, updates: bool) -> Vec<String> {
        let due = |count: &Count| count.reported == 0 || updates && count.reported < count.total;
        let unreported = self.counts.iter_mut().filter(|(_, count)| due(count));
        unreported
            .map(|(cause, count)| {
                count.reported = count.total;
                line(*cause, count)
            })
            .collect()
    }

    pub fn totals(&self) -> impl Iterator<Item = String> {
        self.counts.iter().map(|(cause, count)| line(*cause, count))
    }
}

fn line(cause: Omission, count: &Count) -> String {
    format!("{} {}", count.total, cause.describe())
}
