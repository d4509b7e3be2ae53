//! A Linux profiling daemon for the Tracy viewer.

pub mod client;
mod linux;
pub mod viewer;
