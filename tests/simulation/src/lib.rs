//! Simulated Tracy clients and hand-made recordings, for tests and for the fuzz targets.
//!
//! Nothing here starts the `tracyd` binary. The code under test is linked in, and most of it runs
//! on a simulated clock.

pub mod chaos;
pub mod client;
pub mod port;
pub mod scene;
