//! Counts in the recording the records that the kernel could not deliver.

use std::io::{self, Read};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tracyd_broker::Broker;
use tracyd_ebpf::Losses;
use tracyd_recording::{Loss, Time};

use crate::dispatch::Dispatcher;
use crate::input::merge::Merge;
use crate::io_pool::JobQueue;

const MISSED_PROBES_INTERVAL: Time = 1_000_000_000;

/// Turns the kernel's running totals of losses into events.
#[derive(Default)]
pub struct LossCounter {
    recorded: Losses,
    /// Switches lost to a full ring that have not yet been matched with a gap in the schedule.
    unmatched_switches: u64,
    /// How often the kernel has skipped a lifecycle probe, perhaps for a task outside the session.
    missed_probes: Arc<AtomicU64>,
    missed_probes_asked: Time,
}

impl LossCounter {
    /// Asks the broker for the count of skipped probes, if that is due by `now`.
    pub fn ask_for_missed_probes(
        &mut self,
        now: Time,
        broker: &Arc<dyn Broker>,
        queue: &Arc<JobQueue>,
    ) {
        if now.saturating_sub(self.missed_probes_asked) < MISSED_PROBES_INTERVAL
            || queue.is_overdue()
        {
            return;
        }
        self.missed_probes_asked = now;
        let (broker, total) = (broker.clone(), self.missed_probes.clone());
        queue.push(move || match missed_probes(&*broker) {
            Ok(count) => total.store(count, Ordering::Relaxed),
            Err(error) => tracing::debug!("cannot count the skipped probes: {error}"),
        });
    }

    /// Records what has been lost since the last call, and returns the rings' part of that.
    pub fn record(&mut self, merge: &mut Merge, dispatcher: &mut Dispatcher) -> Losses {
        let mut total = merge.losses();
        total.lifecycle += self.missed_probes.load(Ordering::Relaxed);
        let lost = total.since(mem::replace(&mut self.recorded, total));
        if lost != Losses::default() {
            tracing::debug!(?lost, "the kernel has dropped records");
        }
        let stray_samples = mem::take(&mut dispatcher.stray_samples);
        // Without the probes, the time of lost samples follows from their threads' switches.
        let in_rings = merge.bpf().map_or(0, |_| lost.samples);
        dispatcher.add_unattributed_samples(in_rings + stray_samples);
        let samples = lost.samples + stray_samples + mem::take(&mut dispatcher.lost_samples);
        let wait_stacks = lost.wait_stacks + mem::take(&mut dispatcher.lost_wait_stacks);
        let hits = lost.hits + mem::take(&mut dispatcher.lost_hits);
        if let Some(recorder) = &mut dispatcher.hits {
            recorder.note_lost(dispatcher.timeline.time, total.hits);
        }
        let timeline = &mut dispatcher.timeline;
        timeline.lose(Loss::Samples, samples);
        timeline.lose(Loss::Switches, lost.switches);
        // A full ring is counted at once, and the gap that it leaves shows only later.
        self.unmatched_switches += lost.switches;
        let missed = mem::take(&mut timeline.missed_switches);
        let matched = missed.min(self.unmatched_switches);
        self.unmatched_switches -= matched;
        timeline.lose(Loss::UnreportedSwitches, missed - matched);
        timeline.lose(Loss::WaitStacks, wait_stacks);
        timeline.lose(Loss::ProbeHits, hits);
        timeline.lose(Loss::MemoryEvents, lost.memory_events);
        timeline.lose(Loss::PerfEvents, lost.perf_events);
        timeline.lose(Loss::Lifecycle, lost.lifecycle);
        let dropped_mappings = mem::take(&mut dispatcher.tasks.dropped_mappings);
        timeline.lose(Loss::Mappings, dropped_mappings);
        dispatcher.mappings_were_lost |= dropped_mappings > 0;
        lost
    }
}

fn missed_probes(broker: &dyn Broker) -> io::Result<u64> {
    let mut bytes = [0; size_of::<u64>()];
    broker.skipped_probes()?.read_exact(&mut bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}
