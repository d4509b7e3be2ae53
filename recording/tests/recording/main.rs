//! Properties of recordings, tried on seeded random sessions. A failure names its seed.

mod crashes;
mod dictionary;
mod eviction;
mod file;
mod limits;
mod listings;
mod program;
mod reading;
mod round_trip;
