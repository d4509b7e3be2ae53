//! Counts over a whole session, which outlive the events that they count.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::codec::structs;
use crate::{Location, Loss, ProcessId};

/// Bounds the list of faults, by rule and place. Faults of further kinds count only in
/// [`Totals::faults`].
pub const MAX_FAULT_KINDS: usize = 1024;

/// The numbers of events of each kind in a whole session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    pub events: u64,
    /// This counts only the samples of CPU time.
    pub samples: u64,
    pub zones: u64,
    pub gpu_zones: u64,
    pub frames: u64,
    pub messages: u64,
    pub faults: u64,
    /// This includes the crashes that are no longer kept.
    pub crashes: u64,
    /// These are the losses that sources reported. A cursor tells its reader what that misses of
    /// the history.
    pub losses: BTreeMap<Loss, u64>,
}

impl Totals {
    pub fn lost(&self, cause: Loss) -> u64 {
        self.losses.get(&cause).copied().unwrap_or(0)
    }

    pub(crate) fn add_loss(&mut self, cause: Loss, count: u64) {
        let total = self.losses.entry(cause).or_default();
        *total = total.saturating_add(count);
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.events += more.events;
        self.samples += more.samples;
        self.zones += more.zones;
        self.gpu_zones += more.gpu_zones;
        self.frames += more.frames;
        self.messages += more.messages;
        self.crashes += more.crashes;
        self.faults = self.faults.saturating_add(more.faults);
        for (cause, count) in more.losses {
            self.add_loss(cause, count);
        }
    }
}

/// How often one process's client broke one rule at one place.
#[derive(Clone, Debug, PartialEq)]
pub struct FaultTotal {
    pub process: Option<ProcessId>,
    pub pid: u32,
    pub rule: Arc<str>,
    pub location: Option<Location>,
    pub count: u64,
}

impl FaultTotal {
    pub(crate) fn add_to(self, totals: &mut Vec<Self>) {
        let is_same = |other: &&mut Self| {
            other.process == self.process
                && other.rule == self.rule
                && other.location == self.location
        };
        if let Some(total) = totals.iter_mut().find(is_same) {
            total.count = total.count.saturating_add(self.count);
        } else if totals.len() < MAX_FAULT_KINDS {
            totals.push(self);
        }
    }
}

structs! {
    Totals { events, samples, zones, gpu_zones, frames, messages, faults, crashes, losses }
    FaultTotal { process, pid, rule, location, count }
}
