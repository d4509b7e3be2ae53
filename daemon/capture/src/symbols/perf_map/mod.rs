//! Names for the code that a program makes at run time, from its `/tmp/perf-PID.map`.
//!
//! A runtime puts new code where old code was, and a map has no times. So a [`FollowerThread`] reads
//! each [`JitMap`] as it is written and dates its lines. Capture asks the map for the offset that
//! stands for an address at the time of a sample, and [`JitNames`] names those offsets later.

mod follower;
mod leftovers;
mod map;
mod names;
mod reader;

pub use self::follower::FollowerThread;
pub use self::map::JitMap;
pub use self::names::JitNames;
pub use self::reader::MapWriter;
