//! The input of a capture with probes: their rings, their lifecycle records, and perf's sideband.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use tracyd_broker::{RingFds, RoutedSideband};
use tracyd_ebpf::{Events, LanguageTable, Rings};
use tracyd_recording::Time;
use tracyd_sys::perf;

use super::hotplug::Hotplug;
use super::owned_record::OwnedRecord;
use super::sideband::{self, Sideband};

/// The readers of all that the probes and their perf events write.
pub struct BpfInput {
    pub rings: Rings,
    /// This is `None` once it has been taken.
    pub languages: Option<LanguageTable>,
    /// The last search for descendants was still finding some when it stopped.
    pub has_more_to_follow: bool,
    pub hotplug: Hotplug,
    /// Set if the service's sideband router reads perf's rings and passes on this session's
    /// records.
    pub routed: Option<RoutedSideband>,
    events: Events,
    /// Empty where `routed` is set.
    sideband: Vec<perf::Ring>,
    sideband_bytes: Vec<u8>,
}

impl BpfInput {
    pub fn open(mut ring_fds: RingFds) -> Result<Self> {
        let socket = ring_fds.sideband.pop_if(|_| ring_fds.is_routed);
        let routed = socket.map(RoutedSideband::open).transpose()?;
        let cpus = (routed.as_ref()).map_or(ring_fds.sideband.len(), |it| it.cpus);
        Ok(Self {
            rings: Rings::open(ring_fds.rings).context("cannot map the probes' rings")?,
            languages: Some(
                LanguageTable::open(ring_fds.languages)
                    .context("cannot map the probes' table of languages")?,
            ),
            has_more_to_follow: false,
            hotplug: Hotplug::new(cpus),
            routed,
            events: Events::open(ring_fds.events).context("cannot map the probes' events")?,
            sideband: map_all(ring_fds.sideband)?,
            sideband_bytes: Vec::new(),
        })
    }

    /// The descriptors to wait on: the sideband router's socket, and with `probes_wake` the rings
    /// too.
    pub fn wakers(&self, probes_wake: bool) -> Vec<BorrowedFd<'_>> {
        let rings = self.sideband.iter().map(perf::Ring::waker);
        let probes = rings.chain(self.events.wakers()).filter(|_| probes_wake);
        probes.chain(self.routed.iter().map(AsFd::as_fd)).collect()
    }

    /// See [`Hotplug::take_reopened`].
    pub fn take_reopened_cpus(&mut self) -> Option<Result<Vec<u32>, String>> {
        self.hotplug.take_reopened(|events| {
            if self.routed.is_none() {
                let old = std::mem::replace(&mut self.sideband, map_all(events)?);
                for mut ring in old {
                    ring.drain_into(&mut self.sideband_bytes);
                }
            }
            Ok(())
        })
    }

    /// Copies the lifecycle and sideband records. Returns how full the fullest of perf's rings was.
    pub fn collect(&mut self, owned: &mut VecDeque<(Time, OwnedRecord)>) -> f32 {
        (self.events)
            .drain(|time, bytes| owned.push_back((time, OwnedRecord::Probe(bytes.into()))));
        let drain = |ring: &mut perf::Ring| ring.drain_into(&mut self.sideband_bytes);
        let mut fullness = self.sideband.iter_mut().map(drain).fold(0.0, f32::max);
        if let Some(routed) = &mut self.routed {
            fullness = routed.drain_into(&mut self.sideband_bytes);
            if let count @ 1.. = routed.take_lost() {
                owned.push_back((0, OwnedRecord::Sideband(Sideband::Lost { count })));
            }
        }
        let records = sideband::parse(&self.sideband_bytes);
        owned.extend(records.map(|(time, record)| (time, OwnedRecord::Sideband(record))));
        self.sideband_bytes.clear();
        fullness
    }
}

fn map_all(events: Vec<OwnedFd>) -> Result<Vec<perf::Ring>> {
    let map = |event| perf::Ring::map(event).context(perf::RING_REFUSED);
    events.into_iter().map(map).collect()
}
