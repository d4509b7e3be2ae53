//! Joins the kernel's many rings into one sequence, in order of time.
//!
//! A record is published before anything that it causes can happen. So when every ring is read
//! after some moment, the records up to that moment are complete in cause and effect. One from a
//! CPU that stalled inside a probe may still come late, and takes the time of its predecessor.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

use anyhow::{Context, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tracyd_ebpf::{Backlog, Events, Losses, Record, Rings};
use tracyd_recording::Time;

use super::sideband::{self, Sideband};
use crate::door::Feeds;
use crate::linux::perf;

pub enum Input<'a> {
    Probe { cpu: u16, record: Record<'a> },
    Sideband(Sideband),
}

/// A record that was copied out of its ring, unlike the many that are read in place.
enum Rare {
    Probe(Box<[u8]>),
    Sideband(Sideband),
}

pub struct Merge {
    rings: Rings,
    events: Events,
    sideband: Vec<perf::Ring>,
    sideband_bytes: Vec<u8>,
    rare: VecDeque<(Time, Rare)>,
    latest: Time,
}

impl Merge {
    /// Nothing gets a time before `start`.
    pub fn open(feeds: Feeds, start: Time) -> Result<Self> {
        let sideband = feeds
            .sideband
            .into_iter()
            .map(perf::Ring::map)
            .collect::<Result<_, _>>();
        Ok(Self {
            rings: Rings::open(feeds.rings).context("cannot map the probes' rings")?,
            events: Events::open(feeds.events).context("cannot map the probes' events")?,
            sideband: sideband.context(perf::RING_REFUSED)?,
            sideband_bytes: Vec::new(),
            rare: VecDeque::new(),
            latest: start,
        })
    }

    /// Reads these in place of the probes' own rings.
    pub fn with_rings(self, rings: Rings) -> Self {
        Self { rings, ..self }
    }

    /// Something that a watcher can sleep on.
    pub fn alarm(&self) -> nix::Result<Epoll> {
        let alarm = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for waker in self
            .sideband
            .iter()
            .map(perf::Ring::waker)
            .chain(self.events.wakers())
        {
            alarm.add(
                waker,
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
            )?;
        }
        Ok(alarm)
    }

    pub fn losses(&self) -> Losses {
        self.rings.losses()
    }

    /// All records up to `horizon`, a moment that is past.
    pub fn batch(&mut self, horizon: Time) -> Batch<'_> {
        let sideband_fullness = self.collect_rare();
        Batch {
            horizon,
            sideband_fullness,
            backlogs: self.rings.backlogs().collect(),
            rare: &mut self.rare,
            latest: &mut self.latest,
        }
    }

    fn collect_rare(&mut self) -> f32 {
        self.events
            .drain(|time, bytes| self.rare.push_back((time, Rare::Probe(bytes.into()))));
        self.sideband_bytes.clear();
        let fullness = self
            .sideband
            .iter_mut()
            .map(|ring| ring.drain_into(&mut self.sideband_bytes))
            .fold(0.0, f32::max);
        let records = sideband::parse(&self.sideband_bytes);
        self.rare
            .extend(records.map(|(time, record)| (time, Rare::Sideband(record))));
        self.rare.make_contiguous().sort_by_key(|(time, _)| *time);
        fullness
    }
}

pub struct Batch<'a> {
    horizon: Time,
    sideband_fullness: f32,
    backlogs: Vec<Backlog<'a>>,
    rare: &'a mut VecDeque<(Time, Rare)>,
    latest: &'a mut Time,
}

impl<'a> Batch<'a> {
    pub fn horizon(&self) -> Time {
        self.horizon
    }

    /// They may go on past the horizon.
    pub fn backlogs(&self) -> &[Backlog<'a>] {
        &self.backlogs
    }

    /// How full the fullest ring is, from 0 to 1.
    pub fn fullness(&self) -> f32 {
        (self.backlogs.iter().map(Backlog::fullness)).fold(self.sideband_fullness, f32::max)
    }

    /// Passes on its records, in order of time.
    pub fn drain(self, mut take: impl FnMut(Time, Input)) {
        let Self {
            horizon,
            mut backlogs,
            rare,
            latest,
            ..
        } = self;
        let mut oldest: BinaryHeap<Reverse<(Time, usize)>> = (backlogs.iter().enumerate())
            .filter_map(|(index, backlog)| Some(Reverse((backlog.peek()?.0, index))))
            .collect();
        let mut pass_on = |time: Time, input: Input| {
            *latest = time.max(*latest);
            take(*latest, input);
        };
        loop {
            let next = oldest.peek_mut().filter(|next| next.0.0 <= horizon);
            let limit = next.as_ref().map_or(horizon, |next| next.0.0);
            while let Some((time, rare)) = rare.pop_front_if(|(time, _)| *time <= limit) {
                match rare {
                    Rare::Sideband(record) => pass_on(time, Input::Sideband(record)),
                    Rare::Probe(bytes) => {
                        if let Some((time, record)) = Record::parse(&bytes) {
                            pass_on(time, Input::Probe { cpu: 0, record });
                        }
                    }
                }
            }
            let Some(mut next) = next else { break };
            let backlog = &mut backlogs[next.0.1];
            if let Some((time, record)) = backlog.peek().and_then(|(_, bytes)| Record::parse(bytes))
            {
                pass_on(
                    time,
                    Input::Probe {
                        cpu: backlog.cpu(),
                        record,
                    },
                );
            }
            backlog.pop();
            match backlog.peek() {
                Some((time, _)) => next.0.0 = time,
                None => drop(PeekMut::pop(next)),
            }
        }
    }
}
