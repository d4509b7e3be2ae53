//! Which processes a session's probes follow.

use std::io;
use std::os::fd::OwnedFd;

use aya::maps::{Array, Map, MapData};

const BITS_PER_ENTRY: u32 = 4096;

/// The set of followed processes, with a bit for each process id. A bit is set before a child first
/// runs, and stays until a fork takes the id again. Holding the set does not keep the probes
/// attached.
pub struct Members(Array<MapData, [u64; BITS_PER_ENTRY as usize / 64]>);

impl Members {
    pub(crate) fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let bits = MapData::from_fd(descriptor).and_then(|map| Map::Array(map).try_into());
        bits.map(Self).map_err(io::Error::other)
    }

    /// `pid` is of the loader's pid namespace, where processes outside it have 0.
    pub fn contains(&self, pid: u32) -> bool {
        let has_bit =
            |words: [u64; _]| words[(pid % BITS_PER_ENTRY / 64) as usize] >> (pid % 64) & 1 == 1;
        pid != 0 && self.0.get(&(pid / BITS_PER_ENTRY), 0).is_ok_and(has_bit)
    }
}
