//! Names for the code that a program makes at run time, from its `/tmp/perf-PID.map` and from the
//! `jit-PID.dump` that it maps.
//!
//! A runtime puts new code where old code was, and a map has no times. So a [`FollowerThread`] reads
//! each [`JitMap`] as it is written and dates its lines. Capture asks the map for the offset that
//! stands for an address at the time of a sample, and [`JitNames`] names those offsets later. A
//! jitdump has its own times, and the same thread reads it.

mod afterwards;
mod dump;
mod extents;
mod file_name;
mod follower;
mod leftovers;
mod map;
mod names;
mod reader;
mod seal;
mod sightings;

pub use self::afterwards::name_from_map;
pub use self::file_name::pid_of_dump;
pub use self::follower::FollowerThread;
pub use self::map::JitMap;
pub use self::names::JitNames;
pub use self::reader::MapWriter;
pub use self::seal::seal;
