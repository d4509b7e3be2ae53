//! Samples of hardware counters, for the columns of the viewer's symbol view.
//!
//! The viewer divides one number of samples by another, so each pair of counters gets one unit, and
//! a sample is sent as often as its weight has that unit.

use foldhash::HashMap;
use tracyd_protocol::{HwSampleKind, Item};
use tracyd_recording::{NameId, StackId, ThreadId, Time};
use tracyd_report::SampleRepeats;

use super::timeline::Timeline;

const COUNTERS: [(&str, HwSampleKind, u64); 6] = [
    ("cycles", HwSampleKind::CpuCycle, 1_000_000),
    ("instructions", HwSampleKind::InstructionRetired, 1_000_000),
    ("cache-references", HwSampleKind::CacheReference, 10_000),
    ("cache-misses", HwSampleKind::CacheMiss, 10_000),
    ("branches", HwSampleKind::BranchRetired, 50_000),
    ("branch-misses", HwSampleKind::BranchMiss, 50_000),
];

/// What is carried over for each event. One that the viewer has no column for has `None`.
#[derive(Default)]
pub struct Counters(HashMap<NameId, Option<(HwSampleKind, SampleRepeats)>>);

impl Counters {
    pub fn sample(
        &mut self,
        time: Time,
        thread: ThreadId,
        stack: StackId,
        (name, weight): (NameId, u64),
        t: &mut Timeline,
    ) -> Option<()> {
        let counter = self.0.entry(name).or_insert_with(|| {
            let name = t.recording.name(name)?;
            let &(_, kind, unit) = COUNTERS
                .iter()
                .find(|it| name.split(':').next() == Some(it.0))?;
            Some((kind, SampleRepeats::new(unit)))
        });
        let (kind, repeats) = counter.as_mut()?;
        let (time, track) = (t.out.place(time)?, t.actor(thread));
        let process = t.threads.other_process(thread, track, &t.recording);
        let context = t
            .stacks
            .sample_context(process, false, &t.recording, &t.out);
        let address = t.stacks.leaf_address(stack, context, &t.recording)?;
        (0..repeats.copies(weight)).for_each(|_| {
            t.out.send(Item::HwSample {
                kind: *kind,
                address,
                time,
            })
        });
        Some(())
    }
}
