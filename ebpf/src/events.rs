//! Reads the rare records, which all CPUs send through one ring buffer.

use std::io;
use std::os::fd::OwnedFd;

use aya::maps::{Map, MapData, RingBuf};
use zerocopy::FromBytes;

use crate::record::Header;

pub struct Events(RingBuf<MapData>);

impl Events {
    /// Maps the descriptor from [`crate::Probes::events`].
    pub fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let ring =
            MapData::from_fd(descriptor).and_then(|map| RingBuf::try_from(Map::RingBuf(map)));
        ring.map(Self).map_err(io::Error::other)
    }

    /// Passes on each waiting record's time and bytes, in nearly the order of their times.
    pub fn drain(&mut self, mut take: impl FnMut(u64, &[u8])) {
        while let Some(record) = self.0.next() {
            if let Ok((header, _)) = Header::read_from_prefix(&record) {
                take(header.time, &record);
            }
        }
    }
}
