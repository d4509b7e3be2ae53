//! The per-CPU rings of `probes/rings.h`.
#![expect(unsafe_code, reason = "the rings are memory shared with the kernel")]

mod feeder;
mod reader;

pub use self::feeder::Feeder;
pub use self::reader::{Backlog, Losses, Rings};
pub(crate) use self::reader::{RINGS_PER_CPU, ring_capacity, ring_stride, sparse_ring_capacity};
