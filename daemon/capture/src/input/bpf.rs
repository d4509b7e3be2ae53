//! What is read beside the probes' rings: their rare records, and perf's of mappings and names.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tracyd_broker::{Broker, RingFds, RoutedSideband};
use tracyd_ebpf::{Events, Rings};
use tracyd_recording::Time;
use tracyd_sys::{host, perf};

use super::record::OwnedRecord;
use super::sideband::{self, Sideband};

pub struct BpfInput {
    pub rings: Rings,
    /// The last search for descendants was still finding some when it stopped.
    pub has_more_to_follow: bool,
    events: Events,
    /// Empty where the service relays their records.
    sideband: Vec<perf::Ring>,
    routed: Option<RoutedSideband>,
    sideband_bytes: Vec<u8>,
    /// When the sideband was opened.
    cpus: Vec<(u32, u64)>,
}

impl BpfInput {
    pub fn open(mut ring_fds: RingFds) -> Result<Self> {
        let socket = ring_fds.sideband.pop_if(|_| ring_fds.is_routed);
        let routed = socket.map(RoutedSideband::open).transpose()?;
        let mut cpus = host::cpu_lives();
        if cpus.len()
            > routed
                .as_ref()
                .map_or(ring_fds.sideband.len(), |it| it.cpus)
        {
            cpus.clear();
        }
        Ok(Self {
            rings: Rings::open(ring_fds.rings).context("cannot map the probes' rings")?,
            events: Events::open(ring_fds.events).context("cannot map the probes' events")?,
            sideband: (ring_fds.sideband.into_iter().map(map)).collect::<Result<_>>()?,
            routed,
            sideband_bytes: Vec::new(),
            has_more_to_follow: false,
            cpus,
        })
    }

    /// Something that a crash monitor can sleep on.
    pub fn alarm(&self) -> nix::Result<Epoll> {
        let alarm = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let wakers = self.sideband.iter().map(perf::Ring::waker);
        for waker in wakers.chain(self.events.wakers()) {
            let edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
            alarm.add(waker, edge)?;
        }
        Ok(alarm)
    }

    /// A CPU that goes offline, as all but one do in a suspend, loses its perf events for good.
    /// Opens them anew if any has come online, and returns those.
    pub fn reopen_cpus(&mut self, broker: &dyn Broker) -> Result<Vec<u32>> {
        let cpus = host::cpu_lives();
        let new = cpus.iter().filter(|life| !self.cpus.contains(life));
        let new: Vec<u32> = new.map(|&(cpu, _)| cpu).collect();
        if !new.is_empty() {
            let mut sideband = Vec::new();
            for &(cpu, _) in &cpus {
                let event = broker.reopen_cpu(cpu)?;
                if self.routed.is_none() {
                    sideband.push(map(event)?);
                }
            }
            self.drain_sideband();
            (self.sideband, self.cpus) = (sideband, cpus);
        }
        Ok(new)
    }

    /// Returns how full the fullest of perf's rings was.
    pub fn collect(&mut self, owned: &mut VecDeque<(Time, OwnedRecord)>) -> f32 {
        (self.events)
            .drain(|time, bytes| owned.push_back((time, OwnedRecord::Probe(bytes.into()))));
        let fullness = self.drain_sideband();
        let records = sideband::parse(&self.sideband_bytes);
        owned.extend(records.map(|(time, record)| (time, OwnedRecord::Sideband(record))));
        self.sideband_bytes.clear();
        if let Some(count @ 1..) = self.routed.as_mut().map(RoutedSideband::take_lost) {
            owned.push_back((0, OwnedRecord::Sideband(Sideband::Lost { count })));
        }
        fullness
    }

    fn drain_sideband(&mut self) -> f32 {
        if let Some(routed) = &mut self.routed {
            return routed.drain_into(&mut self.sideband_bytes);
        }
        let drain = |ring: &mut perf::Ring| ring.drain_into(&mut self.sideband_bytes);
        self.sideband.iter_mut().map(drain).fold(0.0, f32::max)
    }
}

fn map(event: OwnedFd) -> Result<perf::Ring> {
    perf::Ring::map(event).context(perf::RING_REFUSED)
}
