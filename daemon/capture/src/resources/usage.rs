//! Adds up the counts of a process's threads, interval by interval.

use tracyd_recording::{Time, Usage};

/// The use of resources in one process since its last event.
#[derive(Default)]
pub(super) struct UsageMeter {
    current: Usage,
    /// The memory in the last event.
    last: Usage,
    /// The kernel's own peak when it was last seen. Only a rise of it lies within the session.
    kernel_peak: Option<u64>,
    /// The end of the last interval that has an event.
    reported_until: Time,
    is_changed: bool,
    was_busy: bool,
}

impl UsageMeter {
    pub fn new(start: Time) -> Self {
        Self {
            reported_until: start,
            ..Self::default()
        }
    }

    /// Takes a thread's counts, and those that it had before.
    pub fn add(&mut self, now: &tracyd_ebpf::Usage, before: &tracyd_ebpf::Usage) {
        let current = &mut self.current;
        current.cpu_ns += now.cpu_ns.saturating_sub(before.cpu_ns);
        current.faults += now.faults.saturating_sub(before.faults);
        current.read_bytes += now.read_bytes.saturating_sub(before.read_bytes);
        current.written_bytes += now.written_bytes.saturating_sub(before.written_bytes);
        if now.resident_bytes > 0 {
            current.resident_bytes = now.resident_bytes;
        }
        let kernel_peak = self.kernel_peak.get_or_insert(now.peak_bytes);
        if now.peak_bytes > *kernel_peak {
            *kernel_peak = now.peak_bytes;
            current.peak_bytes = current.peak_bytes.max(now.peak_bytes);
        }
        current.peak_bytes = current.peak_bytes.max(now.resident_bytes);
        self.is_changed = true;
    }

    /// Ends the interval from `start` to `end`. An idle process has events only where it stops and
    /// starts, so that its plots are flat in between.
    pub fn report(
        &mut self,
        start: Time,
        end: Time,
        is_last: bool,
        mut emit: impl FnMut(Time, Usage),
    ) {
        if !(self.is_changed || self.was_busy || is_last) || self.current.peak_bytes == 0 {
            return;
        }
        if self.reported_until < start {
            emit(
                start,
                Usage {
                    interval_ns: start - self.reported_until,
                    ..self.last
                },
            );
        }
        let interval_ns = end.saturating_sub(self.reported_until.max(start));
        emit(
            end,
            Usage {
                interval_ns,
                is_last,
                ..self.current
            },
        );
        self.current = Usage {
            resident_bytes: self.current.resident_bytes,
            peak_bytes: self.current.peak_bytes,
            ..Usage::default()
        };
        self.last = self.current;
        self.reported_until = end;
        self.was_busy = std::mem::take(&mut self.is_changed);
    }
}
