//! Which processes a session's probes follow.

use std::io;
use std::os::fd::OwnedFd;

use aya::maps::{Array, Map, MapData};

/// The set of followed processes, with a bit for each process id. A bit is set before a child first
/// runs, and stays until a fork takes the id again. Holding the set does not keep the probes
/// attached.
pub struct Members(Array<MapData, u64>);

impl Members {
    pub(crate) fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let bits = MapData::from_fd(descriptor).and_then(|map| Map::Array(map).try_into());
        bits.map(Self).map_err(io::Error::other)
    }

    /// `pid` is of the loader's pid namespace, where processes outside it have 0.
    pub fn contains(&self, pid: u32) -> bool {
        pid != 0 && (self.0.get(&(pid / 64), 0)).is_ok_and(|word| word >> (pid % 64) & 1 == 1)
    }
}
