//! A Linux profiling daemon for the Tracy viewer.
//!
//! The modules are public for the tests and benchmarks. The interface is the command line.

pub mod capture;
pub mod cli;
pub mod client;
#[doc(hidden)]
pub mod control;
pub mod door;
pub mod host;
pub mod linux;
mod memo;
pub mod owner;
mod patience;
mod select;
mod service;
mod session;
mod sudo;
mod units;
pub mod viewer;
mod worker;

#[doc(hidden)]
pub use worker::News;
