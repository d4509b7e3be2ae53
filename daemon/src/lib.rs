//! A Linux profiling daemon for the Tracy viewer.

pub mod client;
pub mod viewer;
