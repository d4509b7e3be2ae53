//! Each process's resident memory, faults, CPU time and disk traffic, as totals and as plots.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use tracyd_recording::{ProcessId, Time, Usage};

use crate::{Label, ProcessGroup, Scope, add};

/// A report lists so many processes, with the highest peak first.
const MAX_PROCESSES: usize = 100;

/// What one process has used within the filter's time range.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ProcessUsage {
    #[serde(flatten)]
    pub process: ProcessGroup,
    /// Those of its unit, cgroup, container and pod that it has.
    #[serde(flatten)]
    pub labels: BTreeMap<Label, String>,
    /// Its resident memory at its highest, and when it was last seen.
    pub peak_bytes: u64,
    pub last_bytes: u64,
    pub cpu_ns: u64,
    pub faults: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

/// Adds up the usage of each process.
#[derive(Default)]
pub(crate) struct UsageTotals {
    processes: BTreeMap<ProcessId, ProcessUsage>,
    /// The peak of each process before the time range.
    earlier_peaks: BTreeMap<ProcessId, u64>,
}

impl UsageTotals {
    pub fn add(&mut self, scope: &Scope, time: Time, id: ProcessId, usage: Usage) {
        if time < scope.range.start {
            self.earlier_peaks.insert(id, usage.peak_bytes);
        }
        if !scope.has_time(time) || !scope.has_process(id) {
            return;
        }
        let total = self.processes.entry(id).or_default();
        // The name may have changed at an exec.
        total.process = ProcessGroup::of(scope.recording, Some(id));
        if let Some(process) = scope.recording.process(id).filter(|it| {
            it.cgroup.as_deref() != total.labels.get(&Label::Cgroup).map(String::as_str)
        }) {
            let labels = [Label::Unit, Label::Cgroup, Label::Container, Label::Pod];
            total.labels = labels
                .into_iter()
                .filter_map(|it| Some((it, it.of(scope.recording, &process)?)))
                .collect();
        }
        let is_new_peak = self
            .earlier_peaks
            .get(&id)
            .is_none_or(|&it| usage.peak_bytes > it);
        let peak_bytes = if is_new_peak {
            usage.peak_bytes
        } else {
            usage.resident_bytes
        };
        (total.peak_bytes, total.last_bytes) =
            (total.peak_bytes.max(peak_bytes), usage.resident_bytes);
        add(&mut total.cpu_ns, usage.cpu_ns);
        add(&mut total.faults, usage.faults);
        add(&mut total.read_bytes, usage.read_bytes);
        add(&mut total.written_bytes, usage.written_bytes);
    }

    /// Also returns how many processes are left out.
    pub fn finish(self) -> (Vec<ProcessUsage>, u64) {
        let mut processes = Vec::from_iter(self.processes.into_values());
        processes.sort_by_key(|it| Reverse(it.peak_bytes));
        let omitted = processes.len().saturating_sub(MAX_PROCESSES);
        processes.truncate(MAX_PROCESSES);
        (processes, omitted as u64)
    }
}

/// One of the plots that each process has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UsagePlot {
    Resident,
    Faults,
    Cpu,
    Read,
    Written,
}

impl UsagePlot {
    pub const ALL: [Self; 5] = [
        Self::Resident,
        Self::Faults,
        Self::Cpu,
        Self::Read,
        Self::Written,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Resident => "Resident memory",
            Self::Faults => "Page faults per second",
            Self::Cpu => "CPU use, in percent of a core",
            Self::Read => "Disk reads, in bytes per second",
            Self::Written => "Disk writes, in bytes per second",
        }
    }

    /// The plot's value for an interval. One that is very short gives no rate.
    pub fn value(self, usage: &Usage) -> Option<f64> {
        const MIN_INTERVAL_NS: u64 = 20_000_000;
        let rate = |count: f64| {
            (usage.interval_ns >= MIN_INTERVAL_NS).then(|| count * 1e9 / usage.interval_ns as f64)
        };
        match self {
            Self::Resident => Some(usage.resident_bytes as f64),
            Self::Faults => rate(usage.faults as f64),
            Self::Cpu => rate(usage.cpu_ns as f64 / 1e7),
            Self::Read => rate(usage.read_bytes as f64),
            Self::Written => rate(usage.written_bytes as f64),
        }
    }
}
