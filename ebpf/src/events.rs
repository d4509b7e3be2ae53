//! Reads the rare records, which all CPUs send through shared ring buffers.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{Map, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use zerocopy::FromBytes;

use crate::record::Header;

/// The reader of the three BPF ring buffers: for starts, execs and exits, for crashes, and for the
/// hits of uprobes.
pub struct Events {
    lifecycle: RingBuf<MapData>,
    /// The buffer for crashes is large and nearly always empty, so it is mapped only while it is
    /// read.
    last_stacks: OwnedFd,
    hits: RingBuf<MapData>,
}

impl Events {
    /// Takes the descriptors from [`crate::Probes::events`].
    pub fn open([lifecycle, last_stacks, hits]: [OwnedFd; 3]) -> io::Result<Self> {
        Ok(Self {
            lifecycle: map(lifecycle)?,
            last_stacks,
            hits: map(hits)?,
        })
    }

    /// These wake a crash monitor that waits on them by edge-triggered epoll.
    pub fn wakers(&self) -> [BorrowedFd<'_>; 2] {
        [self.lifecycle.as_fd(), self.last_stacks.as_fd()]
    }

    /// Passes on each waiting record's time and bytes, in nearly the order of their times.
    pub fn drain(&mut self, mut take: impl FnMut(u64, &[u8])) {
        drain(&mut self.lifecycle, &mut take);
        drain(&mut self.hits, &mut take);
        if poll(
            &mut [PollFd::new(self.last_stacks.as_fd(), PollFlags::POLLIN)],
            PollTimeout::ZERO,
        ) == Ok(1)
        {
            // If it cannot be mapped now, its records wait for the next call.
            if let Ok(mut ring) = self.last_stacks.try_clone().and_then(map) {
                drain(&mut ring, &mut take);
            }
        }
    }
}

fn map(descriptor: OwnedFd) -> io::Result<RingBuf<MapData>> {
    let ring = MapData::from_fd(descriptor).and_then(|map| RingBuf::try_from(Map::RingBuf(map)));
    ring.map_err(io::Error::other)
}

fn drain(ring: &mut RingBuf<MapData>, take: &mut impl FnMut(u64, &[u8])) {
    // One call reads at most this much, since the writers may keep pace for ever.
    const MAX_BYTES: usize = 64 << 20;
    let mut bytes = 0;
    while bytes < MAX_BYTES
        && let Some(record) = ring.next()
    {
        bytes += record.len();
        if let Ok((header, _)) = Header::read_from_prefix(&record) {
            take(header.time, &record);
        }
    }
}
