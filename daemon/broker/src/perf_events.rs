//! The perf events of one session other than its timers: the faults for growth, and the user's own.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use perf_event_open_sys::bindings;
use tracyd_common::perf_event::{EventKind, MAX_EVENTS, PerfEvent};
use tracyd_ebpf::{Audience, Probes, SampleSource};
use tracyd_sys::event_sources::{counter_type, open_tracepoints, tracepoint_id};
use tracyd_sys::host;
use tracyd_sys::perf::{self, EventConfig, Overflow};

/// A counter without a period of the user's gives this many samples a second.
const DEFAULT_RATE: u64 = 1000;
/// With a shorter period, a counter or a clock interrupts so often that the kernel throttles it, and
/// the counts would be too low.
const MIN_COUNTER_PERIOD: u32 = 100;
const MIN_CLOCK_PERIOD_NS: u32 = 40_000;

/// An error for an event that cannot be sampled, although all else could.
#[derive(Debug, thiserror::Error)]
#[error("cannot sample {0}")]
pub struct EventRefused(String);

/// The links of the events to the probe, which stop when this is dropped.
#[derive(Default)]
pub(super) struct PerfEvents {
    has_faults: bool,
    events: Vec<PerfEvent>,
    by_cpu: BTreeMap<u32, Vec<OwnedFd>>,
    /// One link serves a tracepoint on all CPUs.
    tracepoints: Vec<OwnedFd>,
}

impl PerfEvents {
    /// Attaches the tracepoints. [`open_cpu`](Self::open_cpu) attaches the rest.
    pub fn start(events: &[PerfEvent], audience: Audience, probes: &mut Probes) -> Result<Self> {
        ensure!(
            events.len() <= MAX_EVENTS,
            EventRefused(format!("more than {MAX_EVENTS} events"))
        );
        let mut started = Self {
            has_faults: probes.needs_fault_events(),
            events: events.to_vec(),
            ..Self::default()
        };
        for (index, event) in events.iter().enumerate() {
            let mut attach = || {
                let is_repeat = events[..index].iter().any(|it| it.name == event.name);
                ensure!(!is_repeat, "it is named twice");
                let EventKind::Tracepoint { .. } = event.kind else {
                    return Ok(());
                };
                ensure!(
                    audience.only.is_none(),
                    "tracepoints show the kernel's work, so they are for root and the tracyd group; use sudo"
                );
                let (source, opened) = open(event, index, host::online_cpus()?[0])?;
                started
                    .tracepoints
                    .push(source.link(probes.tracepoint_sampler()?, opened.as_fd())?);
                Ok(())
            };
            attach().with_context(|| EventRefused(event.name.clone()))?;
        }
        Ok(started)
    }

    pub fn open_cpu(&mut self, cpu: u32, probe: BorrowedFd) -> Result<()> {
        // The old events would keep the counters.
        self.by_cpu.remove(&cpu);
        let mut links = Vec::new();
        if self.has_faults {
            let faults = perf::open_sampled(EventConfig::MINOR_FAULTS, cpu, Overflow::Period(1));
            let faults = faults.map_err(crate::explain_perf_error)?;
            let link = SampleSource::MinorFaults.link(probe, faults.as_fd());
            links.push(link.context("cannot attach the probe for page faults")?);
        }
        for (index, event) in self.events.iter().enumerate() {
            if !matches!(event.kind, EventKind::Tracepoint { .. }) {
                let link = open(event, index, cpu)
                    .and_then(|(source, it)| Ok(source.link(probe, it.as_fd())?));
                links.push(link.with_context(|| EventRefused(event.name.clone()))?);
            }
        }
        self.by_cpu.insert(cpu, links);
        Ok(())
    }
}

/// Whether this machine can sample the event.
pub fn has_event(event: &PerfEvent) -> bool {
    host::online_cpus().is_ok_and(|cpus| open(event, 0, cpus[0]).is_ok())
}

fn open(event: &PerfEvent, index: usize, cpu: u32) -> Result<(SampleSource, OwnedFd)> {
    // Each kind of core has counters of its own, which the upper half of the number chooses.
    let generic = |number: u64| number | u64::from(counter_type(cpu).unwrap_or(0)) << 32;
    let counter = Some(MIN_COUNTER_PERIOD);
    let (kind, config, min_period) = match &event.kind {
        &EventKind::Hardware(number) => (bindings::PERF_TYPE_HARDWARE, generic(number), counter),
        &EventKind::Cache(number) => (bindings::PERF_TYPE_HW_CACHE, generic(number), counter),
        &EventKind::Raw(number) => (
            counter_type(cpu).unwrap_or(bindings::PERF_TYPE_RAW),
            number,
            counter,
        ),
        &EventKind::Clock(number) => (
            bindings::PERF_TYPE_SOFTWARE,
            number,
            Some(MIN_CLOCK_PERIOD_NS),
        ),
        &EventKind::Software(number) => (bindings::PERF_TYPE_SOFTWARE, number, None),
        EventKind::Tracepoint { group, name } => (
            bindings::PERF_TYPE_TRACEPOINT,
            find_tracepoint(group, name)?,
            None,
        ),
    };
    let (source, overflow) = match (min_period, event.period) {
        (None, period) => (SampleSource::Each { index, period }, Overflow::Period(1)),
        (Some(least), Some(period)) if period < least => {
            bail!("its period must be at least {least}")
        }
        (Some(_), Some(period)) => (
            SampleSource::Counted { index },
            Overflow::Period(period.into()),
        ),
        (Some(_), None) => {
            let period_ns = host::allowed_period(1_000_000_000 / DEFAULT_RATE);
            (
                SampleSource::Counted { index },
                Overflow::Frequency(1_000_000_000 / period_ns),
            )
        }
    };
    let config = EventConfig {
        kind,
        config,
        in_user: event.in_user,
        in_kernel: event.in_kernel,
    };
    let opened = perf::open_sampled(config, cpu, overflow).map_err(|error| match error {
        Errno::ENOENT | Errno::EOPNOTSUPP | Errno::EINVAL | Errno::ENODEV => anyhow!(
            "this machine has no such counter, as is usual in a virtual machine; `tracyd doctor` lists the events that it has"
        ),
        Errno::EBUSY => anyhow!("all of the processor's counters are in use; name fewer events, or end other profilers"),
        _ => crate::explain_perf_error(error),
    })?;
    Ok((source, opened))
}

fn find_tracepoint(group: &str, name: &str) -> Result<u64> {
    let tracepoints = open_tracepoints().context(
        "tracefs cannot be read; run `sudo mount -t tracefs tracefs /sys/kernel/tracing`",
    )?;
    tracepoint_id(&tracepoints, group, name).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("this kernel has no such tracepoint; `sudo perf list tracepoint` lists them")
        }
        _ => error.into(),
    })
}
